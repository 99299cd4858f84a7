"""The superposition loader: one rank's sequences of raw tokens, read ahead in the background."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

import torch

from torchtitan_tst.data.config import Data
from torchtitan_tst.data.loading.course import Course
from torchtitan_tst.data.loading.plan import ReadPlan
from torchtitan_tst.data.loading.read_ahead import ReadAhead
from torchtitan_tst.data.loading.reader import Microbatch, SequenceReader, Share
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
        self.sources, self._encoder, self._share = sources, encoder, Share(batch_size, rank, ranks)
        self._course, self._pins = Course(data, plan), survey.pins
        self._settings = self._order_settings(survey)
        self._step = step  # this and `_state` cover the batches that were handed out, not those read ahead
        self._state = self._continued(saved) if saved else LoaderState(span=plan.span)
        self._batches: ReadAhead[Microbatch] | None = None
        self._closed = False

    def __iter__(self) -> Iterator[torch.Tensor]:
        while not self._closed:
            sequences, _, self._state, self._step = self._read_ahead().take()
            yield sequences

    def has_next_step(self, seconds: float) -> bool:
        """Whether a further step's microbatches are read within `seconds`. Raises if they cannot be read."""
        return self._read_ahead().has(self._microbatches(self._step + 1), seconds)

    def follow(self, plan: ReadPlan) -> None:
        """Between two steps, change the plan for all that has not been handed out yet."""
        if self._batches:
            self._batches.close()
        self._course, self._batches = Course(self._course.data, plan), None

    def peek(self, step: int) -> list[Microbatch]:
        """This rank's microbatches of a later step. Call it instead of iterating."""
        with closing(self._reader()) as reader:
            reader.pass_steps(step - 1)
            return [reader.read() for _ in range(self._microbatches(step))]

    def counts_after(self, step: int) -> LoaderState:
        """How many sequences will have been read by the end of a later step."""
        return self._course.after(self._state, self._step, step)

    def state_dict(self) -> dict[str, Any]:
        """Covers the batches that were handed out, not those read ahead. Take it between steps."""
        state = replace(
            self._state, settings=self._settings, skips=self._course.skips.ranges, pins=self._pins
        )
        return state.flatten(self._share.rank)

    def describe(self) -> list[str]:
        """For each source, how many epochs of it the run will have read by its end."""
        lines = [f"{source.name}: {_epochs(tokens, source)}" for source, tokens in self._tokens_at_end()]
        if dropped := self._course.skips.between(self._step, max(self._step, self._course.plan.steps)):
            lines.append(f"That includes {dropped:,} batches still to be dropped for data.skip_steps")
        return lines

    def warnings(self) -> list[str]:
        """One for each source that the run will read more than once."""
        return [
            f"THE RUN REPEATS ITS DATA. Of {source.name}, it reads {_epochs(tokens, source)}."
            for source, tokens in self._tokens_at_end()
            if source.tokens is not None and tokens > source.tokens
        ]

    def close(self) -> None:
        """Stop reading ahead, and close the sources."""
        self._closed = True
        if self._batches:
            self._batches.close()

    def _reader(self) -> SequenceReader:
        return SequenceReader(self.sources, self._encoder, self._course, self._share, self._step, self._state)

    def _read_ahead(self) -> ReadAhead[Microbatch]:
        if self._batches is None:
            most = max(self._microbatches(step) for step, _ in self._course.plan.batch_sizes.changes)
            reader = self._reader()
            self._batches = ReadAhead(reader.read, reader.close, most + _EXTRA_MICROBATCHES)
        return self._batches

    def _microbatches(self, step: int) -> int:
        return len(self._share.microbatches(self._course.plan.batch_sizes.at(step)))

    def _tokens_at_end(self) -> Iterator[tuple[Source, int]]:
        plan = self._course.plan
        end = self.counts_after(plan.steps)
        for number, source in enumerate(self.sources):
            before, after = (end.taken(number, superposition=phase) for phase in (True, False))
            yield source, (before * end.span + after) * (plan.seq_len + 1)

    def _order_settings(self, survey: Survey) -> dict[str, Any]:
        data = self._course.data
        sharded = [isinstance(source.content, ShardSet) for source in self.sources]
        settings: dict[str, Any] = {
            "kind": "data.train" if data.train else "training.dataset",
            "tokenizer": self._encoder.fingerprint,
            "files" if data.train else "dataset": [source.fingerprint for source in self.sources],
        }
        if data.train:
            settings |= {"seed": data.seed, "samples": [found.sampled for found in survey.train]}
        if data.train and not all(sharded):
            settings["special_tokens"] = survey.parses_special_tokens
        if any(sharded):
            settings["seq_len"] = self._course.plan.seq_len
        if not all(sharded):
            settings["ranks"] = self._share.ranks
        return settings

    def _continued(self, saved: LoaderState) -> LoaderState:
        plan = self._course.plan
        saved.check(self._settings)
        if plan.in_superposition(self._step + 1):
            # Sequences of one width cannot be cut from what a shuffle of another width has left.
            if any(isinstance(source.content, ShardSet) for source in self.sources):
                _refuse_other_width(saved, plan)
            saved = replace(saved, span=plan.span)
        return self._course.continuing(saved, self._step)


def _refuse_other_width(saved: LoaderState, plan: ReadPlan) -> None:
    if saved.next_token_rows:
        raise UsageError(f"[superposition] is on, but the checkpoint is past the switch. {NEW_STAGE}")
    if saved.superposition_rows and saved.span != plan.span:
        raise UsageError(
            f"superposition.bag_size or sides has changed since the checkpoint: a position read "
            f"{saved.span} tokens then, and reads {plan.span} now. {NEW_STAGE}"
        )


def _epochs(tokens: int, source: Source) -> str:
    if source.tokens is None:
        return "a stream whose size is not known"
    if isinstance(source.content, ShardSet):
        epochs = tokens / source.tokens
        return f"{epochs:{',.0f' if epochs >= 1000 else '.4g'}} epochs of its {source.tokens:,} tokens"
    return f"about {tokens / source.tokens:.2g} epochs, going by a sample of its text"
