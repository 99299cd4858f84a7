"""Muon: momentum whose update to a matrix is orthogonalized, with AdamW for all other parameters.

    momentum ← μ·momentum + (1 − μ)·grad
    update   ← NewtonSchulz((1 − μ)·grad + μ·momentum)
    weight   ← (1 − lr·weight_decay)·weight − lr·0.2·√max(rows, columns)·update

The last factor gives an update the size of AdamW's, so that a learning rate tuned for AdamW carries over.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim.adamw import adamw
from torch.optim.optimizer import ParamsT

from torchtitan_tst.optim.whole_matrices import WholeMatrices
from torchtitan_tst.torch_internals import add_all_, lerp_all, lerp_all_, local_tensor, scale_all_

MOMENTUM = 0.95
NEWTON_SCHULZ_STEPS = 5
# A step maps each singular value x to a·x + b·x³ + c·x⁵. These are Keller Jordan's, as in torch.optim.Muon.
NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
ADAMW_RMS = 0.2  # the usual root mean square of AdamW's update
MOMENTUM_KEY = "momentum_buffer"


def orthogonalize(matrices: Tensor) -> Tensor:
    """Bring the singular values of each of `matrices: (count, rows, columns)` near 1, and keep their vectors."""
    a, b, c = NEWTON_SCHULZ
    x = matrices / torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True).clamp(min=1e-7)
    is_tall = x.shape[1] > x.shape[2]  # then XᵀX is the smaller Gram matrix
    for _ in range(NEWTON_SCHULZ_STEPS):
        gram = x.mT @ x if is_tall else x @ x.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        x = torch.baddbmm(x, *((x, polynomial) if is_tall else (polynomial, x)), beta=a)
    return x


class Muon(torch.optim.Optimizer):
    """Muon for the parameter groups with `"muon": True`, and AdamW for the others.

    A parameter of such a group is a matrix or a stack of them, as a tensor or a DTensor of any placement.
    `group` holds the ranks that train the same parameters. They share the work, and all must step together.
    The orthogonalization runs on `device`, by default the parameters': in bf16 on a GPU, and in fp32 on a CPU.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.95),
        eps: float = 1e-8,
        weight_decay: float = 0.1,
        *,
        group: dist.ProcessGroup | None = None,
        device: torch.device | None = None,
    ) -> None:
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, {**defaults, "muon": False, "fused": True, "foreach": False})
        matrices = [matrix for matrix, _ in self._matrices()]
        if any(matrix.ndim not in (2, 3) for matrix in matrices):
            raise ValueError('The parameters of a group with "muon": True must have 2 or 3 dimensions')
        device = device or self.param_groups[0]["params"][0].device
        dtype = torch.float32 if device.type == "cpu" else torch.bfloat16
        self._whole = WholeMatrices(matrices, group if matrices else None, device, dtype)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Only AdamW's groups can be added later, since the ranks have already shared out the matrices."""
        if param_group.get("muon") and hasattr(self, "_whole"):
            raise ValueError(
                'A group with "muon": True cannot be added later. Make a new Muon with all groups.'
            )
        super().add_param_group(param_group)

    @torch.no_grad()
    def step(self, closure: Callable[[], float] | None = None) -> Any:
        """Update the parameters that have a gradient, which must be the same ones on all ranks."""
        with torch.enable_grad():
            loss = closure() if closure else None
        self._step_matrices()
        for group in self.param_groups:
            if not group["muon"]:
                self._step_adamw(group)
        return loss

    def _matrices(self) -> list[tuple[Tensor, dict[str, Any]]]:
        return [(matrix, group) for group in self.param_groups if group["muon"] for matrix in group["params"]]

    def _step_matrices(self) -> None:
        used = {n: pair for n, pair in enumerate(self._matrices()) if pair[0].grad is not None}
        if not used:
            return
        weights, grads, momenta, keeps, rates = [], [], [], [], []
        for matrix, group in used.values():
            if not (state := self.state[matrix]):
                state[MOMENTUM_KEY] = torch.zeros_like(matrix)
            weights.append(_shard(matrix))
            grads.append(_shard(_summed_grad(matrix)))
            momenta.append(_shard(state[MOMENTUM_KEY]))
            keeps.append(1 - group["lr"] * group["weight_decay"])
            rates.append(-group["lr"] * ADAMW_RMS * math.sqrt(max(matrix.shape[-2:])))
        lerp_all_(momenta, grads, 1 - MOMENTUM)
        updates = lerp_all(grads, momenta, MOMENTUM)
        self._whole.apply_(orthogonalize, dict(zip(used, updates, strict=True)))
        scale_all_(updates, rates)
        scale_all_(weights, keeps)
        add_all_(weights, updates)

    def _step_adamw(self, group: dict[str, Any]) -> None:
        params = [param for param in group["params"] if param.grad is not None]
        for param in params:
            if not (state := self.state[param]):
                state["step"] = torch.zeros((), device=param.device if group["fused"] else "cpu")
                state["exp_avg"], state["exp_avg_sq"] = torch.zeros_like(param), torch.zeros_like(param)
        means, squares, steps = (
            [self.state[param][key] for param in params] for key in ("exp_avg", "exp_avg_sq", "step")
        )
        settings = {key: group[key] for key in ("lr", "eps", "weight_decay", "fused", "foreach")}
        settings |= {
            "beta1": group["betas"][0],
            "beta2": group["betas"][1],
            "amsgrad": False,
            "maximize": False,
        }
        adamw(params, [param.grad for param in params], means, squares, [], steps, **settings)


def _shard(tensor: Tensor) -> Tensor:
    return local_tensor(tensor) if isinstance(tensor, DTensor) else tensor


def _summed_grad(param: Any) -> Tensor:
    """Under tensor parallelism, the gradient of a replicated matrix can still be a partial sum on each rank."""
    if isinstance(param, DTensor) and param.grad.placements != param.placements:  # type: ignore[union-attr]
        return param.grad.redistribute(placements=param.placements)  # type: ignore[union-attr]
    return param.grad
