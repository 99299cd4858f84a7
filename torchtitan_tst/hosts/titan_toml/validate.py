"""Next-token loss on the same held-out tokens, in either phase and on any layout."""

import math
from collections.abc import Iterable
from contextlib import AbstractContextManager
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torchtitan.components.validate import BaseValidator
from torchtitan.distributed import ParallelDims
from torchtitan.distributed.context_parallel import prepare_context_parallel_input
from torchtitan.distributed.utils import dist_sum
from torchtitan.tools import utils
from torchtitan.tools.logging import logger

from torchtitan_tst.data.loading.validation import TooFewTokens, ValidationSequences, short_names
from torchtitan_tst.hosts.titan_toml.data.sequences import validation_sequences
from torchtitan_tst.hosts.titan_toml.fixes.experts import forget_expert_load
from torchtitan_tst.hosts.titan_toml.metrics import Metrics, validates
from torchtitan_tst.hosts.titan_toml.model.convert import reshard
from torchtitan_tst.hosts.titan_toml.run import Run
from torchtitan_tst.superposition.loss import IGNORE_INDEX

WHOLE = ""  # the suffix of the metrics of all the held-out data together


class HeldOut(NamedTuple):
    """One rank's share of some held-out sequences, and the size of their targets as UTF-8, or 0 if unknown."""

    sequences: ValidationSequences
    text_bytes: int


def open_held_out(run: Run, *, dp_rank: int, dp_world_size: int) -> dict[str, HeldOut]:
    """The whole and, if it has several, each entry of `data.validation`, by the suffix of its metrics' names."""
    entries, held_out = run.survey.validation_entries, {}
    names = [f"/{name}" for name in short_names([entry.name for entry in entries])]
    where: dict[str, Any] = {"dp_rank": dp_rank, "dp_world_size": dp_world_size}
    for suffix, entry in [(WHOLE, None), *zip(names, entries, strict=True)]:
        try:
            sequences = validation_sequences(
                run.config,
                run.tokenizer,
                run.survey,
                vocab_size=run.model_args.vocab_size,
                entry=entry,
                **where,
            )
        except TooFewTokens:
            if entry is None:
                raise
            logger.warning(
                f"{entry.name} does not fill one validation sequence, so it gets no loss of its own."
            )
            continue
        sequences.keep_locally()
        # Without that check, the tokenizer may not be the one that made the tokens.
        decode = run.tokenizer.decode if run.tokenizer and run.config.data.check_tokenizer else None
        held_out[suffix] = HeldOut(sequences, sequences.text_bytes(decode) if decode else 0)
    return held_out


class Validator(BaseValidator):
    """Measures the mean next-token loss of the held-out tokens, and logs it."""

    def __init__(
        self,
        run: Run,
        held_out: dict[str, HeldOut],
        *,
        parallel_dims: ParallelDims,
        loss_fn: Any,
        maybe_enable_amp: AbstractContextManager[None],
        metrics_processor: Metrics,
        pp_schedule: Any,
        pp_has_first_stage: bool | None,
        pp_has_last_stage: bool | None,
        **unused: Any,
    ) -> None:
        super().__init__(run.config)
        self.run, self.held_out, self.dims, self.metrics = run, held_out, parallel_dims, metrics_processor
        self.loss_fn, self.amp, self.pipeline = loss_fn, maybe_enable_amp, pp_schedule
        self.has_first_stage, self.has_last_stage = pp_has_first_stage, pp_has_last_stage
        self.validated_step = 0

    def should_validate(self, step: int) -> bool:
        """Whether validation is due at this step and has not yet run."""
        return step != self.validated_step and validates(self.run, step)

    def validate(self, model_parts: list[nn.Module], step: int) -> None:
        """Compute and log the held-out loss. Every rank must call this."""
        self.validated_step = step
        values = {}
        for suffix, held_out in self.held_out.items():
            nats, tokens = self._total_loss(model_parts, held_out.sequences)
            values[f"loss{suffix}"] = nats / tokens
            # Each context-parallel rank has counted the bytes of its whole sequences.
            if text_bytes := self._sum(torch.tensor(held_out.text_bytes / self.dims.cp, dtype=torch.float64)):
                values[f"bits_per_byte{suffix}"] = nats / math.log(2) / text_bytes
        self.metrics.log_validation(values.pop("loss"), step, values)

    def try_out(self, model_parts: list[nn.Module]) -> None:
        """Run one batch, so that a lack of memory or a failed compile shows before there is work to lose."""
        self._total_loss(model_parts, islice(self.held_out[WHOLE].sequences, 1))

    @torch.no_grad()
    def _total_loss(self, model_parts: list[nn.Module], batches: Iterable[Tensor]) -> tuple[float, float]:
        """The summed loss and the number of targets, over all ranks."""
        device = torch.device(utils.device_type)
        total, count = torch.zeros(2, dtype=torch.float64, device=device)
        for model in model_parts:
            model.eval()
        for sequences in batches:
            # A rank that has run out of sequences gets masked ones, so that all take part in every collective.
            inputs, labels = (
                sequences[:, :-1].clamp(min=0).to(device),
                sequences[:, 1:, None].contiguous().to(device),
            )
            kwargs: dict[str, Any] = self.run.table_inputs(inputs)
            if getattr(self.run.model_args, "attn_type", "sdpa") in ("flex", "varlen"):
                first_part: Any = model_parts[0]
                kwargs["attention_masks"] = first_part.get_attention_masks(inputs, self.run.tokenizer)
            if self.dims.cp_enabled:
                balancer = self.job_config.parallelism.context_parallel_load_balancer
                mesh = self.dims.get_mesh("cp")
                inputs, labels, kwargs = prepare_context_parallel_input(
                    inputs, labels, kwargs, mesh, device, balancer
                )
            total += self._summed_loss(model_parts[0], inputs, labels, kwargs)
            count += (labels != IGNORE_INDEX).sum()
        for model in model_parts:
            model.train()
            reshard(model)
            forget_expert_load(model)
        return self._sum(total), self._sum(count)

    def _sum(self, value: Tensor) -> float:
        return dist_sum(value.to(utils.device_type), self.dims.get_optional_mesh("loss"))

    def _summed_loss(self, model: nn.Module, inputs: Tensor, labels: Tensor, kwargs: dict[str, Any]) -> Any:
        if self.pipeline is None:
            with self.amp:
                return self.loss_fn(model(inputs, **kwargs), labels)
        losses: list[Tensor] = []
        last = {"target": labels, "losses": losses} if self.has_last_stage else {}
        self.pipeline.eval(
            *([inputs] if self.has_first_stage else []), **kwargs, **last, return_outputs=False
        )
        return sum(loss.to(inputs.device) for loss in losses)
