"""Prepare text, train on it through `torchtitan_tst.train`, plot the losses and sample from the model."""

import logging
import os
import subprocess
import time
import tomllib
from importlib.resources import files
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from torchtitan_tst import gpus
from torchtitan_tst.data.tokenize import tokenize
from torchtitan_tst.demo.corpus import library_sources, train_tokenizer, write_jsonl
from torchtitan_tst.errors import UsageError
from torchtitan_tst.runs.launch import launch
from torchtitan_tst.runs.metrics_file import last_metrics, read_metrics

CONFIG = files(__package__).joinpath("demo.toml").read_text()
CHARACTERS = 12_000_000
PROMPT = "def read_file(path):\n"


def run_demo(folder: Path, steps: int | None, stem: bool) -> None:
    """Train the demo's model in `folder`, with a STEM layer if `stem`, then plot its loss and print a sample."""
    console, settings = Console(markup=False, highlight=False, soft_wrap=True), tomllib.loads(CONFIG)
    steps = steps or settings["training"]["steps"]
    run = folder / f"{'stem' if stem else 'dense'}-{steps}"
    console.print("Training a tokenizer on the source of Python's standard library.")
    _prepare(folder, settings["model"]["vocab_size"])
    console.print(
        f"Training a small Llama{' with a STEM layer' if stem else ''}: bags first, then single tokens."
    )
    flags = [
        f"--training.steps={steps}",
        f"--job.dump_folder={run.name}",
        *(["--stem.layers=1"] if stem else []),
    ]
    if reason := gpus.why_unusable():
        console.print(f"{reason} The demo does so.")
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    _train(folder, run, flags, steps, console)

    logging.disable(logging.WARNING)  # transformers imports optional packages that warn of having no GPU
    from torchtitan_tst.hub.generate import generate

    lines = list(read_metrics(run))
    _plot(lines, run / "loss.png")
    console.print(f"Held-out loss: {lines[-1]['val_loss']:.3f}, after {lines[-1]['tokens']:,} tokens.")
    console.print("A run this short shows how the method works. It is too short to gain from superposition.")
    console.rule("A sample")
    console.print(PROMPT + generate(run, PROMPT, max_new_tokens=120, temperature=0.7, seed=0))
    console.rule()
    console.print(f"Loss plot: {run / 'loss.png'}\nConfig:    {folder / 'demo.toml'}\nLog:       {run}.log")


def _prepare(folder: Path, vocab_size: int) -> None:
    if (
        folder.exists()
        and not (folder / "demo.toml").exists()
        and (folder.is_file() or any(folder.iterdir()))
    ):
        raise UsageError(f"{folder} holds other files. Choose a new folder with --out.")
    folder.mkdir(parents=True, exist_ok=True)
    if not (folder / "demo.toml").exists():
        (folder / "demo.toml").write_text(CONFIG)
    if not (folder / "tokenizer/tokenizer_config.json").exists():  # the last of these to be written
        texts = library_sources(CHARACTERS)
        write_jsonl(texts[:12], folder / "held-out.jsonl")
        write_jsonl(texts[12:], folder / "train.jsonl")
        train_tokenizer(texts[12::4], vocab_size, folder / "tokenizer")
    for split in ("train", "held-out"):
        tokenize([folder / f"{split}.jsonl"], folder / "tokenizer", folder / split)


def _train(folder: Path, run: Path, flags: list[str], steps: int, console: Console) -> None:
    columns = TextColumn("{task.description}"), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
    log = Path(f"{run}.log")
    with (
        log.open("a") as output,
        Progress(*columns, console=console) as progress,
        launch(
            ["--job.config_file=demo.toml", *flags], 1, cwd=folder, stdout=output, stderr=subprocess.STDOUT
        ) as job,
    ):
        bar, running = progress.add_task("starting", total=steps), True
        while running:
            time.sleep(0.5)
            running = job.poll() is None
            if line := last_metrics(run):
                state = f"{line['phase'].replace('_', '-'):>13}, loss {line['loss']:.2f}"
                progress.update(bar, completed=line["step"], description=state)
    if job.returncode:
        raise UsageError(f"Training failed. See {log}.")
    if not progress.finished:
        raise UsageError("Stopped and saved. The same command goes on from here.")


def _plot(lines: list[dict[str, Any]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure((7, 4), layout="constrained")
    axes = figure.subplots()
    for phase, label in (("superposition", "bag loss"), ("next_token", "next-token loss")):
        chosen = [line for line in lines if line["phase"] == phase]
        axes.plot(
            [line["step"] for line in chosen], [line["loss"] for line in chosen], label=label, linewidth=1
        )
    held_out = [(line["step"], line["val_loss"]) for line in lines if "val_loss" in line]
    axes.plot(
        *zip(*held_out, strict=True), "o-", color="black", markersize=3, label="held-out next-token loss"
    )
    switch = max((line["step"] for line in lines if line["phase"] == "superposition"), default=0)
    axes.axvline(switch, color="grey", linestyle=":", label="switch")
    axes.set(xlabel="step", ylabel="nats", title="Bag loss and next-token loss are not comparable")
    axes.legend()
    figure.savefig(path, dpi=130)
