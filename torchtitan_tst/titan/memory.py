"""Estimate a run's peak memory on each GPU from its shapes."""

from typing import Any

from torch import nn
from torchtitan.config import TORCH_DTYPE_MAP

from torchtitan_tst.superposition.loss import default_chunk
from torchtitan_tst.titan.experts import moe_layers
from torchtitan_tst.titan.run import Run
from torchtitan_tst.titan.sizes import Sizes
from torchtitan_tst.titan.stem_checks import table_bytes

ON_HOST = "tables, in host memory"


def estimate(run: Run, whole: Any, sizes: Sizes) -> dict[str, float]:
    """Bytes by use, for a model that is not yet split. Allocator overhead and CUDA's own are left out."""
    config, dims, args = run.config, run.dims, run.model_args
    training = config.training
    stored, compute = TORCH_DTYPE_MAP[training.dtype].itemsize, run.compute_dtype.itemsize
    positions = training.local_batch_size * training.seq_len / dims.cp
    head = args.vocab_size * args.dim / dims.tp
    largest_block = max(_size(block) for block in whole.layers.values()) / (dims.tp * dims.ep)
    uses = {
        "weights, gradients and Adam": 4 * stored * sizes.backbone * dims.dp_replicate / dims.world_size,
        "weights in use": compute
        * (2 * (head + largest_block) if dims.fsdp_enabled else sizes.backbone / dims.tp),
        "activations": compute
        * positions
        * _kept_per_position(config, whole, args.dim)
        / (dims.tp * dims.pp),
        "fused head": 4 * head
        + compute * min(positions, default_chunk(args.dim, on_gpu=True)) * args.vocab_size / dims.tp,
    }
    if sizes.tables:
        state = table_bytes(run, sizes)
        uses[ON_HOST if config.stem.placement == "host" else "tables"] = state
        # As if a step touched half the vocabulary: a copy of those rows and their gradient, against 3 tensors.
        uses["table rows of a step"] = state / 3
    return uses


def _size(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def _kept_per_position(config: Any, model: Any, dim: int) -> float:
    """Roughly, a block keeps what goes into and comes out of each of its projections."""
    blocks = []
    for block in model.layers.values():
        kept = sum(m.in_features + m.out_features for m in block.modules() if isinstance(m, nn.Linear))
        for moe in moe_layers(block):
            inner = _size(moe.experts) / (3 * dim * moe.experts.num_experts)
            kept += moe.router.top_k * (4 * dim + 4 * inner)
        blocks.append(kept)
    checkpointing = config.activation_checkpoint
    option = checkpointing.selective_ac_option
    share = {
        "none": 1.0,
        "full": 0.0,
        "memory_budget": checkpointing.memory_budget,
        "selective": 1 - 1 / max(int(option), 1) if option.isdigit() else 0.5,
    }[checkpointing.mode]
    return share * sum(blocks) + (1 - share) * dim * len(blocks) + max(blocks)
