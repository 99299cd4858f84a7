"""Keep a config's optimizer settings through a load, which would otherwise restore the checkpoint's."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from torch.optim.lr_scheduler import LambdaLR, LRScheduler

from torchtitan_tst.torch_internals import set_last_lr


@contextmanager
def keeping_settings(schedulers: Sequence[LRScheduler]) -> Iterator[None]:
    """Load states inside it. Moments and step counts come from the checkpoint, and all settings stay as they are.

    That includes the schedule's shape: the next step's rate is what this schedule gives at the loaded step.
    """
    before = [[dict(group) for group in scheduler.optimizer.param_groups] for scheduler in schedulers]
    yield
    for scheduler, configured in zip(schedulers, before, strict=True):
        groups = scheduler.optimizer.param_groups
        if isinstance(scheduler, LambdaLR):
            factors = [factor(scheduler.last_epoch) for factor in scheduler.lr_lambdas]
        else:
            factors = [group["lr"] / (group["initial_lr"] or 1) for group in groups]
        for group, settings, factor in zip(groups, configured, factors, strict=True):
            group.update(settings, lr=settings["initial_lr"] * factor)
        scheduler.base_lrs = [group["initial_lr"] for group in groups]
        set_last_lr(scheduler, [group["lr"] for group in groups])
