"""Next-token loss on the same held-out tokens, in either phase and on any layout."""

from collections.abc import Iterable
from contextlib import AbstractContextManager
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn
from torchtitan.components.validate import BaseValidator
from torchtitan.distributed import ParallelDims
from torchtitan.distributed.context_parallel import prepare_context_parallel_input
from torchtitan.distributed.utils import dist_sum
from torchtitan.tools import utils

from torchtitan_tst.hosts.titan_toml.fixes.experts import forget_expert_load
from torchtitan_tst.hosts.titan_toml.metrics import Metrics, validates
from torchtitan_tst.hosts.titan_toml.model.convert import reshard
from torchtitan_tst.hosts.titan_toml.run import Run
from torchtitan_tst.superposition.loss import IGNORE_INDEX


class Validator(BaseValidator):
    """Measures the mean next-token loss of the held-out tokens, and logs it."""

    def __init__(
        self,
        run: Run,
        sequences: Any,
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
        self.run, self.sequences, self.dims, self.metrics = run, sequences, parallel_dims, metrics_processor
        self.loss_fn, self.amp, self.pipeline = loss_fn, maybe_enable_amp, pp_schedule
        self.has_first_stage, self.has_last_stage = pp_has_first_stage, pp_has_last_stage
        self.validated_step = 0

    def should_validate(self, step: int) -> bool:
        """Whether validation is due at this step and has not yet run."""
        return step != self.validated_step and validates(self.run, step)

    def validate(self, model_parts: list[nn.Module], step: int) -> None:
        """Compute and log the held-out loss. Every rank must call this."""
        self.validated_step = step
        self.metrics.log_validation(self._mean_loss(model_parts, self.sequences), step)

    def try_out(self, model_parts: list[nn.Module]) -> None:
        """Run one batch, so that a lack of memory or a failed compile shows before there is work to lose."""
        self._mean_loss(model_parts, islice(self.sequences, 1))

    @torch.no_grad()
    def _mean_loss(self, model_parts: list[nn.Module], batches: Iterable[Tensor]) -> float:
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
        mesh = self.dims.get_optional_mesh("loss")
        return dist_sum(total, mesh) / dist_sum(count, mesh)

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
