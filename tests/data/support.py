"""Corpora, configs and loaders that the data tests share."""

import json
import random
import warnings
from contextlib import closing
from itertools import islice
from pathlib import Path

import numpy as np
import torch
import torch.distributed.checkpoint as dcp
from torchtitan.config import JobConfig
from torchtitan.hf_datasets.text_datasets import build_text_dataloader

from torchtitan_tst.data.config import Data
from torchtitan_tst.hosts.titan_toml.data.sequences import survey_of, train_sequences
from torchtitan_tst.runs.checkpoint import SavedState

VOCAB = 1024


def make_documents(count: int, rng: random.Random) -> list[str]:
    """Distinct documents of made-up words with Zipf frequencies, in several scripts."""
    words = ["".join(rng.choices("etaoinshrdlucmfw", k=rng.randint(1, 8))) for _ in range(400)]
    words += ["naïve", "東京、", "привет", "🙂", "end.\n", "1234"]
    rng.shuffle(words)
    weights = [1 / rank for rank in range(1, len(words) + 1)]
    return [
        f"{number} " + " ".join(rng.choices(words, weights, k=rng.randint(1, 80))) for number in range(count)
    ]


def write_jsonl(path: Path, texts) -> Path:
    path.write_text("".join(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in texts), "utf-8")
    return path


def stock_tokens(tokenizer, texts) -> list[int]:
    return [token for text in texts for token in tokenizer.encode(text, add_bos=True, add_eos=True)]


def folder_tokens(folder: Path) -> list[int]:
    return [token for path in sorted(folder.glob("*.bin")) for token in np.fromfile(path, "<u2").tolist()]


def job(batch_size=2, seq_len=15, dataset_path=None, **data) -> JobConfig:
    config = JobConfig()
    config.training.local_batch_size = config.validation.local_batch_size = batch_size
    config.training.seq_len = config.validation.seq_len = seq_len
    config.training.dataset_path = dataset_path and str(dataset_path)
    for name in ("train", "validation"):
        data[name] = [str(entry) for entry in data.get(name, [])]
    config.data = Data(**data)
    config.validation.enable = bool(data["validation"])
    return config


def open_sequences(
    config, tokenizer, plan, rank=0, ranks=1, step=0, saved=None, builder=build_text_dataloader, vocab=VOCAB
):
    return train_sequences(
        config,
        tokenizer,
        plan,
        survey_of(config, tokenizer, vocab, saved if step else None),
        vocab_size=vocab,
        dp_rank=rank,
        dp_world_size=ranks,
        step=step,
        saved=saved,
        stock_builder=builder,
    )


def run(config, tokenizer, plan, until, ranks=1, step=0, **options) -> tuple[list[torch.Tensor], dict]:
    """Each step's global batch, in the order of the ranks within each microbatch, and the merged state."""
    at_once = config.training.local_batch_size * ranks
    counts = [plan.batch_sizes.at(number) // at_once for number in range(step + 1, until + 1)]
    by_rank, state = [], {}
    for rank in range(ranks):
        with closing(open_sequences(config, tokenizer, plan, rank, ranks, step, **options)) as sequences:
            by_rank.append(list(islice(sequences, sum(counts))))
            for key, value in sequences.state_dict().items():
                assert state.setdefault(key, value) == value, "DCP keeps only one rank's value of a key"
    merged = (torch.cat(shares) for shares in zip(*by_rank, strict=True))
    return [torch.cat(list(islice(merged, count))) for count in counts], state


def checkpoint(folder: Path, state: dict) -> SavedState:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        dcp.save({"dataloader": state}, checkpoint_id=folder, no_dist=True)
    return SavedState(folder)


def same(left, right) -> bool:
    return all(torch.equal(a, b) for a, b in zip(left, right, strict=True))


def documents_in(tokens, tokenizer) -> list[str]:
    """The texts between each BOS, 0, and EOS, 1."""
    tokens = np.array(tokens)
    pieces = np.split(tokens, np.flatnonzero(tokens == 0))[1:]
    return [tokenizer.decode(piece[1:-1].tolist()) for piece in pieces]


def warnings_of(config, tokenizer) -> str:
    return "\n".join(survey_of(config, tokenizer, VOCAB, None).warnings)
