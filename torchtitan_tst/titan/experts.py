"""Report how evenly an MoE's experts are used."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torchtitan.components.optimizer import OptimizersContainer
from torchtitan.distributed import ParallelDims
from torchtitan.models.moe import MoE
from torchtitan.tools import utils


def moe_layers(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if isinstance(module, MoE)]


def forget_expert_load(model: nn.Module) -> None:
    """Held-out text must not steer the balancing of the next training step."""
    for moe in moe_layers(model):
        moe.tokens_per_expert.zero_()


def before_other_hooks(optimizers: OptimizersContainer, hook: Callable[[], None]) -> None:
    handle = optimizers.register_step_pre_hook(lambda *args: hook())
    optimizers._optimizer_step_pre_hooks.move_to_end(handle.id, last=False)


class ExpertLoad:
    """The busiest and the idlest expert of any layer in the last step, relative to an even load."""

    def __init__(
        self, model_parts: list[nn.Module], optimizers: OptimizersContainer, dims: ParallelDims
    ) -> None:
        self.layers = [moe for model in model_parts for moe in moe_layers(model)]
        self.dims = dims
        self.counts: Tensor | None = None
        if self.layers:
            before_other_hooks(optimizers, self._take_counts)  # balancing clears them
            optimizers.register_step_post_hook(lambda *args: torch._foreach_zero_(self._counters()))

    def _counters(self) -> list[Tensor]:
        return [moe.tokens_per_expert for moe in self.layers]

    def _take_counts(self) -> None:
        self.counts = torch.stack(self._counters())

    def __call__(self) -> dict[str, float]:
        extremes = torch.tensor([1.0, -1.0], device=utils.device_type)
        if self.counts is not None:  # a pipeline stage may have no experts
            if (mesh := self.dims.get_optional_mesh("loss")) is not None:
                dist.all_reduce(self.counts, group=mesh.get_group())
            load = self.counts / self.counts.mean(1, keepdim=True)
            extremes = torch.stack([load.max(), -load.min()])
        if self.dims.pp_enabled:
            dist.all_reduce(extremes, dist.ReduceOp.MAX, self.dims.get_mesh("pp").get_group())
        busiest, idlest = extremes.tolist()
        return {"expert_load_max": busiest, "expert_load_min": abs(idlest)}
