"""`tst tokenize`: text in, Megatron shards and a manifest out.

tokenize(inputs, tokenizer, out, *, text_field="text", validation_fraction=0.0, validation_out=None,
         shard_tokens=2**28, task=0, tasks=1, processes=1, progress=None) -> list[Manifest]
"""

import json
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from torchtitan_tst.data.parts import Job, Part, digest, split_into_parts
from torchtitan_tst.data.shards import formats
from torchtitan_tst.data.shards.manifest import (
    FILE,
    PROGRESS,
    VERSION,
    Manifest,
    read_manifest,
)
from torchtitan_tst.data.text.documents import TextFile
from torchtitan_tst.data.text.files import find_text, refuse_repeats
from torchtitan_tst.data.text.tokenizer_folder import (
    copy_tokenizer,
    foreign_tokenizer,
    load_encoder,
    resolve_tokenizer,
)
from torchtitan_tst.data.workers import run_in_processes
from torchtitan_tst.errors import UsageError
from torchtitan_tst.files import write_json


def tokenize(
    inputs: Sequence[str | Path],
    tokenizer: str | Path,
    out: str | Path,
    *,
    text_field: str = "text",
    validation_fraction: float = 0.0,
    validation_out: str | Path | None = None,
    shard_tokens: int = 2**28,
    task: int = 0,
    tasks: int = 1,
    processes: int = 1,
    progress: Callable[[float, int], None] | None = None,
) -> list[Manifest]:
    """Tokenize `inputs` into `out`, or finish doing so. `tokenizer` is a folder or a hub name.

    Held-out documents go to `validation_out`, by default `OUT-val`. `progress` is told the fraction of this
    task's input that is done, and the tokens it has written. Returns the manifest of `out` and then of any
    held-out folder, or nothing if other tasks have work left.
    """
    if min(shard_tokens, processes) < 1:
        raise UsageError("--shard-tokens and --processes must be at least 1.")
    if not 0 <= task < tasks:
        raise UsageError(f"--task is {task} and --tasks is {tasks}. Tasks count from 0 to one below --tasks.")
    job = Job(
        _folders(Path(out), validation_fraction, validation_out),
        text_field,
        validation_fraction,
        shard_tokens,
    )
    files = _input_files(inputs, job)
    tokenizer_folder = resolve_tokenizer(str(tokenizer))
    encoder = load_encoder(tokenizer_folder)
    parts = split_into_parts(files)
    settings = {
        "version": VERSION,
        "list of input files": digest([file.path for file in files]),
        "--tokenizer": encoder.fingerprint,
        "--text-field": text_field,
        "--validation-fraction": validation_fraction,
    }
    job_digest = digest([settings, [part.inputs() for part in parts]])
    if finished := _already_finished(job, job_digest):
        return finished

    mine = parts[task::tasks]
    total, size, tokens = sum(part.size for part in mine), 0, 0

    def advance(new_bytes: int, new_tokens: int) -> None:
        nonlocal size, tokens
        size, tokens = size + new_bytes, tokens + new_tokens
        if progress:
            progress(size / total, tokens)

    described = {"name": str(tokenizer), "fingerprint": encoder.fingerprint, "vocab_size": encoder.vocab_size}
    described |= {name: getattr(encoder, name) for name in ("bos_id", "eos_id", "prefix", "suffix")}
    try:
        _claim(job, settings, tokenizer_folder)
        if min(processes, len(mine)) > 1:
            run_in_processes(mine, job, tokenizer_folder, min(processes, len(mine)), advance)
        else:
            for part in mine:
                part.run(job, encoder, advance)
        return _finish(job, parts, Manifest(described, job_digest, 0, 0, 0, {}), tokenizer_folder)
    except OSError as error:
        raise UsageError(f"Cannot write to {out}: {error}. Put that right, and run this again.") from error


def _folders(out: Path, fraction: float, validation_out: str | Path | None) -> tuple[Path, ...]:
    if not 0 <= fraction < 1:
        raise UsageError(
            f"--validation-fraction is {fraction}. Use at least 0 and less than 1, such as 0.001."
        )
    out = out.expanduser().resolve()
    if not fraction:
        if validation_out:
            raise UsageError("--validation-out needs --validation-fraction, such as 0.001.")
        return (out,)
    held_out = Path(validation_out or f"{out}-val").expanduser().resolve()
    if held_out == out:
        raise UsageError("--validation-out must be another folder than --out.")
    return out, held_out


def _input_files(inputs: Sequence[str | Path], job: Job) -> list[TextFile]:
    files = []
    for entry in map(str, inputs):
        if any(Path(entry).resolve().is_relative_to(folder) for folder in job.folders):
            raise UsageError(f"{entry} is inside the output folder. Give --out a folder of its own.")
        name = re.fullmatch(r"([\w-]+)/[\w.-]+", entry)
        if name and not os.path.exists(name[1]) and not re.search(r"\.[a-z]+\d?$", entry):
            entry = f"hf:{entry}"
        files += find_text(entry, ignore=job.folders)
    if not files:
        raise UsageError("Name at least one file, folder, glob or hub data set to tokenize.")
    # A later attempt, or another task, may run from another folder.
    files = [file if file.size is None else replace(file, path=os.path.abspath(file.path)) for file in files]
    refuse_repeats((file.path for file in files), "The input")
    return files


def _already_finished(job: Job, job_digest: str) -> list[Manifest]:
    manifests = {folder: manifest for folder in job.folders if (manifest := read_manifest(folder))}
    for folder, manifest in manifests.items():
        if manifest.job != job_digest:
            raise UsageError(
                f"{folder} holds tokens from other input or settings. Choose another folder, or delete it."
            )
        for name in manifest.shards:
            try:
                formats.open_shard(folder / name, None)
            except UsageError as error:
                raise UsageError(f"{error} To tokenize it again, delete {folder}.") from error
    return list(manifests.values()) if len(manifests) == len(job.folders) else []


def _claim(job: Job, settings: dict[str, Any], tokenizer: Path) -> None:
    """Mark the folders as unfinished, unless that would overwrite someone's tokens or tokenizer."""
    for folder in job.folders:
        # Look for shards first: another task may be starting at this moment, and marks before it writes.
        has_shards = any(path.suffix in formats.SUFFIXES for path in folder.glob("*"))
        record = folder / PROGRESS / "job.json"
        if not record.exists():
            if has_shards or (folder / FILE).exists():
                raise UsageError(f"{folder} already holds token files or a manifest. Choose an empty folder.")
            is_tokenizers_own = folder == tokenizer.resolve()
            if foreign_tokenizer(folder / "tokenizer", tokenizer) or (
                (folder / "config.json").exists() and not is_tokenizers_own
            ):
                raise UsageError(
                    f"{folder} holds a config.json or a tokenizer/ of its own. Choose an empty folder."
                )
        elif has_shards:
            saved = json.loads(record.read_bytes())
            if changed := [name for name, value in settings.items() if saved.get(name) != value]:
                raise UsageError(
                    f"{folder} was begun with another {changed[0]}. Repeat that command to finish it, choose "
                    "another folder, or delete it."
                )
        record.parent.mkdir(parents=True, exist_ok=True)
        write_json(record, settings)


def _finish(job: Job, parts: Sequence[Part], blank: Manifest, tokenizer_folder: Path) -> list[Manifest]:
    """Write the manifests if every part is done. Whichever task ends last gets to."""
    receipts = [part.receipt(job) for part in parts]
    if not all(receipt.finished for receipt in receipts):
        return []
    if not any(receipt.shards for receipt in receipts):
        raise UsageError(
            f"The input has no text: {sum(r.empty for r in receipts):,} empty documents, and no others."
        )
    manifests = []
    for number, folder in enumerate(job.folders):
        shards = [shard for receipt in receipts for shard in receipt.shards if shard["folder"] == number]
        manifest = replace(
            blank,
            tokens=sum(shard["tokens"] for shard in shards),
            documents=sum(shard["documents"] for shard in shards),
            empty_documents=0 if number else sum(receipt.empty for receipt in receipts),
            shards={shard["name"]: shard["tokens"] for shard in shards},
        )
        for path in (*folder.glob("part-*-*.bin"), *folder.glob("part-*-*.idx")):
            if (
                path.with_suffix(".bin").name not in manifest.shards
            ):  # Made from a file that has since changed.
                path.unlink(missing_ok=True)
        copy_tokenizer(tokenizer_folder, folder / "tokenizer")
        manifest.write(folder)
        manifests.append(manifest)
    return manifests
