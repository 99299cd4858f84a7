"""The model that STEM's paper compares with: TorchTitan's MoE, routed by a fixed hash of the token id."""

import copy
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torchtitan.models.moe import MoEArgs
from torchtitan.models.qwen3.model.args import Qwen3ModelArgs
from torchtitan.models.qwen3.model.model import TransformerBlock

from torchtitan_tst.hosts.titan_toml.model.convert import ByToken
from torchtitan_tst.stem.config import choose_layers

HASHED_LAYERS = "1/3"


@dataclass
class HashMoEArgs(Qwen3ModelArgs):
    """Qwen3 without its query and key norms is a Llama. An expert is as wide as the dense feed-forward."""

    qk_norm: bool = False
    norm_eps: float = 1e-5
    rope_theta: float = 10_000
    moe_args: MoEArgs = field(
        default_factory=lambda: MoEArgs(
            num_experts=16, num_shared_experts=0, score_before_experts=False, load_balance_coeff=None
        )
    )


def expert_of(ids: Tensor, experts: int) -> Tensor:
    """Fibonacci hashing, which deals out neighbouring ids evenly. They have similar frequencies."""
    return ((ids * 2654435769) % 2**32 * experts) >> 32


class HashRouter(nn.Module):
    """A router with no weights, which sends each position to the one expert that was chosen for it."""

    top_k = 1

    def __init__(self, experts: int) -> None:
        super().__init__()
        self.experts = experts

    def forward(self, x: Tensor, chosen: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return what TorchTitan's router does: scores (all 1), each position's expert, and each expert's count."""
        counts = chosen.new_zeros(self.experts).index_add_(0, chosen, torch.ones_like(chosen))
        return torch.ones(len(x), 1, device=x.device), chosen[:, None], counts

    def init_weights(self, init_std: float) -> None:
        """Do nothing: TorchTitan's MoE calls this, but the router has no weights."""


class HashBlock(TransformerBlock):
    """A transformer block whose feed-forward is a hash-routed MoE. Each expert is as wide as the dense one."""

    def __init__(self, layer: int, args: HashMoEArgs) -> None:
        args = copy.copy(args)
        args.moe_enabled, args.moe_inter_dim = True, args.hidden_dim
        super().__init__(layer, args)
        self.moe.router = HashRouter(args.moe_args.num_experts)

    def forward(self, *args: Any, by_token: Tensor, **kwargs: Any) -> Tensor:
        """Run the block. `by_token: (batch * positions,)` holds each position's expert."""
        # The one thing that TorchTitan's MoE hands its router besides x. Recomputation sets it again.
        self.moe.expert_bias = by_token
        return super().forward(*args, **kwargs)


def convert(model: Any, args: HashMoEArgs) -> None:
    """Replace every third block with a `HashBlock`, and have the model choose their experts from its token ids."""
    layers = choose_layers(HASHED_LAYERS, args.n_layers)
    for layer in layers:
        model.layers[str(layer)] = HashBlock(layer, args)

    def route(ids: Tensor, microbatch: int | None) -> dict[int, Any]:
        chosen = expert_of(ids[..., -1].flatten(), args.moe_args.num_experts)  # a bag goes by its last token
        return dict.fromkeys(layers, lambda: chosen)

    model.by_token = ByToken(route, layers)
