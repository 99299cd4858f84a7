"""Put one rank's microbatches together from the sources."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from torchtitan_tst.data.loading.mix import Mix
from torchtitan_tst.data.loading.order import SequenceOrder, permute
from torchtitan_tst.data.loading.plan import ReadPlan
from torchtitan_tst.data.loading.skips import Skips
from torchtitan_tst.data.loading.sources import Source
from torchtitan_tst.data.loading.state import LoaderState
from torchtitan_tst.data.loading.stream import StreamState, TokenStream
from torchtitan_tst.data.shards.shard_set import ShardSet
from torchtitan_tst.data.text.encoder import Encoder


class SequenceReader:
    """Reads one rank's microbatches in order, from a step and a loader state on."""

    def __init__(
        self,
        sources: Sequence[Source],
        encoder: Encoder,
        plan: ReadPlan,
        mixes: tuple[Mix, Mix],
        skips: Skips,
        seed: int,
        shares: Sequence[range],
        step: int,
        state: LoaderState,
    ) -> None:
        """`mixes` are for before and after the switch. `shares` are this rank's microbatches in a step."""
        self._sources, self._plan = sources, plan
        self._mixes, self._skips, self._seed, self._shares = mixes, skips, seed, shares
        self._step, self._microbatch, self._state = step, 0, state
        saved = state.streams or {}
        self._streams = {
            number: TokenStream(source.content, encoder, StreamState(**saved.get(number, {})))
            for number, source in enumerate(sources)
            if not isinstance(source.content, ShardSet)
        }

    def read(self) -> tuple[torch.Tensor, LoaderState]:
        """The next microbatch of tokens, and the loader's state after it."""
        tokens = torch.from_numpy(self._next_sequences())
        streams = {number: vars(stream.state) for number, stream in self._streams.items()}
        return tokens, replace(self._state, streams=streams or None)

    def close(self) -> None:
        """Close the sources."""
        for stream in self._streams.values():
            stream.close()
        for source in self._sources:
            if isinstance(source.content, ShardSet):
                source.content.close()

    def _next_sequences(self) -> np.ndarray:
        superposition = self._plan.in_superposition(self._step + 1)
        if self._microbatch == 0:
            for _ in range(self._skips.between(self._step, self._step + 1)):
                if self._streams:  # Text can only be passed by reading it.
                    for share in self._shares:
                        self._read(share, superposition)
                self._pass_batch(superposition)
        sequences = self._read(self._shares[self._microbatch], superposition)
        self._microbatch += 1
        if self._microbatch == len(self._shares):
            self._pass_batch(superposition)
            self._step, self._microbatch = self._step + 1, 0
        return sequences

    def _pass_batch(self, superposition: bool) -> None:
        state, sequences = self._state, self._plan.sequences_per_step
        if superposition:
            self._state = replace(state, superposition_rows=state.superposition_rows + sequences)
        else:
            self._state = replace(state, next_token_rows=state.next_token_rows + sequences)

    def _read(self, share: range, superposition: bool) -> np.ndarray:
        plan, state = self._plan, self._state
        if superposition:
            mix, done, span, lookahead = self._mixes[0], state.superposition_rows, state.span, plan.lookahead
        else:
            mix, done, span, lookahead = self._mixes[1], state.next_token_rows, 1, 0
        consumed = span * (plan.seq_len + 1)
        sequences = np.empty((len(share), consumed + lookahead), np.int64)
        for slot, sequence in zip(share, sequences, strict=True):
            if len(self._sources) > 1:  # A mix is periodic, and could tie a rank to one source.
                slot = permute(slot, plan.sequences_per_step, (self._seed, "slots", done))
            number, index = mix.locate(done + slot)
            shards = self._sources[number].content
            if not isinstance(shards, ShardSet):
                self._streams[number].take(sequence, consumed)
                continue
            order = SequenceOrder(shards.tokens, plan.seq_len + 1, state.span, (self._seed, number))
            if superposition:
                start = order.superposition_start(index)
            else:
                start = order.next_token_start(index, self._mixes[0].count(number, state.superposition_rows))
            shards.read(start, sequence)
        return sequences
