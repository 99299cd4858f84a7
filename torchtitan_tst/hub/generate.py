"""Continue a prompt, with transformers' own decoder."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from transformers import GenerationConfig

from torchtitan_tst.hub.load import load
from torchtitan_tst.hub.loaded import Loaded, encode_prompt
from torchtitan_tst.hub.options import Decoding


def generate(model: str | Path | Loaded, prompt: str, **options: Any) -> str:
    """The text that follows the prompt, without the prompt. `options` are the fields of `Decoding`."""
    how = Decoding(**options)
    loaded = model if isinstance(model, Loaded) else load(model)
    ids, tokenizer = encode_prompt(loaded, prompt), loaded.tokenizer
    sampling = {"temperature": how.temperature, "top_p": how.top_p, "top_k": 0} if how.temperature else {}
    # Rows that the tokenizer has no token for only pad the vocabulary, and spell nothing.
    padding = list(set(range(loaded.model.config.vocab_size)) - set(tokenizer.get_vocab().values()))
    with torch.random.fork_rng([ids.device] if ids.is_cuda else []), _without_own_settings(loaded.model):
        torch.manual_seed(how.seed)
        (tokens,) = loaded.model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=how.max_new_tokens,
            do_sample=bool(sampling),
            suppress_tokens=padding or None,
            **sampling,
        )
    # Decoded alone, the new tokens would lose their leading space under some tokenizers.
    before, after = (tokenizer.decode(part, skip_special_tokens=True) for part in (ids[0], tokens))
    return after[len(before) :]


@contextmanager
def _without_own_settings(model: Any) -> Iterator[None]:
    """Hide all of the model's generation settings but its token ids, so that only our options choose the tokens."""
    own = model.generation_config
    model.generation_config = GenerationConfig(eos_token_id=own.eos_token_id, pad_token_id=own.pad_token_id)
    try:
        yield
    finally:
        model.generation_config = own
