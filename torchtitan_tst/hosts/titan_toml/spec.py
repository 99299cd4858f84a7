"""Extend a train spec. All that affects the maths lives here, so either entry point trains the same run."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial, wraps
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torchtitan.components.loss import build_cross_entropy_loss
from torchtitan.components.metrics import build_metrics_processor
from torchtitan.config import TORCH_DTYPE_MAP
from torchtitan.distributed import ParallelDims
from torchtitan.protocols.train_spec import TrainSpec
from torchtitan.tools import utils
from torchtitan.tools.logging import logger

from torchtitan_tst.collectives import barrier, on_first_rank_without_timeout
from torchtitan_tst.data import downloads
from torchtitan_tst.errors import UsageError, exit_with
from torchtitan_tst.hosts.titan_toml import low_precision, optimizer
from torchtitan_tst.hosts.titan_toml.accumulation import reduce_once
from torchtitan_tst.hosts.titan_toml.checks import check_no_stop_file, refuse
from torchtitan_tst.hosts.titan_toml.config import Config, run_folder
from torchtitan_tst.hosts.titan_toml.data.batches import Batches
from torchtitan_tst.hosts.titan_toml.data.sequences import open_sequences
from torchtitan_tst.hosts.titan_toml.describe import launch_record
from torchtitan_tst.hosts.titan_toml.fixes import cpu, hugging_face, rope
from torchtitan_tst.hosts.titan_toml.fixes.experts import (
    ExpertLoad,
    ignore_shape_inference,
    sum_partial_gradients,
)
from torchtitan_tst.hosts.titan_toml.kernels_in_use import check_kernels
from torchtitan_tst.hosts.titan_toml.loss import BagLoss
from torchtitan_tst.hosts.titan_toml.metrics import Metrics, keep_wandb_run, writes_metrics
from torchtitan_tst.hosts.titan_toml.model import (
    convert,
    hash_moe,
    projections,
    sizes,
    stem,
    stem_checks,
    stem_optimizer,
)
from torchtitan_tst.hosts.titan_toml.model.architecture import as_dict, is_tied
from torchtitan_tst.hosts.titan_toml.run import Run, fetch_from_hub
from torchtitan_tst.hosts.titan_toml.switch import switch
from torchtitan_tst.hosts.titan_toml.validate import Validator, open_held_out
from torchtitan_tst.runs.folder import RunFolder
from torchtitan_tst.runs.lifecycle import Lifecycle
from torchtitan_tst.runs.origin import check_folder, finished_step
from torchtitan_tst.runs.state import note_refusal
from torchtitan_tst.runs.weights import check_weights
from torchtitan_tst.torch_internals import mix_in


@dataclass
class ExtendedSpec(TrainSpec):
    """A train spec that supports superposition and STEM. `builder` holds the `Builder` that makes its parts."""

    builder: Any = None


def extend(train_spec: TrainSpec) -> TrainSpec:
    """A train spec that also follows `[superposition]`, `[stem]` and `[data]`."""
    if isinstance(train_spec, ExtendedSpec):
        return train_spec
    if train_spec.build_loss_fn is not build_cross_entropy_loss:
        raise UsageError("extend() would replace this spec's own build_loss_fn with the fused cross-entropy.")
    builder = Builder(train_spec)
    hooks: dict[str, Any] = dict(  # noqa: C408
        build_tokenizer_fn=builder.reporting(builder.tokenizer),
        build_dataloader_fn=builder.reporting(builder.loader),
        model_args=_Flavors(builder),
        model_cls=builder.model,
        build_metrics_processor_fn=builder.metrics,
        build_loss_fn=builder.loss,
        parallelize_fn=builder.parallelize,
        pipelining_fn=builder.pipeline if train_spec.pipelining_fn else None,
        build_optimizers_fn=builder.reporting(builder.optimizers),
        build_lr_schedulers_fn=builder.reporting(builder.lr_schedulers),
        build_validator_fn=builder.validator,
        state_dict_adapter=builder.adapter if train_spec.state_dict_adapter else None,
    )
    return ExtendedSpec(**hooks, builder=builder)


def build_model(run: Run) -> Any:
    """The converted model, on the meta device."""
    args = run.model_args
    with torch.device("meta"), utils.set_default_dtype(TORCH_DTYPE_MAP[run.config.training.dtype]):
        built = convert.convert(run.spec.model_cls(args), tied=is_tied(args))
        if run.config.training.dtype == run.config.training.mixed_precision_param == "float32":
            built.layers.float()  # gpt_oss builds its blocks in bf16, and would then crash
        if isinstance(args, hash_moe.HashMoEArgs):
            hash_moe.convert(built, args)
        from_dense = stem_checks.starts_from_dense_weights(run)
        if run.start.stem:
            stem_checks.check(run, built)
            stem.convert(built, run)
            built.stem_tables.await_dense_weights = from_dense
    optimizer.check(run, built)
    if run.origin:
        check_weights(
            run.origin, {name: tuple(w.shape) for name, w in built.state_dict().items()}, as_dict(args)
        )
    if run.config.checkpoint.last_save_in_hf:
        lost = hugging_face.lost_in_stock(run)
        refuse(
            lost,
            f"checkpoint.last_save_in_hf would leave out the {lost}. Turn it off, and run `tst export` afterwards.",
        )
    return built


class Builder:
    """The trainer calls these methods in the order in which they stand, the tokenizer's first."""

    def __init__(self, stock: TrainSpec) -> None:
        self.stock = stock
        self.folder_to_write: RunFolder | None = None

    def reporting(self, build: Callable[..., Any]) -> Callable[..., Any]:
        """One of the methods below, made to end the rank with one line if it raises `UsageError`."""

        @wraps(build)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            try:
                return build(*args, **kwargs)
            except UsageError as error:
                if hasattr(self, "lifecycle") and self.lifecycle.has_claimed:
                    self.lifecycle.note_failure(error)
                elif self.folder_to_write and dist.get_rank() == 0:
                    note_refusal(self.folder_to_write, error)
                exit_with(error)

        return wrapper

    def tokenizer(self, job_config: Config) -> Any:
        """Plan and check the run, build its model without weights, and return its tokenizer."""
        # A user's own training script gets here without the checks of `entry.py`.
        folder, steps = run_folder(job_config), job_config.training.steps
        refuse(finished_step(folder, job_config.checkpoint, steps), f"{folder.path} has already finished.")
        check_no_stop_file(folder)
        self.folder_to_write = None if job_config.checkpoint.load_only else folder
        downloads.fetched |= on_first_rank_without_timeout(partial(fetch_from_hub, job_config, self.stock))
        self.run = run = Run.plan(job_config, self.stock, dist.get_world_size())
        cpu.check_attention(run.model_args, run.dims)
        low_precision.check(run)
        self.meta_model = build_model(run)
        self.meta_model.separator = run.separator
        check_folder(run.folder, job_config.checkpoint, Path(job_config.model.hf_assets_path))
        self.sizes = sizes.count(self.meta_model, run.model_args, job_config.training.seq_len)
        stem_checks.check_fit_here(run, self.sizes)
        self.device = torch.empty(0, device=utils.device_type).device
        return run.tokenizer

    def loader(self, *, job_config: Config, tokenizer: Any, dp_rank: int, dp_world_size: int) -> Batches:
        """Open the data, which is the last thing that can refuse the config. Then take the dump folder."""
        run, rank = self.run, {"dp_rank": dp_rank, "dp_world_size": dp_world_size}
        sequences, checkpoint = (
            open_sequences(run, on_first_rank_without_timeout, **rank),
            job_config.checkpoint,
        )
        if job_config.validation.enable:
            self.held_out = open_held_out(run, **rank)
        self.lifecycle = Lifecycle(
            run.folder,
            run.origin,
            self.device,
            start_step=run.start.step,
            switch_step=run.schedule.switch_step,
            saves=checkpoint.enable and not checkpoint.load_only,
            read_only=checkpoint.load_only,
        )
        barrier()  # every rank has accepted the config, and read what it needs of the checkpoint
        self.lifecycle.claim(partial(launch_record, run, self.sizes))
        if dist.get_rank() == 0:
            for line in (
                str(self.sizes),
                run.describe_schedule(),
                run.describe_length(),
                *sequences.describe(),
            ):
                logger.info(line)
            for line in (*run.survey.warnings, *sequences.warnings()):
                logger.warning(line)
            if run.start.step and not run.restores("dataloader"):
                logger.warning(
                    "The data is read from its start. Later restarts will go on from where it then is."
                )
        if (
            job_config.training.global_batch_size_from
        ):  # the trainer checks that size, which may be in the past
            job_config.training.global_batch_size = run.batch_sizes_ahead[0]
        self.batches = Batches(run, sequences, self.lifecycle)
        return self.batches

    def model(self, model_args: Any) -> nn.Module:
        """The one that was planned. Outside a launch, as in TorchTitan's conversion scripts, there is none."""
        refuse(
            not hasattr(self, "meta_model"),
            "This train spec builds its model only in a launch. Use `tst export`.",
        )
        return self.meta_model

    def metrics(self, job_config: Config, *args: Any) -> Any:
        """Build the stock spec's metrics processor, with `Metrics` mixed in."""
        if writes_metrics(self.run):
            keep_wandb_run(self.run)
        stock = (self.stock.build_metrics_processor_fn or build_metrics_processor)(job_config, *args)
        self.processor = mix_in(stock, Metrics)
        self.processor.attach(self.run)
        return self.processor

    def loss(self, job_config: Config, *, parallel_dims: ParallelDims, **unused: Any) -> BagLoss:
        """Build the fused loss, which serves both phases."""
        return BagLoss(self.run, parallel_dims, self.device)

    def parallelize(self, part: nn.Module, parallel_dims: ParallelDims, job_config: Config) -> nn.Module:
        """Apply the stock spec's parallelism to a model or pipeline stage, then the fixes that its layout needs."""
        if job_config.compile.enable:
            rope.install()
            projections.install(job_config)
        with convert.missing_projections_allowed():
            part = self.stock.parallelize_fn(part, parallel_dims, job_config)
        convert.adapt_to_layout(part)
        cpu.adapt_model(part, parallel_dims)
        if parallel_dims.tp_enabled:
            sum_partial_gradients(part, parallel_dims)
        return part

    def pipeline(self, *args: Any) -> Any:
        """Build the stock spec's pipeline, and keep its shape inference out of the MoE load counts."""
        assert self.stock.pipelining_fn is not None
        schedule, parts, *has_ends = self.stock.pipelining_fn(*args)
        ignore_shape_inference(schedule, parts)
        return schedule, parts, *has_ends

    def optimizers(self, parts: list[Any], optimizer_config: Any, parallel_dims: ParallelDims) -> Any:
        """Build the optimizers, allocate and attach any STEM tables, and register what happens at the switch."""
        run = self.run
        optimizers = optimizer.build(run, parts, optimizer_config, parallel_dims, self.device)
        self.lifecycle.at_switch.append(partial(switch, run, parts, optimizers))
        if run.config.speed.reduce_once and parallel_dims.fsdp_enabled:
            reduce_once(parts[0], run)
        if self.sizes.experts:
            self.processor.sources.append(ExpertLoad(parts, optimizers, parallel_dims))
        if run.start.stem:
            tables = parts[0].stem_tables.allocate(run, self.device)
            self.processor.sources.append(stem_optimizer.attach(optimizers, parts[0].stem_tables, run))
            self.batches.plan_ahead = partial(stem.plan_step, tables)
            self.lifecycle.at_switch.insert(0, tables.store.apply_updates)
        check_kernels(run, parts, self.device)
        return optimizers

    def lr_schedulers(self, *args: Any) -> Any:
        """Build the stock spec's schedulers, with the run's changes to the rate."""
        return optimizer.with_rate_changes(self.stock.build_lr_schedulers_fn(*args), self.run)

    def adapter(self, model_args: Any, hf_assets_path: str | None) -> Any:
        """Build the stock spec's Hugging Face adapter, with the fixes for tied weights and sharded heads."""
        assert self.stock.state_dict_adapter is not None
        return hugging_face.adapt(self.stock.state_dict_adapter(model_args, hf_assets_path), model_args)

    def validator(self, **parts: Any) -> Validator:
        """Build the validator on the run's held-out tokens. `parts` are the trainer's keyword arguments."""
        return Validator(self.run, self.held_out, **parts)


class _Flavors(Mapping[str, Any]):
    """The stock flavors. Once a run is planned, its own flavor is the one that it reshaped and counted."""

    def __init__(self, builder: Builder) -> None:
        self.builder = builder

    def __getitem__(self, flavor: str) -> Any:
        builder = self.builder
        if not hasattr(builder, "run") or flavor != builder.run.config.model.flavor:
            return builder.stock.model_args[flavor]
        args, counts = builder.run.model_args, (builder.sizes.total, builder.sizes.flops_per_position)
        args.get_nparams_and_flops = lambda model, seq_len: counts
        return args

    def __iter__(self) -> Iterator[str]:
        return iter(self.builder.stock.model_args)

    def __len__(self) -> int:
        return len(self.builder.stock.model_args)
