"""Measure STEM's tables: the angles between rows, a token's neighbours, and how many rows a context reads."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import normalize

from torchtitan_tst.errors import UsageError
from torchtitan_tst.hub.edit import spellings
from torchtitan_tst.hub.loaded import Loaded

SAMPLED_ROWS = 1024  # half a million pairs
BLOCK = 2048
BANDS = {"most frequent 10%": (0.0, 0.1), "next 40%": (0.1, 0.5), "rarest 50%": (0.5, 1.0)}


@dataclass(frozen=True)
class Geometry:
    """Each value is the 95th percentile of |cosine| between rows."""

    bands: dict[str, dict[int, float]]  # by band of token frequency, and layer
    random: float  # of Gaussian rows of the same width


def cosine_p95(rows: Tensor) -> float:
    """Rows of zeros, which mode add starts with, have no direction and are left out."""
    unit = normalize(rows[rows.any(1)].float(), dim=1)
    if len(unit) < 2:
        return torch.nan
    first, second = torch.triu_indices(len(unit), len(unit), 1, device=unit.device)
    return (unit @ unit.T)[first, second].abs().quantile(0.95).item()


def row_of_token(loaded: Loaded) -> Tensor:
    """The table row that each of the tokenizer's ids reads, as `(vocab,)`. It is the id unless tokens share rows."""
    shared = loaded.model.model.stem_tables.row_of_token
    return (
        torch.arange(len(loaded.tokenizer))
        if shared is None
        else torch.as_tensor(shared).cpu()[: len(loaded.tokenizer)]
    )


def _tokens_with_own_row(loaded: Loaded) -> Tensor:
    rows = row_of_token(loaded)
    return (rows.bincount()[rows] == 1).nonzero().flatten()


@torch.no_grad()
def _rows(loaded: Loaded, tokens: Tensor) -> dict[int, Tensor]:
    layers = loaded.stem["layers"]
    rows_of = loaded.model.model.stem_tables(tokens[None].to(loaded.model.device))
    return {layer: rows_of(layer)[0].float() for layer in layers}


def geometry(loaded: Loaded, text: Tensor) -> Geometry:
    """`text` is token ids, which say how frequent each token is."""
    generator, tokens = torch.Generator().manual_seed(0), _tokens_with_own_row(loaded)
    counts = text.flatten().bincount(minlength=len(loaded.tokenizer))
    ranked = tokens[counts[tokens].argsort(descending=True, stable=True)]
    bands = {}
    for name, (low, high) in {"all tokens": (0.0, 1.0), **BANDS}.items():
        band = ranked[int(low * len(ranked)) : int(high * len(ranked))]
        chosen = band[torch.randperm(len(band), generator=generator)[:SAMPLED_ROWS]]
        bands[name] = {layer: cosine_p95(rows) for layer, rows in _rows(loaded, chosen).items()}
    control = torch.randn(SAMPLED_ROWS, loaded.model.config.intermediate_size, generator=generator)
    return Geometry(bands, cosine_p95(control))


def neighbours(loaded: Loaded, text: str, count: int) -> dict[int, list[tuple[str, float]]]:
    """By layer, the tokens whose rows have the largest cosine with this one's. A leading space counts."""
    tokenizer, spaced = loaded.tokenizer, text.startswith(" ")
    ids = spellings(tokenizer, text[spaced:])[spaced]
    if len(ids) != 1:
        raise UsageError(f"{text!r} is not one token, but {[tokenizer.decode(token) for token in ids]}.")
    own, tokens = _rows(loaded, torch.tensor(ids)), _tokens_with_own_row(loaded)
    tokens = tokens[tokens != ids[0]]
    blocks = [
        torch.stack(
            [torch.cosine_similarity(rows, own[layer]) for layer, rows in _rows(loaded, block).items()]
        )
        for block in tokens.split(BLOCK)
    ]
    cosines, places = torch.cat(blocks, 1).cpu().topk(min(count, len(tokens)))
    return {
        layer: [
            (tokenizer.decode(token), value)
            for token, value in zip(ids.tolist(), values.tolist(), strict=True)
        ]
        for layer, ids, values in zip(own, tokens[places], cosines, strict=True)
    }


def distinct_rows(contexts: Tensor) -> dict[int, float]:
    """Mean distinct values in the first 1, 2, 4, ... positions of `contexts: (texts, length)`."""
    longest = contexts.shape[1]
    lengths = sorted({*(2**power for power in range(longest.bit_length())), longest})
    return {n: 1 + (contexts[:, :n].sort().values.diff() != 0).sum().item() / len(contexts) for n in lengths}
