"""Prepare text, train a model with our methods beside its baseline, plot both and sample from the first."""

import logging
import os
import shlex
import subprocess
import time
import tomllib
from contextlib import ExitStack
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from torchtitan_tst import gpus
from torchtitan_tst.data.tokenize import tokenize
from torchtitan_tst.demo.example import write_text
from torchtitan_tst.errors import UsageError
from torchtitan_tst.runs.launch import cores_per_rank, launch
from torchtitan_tst.runs.metrics_file import last_metrics, read_metrics

CONFIG = files(__package__).joinpath("demo.toml").read_text()
PROMPT = "def read_file(path):\n"
TABLES = ("--stem.layers=1", "--stem.bigram_rows=32768", "--stem.optimizer=rowwise", "--optimizer.name=Muon")


@dataclass(frozen=True)
class DemoRun:
    """One of the two runs: what the plot calls it, its dump folder, and its changes to the demo's config."""

    label: str
    folder: Path
    flags: tuple[str, ...]


def run_demo(folder: Path, steps: int | None, stem: bool) -> None:
    """Train both runs in `folder`. Without `stem`, the first has superposition alone."""
    console, settings = Console(markup=False, highlight=False, soft_wrap=True), tomllib.loads(CONFIG)
    steps = steps or settings["training"]["steps"]
    ours = DemoRun("TST alone", folder / f"tst-{steps}", ())
    if stem:
        ours = DemoRun("TST, STEM with bigram rows, and Muon", folder / f"methods-{steps}", TABLES)
    baseline = DemoRun("Baseline", folder / f"baseline-{steps}", ("--superposition.bag_size=1",))
    console.print("Training a tokenizer on the source of Python's standard library.")
    _prepare(folder, settings["model"]["vocab_size"])
    if reason := gpus.why_unusable():
        console.print(f"{reason} The demo does so.")
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    console.print("Training one small Llama twice, side by side: plainly, and with our methods.")
    _train([baseline, ours], steps, console)

    logging.disable(logging.WARNING)  # transformers imports optional packages that warn of having no GPU
    from torchtitan_tst.hub.generate import generate

    _plot([baseline, ours], folder / "loss.png")
    console.rule("A sample")
    console.print(PROMPT + generate(ours.folder, PROMPT, max_new_tokens=80, temperature=0.7, seed=0))
    console.rule()
    for run in (baseline, ours):
        end = last_metrics(run.folder)
        console.print(f"{run.label}: a held-out loss of {end['val_loss']:.3f}, after {end['seconds']:.0f} s.")
    console.print(
        "That is one seed of a tiny model, at one untuned learning rate. A run this short gains nothing from TST"
        + (", so any lead comes from the tables and from Muon." if stem else ", and shows only how it works.")
    )
    start = [
        "tst",
        "init",
        "run.toml",
        "--data",
        str(folder / "train"),
        "--validation",
        str(folder / "held-out"),
    ]
    console.print(
        f"The plot is {folder / 'loss.png'}. Next, write a config of your own:\n  {shlex.join(start)}"
    )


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
        write_text(folder, vocab_size)
    for split in ("train", "held-out"):
        tokenize([folder / f"{split}.jsonl"], folder / "tokenizer", folder / split)


def _train(runs: list[DemoRun], steps: int, console: Console) -> None:
    """When one run stops or fails, the other is stopped too."""
    os.environ.setdefault("OMP_NUM_THREADS", str(cores_per_rank(len(runs))))
    columns = TextColumn("{task.description}"), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
    with ExitStack() as stack:
        progress, jobs = stack.enter_context(Progress(*columns, console=console)), {}
        for run in runs:
            args = [
                "--job.config_file=demo.toml",
                f"--training.steps={steps}",
                f"--job.dump_folder={run.folder.name}",
            ]
            log = stack.enter_context(Path(f"{run.folder}.log").open("a"))
            job = launch([*args, *run.flags], 1, cwd=run.folder.parent, stdout=log, stderr=subprocess.STDOUT)
            jobs[run] = stack.enter_context(job), progress.add_task(run.label, total=steps)
        while jobs:
            time.sleep(0.5)
            for run, (process, bar) in list(jobs.items()):
                code, step = process.poll(), last_metrics(run.folder).get("step", 0)
                progress.update(bar, completed=step)
                if code:
                    raise UsageError(
                        f"Training failed. `tst status {run.folder}` or {run.folder}.log says why."
                    )
                if code == 0 and step < steps:
                    raise UsageError("Stopped and saved. The same command goes on from here.")
                if code == 0:
                    del jobs[run]


def _plot(runs: list[DemoRun], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure((7, 4), layout="constrained")
    axes, switch = figure.subplots(), 0
    for run in runs:
        lines = [line for line in read_metrics(run.folder) if "val_loss" in line]
        axes.plot(
            [line["step"] for line in lines], [line["val_loss"] for line in lines], ".-", label=run.label
        )
        switch = max([switch, *(line["step"] for line in lines if line["phase"] == "superposition")])
    if switch:
        axes.axvline(switch, color="grey", linestyle=":", label="The switch from bags to single tokens")
    axes.set(
        xlabel="step", ylabel="held-out next-token loss (nats)", title="One small model, trained two ways"
    )
    axes.legend()
    figure.savefig(path, dpi=130)
