"""Make the study's tokenizers and shards: `python train_configs/study/prepare.py CORPUS tokens/study`.

CORPUS holds train-*.jsonl.zst, validation.jsonl.zst and heldout.jsonl.zst. A small vocabulary stretches it.
"""

import sys
from itertools import islice
from pathlib import Path

from torchtitan_tst.data.text.documents import read_documents
from torchtitan_tst.data.text.files import find_text
from torchtitan_tst.data.tokenize import tokenize
from torchtitan_tst.demo.corpus import train_tokenizer

corpus, out = map(Path, sys.argv[1:])
sample = list(filter(None, islice(read_documents(find_text(f"{corpus}/train-*").texts[0], "text"), 1000)))
for vocab, folder in ((2048, out), (1024, out / "small")):
    train_tokenizer(sample, vocab, folder / "tokenizer")
    for split in ("train", "validation", "heldout"):
        [manifest] = tokenize([f"{corpus}/{split}*.jsonl.zst"], folder / "tokenizer", folder / split)
        print(f"{folder / split}: {manifest.tokens:,} tokens")
