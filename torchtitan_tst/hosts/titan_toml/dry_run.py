"""Go through a launch with no GPU: the real checks, and the real split of a model that has no weights."""

import math
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed as dist
from torchtitan.distributed.utils import init_fake_mode
from torchtitan.tools import utils

from torchtitan_tst.errors import UsageError
from torchtitan_tst.hosts.titan_toml import checks
from torchtitan_tst.hosts.titan_toml.config import load_config
from torchtitan_tst.hosts.titan_toml.data.sequences import check_data
from torchtitan_tst.hosts.titan_toml.model import memory, sizes, stem_checks
from torchtitan_tst.hosts.titan_toml.registry import extended_spec
from torchtitan_tst.hosts.titan_toml.run import Run
from torchtitan_tst.hosts.titan_toml.spec import ExtendedSpec, build_model
from torchtitan_tst.runs.origin import check_folder
from torchtitan_tst.runs.plan import Sizes


@dataclass(frozen=True)
class DryRun:
    """What a launch would do: its run, model sizes, estimated bytes of memory by use, and a summary of its data."""

    run: Run
    sizes: Sizes
    memory: dict[str, float]
    data: list[str]
    problems: list[str]  # errors that leave the rest of the plan worth seeing


def dry_run(args: list[str], gpus: int, gpu_bytes: int) -> DryRun:
    """Plan the launch of `args` on `gpus` ranks. Raises `UsageError` if there is not even a plan to show."""
    config = load_config(args)
    spec = extended_spec(config)
    run = Run.plan(config, spec.builder.stock, gpus)
    model = build_model(run)
    counts = sizes.count(model, run.model_args, config.training.seq_len)
    uses = memory.estimate(run, model, counts)
    data, problems = [], []
    for check in (
        lambda: stem_checks.check_fit(run, counts, gpu_bytes, None, 1),
        lambda: _split(run, spec, model),
        lambda: data.extend(check_data(run)),
        lambda: check_folder(run.folder, config.checkpoint, Path(config.model.hf_assets_path)),
        lambda: checks.check_no_stop_file(run.folder),
    ):
        try:
            check()
        except UsageError as error:
            problems.append(str(error))
    return DryRun(run, counts, uses, data, problems)


def largest_microbatch(run: Run, gpu_bytes: float) -> int:
    """The largest power of two whose estimated memory fits, or 0. It changes the run's `training.local_batch_size`."""
    model, training = build_model(run), run.config.training
    counts, ranks = (
        sizes.count(model, run.model_args, training.seq_len),
        run.dims.dp_replicate * run.dims.dp_shard,
    )
    training.local_batch_size = math.gcd(run.configured_batch_size // ranks, 2**30)
    while training.local_batch_size and memory.on_device(memory.estimate(run, model, counts)) > gpu_bytes:
        training.local_batch_size //= 2
    return training.local_batch_size


def _split(run: Run, spec: ExtendedSpec, model: torch.nn.Module) -> None:
    init_fake_mode(run.dims.world_size)
    try:
        if run.dims.pp_enabled:
            assert spec.pipelining_fn is not None
            device = torch.device(utils.device_type)
            spec.pipelining_fn(
                model, run.dims, run.config, device, run.model_args, spec.parallelize_fn, torch.sum
            )
        else:
            spec.parallelize_fn(model, run.dims, run.config)
    except (AssertionError, ImportError, RuntimeError, ValueError) as error:
        raise UsageError(f"TorchTitan cannot lay this model out: {' '.join(str(error).split())}") from error
    finally:
        dist.destroy_process_group()
