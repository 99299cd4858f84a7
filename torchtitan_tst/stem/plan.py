"""Work out from token ids alone which rows a step touches, and which rank needs which of them.

Planning needs no weights. So it runs on a thread of its own, while the step before is still
training. Ranks tell each other their ids as one bit for each entry of the vocabulary, through collectives on the
CPU, which never make a GPU wait. The thread also queues the plan's copy to the device, on the main CUDA stream.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from torchtitan_tst.collectives import cpu_group_like
from torchtitan_tst.devices import to_device
from torchtitan_tst.stem.exchange import Layout, Transfers
from torchtitan_tst.stem.groups import Groups

# Past this share of a table's rows, a CPU updates all of them in place sooner than it picks those out.
WHOLE_FROM = 0.4


@dataclass(frozen=True)
class MicrobatchPlan:
    """What one microbatch reads. A *place* is an index into its step's rows."""

    new_rows: slice  # the places that no earlier microbatch reads
    slot_of_id: Tensor  # (vocab,): an id's index among the rows that this rank receives, or -1
    transfers: Transfers


@dataclass(frozen=True)
class StepPlan:
    """`touched` lists the ids of the step's rows: those that any rank reads in any microbatch.

    If `whole`, it lists every id in order, so that the step can work on the tables themselves and not on a copy.
    """

    touched: np.ndarray
    whole: bool
    microbatches: list[MicrobatchPlan]


class Planner:
    """Plans steps for one rank. All ranks must plan the same steps in the same order."""

    def __init__(self, layout: Layout, vocab: int, device: torch.device, *, on_cpu: bool) -> None:
        """Rows are used on `device`. `on_cpu` says that the tables are kept in host memory."""
        self.vocab, self.device, self.on_cpu = vocab, device, on_cpu
        self.shards, self.replicas = (
            cpu_group_like(group, layout.timeout) for group in (layout.shards, layout.replicas)
        )

    def plan(self, microbatches: Sequence[Tensor], clocks: np.ndarray, *, training: bool) -> StepPlan:
        """`microbatches` are this rank's ids, on the CPU. `clocks` are the steps of the rows' last updates."""
        bits = self._gather(np.stack([self._bits(ids) for ids in microbatches]))
        anywhere = np.bitwise_or.reduce(bits)
        if training and self.replicas is not None:  # replicas sum their gradients, so they need the same rows
            dist.all_reduce(torch.from_numpy(anywhere), dist.ReduceOp.BOR, self.replicas)

        used = self._flags(anywhere)
        ids = np.flatnonzero(used.any(0))
        # Once no row is idle, stay whole a little longer: each change back would have to catch every row up.
        threshold = WHOLE_FROM * (0.9 if clocks.min() == clocks.max() else 1)
        if whole := training and self.on_cpu and len(ids) > threshold * self.vocab:
            touched, first_use = np.arange(self.vocab), np.zeros(self.vocab)
        else:
            # Rows go in the order of their first use, so that a microbatch waits only for those that it reads.
            # Ties go by how long they have idled, since a CPU brings neighbouring rows up to date together.
            first_use = used[:, ids].argmax(0)
            order = np.lexsort((-clocks[ids], first_use))
            touched, first_use = ids[order], first_use[order]
        ends = np.searchsorted(first_use, np.arange(len(microbatches) + 1))
        return StepPlan(
            touched,
            whole,
            [
                self._microbatch(bits[:, number], touched, slice(*ends[number : number + 2]), training)
                for number in range(len(microbatches))
            ],
        )

    def _bits(self, ids: Tensor) -> np.ndarray:
        present = np.zeros(self.vocab, bool)
        present[ids.numpy()] = True
        return np.packbits(present)

    def _flags(self, bits: np.ndarray) -> np.ndarray:
        return np.unpackbits(bits, axis=-1, count=self.vocab).view(bool)

    def _gather(self, mine: np.ndarray) -> np.ndarray:
        """`(microbatches, bytes)` from each rank, as `(ranks, microbatches, bytes)`."""
        if self.shards is None:
            return mine[None]
        gathered = torch.empty(self.shards.size(), *mine.shape, dtype=torch.uint8)
        dist.all_gather(list(gathered), torch.from_numpy(mine), self.shards)
        return gathered.numpy()

    def _microbatch(
        self, bits: np.ndarray, touched: np.ndarray, new_rows: slice, training: bool
    ) -> MicrobatchPlan:
        reads = self._flags(bits).take(touched[: new_rows.stop], axis=1)  # (ranks, places)
        by_rank = [np.flatnonzero(of_rank) for of_rank in reads]
        mine = by_rank[0 if self.shards is None else self.shards.rank()]
        slot_of_id = np.full(self.vocab, -1)
        slot_of_id[touched[mine]] = np.arange(len(mine))

        places, read = np.concatenate(by_rank), reads.any(0)
        senders = None
        if training and self.shards is not None:
            labels = torch.from_numpy((read.cumsum() - 1)[places, None])
            senders = Groups(*map(self._upload, Groups.of(labels, int(read.sum()))))
        counts = [len(of_rank) for of_rank in by_rank]
        transfers = Transfers(counts, self._upload(places), self._upload(np.flatnonzero(read)), senders)
        return MicrobatchPlan(new_rows, self._upload(slot_of_id), transfers)

    def _upload(self, values: np.ndarray | Tensor) -> Tensor:
        return to_device(values, self.device)
