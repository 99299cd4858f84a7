"""Put one rank's microbatches together from the sources."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch

from torchtitan_tst.data.loading.course import Course
from torchtitan_tst.data.loading.mix import Mix
from torchtitan_tst.data.loading.order import SequenceOrder, permute
from torchtitan_tst.data.loading.sources import Source
from torchtitan_tst.data.loading.state import LoaderState
from torchtitan_tst.data.loading.stream import StreamState, TokenStream
from torchtitan_tst.data.shards.shard_set import ShardSet
from torchtitan_tst.data.text.encoder import Encoder


@dataclass(frozen=True)
class Share:
    """The part of each global batch that one data-parallel rank reads, `batch_size` sequences at a time."""

    batch_size: int
    rank: int = 0
    ranks: int = 1

    def microbatches(self, sequences: int) -> list[range]:
        """Its places in a global batch of so many sequences."""
        starts = range(self.rank * self.batch_size, sequences, self.batch_size * self.ranks)
        return [range(start, start + self.batch_size) for start in starts]


class Place(NamedTuple):
    """Where a sequence was read: its source's number, and for shards, the offset among that source's tokens."""

    source: int
    start: int | None


class Microbatch(NamedTuple):
    """Some sequences, with where each was read. `state` and `steps_done` are as they stand after them."""

    tokens: torch.Tensor
    places: list[Place]
    state: LoaderState
    steps_done: int


class SequenceReader:
    """Reads one rank's microbatches in order, from a step and a loader state on."""

    def __init__(
        self,
        sources: Sequence[Source],
        encoder: Encoder,
        course: Course,
        share: Share,
        step: int,
        state: LoaderState,
    ) -> None:
        self._sources, self._course, self._share = sources, course, share
        self._step, self._state = step, state
        self._unread: list[range] = []  # this rank's microbatches that the step under way has left
        self._stretches = 0  # how many there were when `_mix`, `_earlier` and `_in_bags` were worked out
        saved = state.streams or {}
        self._streams = {
            number: TokenStream(source.content, encoder, StreamState(**saved.get(number, {})))
            for number, source in enumerate(sources)
            if not isinstance(source.content, ShardSet)
        }

    def read(self) -> Microbatch:
        """The next microbatch."""
        step = self._step + 1
        batch = self._course.plan.batch_sizes.at(step)
        if not self._unread:
            self._begin(step, batch)
        tokens, places = self._read(self._unread.pop(0), batch)
        if not self._unread:
            self._step, self._state = step, self._state.counting(batch)
        streams = {number: vars(stream.state) for number, stream in self._streams.items()}
        state = replace(self._state, streams=streams or None)
        return Microbatch(torch.from_numpy(tokens), places, state, self._step)

    def pass_steps(self, last: int) -> None:
        """Go on to the end of step `last`. That takes no time for shards, but text can only be passed by reading it."""
        while self._streams and self._step < last:
            self.read()
        self._step, self._state = last, self._course.after(self._state, self._step, last)

    def close(self) -> None:
        """Close the sources."""
        for stream in self._streams.values():
            stream.close()
        for source in self._sources:
            if isinstance(source.content, ShardSet):
                source.content.close()

    def _begin(self, step: int, batch: int) -> None:
        """Enter the step's stretch, and drop the batches that `data.skip_steps` names."""
        self._state = state = self._course.before(self._state, step)
        if len(state.stretches) != self._stretches:
            stretch, past = state.stretches[-1], replace(state, stretches=state.stretches[:-1])
            self._stretches, self._mix = len(state.stretches), Mix(stretch.weights)
            sources = range(len(self._sources))
            self._earlier = [past.taken(source, superposition=stretch.superposition) for source in sources]
            self._in_bags = [past.taken(source, superposition=True) for source in sources]
        self._unread = self._share.microbatches(batch)
        for _ in range(self._course.skips.between(step - 1, step)):
            for slots in self._unread if self._streams else ():
                self._read(slots, batch)
            self._state = self._state.counting(batch)

    def _read(self, slots: range, batch: int) -> tuple[np.ndarray, list[Place]]:
        plan, seed, state = self._course.plan, self._course.data.seed, self._state
        stretch = state.stretches[-1]
        if stretch.superposition:
            in_phase, span, lookahead = state.superposition_rows, state.span, plan.lookahead
        else:
            in_phase, span, lookahead = state.next_token_rows, 1, 0
        consumed = span * (plan.seq_len + 1)
        sequences, places = np.empty((len(slots), consumed + lookahead), np.int64), []
        for slot, sequence in zip(slots, sequences, strict=True):
            if len(stretch.weights) > 1:  # A mix is periodic, and could tie a rank to one source.
                slot = permute(slot, batch, (seed, "slots", in_phase))
            number, index = self._mix.locate(stretch.sequences + slot)
            shards, index, start = self._sources[number].content, self._earlier[number] + index, None
            if isinstance(shards, ShardSet):
                order = SequenceOrder(shards.tokens, plan.seq_len + 1, state.span, (seed, number))
                if stretch.superposition:
                    start = order.superposition_start(index)
                else:
                    start = order.next_token_start(index, self._in_bags[number])
                shards.read(start, sequence)
            else:
                self._streams[number].take(sequence, consumed)
            places.append(Place(number, start))
        return sequences, places
