"""The superposition loader: one rank's sequences of raw tokens, read ahead in the background."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch

from torchtitan_tst.data.config import Data
from torchtitan_tst.data.loading.mix import Mix
from torchtitan_tst.data.loading.plan import ReadPlan
from torchtitan_tst.data.loading.read_ahead import ReadAhead
from torchtitan_tst.data.loading.reader import SequenceReader
from torchtitan_tst.data.loading.skips import Skips
from torchtitan_tst.data.loading.sources import Source
from torchtitan_tst.data.loading.state import NEW_STAGE, LoaderState
from torchtitan_tst.data.loading.survey import Survey
from torchtitan_tst.data.shards.shard_set import ShardSet
from torchtitan_tst.data.text.encoder import Encoder
from torchtitan_tst.errors import UsageError

_EXTRA_MICROBATCHES = 8  # read ahead, beyond a whole step's


class SequenceLoader:
    """Yields int64 microbatches, without end: `(batch_size, span * (seq_len + 1) + lookahead)` up to the
    switch and `(batch_size, seq_len + 1)` after it. `step` is the number of steps already done.
    """

    def __init__(
        self,
        sources: Sequence[Source],
        survey: Survey,
        data: Data,
        encoder: Encoder,
        plan: ReadPlan,
        *,
        batch_size: int,
        rank: int = 0,
        ranks: int = 1,
        step: int = 0,
        saved: LoaderState | None = None,
    ) -> None:
        if plan.sequences_per_step % (batch_size * ranks):
            raise UsageError(
                f"training.global_batch_size ({plan.sequences_per_step}) must be a multiple of "
                f"training.local_batch_size ({batch_size}) times the data-parallel ranks ({ranks})."
            )
        self._sources, self._plan, self._rank, self._first_step = sources, plan, rank, step
        self._mixes = Mix(data.superposition_weights or data.weights or [1]), Mix(data.weights or [1])
        self._skips = Skips(data.skip_steps)
        self._settings = self._order_settings(survey, data, encoder, ranks)
        self._pins = survey.pins
        self._first = self._continued(saved) if saved else LoaderState(span=plan.span)
        starts = range(rank * batch_size, plan.sequences_per_step, batch_size * ranks)
        shares = [range(start, start + batch_size) for start in starts]
        self._reader = SequenceReader(
            sources, encoder, plan, self._mixes, self._skips, data.seed, shares, step, self._first
        )
        self._microbatches = len(shares)
        self._batches: ReadAhead[tuple[torch.Tensor, LoaderState]] | None = None
        self._consumed = self._first
        self._closed = False

    def __iter__(self) -> Iterator[torch.Tensor]:
        while not self._closed:
            sequences, self._consumed = self._read_ahead().take()
            yield sequences

    def has_next_step(self, seconds: float) -> bool:
        """Whether a further step's microbatches are read within `seconds`. Raises if they cannot be read."""
        return self._read_ahead().has(self._microbatches, seconds)

    def state_dict(self) -> dict[str, Any]:
        """Covers the batches that were handed out, not those read ahead. Take it between steps."""
        state = self._consumed
        # A phase's weights are free to change until it begins.
        unused = {
            "weights": not state.next_token_rows,
            "superposition_weights": not state.superposition_rows,
        }
        settings = {name: value for name, value in self._settings.items() if not unused.get(name)}
        return replace(state, settings=settings, skips=self._skips.ranges, pins=self._pins).flatten(
            self._rank
        )

    def describe(self) -> list[str]:
        """How many tokens the run will have read by its end, and how many epochs of each source that is."""
        before, after, end = self._sequences_at_end()
        span, width = self._first.span, self._plan.seq_len + 1
        lines = [f"The run reads {(before * span + after) * width:,} tokens by step {end:,}"]
        if before:
            lines[0] += f": {before * span * width:,} in superposition and {after * width:,} after it"
        for source, tokens in self._tokens_at_end():
            lines.append(f"  {source.name}: {tokens:,} tokens, {_epochs(tokens, source)}")
        if dropped := self._skips.between(self._first_step, end):
            lines.append(f"  That includes {dropped:,} batches still to be dropped for data.skip_steps")
        return lines

    def warnings(self) -> list[str]:
        """One for each source that the run will read more than once."""
        return [
            f"THE RUN REPEATS ITS DATA: it reads {tokens:,} tokens of {source.name}, {_epochs(tokens, source)}."
            for source, tokens in self._tokens_at_end()
            if source.tokens is not None and tokens > source.tokens
        ]

    def close(self) -> None:
        """Stop reading ahead, and close the sources."""
        self._closed = True
        if self._batches:
            self._batches.close()

    def _read_ahead(self) -> ReadAhead[tuple[torch.Tensor, LoaderState]]:
        self._batches = self._batches or ReadAhead(
            self._reader.read, self._reader.close, self._microbatches + _EXTRA_MICROBATCHES
        )
        return self._batches

    def _sequences_at_end(self) -> tuple[int, int, int]:
        """The sequences read before and after the switch by the run's last step, and that step."""
        plan, first, done = self._plan, self._first, self._first_step
        end = max(done, plan.steps)
        switch = min(max(done, plan.switch_step), end)
        before = first.superposition_rows + self._batches_between(done, switch) * plan.sequences_per_step
        after = first.next_token_rows + self._batches_between(switch, end) * plan.sequences_per_step
        return before, after, end

    def _tokens_at_end(self) -> Iterator[tuple[Source, int]]:
        before, after, _ = self._sequences_at_end()
        for number, source in enumerate(self._sources):
            sequences = self._mixes[0].count(number, before) * self._first.span + self._mixes[1].count(
                number, after
            )
            yield source, sequences * (self._plan.seq_len + 1)

    def _batches_between(self, done: int, step: int) -> int:
        return step - done + self._skips.between(done, step)

    def _order_settings(self, survey: Survey, data: Data, encoder: Encoder, ranks: int) -> dict[str, Any]:
        sharded = [isinstance(source.content, ShardSet) for source in self._sources]
        settings: dict[str, Any] = {
            "kind": "data.train" if data.train else "training.dataset",
            "tokenizer": encoder.fingerprint,
            "files" if data.train else "dataset": [source.fingerprint for source in self._sources],
            "weights": self._mixes[1].weights,
            "superposition_weights": self._mixes[0].weights,
        }
        if data.train:
            settings |= {"seed": data.seed, "samples": [found.sampled for found in survey.train]}
        if data.train and not all(sharded):
            settings["special_tokens"] = survey.parses_special_tokens
        if any(sharded):
            settings["seq_len"] = self._plan.seq_len
        if not all(sharded):
            settings["ranks"] = ranks
        return settings

    def _continued(self, saved: LoaderState) -> LoaderState:
        saved.check(self._settings)
        self._skips.check_resume(self._first_step, saved.skips)
        if not self._plan.in_superposition(self._first_step + 1):
            return saved
        # Sequences of one width cannot be cut from what a shuffle of another width has left.
        if any(isinstance(source.content, ShardSet) for source in self._sources):
            if saved.next_token_rows:
                raise UsageError(f"[superposition] is on, but the checkpoint is past the switch. {NEW_STAGE}")
            if saved.superposition_rows and saved.span != self._plan.span:
                raise UsageError(
                    f"superposition.bag_size or sides has changed since the checkpoint: a position read "
                    f"{saved.span} tokens then, and reads {self._plan.span} now. {NEW_STAGE}"
                )
        return replace(saved, span=self._plan.span)


def _epochs(tokens: int, source: Source) -> str:
    if source.tokens is None:
        return "of a stream whose size is not known"
    if isinstance(source.content, ShardSet):
        return f"{tokens / source.tokens:.4g} epochs of its {source.tokens:,}"
    return f"about {tokens / source.tokens:.2g} epochs, going by a sample of its text"
