"""A user's train spec whose first parameter group has settings of its own, and no weights."""

from dataclasses import replace

from torchtitan.components.optimizer import build_optimizers
from torchtitan.models import llama3
from torchtitan.protocols.train_spec import register_train_spec

from torchtitan_tst import plugin
from torchtitan_tst.plugin import JobConfig  # noqa: F401


def with_another_first_group(*args):
    optimizers = build_optimizers(*args)
    for optimizer in optimizers:
        groups = optimizer.param_groups
        groups.insert(0, {**groups[0], "params": [], "lr": 4 * groups[0]["lr"], "weight_decay": 0.0})
    return optimizers


spec = replace(llama3.get_train_spec(), build_optimizers_fn=with_another_first_group)
register_train_spec("own_groups", plugin.extend(spec))
