"""Estimate a run's peak memory on each GPU from its shapes.

The peak comes when the backward pass starts: every block still holds its activations, and the head its gradient.
With so much recomputation that the activations are smaller than the gradients, it comes when that pass ends.
"""

from typing import Any

from torch import nn
from torchtitan.config import TORCH_DTYPE_MAP

from torchtitan_tst.hosts.titan_toml.fixes.experts import moe_layers
from torchtitan_tst.hosts.titan_toml.model.stem_checks import (
    host_bytes_needed,
    share_of_rows,
    share_read_by,
    table_bytes,
)
from torchtitan_tst.hosts.titan_toml.optimizer import muon_matrices, uses_muon
from torchtitan_tst.hosts.titan_toml.run import Run
from torchtitan_tst.runs.plan import Sizes
from torchtitan_tst.stem.feed_forward import StemFeedForward
from torchtitan_tst.superposition.loss import default_chunk

ON_HOST = "tables, in host memory"
FP32 = 4
MUON_STEP_BYTES = (
    10  # for an element of a matrix: its update in fp32, and in bf16 as sent, received and whole
)
SHARE_AN_INPUT = ("wk", "wv", "wkv_a", "w3")  # projections that read the same tensor as one before them


def estimate(run: Run, whole: Any, sizes: Sizes) -> dict[str, float]:
    """Bytes by use, for a model that is not yet split. The allocator's slack and CUDA's own are left out."""
    config, dims, args = run.config, run.dims, run.model_args
    stored, compute = TORCH_DTYPE_MAP[config.training.dtype].itemsize, run.compute_dtype.itemsize
    positions = config.training.local_batch_size * config.training.seq_len / dims.cp
    shard, split = sizes.backbone * dims.dp_replicate / dims.world_size, dims.tp * dims.pp
    head = args.vocab_size * args.dim / dims.tp
    blocks = list(whole.layers.values())

    if dims.fsdp_enabled and not _keeps_whole_weights(run):
        in_use = compute * (head + 2 * max(map(_size, blocks)) / (dims.tp * dims.ep))
    else:
        in_use = compute * sizes.backbone / split
    gradients = stored * shard
    if config.speed.reduce_once and dims.fsdp_enabled and run.most_microbatches > 1:
        gradients = FP32 * sizes.backbone / split
    kept_gradients = gradients if run.most_microbatches > 1 else 0  # from the step's earlier microbatches
    activations = compute * positions * _kept_per_position(run, blocks) / split
    chunk = min(positions, config.speed.head_chunk or default_chunk(args.dim, on_gpu=True))
    at_the_head = FP32 * (head + positions * args.dim) + compute * chunk * args.vocab_size / dims.tp
    # The embedding's gradient comes last, and is whole in two precisions while FSDP reduces it.
    at_the_end = gradients - kept_gradients + (compute + FP32) * head
    # Muon keeps one moment for a matrix, where AdamW keeps two. But its update needs more room than AdamW's.
    matrices = sum(m.numel() for m in muon_matrices(whole)) * shard / sizes.backbone if uses_muon(run) else 0
    at_the_end = max(at_the_end, gradients - kept_gradients + MUON_STEP_BYTES * matrices)

    uses = {"weights and their moments": stored * (3.0 * shard - matrices), "weights in use": in_use}
    if activations + at_the_head > at_the_end:
        uses |= {"gradients": kept_gradients, "activations": activations, "fused head": at_the_head}
    else:
        uses["gradients"] = kept_gradients + at_the_end
    if sizes.tables:
        if config.stem.placement == "host":
            uses[ON_HOST] = host_bytes_needed(run, sizes)
        else:
            uses["tables"] = table_bytes(run, sizes)
        uses["table rows of a step"] = _table_rows(run, sizes)
    return {use: size for use, size in uses.items() if size}


def on_device(uses: dict[str, float]) -> float:
    """The total of what `estimate` gave, without what stays in host memory."""
    return sum(size for use, size in uses.items() if use != ON_HOST)


def _size(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def _keeps_whole_weights(run: Run) -> bool:
    policy = run.config.parallelism.fsdp_reshard_after_forward
    return policy == "never" or (policy == "default" and run.dims.pp_enabled)


def _kept_per_position(run: Run, blocks: list[nn.Module]) -> float:
    """The elements that all blocks keep for the backward pass, and that one needs while that pass is in it."""
    config, dim = run.config, run.model_args.dim
    compiled = config.compile.enable and "model" in config.compile.components
    kept = [_kept_by_block(block, dim, compiled) for block in blocks]
    if not run.dims.fsdp_enabled and run.compute_dtype != TORCH_DTYPE_MAP[config.training.dtype]:
        kept = [size + dim for size in kept]  # under autocast, the residual stream stays in fp32
    checkpointing = config.activation_checkpoint
    option = checkpointing.selective_ac_option
    share = {
        "none": 1.0,
        "full": 0.0,
        "memory_budget": checkpointing.memory_budget,
        "selective": 1 - 1 / max(int(option), 1) if option.isdigit() else 0.38,
    }[checkpointing.mode]
    return share * sum(kept) + (1 - share) * (dim * len(blocks) + max(kept)) + 2 * dim


def _kept_by_block(block: nn.Module, dim: int, compiled: bool) -> float:
    """A block keeps what goes into and comes out of each projection. Eager code also keeps the SiLU's result."""
    kept = 0.0
    for parent in block.modules():
        for name, linear in parent.named_children():
            if isinstance(linear, nn.Linear):
                kept += linear.out_features + (0 if name in SHARE_AN_INPUT else linear.in_features)
                if name == "w2" and not compiled and not isinstance(parent, StemFeedForward):
                    kept += linear.in_features
    for moe in moe_layers(block):
        inner = _size(moe.experts) / (3 * dim * moe.experts.num_experts)
        kept += moe.router.top_k * (4 * dim + 4 * inner)
    return kept


def _table_rows(run: Run, sizes: Sizes) -> float:
    """This rank's columns of the step's rows and of their gradient, and the whole rows of one microbatch."""
    config, compute = run.config, run.compute_dtype.itemsize
    tokens = config.training.local_batch_size * config.training.seq_len * run.schedule.input_bag
    per_element = compute if config.stem.placement == "host" else FP32
    if run.most_microbatches > 1:
        per_element += FP32
    held = per_element * share_of_rows(run) * run.dims.dp_replicate / run.dims.world_size
    return sizes.tables * (held + compute * share_read_by(tokens, run) / run.dims.tp)
