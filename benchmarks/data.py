"""Time the data path beside its rivals.

    python benchmarks/data.py loader|tokenize|text|memory --text FOLDER_OR_GLOB --tokenizer NAME_OR_DIR
    python benchmarks/data.py scale

`--text` is JSON Lines. Rivals take turns, and the best of `--repeats` runs of each is shown.
"""

import json
import multiprocessing
import os
import pickle
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Any, Literal

import tyro

from torchtitan_tst.data.text.documents import batched, read_documents
from torchtitan_tst.data.text.files import find_text
from torchtitan_tst.data.text.tokenizer_folder import load_encoder, resolve_tokenizer
from torchtitan_tst.data.tokenize import tokenize

LENGTH, BAG, BATCH = 4096, 6, 8
MEGABYTES = 50
"""How much of the text to use."""


def race(rivals: dict[str, Callable[[], float]], repeats: int) -> None:
    """Each rival returns its tokens a second. Speeds are shown relative to the first."""
    best = dict.fromkeys(rivals, 0.0)
    for _ in range(repeats):
        for name, rival in rivals.items():
            best[name] = max(best[name], rival())
    for name, rate in best.items():
        print(f"{name:<44}{rate / 1e6:9.2f}M tokens/s {rate / next(iter(best.values())):9.2f}x")


def speed(work: Callable[[], int]) -> float:
    start = time.perf_counter()
    return work() / (time.perf_counter() - start)


def job(text: Path | None = None, **data: Any) -> Any:
    from torchtitan.config import JobConfig

    from torchtitan_tst.data.config import Data

    config = JobConfig()
    config.training.seq_len, config.training.local_batch_size = LENGTH, BATCH
    config.training.dataset_path, config.data = text and str(text), Data(**data)
    return config


def drain(batches: Iterable[Any], count: int) -> float:
    """Tokens a second, from the first request on. A loader's construction is not timed."""
    return speed(lambda: sum(batch.numel() for batch in islice(batches, count)))


def ours(config: Any, tokenizer: Any, count: int, switch_step: int = 10**9) -> Callable[[], float]:
    from torchtitan.hf_datasets.text_datasets import build_text_dataloader

    from torchtitan_tst.data.loading.plan import ReadPlan
    from torchtitan_tst.hosts.titan_toml.data.sequences import survey_of, train_sequences

    plan = ReadPlan(LENGTH, BATCH, count, switch_step, BAG)
    fresh = {
        "dp_rank": 0,
        "dp_world_size": 1,
        "step": 0,
        "saved": None,
        "stock_builder": build_text_dataloader,
    }

    def read() -> float:
        survey = survey_of(config, tokenizer, 2**20, None)
        with closing(
            train_sequences(config, tokenizer, plan, survey, vocab_size=2**20, **fresh)
        ) as sequences:
            return drain(sequences, count)

    return read


def loaders(mode: str, text: Path, folder: Path, work: Path, repeats: int) -> None:
    from torchtitan.components.tokenizer import HuggingFaceTokenizer
    from torchtitan.hf_datasets.text_datasets import build_text_dataloader

    tokenizer = HuggingFaceTokenizer(str(folder))

    def stock() -> float:
        return drain((labels for _, labels in build_text_dataloader(1, 0, tokenizer, job(text))), 60)

    rivals = {"TorchTitan's loader": stock}
    if mode == "text":
        rivals["training.dataset, s=6"] = ours(job(text), tokenizer, 60)
        rivals["data.train on text, s=6"] = ours(job(train=[str(text)]), tokenizer, 60)
    else:
        tokenize([text], folder, work / "tokens", shard_tokens=2**19)
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
        shards = sorted(map(str, (work / "tokens").glob("*.bin")))
        mixed = job(train=shards, weights=list(range(1, len(shards) + 1)))
        rivals["shards, s=6"] = ours(job(train=shards), tokenizer, 8000)
        rivals[f"shards, s=6, a mix of {len(shards)} sources"] = ours(mixed, tokenizer, 8000)
        rivals["shards, next-token sequences"] = ours(job(train=shards), tokenizer, 8000, switch_step=1)
    race(rivals, repeats)


def tokenizing(documents: list[str], text: Path, folder: Path, work: Path, repeats: int) -> None:
    """The bare tokenizer is loaded, has its text in memory, and writes nothing."""
    bare, chunks = load_encoder(folder).tokenizer, list(batched(documents, len, 2**23))

    def batches(encode: Callable[..., list[Any]], count: Callable[[Any], int]) -> Callable[[], float]:
        def work() -> int:
            return sum(count(one) for chunk in chunks for one in encode(chunk, add_special_tokens=False))

        return lambda: speed(work)

    rivals = {
        "encode_batch_fast": batches(bare.encode_batch_fast, lambda one: len(one.ids)),
        "encode_batch_fast, never reading the ids": batches(bare.encode_batch_fast, len),
        "encode_batch": batches(bare.encode_batch, lambda one: len(one.ids)),
        "tst tokenize": lambda: speed(lambda: tokenize([text], folder, tempfile.mkdtemp(dir=work))[0].tokens),
    }
    race(rivals, repeats)


def memory(documents: list[str], folder: Path, work: Path) -> None:
    whole = "\n\n".join(documents)
    inputs = {
        "the text": documents,
        "ten times the text, in one file": documents * 10,
        "one document": [(whole * (10**8 // len(whole) + 1))[: 10**8]],
    }
    for number, (name, texts) in enumerate(inputs.items()):
        path = write_text(work / f"memory-{number}", texts)
        arguments = f"[{str(path)!r}], {str(folder)!r}, {f'{path}-tokens'!r}"
        # A child's ru_maxrss starts at its parent's, so the child reads its own peak.
        code = (
            f"from torchtitan_tst.data.tokenize import tokenize; tokenize({arguments});"
            "print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
        )
        peak = int(subprocess.check_output([sys.executable, "-c", code]))
        print(f"{name:<34}{sum(map(len, texts)) / 1e6:6.0f}M characters: peak memory {peak / 1024:.0f} MiB")


def scale(work: Path) -> None:
    """Sparse files stand for the corpus. Memory is the growth of a fresh process's resident set."""
    from tokenizers import Tokenizer, models

    from torchtitan_tst.data.config import Data
    from torchtitan_tst.data.loading.loader import SequenceLoader
    from torchtitan_tst.data.loading.plan import ReadPlan
    from torchtitan_tst.data.loading.sources import open_sources
    from torchtitan_tst.data.loading.state import LoaderState
    from torchtitan_tst.data.loading.survey import survey_data
    from torchtitan_tst.data.shards.manifest import Manifest
    from torchtitan_tst.data.text.encoder import BatchEncoder

    def resident() -> float:
        return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize() / 2**20

    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
    encoder = BatchEncoder.wrap(Tokenizer(models.WordLevel({"?": 0}, "?")), None, None)
    plan, step = ReadPlan(LENGTH, BATCH, 10**9, 10**9, BAG), 10**7

    def resume(folder: Path, name: str) -> None:
        baseline, start = resident(), time.perf_counter()
        data = Data(train=[str(folder)], dtype="uint16")
        message = pickle.dumps(survey_data(data, encoder, 1))
        checked = time.perf_counter()
        survey, saved = pickle.loads(message), LoaderState(superposition_rows=step * BATCH, span=BAG)
        sources = open_sources(survey, data, 1, 0, 1)
        with closing(
            SequenceLoader(sources, survey, data, encoder, plan, batch_size=BATCH, step=step, saved=saved)
        ) as sequences:
            drain(sequences, 1)
            times = (
                f"checked in {checked - start:.2f} s, first batch {time.perf_counter() - checked:.2f} s later"
            )
            drain(sequences, 1000)
            held = f"{resident() - baseline:+.0f} MiB, {len(os.listdir('/proc/self/fd'))} open files"
        print(f"{folder.name}, {name}: {times}; after 1,000 more, {held}")

    each = 2**27
    for count in 4, 28_000:
        folder = work / f"{count * each / 1e9:,.1f}B tokens in {count:,} shards"
        folder.mkdir()
        shards = {f"{number}.bin": each for number in range(count)}
        for shard in shards:
            with (folder / shard).open("wb") as file:
                file.truncate(2 * each)
        for name in "no manifest", "a manifest":
            process = multiprocessing.get_context("fork").Process(target=resume, args=(folder, name))
            process.start()
            process.join()
            made_by = {"fingerprint": encoder.fingerprint, "vocab_size": 1}
            Manifest(made_by, "", count * each, count, 0, shards, fingerprints=[(count, "zeros")]).write(
                folder
            )


def write_text(folder: Path, documents: list[str]) -> Path:
    folder.mkdir()
    with (folder / "train.jsonl").open("w") as file:
        file.writelines(json.dumps({"text": text}) + "\n" for text in documents)
    return folder


def main(
    mode: Literal["loader", "tokenize", "text", "memory", "scale"],
    /,
    text: str = "",
    tokenizer: str = "HuggingFaceTB/SmolLM2-135M",
    repeats: int = 2,
) -> None:
    with tempfile.TemporaryDirectory() as name:
        work = Path(name)
        if mode == "scale":
            return scale(work)
        os.environ["HF_DATASETS_CACHE"] = str(work / "cache")
        folder = resolve_tokenizer(tokenizer)
        every = (document for file in find_text(text).texts for document in read_documents(file, "text"))
        documents = next(batched(every, len, MEGABYTES * 10**6))
        if mode == "memory":
            return memory(documents, folder, work)
        sample = write_text(work / "text", documents)
        if mode == "tokenize":
            return tokenizing(documents, sample, folder, work, repeats)
        return loaders(mode, sample, folder, work, repeats)


if __name__ == "__main__":
    tyro.cli(main)
