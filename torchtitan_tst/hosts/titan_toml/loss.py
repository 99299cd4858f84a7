"""The train spec's loss, with the gradient scale that each layout needs."""

import torch
from torch import Tensor
from torchtitan.distributed import ParallelDims

from torchtitan_tst.hosts.titan_toml.checks import is_ddp
from torchtitan_tst.hosts.titan_toml.run import Run
from torchtitan_tst.superposition.loss import bag_cross_entropy
from torchtitan_tst.superposition.schedule import slot_weights


class BagLoss:
    """The train spec's loss: a sum over targets, which the trainer divides by their count."""

    def __init__(self, run: Run, dims: ParallelDims, device: torch.device) -> None:
        self.run, self.dims = run, dims
        self.vocab_group = dims.get_mesh("tp").get_group() if dims.tp_enabled else None
        self.slot_weights = slot_weights(run.schedule.weighting, run.schedule.target_bag).to(device)

    def __call__(self, factors: tuple[Tensor, Tensor], labels: Tensor) -> Tensor:
        """The summed loss of the head's `(hidden, weight)`, for `labels: (batch, positions)` or with a bag axis."""
        targets = labels if labels.ndim == 3 else labels[..., None]
        slots = targets.shape[-1]
        weights = self.slot_weights if slots > 1 else None
        config, is_training = self.run.config, torch.is_grad_enabled()
        loss = bag_cross_entropy(
            *factors,
            targets,
            weights,
            "sum",
            z_loss=config.loss.z_loss if is_training else 0.0,
            vocab_group=self.vocab_group,
            chunk=config.speed.head_chunk,
        )
        if self.dims.pp_enabled:
            # A pipeline runs backward on this sum, and TorchTitan divides only the loss that it reports.
            positions = self.run.batch_sizes.at(self.run.step) * config.training.seq_len
            return with_gradient_times(loss, 1 / (positions * slots))
        if is_ddp(self.dims):
            # DDP averages gradients that are already divided by the global count. A summing hook would
            # count earlier microbatches again, since each one reduces the accumulated gradient.
            return with_gradient_times(loss, self.dims.dp_replicate)
        return loss


def with_gradient_times(value: Tensor, factor: float) -> Tensor:
    """The same value, with its gradient multiplied by `factor`."""
    return value.detach() + (value - value.detach()) * factor
