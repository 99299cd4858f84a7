"""Continue a prompt, with transformers' own decoder."""

from pathlib import Path
from typing import Any

import torch

from torchtitan_tst.hub.load import load
from torchtitan_tst.hub.loaded import Loaded, encode_prompt
from torchtitan_tst.hub.options import Decoding

# A model's generation_config.json may set any of these. Only our own options decide which token comes next.
PLAIN = {"num_beams": 1, "num_return_sequences": 1, "repetition_penalty": 1.0, "no_repeat_ngram_size": 0}
PLAIN_SAMPLING = {"top_k": 0, "min_p": 0.0, "typical_p": 1.0}


def generate(model: str | Path | Loaded, prompt: str, **options: Any) -> str:
    """The text that follows the prompt, without the prompt. `options` are the fields of `Decoding`."""
    how = Decoding(**options)
    loaded = model if isinstance(model, Loaded) else load(model)
    ids, tokenizer = encode_prompt(loaded, prompt), loaded.tokenizer
    sampling = (
        {"temperature": how.temperature, "top_p": how.top_p, **PLAIN_SAMPLING} if how.temperature else {}
    )
    # Rows that the tokenizer has no token for only pad the vocabulary, and spell nothing.
    padding = list(set(range(loaded.model.config.vocab_size)) - set(tokenizer.get_vocab().values()))
    with torch.random.fork_rng([ids.device] if ids.is_cuda else []):
        torch.manual_seed(how.seed)
        (tokens,) = loaded.model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=how.max_new_tokens,
            do_sample=bool(sampling),
            suppress_tokens=padding or None,
            **PLAIN,
            **sampling,
        )
    # Decoded alone, the new tokens would lose their leading space under some tokenizers.
    before, after = (tokenizer.decode(part, skip_special_tokens=True) for part in (ids[0], tokens))
    return after[len(before) :]
