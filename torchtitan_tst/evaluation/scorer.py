"""lm-eval's Hugging Face model, around one that we have opened."""

import logging
from typing import Any

from lm_eval.models.huggingface import HFLM

from torchtitan_tst.errors import UsageError
from torchtitan_tst.hub.loaded import Loaded
from torchtitan_tst.hub.options import Scoring

# It warns of every model that it has not loaded itself.
logging.getLogger(HFLM.__module__).addFilter(lambda record: "`pretrained`" not in str(record.msg))


class Scorer(HFLM):
    """Scores as plain lm-eval does, but also with a tokenizer that has no special tokens, or a BOS never trained on."""

    def __init__(self, loaded: Loaded, how: Scoring) -> None:
        tokenizer = loaded.tokenizer
        if not (tokenizer.pad_token or tokenizer.unk_token or tokenizer.eos_token):
            # Padding is masked, and lm-eval would add a token that has no embedding.
            tokenizer.pad_token_id = 0
        super().__init__(
            loaded.model,
            "causal",
            tokenizer=tokenizer,
            batch_size=how.batch_size,
            max_length=how.max_length,
            prefix_token_id=loaded.token_before_text,
        )

    def tok_decode(self, tokens: Any, skip_special_tokens: bool = True) -> Any:
        """None for None, which is the id of EOS in a tokenizer that has none."""
        return None if tokens is None else super().tok_decode(tokens, skip_special_tokens)

    def _loglikelihood_tokens(self, requests: Any, *args: Any, **kwargs: Any) -> Any:
        if (longest := max((len(answer) for *_, answer in requests), default=0)) > self.max_length:
            raise UsageError(  # in place of lm-eval's bare assertion
                f"An answer has {longest:,} tokens, and the model's context is {self.max_length:,}. "
                "Raise --max-length to go beyond it."
            )
        return super()._loglikelihood_tokens(requests, *args, **kwargs)
