"""A model that has been opened, with its tokenizer and where it came from."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from torchtitan_tst.errors import UsageError
from torchtitan_tst.hub.remote.modeling_stem import StemLlamaForCausalLM, StemQwen3ForCausalLM
from torchtitan_tst.hub.saved_model import SavedModel
from torchtitan_tst.stem.serving.tables import ServedTables


@dataclass
class Loaded:
    """An opened transformers model and its tokenizer, with where they came from and the edits applied."""

    model: Any
    tokenizer: Any
    name: str
    folder: Path | None  # of an export, which for a run is temporary
    run: Path | None = None
    step: int | None = None
    saved: SavedModel | None = None
    edits: list[Any] = field(default_factory=list)  # their handles, in the order of `Loading.edits`

    @property
    def stem(self) -> dict[str, Any]:
        """The `stem` settings of the model's config. Raises `UsageError` if the model has no tables."""
        if not isinstance(self.model, StemLlamaForCausalLM | StemQwen3ForCausalLM):
            raise UsageError(f"{self.name} has no STEM tables.")
        return self.model.config.stem

    @property
    def token_before_text(self) -> int | None:
        """The context from which to predict a text's first token. None leaves it to lm-eval, which takes BOS or EOS."""
        tokenizer, markers = self.tokenizer, getattr(self.model.config, "document_markers", None)
        if tokenizer("").input_ids[:1] == [tokenizer.bos_token_id]:
            return None
        if markers is None and (tokenizer.bos_token or tokenizer.eos_token):
            return None
        # Not the config's bos_token_id: an imported model's may be only its class's default.
        if markers and markers["start"]:
            return markers["start"][-1]
        if markers and markers["end"] is not None:
            return markers["end"]
        line_break = tokenizer.encode("\n", add_special_tokens=False)
        return line_break[-1] if line_break else 0  # a tokenizer may drop white space

    @property
    def cache_report(self) -> str | None:
        """A line on the row cache's size and hit rate, or None if the model has no row cache."""
        tables = getattr(self.model.base_model, "stem_tables", None)
        if not isinstance(tables, ServedTables):
            return None
        return (
            f"Row cache: {tables.policy.capacity:,} of {self.stem['rows']:,} rows, {tables.cache.nbytes:,} "
            f"bytes. Hit rate {tables.hit_rate:.1%} in {tables.hits + tables.misses:,} lookups."
        )


def encode_prompt(loaded: Loaded, prompt: str) -> torch.Tensor:
    """`(1, tokens)` on the model's device."""
    try:
        prompt.encode()
    except UnicodeEncodeError as error:
        raise UsageError("The prompt is not valid UTF-8.") from error
    ids = loaded.tokenizer(prompt).input_ids
    longest = getattr(loaded.model.config, "max_position_embeddings", None) or len(ids)
    if not 0 < len(ids) <= longest:
        raise UsageError(f"The prompt has {len(ids):,} tokens, and the model takes from 1 to {longest:,}.")
    return torch.tensor([ids], device=loaded.model.device)
