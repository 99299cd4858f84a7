"""Build the train spec's optimizers, then add what TorchTitan lacks: Muon, weight decay by name, changes of rate."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim.lr_scheduler import LambdaLR
from torchtitan.components.optimizer import OptimizersContainer
from torchtitan.distributed import ParallelDims

from torchtitan_tst.hosts.titan_toml.checks import has_stock_optimizers, refuse
from torchtitan_tst.hosts.titan_toml.run import Run
from torchtitan_tst.optim.groups import matching, with_settings
from torchtitan_tst.optim.muon import MOMENTUM_KEY, Muon
from torchtitan_tst.runs.learning_rate import lr_scales
from torchtitan_tst.torch_internals import mix_in, plain_name


def uses_muon(run: Run) -> bool:
    """A train spec that builds its own optimizers decides for itself what the name means."""
    return run.config.optimizer.name == "Muon" and has_stock_optimizers(run.spec)


def muon_matrices(model: nn.Module) -> list[Tensor]:
    """The blocks' matrices and stacks of experts. gpt_oss stacks its experts' biases too, which are not matrices."""
    return [
        param
        for name, param in model.named_parameters()
        if param.requires_grad and name.startswith("layers.") and param.ndim in (2, 3) and "bias" not in name
    ]


def check(run: Run, model: nn.Module) -> None:
    """Refuse a pattern that matches nothing in the whole model, and saved state of another optimizer."""
    section, names = run.config.optimizer, [name for name, _ in model.named_parameters()]
    for pattern in section.no_weight_decay:
        refuse(
            not matching(names, [pattern]),
            f"optimizer.no_weight_decay names {pattern!r}, which matches no parameter. They have names such as "
            f'{names[0]} and {names[len(names) // 2]}, and * stands for any text, as in "*norm". For STEM\'s '
            "tables, set stem.weight_decay.",
        )
    if has_stock_optimizers(run.spec) and (saved := run.restores("optimizer")):
        had_muon = any(key.endswith(f".{MOMENTUM_KEY}") for key in saved.entries)
        refuse(
            had_muon != uses_muon(run),
            f"optimizer.name is {section.name!r}, but {saved.path} was trained {'with' if had_muon else 'without'} "
            "Muon, and the two keep different state. Set it back, or add --checkpoint.exclude_from_loading "
            "optimizer to start the optimizer afresh.",
        )


def build(run: Run, parts: list[nn.Module], section: Any, dims: ParallelDims, device: torch.device) -> Any:
    """The spec's own container, with whatever hooks it has, and one optimizer for each of `parts`."""
    muon = uses_muon(run)
    container = run.spec.build_optimizers_fn(parts, replace(section, name="AdamW") if muon else section, dims)
    named = {plain_name(name): param for part in parts for name, param in part.named_parameters()}
    if exempt := [named[name] for name in matching(named, section.no_weight_decay)]:
        for optimizer in container:
            optimizer.param_groups = with_settings(optimizer.param_groups, exempt, weight_decay=0.0)
    if muon:
        ranks = _same_stage(dims)
        for number, part in enumerate(parts):
            groups = with_settings(container.optimizers[number].param_groups, muon_matrices(part), muon=True)
            container.optimizers[number] = Muon(groups, group=ranks, device=device)
    return mix_in(container, _KeepsWeightDecays)


def with_rate_changes(schedulers: Any, run: Run) -> Any:
    """The train spec's schedulers, made to follow `optimizer.lr_scale_from` and any second warm-up."""
    scales, warmup = lr_scales(run.config.optimizer.lr_scale_from), run.start.second_warmup
    if len(scales.changes) == 1 and not warmup:
        return schedulers

    def factor(schedule: Callable[[int], float], steps_done: int) -> float:
        scaled = schedule(steps_done) * scales.at(steps_done + 1)
        return warmup.factor(steps_done + 1, scaled) if warmup else scaled

    for scheduler in schedulers:
        refuse(
            not isinstance(scheduler, LambdaLR),
            "optimizer.lr_scale_from needs a LambdaLR schedule, and this train spec has another. Remove it, and "
            "change optimizer.lr instead.",
        )
        scheduler.lr_lambdas = [partial(factor, schedule) for schedule in scheduler.lr_lambdas]
    return schedulers


def _same_stage(dims: ParallelDims) -> dist.ProcessGroup | None:
    """The ranks that train the same parameters as this one. The pipeline is the mesh's outermost dimension."""
    size = dims.world_size // dims.pp
    if size == 1:
        return None
    return dist.new_subgroups(size)[0] if dims.pp_enabled else dist.group.WORLD


class _KeepsWeightDecays(OptimizersContainer):
    """A mixin. Torch would refuse saved settings that differ within a group, as after a new `no_weight_decay`."""

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        decays = {
            key: value
            for key, value in super().state_dict().items()
            if key.startswith("param_groups.") and key.endswith(".weight_decay")
        }
        super().load_state_dict(state_dict | decays)
