"""The model that STEM's paper compares with: TorchTitan's MoE, routed by a fixed hash of the token id."""

import copy
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torchtitan.models.moe import MoEArgs
from torchtitan.models.qwen3.model.args import Qwen3ModelArgs
from torchtitan.models.qwen3.model.model import TransformerBlock

from torchtitan_tst.hosts.titan_toml.model.by_token import ByToken, pass_on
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

    def forward(self, x: Tensor, expert_bias: None, *, by_token: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return what TorchTitan's router does: scores (all 1), each position's expert, and each expert's count.

        `by_token: (batch * positions,)` holds each position's expert.
        """
        counts = by_token.new_zeros(self.experts).index_add_(0, by_token, torch.ones_like(by_token))
        return torch.ones(len(x), 1, device=x.device), by_token[:, None], counts

    def init_weights(self, init_std: float) -> None:
        """Do nothing: TorchTitan's MoE calls this, but the router has no weights."""


def _hash_block(layer: int, args: HashMoEArgs) -> TransformerBlock:
    """A transformer block whose feed-forward is a hash-routed MoE. Each expert is as wide as the dense one."""
    args = copy.copy(args)
    args.moe_enabled, args.moe_inter_dim = True, args.hidden_dim
    block = TransformerBlock(layer, args)
    block.moe.router = HashRouter(args.moe_args.num_experts)
    pass_on(block, "moe")
    pass_on(block.moe, "router")
    return block


def convert(model: Any, args: HashMoEArgs) -> None:
    """Give every third block a hash-routed MoE, and have the model choose the experts from its token ids."""
    layers = choose_layers(HASHED_LAYERS, args.n_layers)
    for layer in layers:
        model.layers[str(layer)] = _hash_block(layer, args)

    def route(ids: Tensor, microbatch: int | None) -> dict[int, Any]:
        chosen = expert_of(ids[..., -1].flatten(), args.moe_args.num_experts)  # a bag goes by its last token
        return dict.fromkeys(layers, lambda: chosen)

    model.by_token = ByToken(route, layers)
