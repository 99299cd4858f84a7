"""Before step 1, check the Triton kernels that a run will launch, at its own sizes."""

import time
from typing import Any

import torch
from torchtitan.tools.logging import logger

from torchtitan_tst import kernel_checks
from torchtitan_tst.devices import uses_triton
from torchtitan_tst.hosts.titan_toml.run import Run


def check_kernels(run: Run, model_parts: list[Any], device: torch.device) -> None:
    """Raises `UsageError` if a kernel disagrees with its PyTorch twin. Every rank checks its own GPU."""
    if not uses_triton(torch.empty(0, device=device)) or run.config.checkpoint.create_seed_checkpoint:
        return
    start, schedule, dims, dtype = time.perf_counter(), run.schedule, run.dims, run.compute_dtype
    with_bags = run.start.step < schedule.switch_step
    if any(part.output is not None for part in model_parts):
        shards = torch.arange(run.model_args.vocab_size).chunk(dims.tp)
        vocab = len(shards[dims.get_mesh("tp").get_local_rank() if dims.tp_enabled else 0])
        bags = {1, schedule.target_bag if with_bags else 1}
        kernel_checks.check_head(vocab, bags, dtype, device, sharded=dims.tp_enabled)
    if run.start.stem:
        module, bags = model_parts[0].stem_tables, {1, schedule.input_bag if with_bags else 1}
        store, width = module.tables.store, module.width // dims.tp
        kernel_checks.check_feed_forward(
            width, run.start.stem["mode"], bags, dtype, device, 2 if run.bigram_rows else 1
        )
        if (shard_ranks := dims.dp_shard * dims.cp) > 1:
            kernel_checks.check_gradient_sum(-(-width // shard_ranks), dtype, device)
        if run.config.stem.placement == "device" and store.columns and not store.is_rowwise:
            kernel_checks.check_table_update(store.columns, store.idle.betas, store.idle.eps, device)
    logger.info(
        f"The Triton kernels match their PyTorch twins (checked in {time.perf_counter() - start:.1f} s)."
    )
