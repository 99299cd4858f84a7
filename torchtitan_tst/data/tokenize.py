"""`tst tokenize`: text in, Megatron shards and a manifest out."""

import logging
import math
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from torchtitan_tst.data import budget
from torchtitan_tst.data.output import Output, pins_of
from torchtitan_tst.data.parts import Advance, Job, Part, changed_input, lost_shards, split_into_parts
from torchtitan_tst.data.pins import Pins
from torchtitan_tst.data.receipts import Receipt
from torchtitan_tst.data.shards.manifest import PROGRESS, Manifest, read_manifest
from torchtitan_tst.data.spread import map_files
from torchtitan_tst.data.text.encoder import Encoder
from torchtitan_tst.data.text.files import Listing, find_text, split_warnings
from torchtitan_tst.data.text.repeats import (
    copy_warnings,
    real_paths,
    record_digests,
    refuse_repeats,
    refuse_twins,
)
from torchtitan_tst.data.text.text_file import sampled_digests
from torchtitan_tst.data.text.tokenizer_folder import resolve_tokenizer
from torchtitan_tst.data.workers import run_in_processes
from torchtitan_tst.errors import UsageError
from torchtitan_tst.files import taking_turns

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
    earlier = read_manifest(folders[0])
    # A finished folder is only ever extended. Where it has enough, the job is to see that it is intact.
    has_enough = earlier is not None and (max_tokens or math.inf) <= (earlier.max_tokens or math.inf)
    is_local, size = not any(file.hub_id for file in files), sum(file.size for file in files)
    job = Job(
        folders,
        resolve_tokenizer(str(tokenizer)),
        text_field=text_field,
        validation_fraction=validation_fraction,
        shard_tokens=shard_tokens,
        parse_special_tokens=parse_special_tokens or pins.version_1,
        skip_broken_records=skip_broken_records,
        max_tokens=earlier.max_tokens if earlier and has_enough else max_tokens,
        samples_whole_files=is_local and budget.samples_whole_files(size, max_tokens),
        has_manifest=earlier is not None,
    )
    output = Output(job, split_into_parts(files), digests, job.load_encoder(), pins)
    try:
        manifests, receipts = output.manifests(), output.receipts()
        parts = _with_quotas(output.parts, receipts, job, adds_nothing=has_enough)
        mine = parts[task::tasks]
        if has_enough and output.is_intact(manifests):
            if not all(map_files(partial(_is_unchanged, receipts), mine)):
                raise changed_input(folders[0])
            output.end_extension(intact := [manifest for manifest in manifests if manifest])
            return intact
        if has_enough and output.is_being_extended(manifests, receipts):
            raise UsageError(
                f"{out} has lost shards, and is being extended. Repeat the command that extends it."
            )
        output.claim(manifests, receipts, extends=job.has_manifest and not has_enough)
        advance = _reporting(progress, sum(part.work for part in mine))
        if min(processes, len(mine)) > 1:
            run_in_processes(mine, job, min(processes, len(mine)), advance)
        else:
            for part in mine:
                part.run(job, output.encoder, advance)
        finished = _finish(output, parts, str(tokenizer), advance, fills_up=not has_enough)
    except OSError as error:
        raise UsageError(f"Cannot write to {out}: {error}. Put that right, and run this again.") from error
    if tasks == 1 and not finished:
        raise UsageError(
            "An input file or a shard changed while this command ran. Run it again to redo those."
        )
    return finished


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
    refuse_repeats(real_paths(listing.texts), "The input")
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


def _with_quotas(
    parts: Sequence[Part], receipts: Sequence[Receipt | None], job: Job, *, adds_nothing: bool
) -> Sequence[Part]:
    quotas = [receipt.tokens if receipt else 0 for receipt in receipts]
    if not adds_nothing:
        if not job.max_tokens:
            return parts
        if sum(quotas) > job.max_tokens:
            logger.warning(
                f"{sum(quotas):,} tokens have been written already, more than --max-tokens. They are kept."
            )
        elif not job.samples_whole_files:
            logger.warning(
                "Each file gives its share of --max-tokens from its start, and the rest is not read."
            )
        quotas = budget.quotas([part.size for part in parts], quotas, job.max_tokens)
    return [replace(part, quota=quota) for part, quota in zip(parts, quotas, strict=True)]


def _is_unchanged(receipts: Sequence[Receipt | None], part: Part) -> bool:
    receipt = receipts[part.number]
    return receipt is None or part.has_same_input(receipt)


def _finish(
    output: Output, parts: Sequence[Part], tokenizer_name: str, advance: Advance, *, fills_up: bool
) -> list[Manifest]:
    """Write the manifests if every part is done. Whichever task ends last gets to."""
    job = output.job
    if not all(map(Part.is_done, parts, output.receipts())):
        return []
    with taking_turns(job.folders[0] / PROGRESS / "lock"):  # two tasks may both find that they are the last
        receipts = output.receipts()

        def is_sound(part: Part) -> bool:
            receipt = receipts[part.number]
            is_lost = receipt is not None and bool(lost_shards(job, receipt))
            return part.is_done(receipt) and not is_lost and _is_unchanged(receipts, part)

        if not all(map_files(is_sound, parts)):
            return []
        if fills_up and job.max_tokens:
            _fill_up(job, job.max_tokens, parts, receipts, output.encoder, advance)
        return output.finish(receipts, tokenizer_name)


def _fill_up(
    job: Job,
    max_tokens: int,
    parts: Sequence[Part],
    receipts: list[Receipt | None],
    encoder: Encoder,
    advance: Advance,
) -> None:
    """Give what some parts left of their quotas to those that have more text, and update `receipts`."""

    def tokens(number: int) -> int:
        return receipt.tokens if (receipt := receipts[number]) else 0

    def unfinished() -> dict[int, int]:
        pairs = zip(parts, receipts, strict=True)
        return {
            part.number: part.size
            for part, receipt in pairs
            if part.size and not (receipt and receipt.finished)
        }

    short = max_tokens - sum(tokens(part.number) for part in parts)
    while short > budget.TOLERANCE * max_tokens:
        before = short, (sizes := unfinished())
        chosen = budget.chosen_parts(sizes, short)
        bytes_left = sum(sizes[number] for number in chosen)
        for number in chosen:
            had = tokens(number)
            replace(parts[number], quota=had + short * sizes[number] // bytes_left).run(job, encoder, advance)
            receipts[number] = Receipt.read(job.folders[0], number)
            short, bytes_left = short - (tokens(number) - had), bytes_left - sizes[number]
        if (short, unfinished()) == before:
            return  # no further document fits
