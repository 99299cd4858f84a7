"""Tokenize text on the fly, for one rank, so that reading can continue exactly from any token."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from dataclasses import field as dataclass_field
from itertools import count, islice
from typing import Any, Protocol

import numpy as np

from torchtitan_tst.data.loading.order import Key, permute
from torchtitan_tst.data.text.background import map_ahead
from torchtitan_tst.data.text.documents import BrokenRecord, BrokenRecords, batched, read_documents
from torchtitan_tst.data.text.encoder import Encoder
from torchtitan_tst.data.text.text_file import TextFile
from torchtitan_tst.errors import UsageError

CHUNK = 2**20
"""Characters that are tokenized, and shuffled, together. Changing it needs a new loader state version."""

Chunk = tuple[list[str], Any]
"""Documents, and the position that follows them."""


class Texts(Protocol):
    """An endless series of documents."""

    def chunks(self, position: Any) -> Iterator[Chunk]:
        """Continue from a position that an earlier chunk gave, or from the start for None."""


@dataclass(frozen=True)
class StreamState:
    """A place in a `TokenStream`: where reading of the texts continues, and how many tokens to skip from there."""

    position: Any = None
    offset: int = 0
    """The tokens already consumed after that position."""
    carried: Sequence[int] = ()
    """Tokens that come before the position: the buffer of a stock TorchTitan checkpoint."""


class TokenStream:
    """One rank's texts as a run of tokens, tokenized ahead in the background. `state` is where to resume."""

    def __init__(self, texts: Texts, encoder: Encoder, state: StreamState) -> None:
        def encode(chunk: Chunk) -> tuple[np.ndarray, Any]:
            return np.concatenate(encoder.encode(chunk[0])), chunk[1]

        self.state = state
        self._chunks = map_ahead(encode, texts.chunks(state.position))
        self._held: deque[tuple[np.ndarray, Any]] = deque()
        if state.carried:
            self._held.append((np.array(state.carried), state.position))

    def take(self, out: np.ndarray, consume: int) -> None:
        """Fill `out: (tokens,)` with the next tokens, and move past the first `consume` of them."""
        skip = self.state.offset
        for number in count():
            if not len(out):
                break
            if number == len(self._held):
                self._held.append(next(self._chunks))
            tokens = self._held[number][0]
            part = tokens[skip : skip + len(out)]
            out[: len(part)] = part
            out, skip = out[len(part) :], max(0, skip - len(tokens))
        position, offset, carried = self.state.position, self.state.offset + consume, self.state.carried
        while self._held and offset >= len(self._held[0][0]):
            tokens, position = self._held.popleft()
            offset, carried = offset - len(tokens), ()
        self.state = StreamState(position, offset, carried)

    def close(self) -> None:
        """Stop tokenizing ahead."""
        self._chunks.close()


@dataclass(frozen=True)
class FileTexts:
    """One rank's share of some text files. Each epoch shuffles the files, and the documents of each chunk."""

    name: str
    files: Sequence[TextFile]
    field: str
    key: Key
    rank: int
    ranks: int
    skip_broken: bool = False
    broken: BrokenRecords = dataclass_field(default_factory=BrokenRecords)

    def chunks(self, position: tuple[int, int, int] | None) -> Iterator[Chunk]:
        """A position is an epoch, a file's place in it, and the number of that file's records done."""
        first_epoch, *start = position or (0, 0, 0)
        for epoch in count(first_epoch):
            empty = start == [0, 0]
            for batch in batched(self._epoch(epoch, *start), lambda item: len(item[0]), CHUNK):
                after = (epoch, *batch[-1][1:])
                order = (permute(i, len(batch), (*self.key, *after)) for i in range(len(batch)))
                yield [batch[i][0] for i in order], after
                empty = False
            if empty:
                raise UsageError(
                    f"{self.name} has no text for rank {self.rank} of {self.ranks}. Give it more documents, "
                    "or run `tst tokenize` on it: shards are split by tokens."
                )
            start = [0, 0]

    def _epoch(self, epoch: int, first_file: int, done: int) -> Iterator[tuple[str, int, int]]:
        # Ranks split the files as far as that is even; those that share a file split its documents.
        # A rank keeps its share in every epoch, since ranks do not finish an epoch together.
        groups = max(n for n in range(1, self.ranks + 1) if n == 1 or self._can_split(n))
        files = self.files[self.rank % groups :: groups]
        sharers, turn = self.ranks // groups, self.rank // groups
        for place in range(first_file, len(files)):
            number = permute(place, len(files), (*self.key, epoch))
            texts = read_documents(files[number], self.field, skip_broken=self.skip_broken)
            for record, text in islice(enumerate(texts), done, None):
                if (number + record) % sharers != turn:
                    continue
                if text:
                    yield text, place, record + 1
                elif isinstance(text, BrokenRecord):
                    self.broken.add(text)
            done = 0

    def _can_split(self, groups: int) -> bool:
        """Whether the files fall into so many groups of nearly equal size."""
        if self.ranks % groups or len(self.files) < groups:
            return False
        sizes = [sum(file.local_size or 1 for file in self.files[group::groups]) for group in range(groups)]
        return max(sizes) <= 1.1 * min(sizes)
