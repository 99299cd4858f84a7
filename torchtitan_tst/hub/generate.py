"""Continue a prompt, with transformers' own decoder."""

import math
from pathlib import Path
from typing import Any

import torch

from torchtitan_tst.errors import UsageError
from torchtitan_tst.hub.load import load
from torchtitan_tst.hub.loaded import Loaded, encode_prompt


def generate(
    model: str | Path | Loaded,
    prompt: str,
    *,
    max_new_tokens: int = 64,
    temperature: float = 0.0,
    top_p: float = 1.0,
    seed: int = 0,
) -> str:
    """The text that follows the prompt, without the prompt. A temperature of 0 is greedy."""
    if max_new_tokens < 1 or not 0 <= temperature < math.inf or not 0 < top_p <= 1:
        raise UsageError(
            "--max-new-tokens must be 1 or more, --temperature 0 or more, and --top-p in (0, 1]."
        )
    loaded = model if isinstance(model, Loaded) else load(model)
    ids, tokenizer = encode_prompt(loaded, prompt), loaded.tokenizer
    sampling: dict[str, Any] = {"temperature": temperature, "top_p": top_p, "top_k": 0} if temperature else {}
    # Rows beyond the tokenizer only pad the vocabulary, and spell nothing.
    padding = list(range(len(tokenizer), loaded.model.config.vocab_size))
    with torch.random.fork_rng([ids.device] if ids.is_cuda else []):
        torch.manual_seed(seed)
        (tokens,) = loaded.model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=max_new_tokens,
            do_sample=bool(sampling),
            suppress_tokens=padding or None,
            **sampling,
        )
    # Decoded alone, the new tokens would lose their leading space under some tokenizers.
    before, after = (tokenizer.decode(part, skip_special_tokens=True) for part in (ids[0], tokens))
    return after[len(before) :]
