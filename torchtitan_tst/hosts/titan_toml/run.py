"""One run's plan: everything that follows from its config and checkpoint, before any weights exist."""

import time
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torchtitan.components.lr_scheduler import build_lr_schedulers
from torchtitan.components.tokenizer import BaseTokenizer, build_hf_tokenizer
from torchtitan.config import TORCH_DTYPE_MAP
from torchtitan.distributed import ParallelDims
from torchtitan.protocols.train_spec import TrainSpec

from torchtitan_tst.data import downloads
from torchtitan_tst.data.loading.plan import ReadPlan
from torchtitan_tst.data.loading.survey import Survey
from torchtitan_tst.data.text.tokenizer_folder import resolve_tokenizer
from torchtitan_tst.errors import UsageError
from torchtitan_tst.hosts.titan_toml import checks
from torchtitan_tst.hosts.titan_toml.config import Config, flat_settings, run_folder, settle
from torchtitan_tst.hosts.titan_toml.model.flavors import model_args_for
from torchtitan_tst.hosts.titan_toml.model.pretrained import model_folder
from torchtitan_tst.readable import show_count
from torchtitan_tst.runs.checkpoint import SavedState
from torchtitan_tst.runs.description import Description
from torchtitan_tst.runs.folder import RunFolder
from torchtitan_tst.runs.identity import refuse_other_initial_weights, refuse_plain_changes
from torchtitan_tst.runs.learning_rate import last_flat_step, lr_phases
from torchtitan_tst.runs.length import batch_sizes, tokens_read
from torchtitan_tst.runs.origin import Origin, find_origin
from torchtitan_tst.runs.record import Record, continued, unseen_settings
from torchtitan_tst.stem.formula import with_bigrams
from torchtitan_tst.superposition.schedule import Schedule
from torchtitan_tst.timeline import Timeline


@dataclass
class Run:
    """A checked config, with its layout, model arguments, and the checkpoint and step that it starts from."""

    config: Config
    dims: ParallelDims
    model_args: Any
    spec: TrainSpec
    batch_sizes: Timeline[int]  # global ones. Those of past steps are as they were taken
    lr_phases: dict[str, int] | None  # None if the train spec has a schedule of its own
    origin: Origin | None
    start: Record
    started_at: float | None = None
    step: int = 0  # the one in training
    survey: Survey = field(init=False)  # once the data has been opened

    @classmethod
    def plan(cls, config: Config, spec: TrainSpec, world_size: int) -> "Run":
        """Raises `UsageError` for whatever is wrong with the config. Needs no process group."""
        settle(config)
        checks.check_settings(config)
        dims = checks.parallel_dims(config, world_size)
        training, ranks = config.training, dims.dp_replicate * dims.dp_shard
        sizes = batch_sizes(_first_batch_size(config, dims), training.global_batch_size_from)
        args = model_args_for(config, spec.model_args)
        checks.check_model(config, args)
        checks.check_layout(config, spec, args, dims)

        start = Record(
            schedule=config.superposition.schedule(config.training.steps),
            stem=config.stem.method(args.n_layers),
            model=unseen_settings(args),
        )
        has_stock_schedule = spec.build_lr_schedulers_fn is build_lr_schedulers
        phases = lr_phases(config.lr_scheduler, config.training.steps) if has_stock_schedule else None
        origin = find_origin(
            run_folder(config), config.checkpoint, phases, sizes if training.tokens else None
        )
        if origin and not origin.weights_only:
            settings = flat_settings(config)
            start = continued(origin, start, settings, phases)
            if origin.description:
                sizes = origin.description.batch_sizes.followed_by(sizes, start.step)
                restarts_data = "dataloader" in origin.not_loaded
                refuse_plain_changes(
                    origin.saved.path, origin.description, settings, restarts_data=restarts_data
                )
                if not origin.foreign:
                    refuse_other_initial_weights(origin.saved.path, origin.description, settings)
            if "train_state" in config.checkpoint.exclude_from_loading:
                raise UsageError(
                    "checkpoint.exclude_from_loading cannot hold train_state, since the step decides the phase. "
                    "To count from 0 again, set checkpoint.initial_load_model_only = true."
                )
        run = cls(config, dims, args, spec, sizes, phases, origin, start)
        checks.check_batch_sizes(config, ranks, run.batch_sizes_ahead)
        return run

    @classmethod
    def as_described(cls, config: Config, spec: TrainSpec, description: Description) -> "Run":
        """A run that has been launched with this config, seen from its first step. It is for reading, not training."""
        dims, start = (
            checks.parallel_dims(config, description.values["ranks"]),
            Schedule(**description.values["schedule"]),
        )
        args, phases = model_args_for(config, spec.model_args), description.values["lr_phases"]
        return cls(config, dims, args, spec, description.batch_sizes, phases, None, Record(schedule=start))

    @cached_property
    def tokenizer(self) -> BaseTokenizer | None:
        """The run's tokenizer, built on first use. None if the train spec has none."""
        return _tokenizer(self.config, self.spec, self.model_args.vocab_size)

    @property
    def schedule(self) -> Schedule:
        """The superposition schedule in force, which for a resumed run may come from its checkpoint."""
        return self.start.schedule

    @property
    def folder(self) -> RunFolder:
        """The run's dump folder, with its checkpoints."""
        return run_folder(self.config)

    @property
    def configured_batch_size(self) -> int:
        """`training.global_batch_size`, or what leaving it unset comes to."""
        return _first_batch_size(self.config, self.dims)

    @property
    def batch_sizes_ahead(self) -> list[int]:
        """The global batch sizes that this launch will use."""
        last = max(self.config.training.steps, self.start.step + 1)
        return [size for _, size in self.batch_sizes.spans(self.start.step, last)]

    @property
    def most_positions(self) -> int:
        """The positions in this launch's largest step, over all ranks. The count is the same in both phases."""
        return max(self.batch_sizes_ahead) * self.config.training.seq_len

    @property
    def most_microbatches(self) -> int:
        """In this launch's largest step, on each rank."""
        return max(self.batch_sizes_ahead) // self._sequences_at_once

    def microbatches(self, step: int) -> int:
        """In this step, on each rank."""
        return self.batch_sizes.at(step) // self._sequences_at_once

    @property
    def _sequences_at_once(self) -> int:
        return self.config.training.local_batch_size * self.dims.dp_replicate * self.dims.dp_shard

    @property
    def compute_dtype(self) -> torch.dtype:
        """TorchTitan has no mixed precision under tensor or pipeline parallelism without FSDP."""
        training, dims = self.config.training, self.dims
        mixed = dims.fsdp_enabled or not (dims.tp_enabled or dims.pp_enabled)
        return TORCH_DTYPE_MAP[training.mixed_precision_param if mixed else training.dtype]

    @property
    def separator(self) -> int | None:
        """The token that ends a document. TorchTitan knows it only as BOS where the two are the same."""
        eos = getattr(self.tokenizer, "eos_id", None)
        return getattr(self.tokenizer, "bos_id", None) if eos is None else eos

    @property
    def bigram_rows(self) -> int:
        """In each of STEM's tables."""
        return (self.start.stem or {}).get("bigram_rows", 0)

    @property
    def table_rows(self) -> int:
        """In each of STEM's tables: the vocabulary's, then the bigrams'."""
        return self.model_args.vocab_size + self.bigram_rows

    @property
    def bigram_markers(self) -> list[int]:
        """The separator and BOS, since data may have either. Without them, an id that no token has."""
        found = dict.fromkeys([self.separator, getattr(self.tokenizer, "bos_id", None)])
        return [token for token in found if token is not None] or [self.model_args.vocab_size]

    def table_inputs(self, ids: Tensor) -> dict[str, Tensor]:
        """The model's extra input for tables with bigram rows, from whole sequences of tokens or bags."""
        if not self.bigram_rows:
            return {}
        bags, vocab = torch.atleast_3d(ids), self.model_args.vocab_size
        return {"table_ids": with_bigrams(bags, vocab, self.bigram_rows, self.bigram_markers)}

    @property
    def read_plan(self) -> ReadPlan:
        """What the loader must read for this run's batch size, sequence length and schedule."""
        schedule, training = self.schedule, self.config.training
        return ReadPlan(
            seq_len=training.seq_len,
            sequences_per_step=self.batch_sizes.at(1),
            batch_changes=self.batch_sizes.changes[1:],
            decay_step=last_flat_step(lr_phases(self.config.lr_scheduler, training.steps)) + 1,
            steps=training.steps,
            switch_step=schedule.switch_step,
            span=schedule.input_bag,
            lookahead=schedule.bag_size - 1 if schedule.sides == "output" else 0,
        )

    def describe_schedule(self) -> str:
        """One sentence for the user on which steps use superposition, and with what settings."""
        schedule, steps = self.schedule, self.config.training.steps
        if not schedule.switch_step:
            return f"Next-token training for all {steps:,} steps."
        return (
            f"Superposition for steps 1 to {schedule.switch_step:,} of {steps:,}: bags of {schedule.bag_size}, "
            f"sides {schedule.sides}, weighting {schedule.weighting}."
        )

    def describe_length(self) -> str:
        """One sentence for the user on how much the whole run reads and computes."""
        end = self.after(max(self.config.training.steps, self.start.step))
        return f"The run reads {end.tokens:,} tokens, and computes on {show_count(end.positions)} positions."

    def end_superposition(self, step: int) -> dict[str, Any]:
        """Put the switch after this step, and return the settings that say so. The run keeps its steps."""
        self.start = replace(self.start, schedule=replace(self.schedule, switch_step=step))
        changes: dict[str, Any] = {"superposition.ratio": None, "superposition.steps": step}
        if self.config.training.tokens is not None:
            changes["training.tokens"] = self.after(self.config.training.steps).tokens
        return changes

    def restores(self, part: str) -> SavedState | None:
        """The checkpoint that gives this part of the state, such as "optimizer", if any does."""
        if not self.origin or self.origin.weights_only or part in self.origin.not_loaded:
            return None
        return self.origin.saved

    def after(self, step: int) -> Record:
        """The run's record after this step: the tokens read, the positions computed on, and the seconds so far."""
        start, seq_len = self.start, self.config.training.seq_len
        return replace(
            start,
            step=step,
            tokens=start.tokens + tokens_read(self.batch_sizes, self.schedule, seq_len, start.step, step),
            positions=start.positions + seq_len * self.batch_sizes.total(start.step, step),
            seconds=start.seconds + (time.perf_counter() - self.started_at if self.started_at else 0),
        )


def fetch_from_hub(config: Config, spec: TrainSpec) -> dict[Any, Any]:
    """Download the model and tokenizer that a config names, and return `downloads.fetched`.

    An error is left for `Run.plan` to raise, which knows whether the setting is used at all.
    """
    model = config.model
    with suppress(UsageError):
        if model.from_hf:
            model_folder(model.from_hf)
        if spec.build_tokenizer_fn is build_hf_tokenizer:
            resolve_tokenizer(model.hf_assets_path)
    return downloads.fetched


def _first_batch_size(config: Config, dims: ParallelDims) -> int:
    """Left unset, it gives each rank one microbatch."""
    training = config.training
    unset = training.global_batch_size < 0
    return (
        training.local_batch_size * dims.dp_replicate * dims.dp_shard if unset else training.global_batch_size
    )


def _tokenizer(config: Config, spec: TrainSpec, vocab_size: int) -> BaseTokenizer | None:
    if spec.build_tokenizer_fn is None:
        return None
    model = config.model
    try:
        if spec.build_tokenizer_fn is build_hf_tokenizer:
            model.hf_assets_path = str(resolve_tokenizer(model.hf_assets_path))
        tokenizer = spec.build_tokenizer_fn(config)
    except (UsageError, OSError) as error:
        raise UsageError(f"model.hf_assets_path must name a tokenizer. {error}") from error
    if tokenizer.get_vocab_size() > vocab_size:
        raise UsageError(
            f"The tokenizer in {model.hf_assets_path} has {tokenizer.get_vocab_size():,} tokens, more than the "
            f"model's vocabulary of {vocab_size:,}. Raise model.vocab_size, or change model.hf_assets_path."
        )
    return tokenizer
