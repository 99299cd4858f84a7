"""The demo's text, which is the source of Python's standard library, and a tokenizer for it."""

import json
import random
import sysconfig
from collections.abc import Iterable
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

BOS, EOS = "<|begin|>", "<|end|>"
LEFT_OUT = {
    "site-packages",
    "dist-packages",
    "test",
    "tests",
    "encodings",
    "pydoc_data",
    "idlelib",
    "lib2to3",
}


def library_sources(characters: int) -> list[str]:
    """Modules in a fixed random order, until there is this much text or none is left."""
    root = Path(sysconfig.get_path("stdlib"))
    tops = [path for path in sorted(root.iterdir()) if path.name not in LEFT_OUT]
    files = [file for top in tops for file in (top, *sorted(top.rglob("*.py"))) if file.suffix == ".py"]
    files = [file for file in files if LEFT_OUT.isdisjoint(file.relative_to(root).parts)]
    random.Random(0).shuffle(files)
    texts = []
    for file in files:
        if characters > 0 and (text := file.read_text("utf-8", errors="replace")):
            texts.append(text)
            characters -= len(text)
    return texts


def train_tokenizer(texts: Iterable[str], vocab_size: int, folder: Path) -> None:
    """Train a byte-level BPE tokenizer with BOS and EOS, and save it in `folder` in Hugging Face's format."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size, special_tokens=[BOS, EOS], initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(texts, trainer)
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"bos_token": BOS, "eos_token": EOS}))


def write_jsonl(texts: Iterable[str], path: Path) -> None:
    """Write each text as one JSON line, in the field `text`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
