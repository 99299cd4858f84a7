"""Rotary embeddings in real arithmetic, for the families that TorchTitan rotates with complex numbers.

Inductor cannot compile a complex product. It runs one eagerly, on fp32 copies of the queries and keys, which moves
five times the bytes of one fused kernel. Outside `torch.compile` the complex form is the faster, so it stays.
"""

import warnings

import torch
from torch import Tensor
from torchtitan.models.deepseek_v3.model import model as deepseek
from torchtitan.models.llama3.model import model as llama3
from torchtitan.models.llama4.model import model as llama4

_complex_pair, _complex_one = llama3.apply_rotary_emb, deepseek.apply_rotary_emb


def rotate(x: Tensor, freqs_cis: Tensor, positions: Tensor | None = None) -> Tensor:
    """Turn each pair of neighbouring features of `x: (batch, positions, heads, width)` by its position's angle.

    `freqs_cis: (context, width / 2)` holds `cos + i·sin`. `positions` is `(batch, positions)` or `(1, positions)`.
    """
    table = torch.view_as_real(freqs_cis)
    table = table[: x.shape[1]] if positions is None else table[positions]
    cos, sin = table.unsqueeze(-3).chunk(2, dim=-1)
    pairs = x.float().unflatten(-1, (-1, 2))
    # (a, b) becomes (a·cos − b·sin, b·cos + a·sin). Without a stack, both passes are one pointwise kernel.
    signs = 2 * torch.arange(2, device=x.device) - 1
    return (pairs * cos + pairs.flip(-1) * (sin * signs)).flatten(-2).type_as(x)


def install() -> None:
    """Replace the function that each family's attention looks up in its module."""
    llama3.apply_rotary_emb = llama4.apply_rotary_emb = _rotate_pair
    deepseek.apply_rotary_emb = _rotate_one
    # All that is left of the complex table is a view.
    warnings.filterwarnings("ignore", "Torchinductor does not support code generation for complex")


def _rotate_pair(
    xq: Tensor, xk: Tensor, freqs_cis: Tensor, positions: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    if not torch.compiler.is_compiling():
        return _complex_pair(xq, xk, freqs_cis, positions)
    return rotate(xq, freqs_cis, positions), rotate(xk, freqs_cis, positions)


def _rotate_one(x: Tensor, freqs_cis: Tensor, positions: Tensor | None = None) -> Tensor:
    return (rotate if torch.compiler.is_compiling() else _complex_one)(x, freqs_cis, positions)
