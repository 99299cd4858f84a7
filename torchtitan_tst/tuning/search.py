"""Which settings to try next. Each group of settings is tried in turn, on top of the best so far.

This file starts no trial and reads no config: it asks a `Judge`.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

Settings = dict[str, Any]

MICROBATCH, COMPILE = "training.local_batch_size", "compile.enable"
MODE, OPTION = "activation_checkpoint.mode", "activation_checkpoint.selective_ac_option"
RESHARD, REDUCE_ONCE = "parallelism.fsdp_reshard_after_forward", "speed.reduce_once"
CHUNK, PLACEMENT, CONVERTERS = "speed.head_chunk", "stem.placement", "model.converters"
KEYS = (MICROBATCH, COMPILE, MODE, OPTION, RESHARD, REDUCE_ONCE, CHUNK, PLACEMENT, CONVERTERS)

# From the least recomputation to the most.
RECOMPUTATION: list[Settings] = [
    {MODE: "none"},
    {MODE: "selective", OPTION: "op"},
    {MODE: "selective", OPTION: "2"},
    {MODE: "full"},
]
MIN_GAIN = 1.02  # a smaller one may be noise


@dataclass(frozen=True)
class Space:
    """What can vary in this run."""

    start: Settings  # the config's own value for each of `KEYS`
    sequences: int  # in a step, on each rank
    seq_len: int
    default_chunk: int
    has_fsdp: bool
    has_tables: bool  # and a GPU, without which both placements are the same
    converter: str | None  # the low precision that the user asked to try


class Judge(Protocol):
    """Knows the machine."""

    def may_fit(self, settings: Settings) -> bool:
        """Whether a launch would accept these settings, and their estimated memory is not hopeless."""

    def seconds(self, settings: Settings) -> float | None:
        """The time of a step, or None if the trial failed or left too little memory free."""


class Search:
    """`best` is None until some settings have run. It stays valid if the judge raises, as at a deadline."""

    def __init__(self, space: Space, judge: Judge, untuned_seconds: float | None) -> None:
        self.space, self.judge = space, judge
        self.best = None if untuned_seconds is None else space.start
        self._tried = [(space.start, untuned_seconds)]
        self._best_seconds = untuned_seconds or float("inf")

    def run(self) -> None:
        """Go round the groups until a whole round finds nothing faster."""
        if self.best is None:
            self._find_one_that_fits()
        groups: list[Callable[[Settings], Iterator[Settings]]] = [
            self._compilation,
            self._placement,
            self._microbatch_and_recomputation,
            self._precision,
            self._resharding,
            self._chunk,
        ]
        before = None
        while self.best != before:
            before = self.best
            for group in groups:
                base = self.best or self.space.start
                for changes in group(base):
                    self._try(base | changes)

    def _try(self, settings: Settings) -> float | None:
        for known, seconds in self._tried:
            if _in_force(known, self.space) == _in_force(settings, self.space):
                return seconds
        seconds = self.judge.seconds(settings) if self.judge.may_fit(settings) else None
        self._tried.append((settings, seconds))
        if seconds is not None and seconds * MIN_GAIN < self._best_seconds:
            self.best, self._best_seconds = settings, seconds
        return seconds

    def _find_one_that_fits(self) -> None:
        """Take the settings that need the least memory. The search then works its way up from those."""
        space = self.space
        lean = space.start | {MODE: "full", RESHARD: "default", REDUCE_ONCE: False, CHUNK: None}
        placements = [{PLACEMENT: "device"}, {PLACEMENT: "host"}] if space.has_tables else [{}]
        for placement in placements:
            sizes = (lean | placement | {MICROBATCH: size} for size in reversed(self._sizes()))
            if (smallest := next(filter(self.judge.may_fit, sizes), None)) and self._try(smallest):
                return

    def _sizes(self) -> list[int]:
        """The microbatches that keep the global batch, largest first."""
        sequences = self.space.sequences
        return [size for size in range(sequences, 0, -1) if sequences % size == 0]

    def _compilation(self, base: Settings) -> Iterator[Settings]:
        yield {COMPILE: not base[COMPILE]}

    def _placement(self, base: Settings) -> Iterator[Settings]:
        if self.space.has_tables:
            yield {PLACEMENT: "host" if base[PLACEMENT] == "device" else "device"}

    def _microbatch_and_recomputation(self, base: Settings) -> Iterator[Settings]:
        """Recomputation costs time, so each level is tried only on microbatches that the one before cannot hold."""
        held = 0
        for level in RECOMPUTATION:
            fastest, floor = float("inf"), held
            for size in (size for size in self._sizes() if size > floor):
                yield (changes := level | {MICROBATCH: size})
                if (seconds := self._try(base | changes)) is None:
                    continue
                held = max(held, size)
                if seconds * MIN_GAIN > fastest:  # halving has stopped paying
                    break
                fastest = seconds

    def _precision(self, base: Settings) -> Iterator[Settings]:
        if self.space.converter and self.space.converter not in base[CONVERTERS]:
            yield {CONVERTERS: [*base[CONVERTERS], self.space.converter]}

    def _resharding(self, base: Settings) -> Iterator[Settings]:
        if self.space.has_fsdp:
            for policy in ("never", "default"):
                yield from ({RESHARD: policy, REDUCE_ONCE: once} for once in (True, False))

    def _chunk(self, base: Settings) -> Iterator[Settings]:
        chunk = base[CHUNK] or self.space.default_chunk
        yield from ({CHUNK: size} for size in (2 * chunk, chunk // 2) if size)


def _in_force(settings: Mapping[str, Any], space: Space) -> Settings:
    """The same for any two settings that run the same way."""
    return {
        **settings,
        OPTION: settings[OPTION] if settings[MODE] == "selective" else None,
        REDUCE_ONCE: settings[REDUCE_ONCE] and settings[MICROBATCH] < space.sequences,
        CHUNK: min(settings[CHUNK] or space.default_chunk, settings[MICROBATCH] * space.seq_len),
    }
