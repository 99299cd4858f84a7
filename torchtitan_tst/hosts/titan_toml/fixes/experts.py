"""Mend the gradients and the balancing of TorchTitan's MoE layers, and report how even their load is."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Partial, Replicate
from torchtitan.components.optimizer import OptimizersContainer
from torchtitan.distributed import ParallelDims
from torchtitan.models.moe import MoE
from torchtitan.tools import utils

from torchtitan_tst.hosts.titan_toml.loss import with_gradient_times
from torchtitan_tst.torch_internals import before_other_hooks, zero_all_


def moe_layers(model: nn.Module) -> list[Any]:
    """All of TorchTitan's `MoE` modules in a model or a pipeline stage."""
    return [module for module in model.modules() if isinstance(module, MoE)]


def forget_expert_load(model: nn.Module) -> None:
    """Held-out text must not steer the balancing of the next training step."""
    for moe in moe_layers(model):
        moe.tokens_per_expert.zero_()


def ignore_shape_inference(schedule: Any, model_parts: list[nn.Module]) -> None:
    """A pipeline learns its shapes from a forward pass on junk, which must not steer the balancing either."""
    name = "_initialize_stages" if hasattr(schedule, "_initialize_stages") else "_initialize_stage"
    initialize = getattr(schedule, name)
    layers = [moe for model in model_parts for moe in moe_layers(model)]

    def without_counting(*args: Any, **kwargs: Any) -> None:
        before = [moe.tokens_per_expert.clone() for moe in layers]
        initialize(*args, **kwargs)
        for moe, counts in zip(layers, before, strict=True):
            moe.tokens_per_expert.copy_(counts)

    setattr(schedule, name, without_counting)


def sum_partial_gradients(model: nn.Module, dims: ParallelDims) -> None:
    """Under tensor parallelism, TorchTitan takes some gradients for whole that are one rank's part."""
    mesh = dims.get_mesh("tp")
    splits_positions = dims.ep_enabled and not dims.etp_enabled

    def summed(module: nn.Module, *io: Any) -> Any:
        first, *rest = io[-1]
        return DTensor.from_local(first, mesh, [Replicate()]).to_local(grad_placements=[Partial()]), *rest

    def shared_out(module: nn.Module, inputs: Any) -> Any:
        return with_gradient_times(inputs[0], 1 / mesh.size()), *inputs[1:]

    for moe in moe_layers(model):
        if splits_positions or not moe.score_before_experts:
            moe.router.register_forward_hook(summed)  # the scores
        if splits_positions:
            # The experts' share of the input's gradient is partial. The others' is whole, and is summed with it.
            moe.register_forward_pre_hook(summed)
            for whole in {moe.router, moe.shared_experts} - {None}:
                whole.register_forward_pre_hook(shared_out)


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
            optimizers.register_step_post_hook(lambda *args: zero_all_(self._counters()))

    def _counters(self) -> list[Tensor]:
        return [moe.tokens_per_expert for moe in self.layers]

    def _take_counts(self) -> None:
        self.counts = torch.stack(self._counters())

    def __call__(self) -> dict[str, float]:
        """The highest and the lowest load, as metrics. Every rank must call this, since it all-reduces."""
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
