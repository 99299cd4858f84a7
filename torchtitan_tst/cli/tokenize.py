"""`tst tokenize INPUT... --tokenizer NAME_OR_DIR --out DIR`"""

import os
import shlex
from pathlib import Path

from torchtitan_tst.cli.parsing import TokenCount, parse
from torchtitan_tst.errors import UsageError


def command(
    inputs: list[str],
    /,
    tokenizer: str,
    out: Path,
    text_field: str = "text",
    validation_fraction: float = 0.0,
    validation_out: Path | None = None,
    max_tokens: TokenCount = None,
    parse_special_tokens: bool = False,
    skip_broken_records: bool = False,
    shard_tokens: int = 2**28,
    task: int | None = None,
    tasks: int | None = None,
    processes: int | None = None,
) -> None:
    """Turn text into token shards. If it is stopped, the same command continues it.

    Args:
        inputs: Files, folders or globs of JSON Lines, Parquet, Arrow or plain text, or hub data sets:
            dclm, fineweb-edu, OWNER/NAME or hf:OWNER/NAME:CONFIG:SPLIT.
        tokenizer: A tokenizer folder, or a model's name on the hub.
        out: The folder for the shards, their manifest and a copy of the tokenizer.
        text_field: The field or column that holds a document's text. Dots lead into nested ones.
        validation_fraction: The share of documents to hold out, such as 0.001.
        validation_out: The folder for the held-out documents. By default OUT-val.
        max_tokens: Write at most this many tokens for training, such as 450B, spread over the whole input. The
            same command with a larger number, or none, extends the folder.
        parse_special_tokens: Read a special token's name in the text, such as <s>, as that token.
        skip_broken_records: Leave out and count records that cannot be read, and do not stop at the first.
        shard_tokens: Start a new shard after about this many tokens.
        task: Which of --tasks shares to do, from 0. By default this task's place in a SLURM array.
        tasks: How many commands share the work. By default the size of the SLURM array, or 1.
        processes: How many files to work on at once; they share all the cores. By default one for every 8.
    """
    from rich.console import Console
    from rich.progress import Progress, TextColumn

    from torchtitan_tst.data.tokenize import tokenize
    from torchtitan_tst.data.workers import CORES_PER_PROCESS, cores

    task, tasks = _share(task, tasks)
    columns = *Progress.get_default_columns(), TextColumn("{task.fields[tokens]:,} tokens")
    with Progress(*columns, console=Console(stderr=True), transient=True) as bar:
        job = bar.add_task("Tokenizing", total=1, tokens=0)
        tenths = 0

        def show(done: float, tokens: int) -> None:
            nonlocal tenths
            bar.update(job, completed=done, tokens=tokens)
            if not bar.console.is_terminal and int(done * 10) > tenths:  # A batch job's log shows no bar.
                tenths = int(done * 10)
                bar.console.print(f"{done:.0%} done, {tokens:,} tokens written")

        manifests = tokenize(
            inputs,
            tokenizer,
            out,
            text_field=text_field,
            validation_fraction=validation_fraction,
            validation_out=validation_out,
            max_tokens=max_tokens,
            parse_special_tokens=parse_special_tokens,
            skip_broken_records=skip_broken_records,
            shard_tokens=shard_tokens,
            task=task,
            tasks=tasks,
            processes=-(-cores() // CORES_PER_PROCESS) if processes is None else processes,
            progress=show,
        )
    if not manifests:
        print(f"Task {task} of {tasks} is done. The last task to finish writes the manifest.")
        return
    for folder, manifest in zip((out, validation_out or f"{out}-val"), manifests, strict=False):
        counts = f"{manifest.tokens:,} tokens from {manifest.documents:,} documents"
        print(f"{folder}: {counts} in {len(manifest.shards):,} shard{'s' * (len(manifest.shards) != 1)}")
    if manifests[0].empty_documents:
        print(f"Left out {manifests[0].empty_documents:,} empty or null texts.")
    if manifests[0].broken_records:
        print(f"Left out {manifests[0].broken_records:,} broken records.")
    if manifests[0].max_tokens:
        print(
            f"The input has more. To extend the folder, raise --max-tokens above {manifests[0].max_tokens:,}."
        )
    elif max_tokens:
        print("That is the whole input.")
    if not (manifests[0].tokenizer["prefix"] or manifests[0].tokenizer["suffix"]):
        print("Nothing separates the documents: tokenizer_config.json names no bos_token or eos_token.")
    print(f"To write a config for it:\n  tst init run.toml --data {shlex.quote(str(out))}")


def _share(task: int | None, tasks: int | None) -> tuple[int, int]:
    slurm = {
        name: int(os.environ.get(f"SLURM_ARRAY_TASK_{name}", 0)) for name in ("ID", "MIN", "MAX", "COUNT")
    }
    if tasks is not None:
        if task is None and not slurm["COUNT"] and tasks > 1:
            raise UsageError("--tasks needs --task, outside a SLURM array.")
        # With --tasks, ids are taken as they are, so that one failed task can be submitted again.
        return (task if task is not None else slurm["ID"] if tasks > 1 else 0), tasks
    if task is not None:
        raise UsageError("--task needs --tasks.")
    if slurm["COUNT"] and slurm["MAX"] - slurm["MIN"] + 1 != slurm["COUNT"]:
        raise UsageError("This SLURM array has gaps. Give --tasks, the size of the whole array from 0.")
    return slurm["ID"] - slurm["MIN"], slurm["COUNT"] or 1


def main(args: list[str]) -> None:
    """Run `tst tokenize` on the arguments that follow its name."""
    parse(command, args=args, prog="tst tokenize")
