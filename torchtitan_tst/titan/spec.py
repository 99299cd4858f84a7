"""Extend a train spec. All that affects the maths lives here, so either entry point trains the same run."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial, wraps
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

from torchtitan_tst.collectives import barrier
from torchtitan_tst.errors import UsageError, exit_with
from torchtitan_tst.titan import (
    cpu,
    hash_moe,
    hugging_face,
    low_precision,
    model,
    projections,
    rope,
    sizes,
    stem,
    stem_checks,
    stem_optimizer,
)
from torchtitan_tst.titan.accumulation import reduce_once
from torchtitan_tst.titan.architecture import is_tied
from torchtitan_tst.titan.batches import Batches
from torchtitan_tst.titan.checks import check_weights
from torchtitan_tst.titan.config import Config
from torchtitan_tst.titan.experts import ExpertLoad, ignore_shape_inference, sum_partial_gradients
from torchtitan_tst.titan.folder import describe_run
from torchtitan_tst.titan.kernels_in_use import check_kernels
from torchtitan_tst.titan.loss import BagLoss
from torchtitan_tst.titan.metrics import Metrics, keep_wandb_run, writes_metrics
from torchtitan_tst.titan.resume import checkpoint_folder, remove_unfinished_saves
from torchtitan_tst.titan.rows import train_rows, validation_rows
from torchtitan_tst.titan.run import Run
from torchtitan_tst.titan.switch import switch
from torchtitan_tst.titan.validate import Validator


@dataclass
class ExtendedSpec(TrainSpec):
    builder: Any = None


def extend(train_spec: TrainSpec) -> TrainSpec:
    """A train spec that also follows `[superposition]`, `[stem]` and `[data]`."""
    if isinstance(train_spec, ExtendedSpec):
        return train_spec
    if train_spec.build_loss_fn is not build_cross_entropy_loss:
        raise UsageError("extend() would replace this spec's own build_loss_fn with the fused cross-entropy.")
    builder = Builder(train_spec)
    hooks: dict[str, Any] = dict(  # noqa: C408
        build_tokenizer_fn=_reporting(builder.tokenizer),
        build_dataloader_fn=_reporting(builder.loader),
        model_args=_Flavors(builder),
        model_cls=builder.model,
        build_metrics_processor_fn=builder.metrics,
        build_loss_fn=builder.loss,
        parallelize_fn=builder.parallelize,
        pipelining_fn=builder.pipeline if train_spec.pipelining_fn else None,
        build_optimizers_fn=_reporting(builder.optimizers),
        build_validator_fn=builder.validator,
        state_dict_adapter=builder.adapter if train_spec.state_dict_adapter else None,
    )
    return ExtendedSpec(**hooks, build_lr_schedulers_fn=train_spec.build_lr_schedulers_fn, builder=builder)


def build_model(run: Run) -> Any:
    """The converted model, on the meta device."""
    args = run.model_args
    with torch.device("meta"), utils.set_default_dtype(TORCH_DTYPE_MAP[run.config.training.dtype]):
        built = model.convert(run.spec.model_cls(args), tied=is_tied(args))
        if run.config.training.dtype == run.config.training.mixed_precision_param == "float32":
            built.layers.float()  # gpt_oss builds its blocks in bf16, and would then crash
        if isinstance(args, hash_moe.HashMoEArgs):
            hash_moe.convert(built, args)
        from_dense = stem_checks.starts_from_dense_weights(run)
        if run.start.stem:
            stem_checks.check(run, built)
            stem.convert(built, run)
            built.stem_tables.await_dense_weights = from_dense
    if run.origin:
        check_weights(run.origin.saved, built.state_dict())
    return built


class Builder:
    """The trainer calls these methods in the order in which they stand, the tokenizer's first."""

    def __init__(self, stock: TrainSpec) -> None:
        self.stock = stock

    def tokenizer(self, job_config: Config) -> Any:
        self.run = run = Run.plan(job_config, self.stock, dist.get_world_size())
        cpu.check_attention(run.model_args, run.dims)
        low_precision.check(run)
        self.meta_model = build_model(run)
        self.meta_model.separator = run.separator
        self.sizes = sizes.count(self.meta_model, run.model_args, job_config.training.seq_len)
        stem_checks.check_fit_here(run, self.sizes)
        self.device = torch.empty(0, device=utils.device_type).device
        return run.tokenizer

    def loader(self, *, job_config: Config, tokenizer: Any, **rank: int) -> Batches:
        run, vocab_size = self.run, self.run.model_args.vocab_size
        rows = train_rows(
            job_config,
            tokenizer,
            run.read_plan,
            vocab_size=vocab_size,
            step=run.start.step,
            saved=run.restores("dataloader"),
            stock_builder=self.stock.build_dataloader_fn,
            **rank,
        )
        self.batches = Batches(run, rows)
        if job_config.validation.enable:
            self.held_out = validation_rows(job_config, tokenizer, vocab_size=vocab_size, **rank)
        if run.start.step and not run.restores("dataloader"):
            logger.warning(
                "The data is read from its start. Remove dataloader from checkpoint.exclude_from_loading once "
                "this run has saved, or every restart will do so again."
            )
        if dist.get_rank() == 0:
            for line in (str(self.sizes), run.describe_schedule(), *rows.describe()):
                logger.info(line)
        return self.batches

    def model(self, model_args: Any) -> nn.Module:
        return self.meta_model

    def metrics(self, job_config: Config, *args: Any) -> Any:
        # The first step that writes: every rank must have accepted the config, and read the checkpoint.
        barrier()
        if dist.get_rank() == 0 and job_config.checkpoint.enable and not job_config.checkpoint.load_only:
            remove_unfinished_saves(checkpoint_folder(job_config))
        if writes_metrics(self.run):
            describe_run(self.run, self.sizes)
            keep_wandb_run(self.run)
        barrier()
        stock = (self.stock.build_metrics_processor_fn or build_metrics_processor)(job_config, *args)
        self.processor = model.mix_in(stock, Metrics)
        self.processor.attach(self.run)
        return self.processor

    def loss(self, job_config: Config, *, parallel_dims: ParallelDims, **unused: Any) -> BagLoss:
        return BagLoss(self.run, parallel_dims, self.device)

    def parallelize(self, part: nn.Module, parallel_dims: ParallelDims, job_config: Config) -> nn.Module:
        if job_config.compile.enable:
            rope.install()
            projections.install(job_config)
        with model.missing_projections_allowed():
            part = self.stock.parallelize_fn(part, parallel_dims, job_config)
        model.adapt_to_layout(part)
        cpu.adapt_model(part, parallel_dims)
        if parallel_dims.tp_enabled:
            sum_partial_gradients(part, parallel_dims)
        return part

    def pipeline(self, *args: Any) -> Any:
        assert self.stock.pipelining_fn is not None
        schedule, parts, *has_ends = self.stock.pipelining_fn(*args)
        ignore_shape_inference(schedule, parts)
        return schedule, parts, *has_ends

    def optimizers(self, parts: list[Any], optimizer_config: Any, parallel_dims: ParallelDims) -> Any:
        run, optimizers = self.run, self.stock.build_optimizers_fn(parts, optimizer_config, parallel_dims)
        self.batches.at_switch.append(partial(switch, run, parts, optimizers))
        checkpoint = run.config.checkpoint
        if run.origin or (checkpoint.enable and checkpoint.initial_load_in_hf):
            self.batches.at_start.append(self._refuse_random_weights)
            parts[0].register_load_state_dict_post_hook(lambda *args: self.batches.at_start.clear())
        if run.config.speed.reduce_once and parallel_dims.fsdp_enabled:
            reduce_once(parts[0], run)
        if self.sizes.experts:
            self.processor.sources.append(ExpertLoad(parts, optimizers, parallel_dims))
        if run.start.stem:
            tables = parts[0].stem_tables.allocate(run, self.device)
            self.processor.sources.append(stem_optimizer.attach(optimizers, parts[0].stem_tables, run))
            self.batches.plan_ahead = partial(stem.plan_step, tables)
            self.batches.at_switch.insert(0, tables.store.apply_updates)
        check_kernels(run, parts, self.device)
        return optimizers

    def _refuse_random_weights(self) -> None:
        folder = checkpoint_folder(self.run.config)
        exit_with(
            UsageError(
                f"TorchTitan skipped the initial weights, because {folder} exists, though with no checkpoint in "
                "it. Remove it, or launch with torchtitan_tst.train."
            )
        )

    def adapter(self, model_args: Any, hf_assets_path: str | None) -> Any:
        assert self.stock.state_dict_adapter is not None
        return hugging_face.adapt(self.stock.state_dict_adapter(model_args, hf_assets_path), model_args)

    def validator(self, **parts: Any) -> Validator:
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


def _reporting(build: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(build)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        try:
            return build(*args, **kwargs)
        except UsageError as error:
            exit_with(error)

    return wrapper
