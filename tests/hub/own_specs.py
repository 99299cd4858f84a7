"""A user's train specs: with their own optimizer, their own model, and their own tokenizer."""

from dataclasses import replace

from torchtitan.components.optimizer import build_optimizers
from torchtitan.components.tokenizer import BaseTokenizer
from torchtitan.models import llama3
from torchtitan.protocols.train_spec import register_train_spec

from torchtitan_tst import plugin


def build_my_optimizers(parts, config, *args):
    return build_optimizers(parts, replace(config, name="Adam"), *args)


class OwnStart(llama3.Transformer):
    def init_weights(self, buffer_device=None):
        super().init_weights(buffer_device)


class OwnFunction(OwnStart):
    def forward(self, tokens, **kwargs):
        return super().forward(tokens.flip(-1), **kwargs)


class Letters(BaseTokenizer):
    """ASCII, with 127 for any other character, and 128 after each document."""

    def __init__(self, config):
        self.eos_id = 128

    def encode(self, text, add_bos=False, add_eos=False):
        return [min(ord(letter), 127) for letter in text] + [self.eos_id] * add_eos

    def decode(self, ids):
        return "".join(map(chr, ids))

    def get_vocab_size(self):
        return 129


for name, parts in {
    "own-optimizer": {"build_optimizers_fn": build_my_optimizers, "model_cls": OwnStart},
    "own-function": {"model_cls": OwnFunction},
    "own-tokenizer": {"build_tokenizer_fn": Letters},
}.items():
    register_train_spec(name, plugin.extend(replace(llama3.get_train_spec(), **parts)))
