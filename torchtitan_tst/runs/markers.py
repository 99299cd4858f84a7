"""How a run's documents were marked, which decides how a text must begin and end for its model."""

from collections import Counter
from collections.abc import Sequence
from hashlib import sha256
from itertools import takewhile

import numpy as np

from torchtitan_tst.data.loading.sources import Source
from torchtitan_tst.data.shards.manifest import read_manifest
from torchtitan_tst.data.shards.shard_set import ShardSet
from torchtitan_tst.data.text.encoder import PROBE, Encoder
from torchtitan_tst.runs.description import Markers

WINDOWS, WINDOW = 16, 2**14  # the sample of another tool's shards, in tokens
FOLDERS_ASKED = 16


def encoder_markers(encoder: Encoder) -> Markers:
    """Those of text that `encoder` tokenizes."""
    start, _, end = _parts_of_probe(encoder)
    return _between(start, end)


def probe_digest(encoder: Encoder) -> str:
    """A digest of the tokens of a fixed text, without markers. Two implementations of one tokenizer share it."""
    return sha256(repr(_parts_of_probe(encoder)[1]).encode()).hexdigest()[:16]


def data_markers(
    sources: Sequence[Source], weights: Sequence[float], encoder: Encoder, bos: int | None, eos: int | None
) -> Markers:
    """Those of the largest share of a mix. Sources past the end of `weights` have no share."""
    shares: Counter[Markers] = Counter()
    for source, weight in zip(sources, weights, strict=False):
        content = source.content
        markers = _of_shards(content, bos, eos) if isinstance(content, ShardSet) else encoder_markers(encoder)
        shares[markers] += weight  # type: ignore[assignment]
    return shares.most_common(1)[0][0]


def under_document_mask(markers: Markers, separator: int | None) -> Markers:
    """What the model sees of them. TorchTitan counts a separator to the document before it, even if it is BOS."""
    visible = takewhile(lambda token: token != separator, reversed(markers.start))
    return Markers(tuple(visible)[::-1], markers.end)


def _between(start: Sequence[int], end: Sequence[int]) -> Markers:
    """Where documents only begin with a marker, the next one's ends each."""
    return Markers(tuple(start), next(iter([*end, *start]), None))


def _parts_of_probe(encoder: Encoder) -> tuple[list[int], list[int], list[int]]:
    """The markers before the probe, its own tokens, and the markers after it. An empty text is markers alone."""
    markers, probe = (tokens.tolist() for tokens in encoder.encode(["", PROBE]))
    leading = len(list(takewhile(lambda pair: pair[0] == pair[1], zip(markers, probe, strict=False))))
    return markers[:leading], probe[leading : len(probe) - len(markers) + leading], markers[leading:]


def _of_shards(shards: ShardSet, bos: int | None, eos: int | None) -> Markers:
    folders = list(dict.fromkeys(shard.path.parent for shard in shards.shards))
    manifests = [read_manifest(folder) for folder in folders[:: 1 + len(folders) // FOLDERS_ASKED]]
    if all(manifests) and (ours := manifests[0]):  # all have the run's tokenizer, and so the same markers
        return _between(ours.tokenizer["prefix"], ours.tokenizer["suffix"])

    # The first window begins a document and the last ends one, so even documents longer than all show their markers.
    sample = np.empty((WINDOWS, min(WINDOW, -(-shards.tokens // WINDOWS))), np.int64)
    for number, window in enumerate(sample):
        shards.read((shards.tokens - len(window)) * number // (WINDOWS - 1), window)
    starts, ends = (0 if token is None else int((sample == token).sum()) for token in (bos, eos))
    # A few of either are only text that spells the marker.
    return _between(
        [bos] if bos is not None and 2 * starts > ends else [],
        [eos] if eos is not None and 2 * ends > starts else [],
    )
