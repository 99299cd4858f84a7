"""Count a model's parameters and FLOPs. A table is a lookup, and a tied head is still a matrix product."""

from dataclasses import dataclass
from typing import Any

from torchtitan_tst.titan.architecture import is_tied
from torchtitan_tst.titan.experts import moe_layers


@dataclass(frozen=True)
class Sizes:
    backbone: int
    experts: int  # of the backbone
    unused_experts: int  # by any one position
    tables: int
    flops_per_position: int  # forward and backward

    @property
    def total(self) -> int:
        return self.backbone + self.tables

    @property
    def active(self) -> int:
        return self.backbone - self.unused_experts

    def __str__(self) -> str:
        tables = f", {self.tables:,} in tables" if self.tables else ""
        return f"{self.total:,} parameters ({self.total / 1e9:.2f}B), {self.active / 1e9:.2f}B active{tables}"


def count(model: Any, args: Any, seq_len: int) -> Sizes:
    """`model` is converted, and not yet split."""
    _, flops = type(args).get_nparams_and_flops(args, model, seq_len)
    if is_tied(args):
        flops += 6 * model.tok_embeddings.weight.numel()
    experts = [(sum(p.numel() for p in moe.experts.parameters()), moe) for moe in moe_layers(model)]
    tables = getattr(model, "stem_tables", None)
    return Sizes(
        backbone=sum(parameter.numel() for parameter in model.parameters()),
        experts=sum(size for size, _ in experts),
        unused_experts=sum(
            size - size * moe.router.top_k // moe.experts.num_experts for size, moe in experts
        ),
        tables=0 if tables is None else len(tables.layer_ids) * tables.vocab * tables.width,
        flops_per_position=int(flops),
    )
