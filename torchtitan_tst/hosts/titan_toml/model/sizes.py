"""Count a model's parameters and FLOPs. A table is a lookup, and a tied head is still a matrix product."""

from typing import Any

from torchtitan_tst.hosts.titan_toml.fixes.experts import moe_layers
from torchtitan_tst.hosts.titan_toml.model.architecture import is_tied
from torchtitan_tst.runs.plan import Sizes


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
        tables=0 if tables is None else len(tables.layer_ids) * tables.rows * tables.width,
        flops_per_position=int(flops),
    )
