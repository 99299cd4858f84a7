"""`tst tokenize`: text in, Megatron shards and a manifest out."""

import logging
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from torchtitan_tst.data import budget
from torchtitan_tst.data.output import Output, pins_of
from torchtitan_tst.data.parts import Advance, Job, Part, Receipt, split_into_parts, with_quotas
from torchtitan_tst.data.pins import Pins
from torchtitan_tst.data.shards.manifest import Manifest
from torchtitan_tst.data.spread import map_files
from torchtitan_tst.data.text.encoder import Encoder
from torchtitan_tst.data.text.files import (
    Listing,
    copy_warnings,
    find_text,
    real_path,
    record_digests,
    refuse_repeats,
    refuse_twins,
    split_warnings,
)
from torchtitan_tst.data.text.text_file import sampled_digests
from torchtitan_tst.data.text.tokenizer_folder import resolve_tokenizer
from torchtitan_tst.data.workers import run_in_processes
from torchtitan_tst.errors import UsageError

logger = logging.getLogger(__name__)


def tokenize(
    inputs: Sequence[str | Path],
    tokenizer: str | Path,
    out: str | Path,
    *,
    text_field: str = "text",
    validation_fraction: float = 0.0,
    validation_out: str | Path | None = None,
    max_tokens: int | None = None,
    parse_special_tokens: bool = False,
    skip_broken_records: bool = False,
    shard_tokens: int = 2**28,
    task: int = 0,
    tasks: int = 1,
    processes: int = 1,
    progress: Callable[[float, int], None] | None = None,
) -> list[Manifest]:
    """Tokenize `inputs` into `out`, finish doing so, or extend `out`. The options are those of `tst tokenize`.

    `progress` is told the fraction of this task's work that is done, and the tokens it has written. Returns the
    manifest of `out` and then of any held-out folder, or nothing if other tasks have work left.
    """
    if min(shard_tokens, processes, 1 if max_tokens is None else max_tokens) < 1:
        raise UsageError("--max-tokens, --shard-tokens and --processes must be at least 1.")
    if not 0 <= task < tasks:
        raise UsageError(f"--task is {task} and --tasks is {tasks}. Tasks count from 0 to one below --tasks.")
    folders = _folders(Path(out), validation_fraction, validation_out)
    pins = pins_of(folders[0])
    listing = _find_input([*map(str, inputs)], folders, pins)
    files, digests = listing.texts, sampled_digests(listing.texts)
    for line in (*listing.notes, *copy_warnings(record_digests(digests))):
        logger.warning(line)
    if pins.version_1 and not parse_special_tokens:
        logger.warning(
            f"{out} was begun with special tokens in its text read as those tokens, and keeps to that."
        )
    is_local = not any(file.hub_id for file in files)
    job = Job(
        folders,
        resolve_tokenizer(str(tokenizer)),
        text_field=text_field,
        validation_fraction=validation_fraction,
        shard_tokens=shard_tokens,
        parse_special_tokens=parse_special_tokens or pins.version_1,
        skip_broken_records=skip_broken_records,
        max_tokens=max_tokens,
        samples_whole_files=is_local
        and budget.samples_whole_files(sum(file.size for file in files), max_tokens),
    )
    encoder, parts = job.load_encoder(), split_into_parts(files)
    output = Output(job, parts, digests, encoder, pins)
    try:
        earlier = output.check_finished(output.manifests())
        if output.has_enough(earlier):
            return earlier
        if max_tokens:
            parts = with_quotas(parts, earlier[0].shards if earlier else {}, max_tokens)
            if not job.samples_whole_files:
                logger.warning(
                    "Each file gives its share of --max-tokens from its start, and the rest is not read."
                )
        output.claim(earlier)
        mine = parts[task::tasks]
        advance = _reporting(progress, sum(part.work for part in mine))
        if min(processes, len(mine)) > 1:
            run_in_processes(mine, job, min(processes, len(mine)), advance)
        else:
            for part in mine:
                part.run(job, encoder, advance)
        manifests = _finish(output, parts, str(tokenizer), advance)
    except OSError as error:
        raise UsageError(f"Cannot write to {out}: {error}. Put that right, and run this again.") from error
    if tasks == 1 and not manifests:
        raise UsageError(
            "An input file or a shard changed while this command ran. Run it again to redo those."
        )
    return manifests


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


def _find_input(inputs: Sequence[str], folders: Sequence[Path], pins: Pins) -> Listing:
    listing = Listing(notes=split_warnings(inputs))
    for entry in inputs:
        if any(Path(entry).resolve().is_relative_to(folder) for folder in folders):
            raise UsageError(f"{entry} is inside the output folder. Give --out a folder of its own.")
        name = re.fullmatch(r"([\w-]+)/[\w.-]+", entry)
        if name and not os.path.exists(name[1]) and not re.search(r"\.[a-z]+\d?$", entry):
            entry = f"hf:{entry}"
        listing.add(find_text(entry, pins, ignore=folders))
    if not listing.texts:
        raise UsageError("Name at least one file, folder, glob or hub data set to tokenize.")
    refuse_repeats(map_files(real_path, listing.texts), "The input")
    if not pins.version_1:
        refuse_twins(listing.texts)
    # A later attempt, or another task, may run from another folder.
    listing.texts = [
        file if file.hub_id else replace(file, path=os.path.abspath(file.path)) for file in listing.texts
    ]
    return listing


def _reporting(progress: Callable[[float, int], None] | None, total: int) -> Advance:
    done = tokens = 0

    def advance(new_work: int, new_tokens: int) -> None:
        nonlocal done, tokens
        done, tokens = done + new_work, tokens + new_tokens
        if progress:
            progress(min(1, done / total) if total else 1, tokens)

    return advance


def _finish(output: Output, parts: Sequence[Part], tokenizer_name: str, advance: Advance) -> list[Manifest]:
    """Write the manifests if every part is done. Whichever task ends last gets to."""
    job = output.job

    def all_done(receipt_of: Callable[[Part], Receipt | None]) -> list[Receipt]:
        receipts = [receipt or Receipt("") for receipt in map_files(receipt_of, parts)]
        return receipts if all(map(Receipt.is_done, receipts, (part.quota for part in parts))) else []

    if not all_done(lambda part: part.saved_receipt(job)):  # which is cheap, unlike checking them
        return []
    with output.locked():
        if output.has_enough(manifests := output.manifests()):
            return manifests
        if not (receipts := all_done(lambda part: part.valid_receipt(job))):
            return []
        if job.max_tokens:
            _fill_up(job, job.max_tokens, parts, receipts, output.encoder, advance)
        return output.finish(receipts, tokenizer_name)


def _fill_up(
    job: Job,
    max_tokens: int,
    parts: Sequence[Part],
    receipts: list[Receipt],
    encoder: Encoder,
    advance: Advance,
) -> None:
    """Give what some parts left of their quotas to those that have more text, and update `receipts`."""
    short = max_tokens - sum(receipt.tokens for receipt in receipts)
    while short > budget.TOLERANCE * max_tokens:
        unfinished = [part.number for part in parts if part.size and not receipts[part.number].finished]
        chosen = [parts[number] for number in budget.chosen_parts(unfinished, short)]
        before, bytes_left = short, sum(part.size for part in chosen)
        for part in chosen:
            had = receipts[part.number].tokens
            replace(part, quota=had + short * part.size // bytes_left).run(job, encoder, advance)
            receipts[part.number] = part.saved_receipt(job) or Receipt("")
            short, bytes_left = short - (receipts[part.number].tokens - had), bytes_left - part.size
        if short == before and not any(receipts[part.number].finished for part in chosen):
            return  # no further document fits
