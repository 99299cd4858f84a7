"""Draw each step's sampled softmax on a thread, while the step before it trains."""

from concurrent.futures import Future
from datetime import timedelta
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from torchtitan_tst.collectives import cpu_group_like
from torchtitan_tst.devices import worker_thread
from torchtitan_tst.hosts.titan_toml.run import Run
from torchtitan_tst.superposition.loss_config import last_sampled_step
from torchtitan_tst.superposition.sampling import Sample, draw_sample

FLOPS_PER_WEIGHT = 6  # for one position, forward and backward


class _Drawn(NamedTuple):
    samples: list[Sample]  # one for each microbatch
    skipped_flops: int  # on all ranks


class Sampler:
    """`sample` is that of the microbatch in training, or None if its step uses the whole vocabulary."""

    def __init__(self, run: Run, device: torch.device) -> None:
        self.run, self.device = run, device
        self.sample: Sample | None = None
        self._steps: dict[int, Future[_Drawn]] = {}
        self._samples: list[Sample] = []
        self._worker = worker_thread("sampler", device)
        comm, mesh = run.config.comm, run.dims.get_optional_mesh("batch")
        timeout = timedelta(seconds=max(comm.init_timeout_seconds, comm.train_timeout_seconds))
        self._readers = cpu_group_like(mesh.get_group() if mesh else None, timeout)

    def plan(self, step: int, labels: list[Tensor]) -> None:
        """Start drawing for a step's microbatches, if it is a sampled one."""
        config = self.run.config
        if step <= last_sampled_step(config.loss, config.training.steps):
            self._steps[step] = self._worker.submit(self._draw, step, labels)

    def start_step(self, step: int) -> None:
        """Wait for the step's draw, and count the work that it saves."""
        self._samples, skipped = self._steps.pop(step).result() if step in self._steps else ([], 0)
        self.run.skipped_flops += skipped

    def use(self, microbatch: int) -> None:
        """Choose the sample that the loss gets."""
        self.sample = self._samples[microbatch] if self._samples else None

    def _draw(self, step: int, labels: list[Tensor]) -> _Drawn:
        config, args = self.run.config, self.run.model_args
        seed = [config.debug.seed or 0, config.data.seed, step]
        samples, skipped_logits = [], torch.zeros((), dtype=torch.int64)
        for targets in map(torch.atleast_3d, labels):
            samples.append(
                draw_sample(targets, args.vocab_size, config.loss.sampled_tokens, seed, self.device)
            )
            sizes = samples[-1].sizes()
            skipped_logits += (args.vocab_size - sizes).sum() * (targets.shape[:2].numel() // len(sizes))
        if self._readers is not None:
            dist.all_reduce(skipped_logits, group=self._readers)
        return _Drawn(samples, FLOPS_PER_WEIGHT * args.dim * int(skipped_logits))
