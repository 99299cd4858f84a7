"""Make the study's tokenizer and shards: `python train_configs/study/prepare.py CORPUS tokens/study`.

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
sample = islice(read_documents(find_text(f"{corpus}/train-*").texts[0], "text"), 1000)
train_tokenizer(filter(None, sample), 2048, out / "tokenizer")
for split in ("train", "validation", "heldout"):
    [manifest] = tokenize([f"{corpus}/{split}*.jsonl.zst"], out / "tokenizer", out / split)
    print(f"{split}: {manifest.tokens:,} tokens")
