"""Refuse STEM runs that cannot work, and starts that would lose a checkpoint's tables."""

import math
import os
from typing import Any

import torch
from torchtitan.models.llama3.model.model import Transformer
from torchtitan.models.qwen3.model.model import Qwen3Model
from torchtitan.tools.logging import logger

from torchtitan_tst.hosts.titan_toml.checks import refuse
from torchtitan_tst.hosts.titan_toml.fixes import cpu
from torchtitan_tst.hosts.titan_toml.fixes.experts import moe_layers
from torchtitan_tst.hosts.titan_toml.run import Run
from torchtitan_tst.runs.learning_rate import lr_scales
from torchtitan_tst.runs.plan import Sizes
from torchtitan_tst.runs.saved_tables import is_rowwise
from torchtitan_tst.stem.idle import IdleSteps
from torchtitan_tst.stem.plan import WHOLE_FROM
from torchtitan_tst.stem.store import BYTES_PER_ELEMENT

GIB = 2**30
BACKBONE_BYTES = 16  # a weight, its gradient and two moments
HOST_BUFFER_BYTES = (
    10  # for an element of a step's rows: a copy, its pinned gradient, and a pinned copy to send
)


def check(run: Run, model: Any) -> None:
    """`model` is still dense."""
    config, dims = run.config, run.dims
    refuse(
        not isinstance(model, Transformer | Qwen3Model) or moe_layers(model),
        f"stem.layers needs a dense llama3 or qwen3 model, not {config.model.name} {config.model.flavor}.",
    )
    refuse(
        dims.pp_enabled,
        "stem.layers does not work in a pipeline. Set parallelism.pipeline_parallel_degree = 1.",
    )
    width = model.layers["0"].feed_forward.w2.in_features
    refuse(width % dims.tp, f"parallelism.tensor_parallel_degree must divide the tables' width, {width}.")
    refuse(
        config.checkpoint.last_save_in_hf,
        "checkpoint.last_save_in_hf cannot save STEM's tables. Turn it off, and run `tst export` afterwards.",
    )
    check_optimizer(run)


def check_optimizer(run: Run) -> None:
    """The part of `check` that needs no model."""
    config, optimizer = run.config, run.config.optimizer
    decay = optimizer.weight_decay if config.stem.weight_decay is None else config.stem.weight_decay
    refuse(
        optimizer.lr * max(lr_scales(optimizer.lr_scale_from).values) * config.stem.lr_scale * decay >= 1,
        "optimizer.lr × stem.lr_scale × stem.weight_decay must be below 1, or decay would erase the tables.",
    )
    wants_rowwise = config.stem.optimizer == "rowwise"
    IdleSteps((0.0 if wants_rowwise else optimizer.beta1, optimizer.beta2), optimizer.eps)
    if saved := run.restores("optimizer"):
        refuse(
            is_rowwise(saved) != wants_rowwise,
            f"stem.optimizer is {config.stem.optimizer!r}, but the tables of {saved.path} were trained with the "
            "other one. Set it back, or add --checkpoint.exclude_from_loading optimizer to start the optimizers "
            "afresh.",
        )


def starts_from_dense_weights(run: Run) -> bool:
    """Also refuses weights whose tables are not the config's."""
    method, checkpoint = run.start.stem, run.config.checkpoint
    if run.origin is None:
        dense = checkpoint.enable and checkpoint.initial_load_in_hf
    else:
        found = run.origin.saved.stem
        refuse(
            found and found != method,
            f"{run.origin.saved.path} has tables, with {found}. Give stem.layers, stem.mode and "
            "stem.bigram_rows those values.",
        )
        dense = found is None
    if dense and method and method["mode"] != "add":
        logger.warning(f"stem.mode = {method['mode']!r} discards trained projections. Mode 'add' keeps them.")
    return bool(dense and method)


def table_bytes(run: Run, sizes: Sizes) -> int:
    """What each rank stores."""
    return (
        sizes.tables
        * BYTES_PER_ELEMENT[run.config.stem.optimizer]
        * run.dims.dp_replicate
        // run.dims.world_size
    )


def share_read_by(tokens: int, run: Run) -> float:
    """The share of a table's rows that so many tokens are likely to read.

    By Heaps' law, fitted to English prose: 16k tokens hold 3,900 ids and 11,300 pairs, and 512k hold 31,000 ids and
    230,000 pairs. Pairs fall on the bigram rows at random.
    """
    ids, pairs = min(run.model_args.vocab_size, tokens, 11.5 * tokens**0.6), min(tokens, 2.6 * tokens**0.865)
    bigrams = run.bigram_rows and -run.bigram_rows * math.expm1(-pairs / run.bigram_rows)
    return (ids + bigrams) / run.table_rows


def share_of_rows(run: Run) -> float:
    """The share of each table that a step is likely to work on."""
    share = share_read_by(run.most_positions * run.schedule.input_bag, run)
    return 1 if run.config.stem.placement == "host" and share > WHOLE_FROM else share


def host_bytes_needed(run: Run, sizes: Sizes) -> float:
    """What a rank's host tables take in all: their state, and a step's buffers."""
    return table_bytes(run, sizes) * (
        1 + share_of_rows(run) * HOST_BUFFER_BYTES / BYTES_PER_ELEMENT[run.config.stem.optimizer]
    )


def check_fit(
    run: Run, sizes: Sizes, device_bytes: int | None, host_bytes: int | None, ranks_here: int
) -> None:
    """A capacity of None is not checked."""
    each, on_host = table_bytes(run, sizes), run.config.stem.placement == "host"
    backbone = sizes.backbone * BACKBONE_BYTES * run.dims.dp_replicate // run.dims.world_size
    needed, capacity = (
        (host_bytes_needed(run, sizes) * ranks_here, host_bytes)
        if on_host
        else (each + backbone, device_bytes)
    )
    if sizes.tables and capacity is not None:
        place = "this host" if on_host else "each device, with the backbone's state"
        refuse(
            needed > capacity,
            f"The tables do not fit: {sizes.tables:,} parameters and their moments need {needed / GIB:,.1f} GiB "
            f"on {place}, and there are {capacity / GIB:,.1f} GiB. "
            + ("" if on_host else 'Set stem.placement = "host". Or ')
            + f"{'Name' if on_host else 'name'} fewer stem.layers, use a smaller vocabulary, or spread them over "
            f"more {'hosts' if on_host else 'ranks'} with parallelism.data_parallel_shard_degree.",
        )


def check_fit_here(run: Run, sizes: Sizes) -> None:
    """Refuse a run whose tables do not fit in the memory of this machine or its devices."""
    if run.config.comm.mode != "default":  # nothing real is allocated
        return
    ranks_here = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    host = cpu.host_memory()
    device = torch.cuda.mem_get_info()[1] if torch.cuda.is_available() else host // ranks_here
    check_fit(run, sizes, device, host, ranks_here)
