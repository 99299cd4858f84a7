"""Open, on one rank, the sources that a survey of `data.train` has found."""

from dataclasses import dataclass

from torchtitan_tst.data.config import Data
from torchtitan_tst.data.loading.stream import FileTexts, Texts
from torchtitan_tst.data.loading.survey import Survey
from torchtitan_tst.data.shards.shard_set import ShardSet

OPEN_FILES = 256
"""Shared among the sources, to stay well under the usual limit of 1,024."""


@dataclass(frozen=True)
class Source:
    """Shards or text to train on, with a fingerprint that shows on resume whether they have changed."""

    name: str
    content: ShardSet | Texts
    fingerprint: str
    tokens: int | None
    """An epoch's size: exact for shards, and an estimate or None for text."""


def open_sources(survey: Survey, data: Data, id_limit: int, rank: int, ranks: int) -> list[Source]:
    """Touches no file. An id from `id_limit` on is refused when it is read."""
    sources = []
    for number, found in enumerate(survey.train):
        content: ShardSet | Texts
        if found.shards:
            content = ShardSet(found.shards, id_limit, max(1, OPEN_FILES // len(survey.train)))
        else:
            key = (data.seed, number)
            content = FileTexts(
                found.name, found.files, data.text_field, key, rank, ranks, data.skip_broken_records
            )
        sources.append(Source(found.name, content, found.fingerprint, found.tokens))
    return sources
