"""Train a tiny STEM model through both phases twice: once unbroken, and once stopped and resumed."""

import math
from pathlib import Path

import numpy as np

from torchtitan_tst.demo.corpus import train_tokenizer
from torchtitan_tst.doctor.finding import TRAINING, Finding
from torchtitan_tst.errors import UsageError
from torchtitan_tst.runs.allocation import run_on_all_ranks
from torchtitan_tst.runs.metrics_file import read_metrics

STEPS, SWITCH, VOCAB = 8, 3, 320
SECONDS = 300  # for one launch
TOLERANCE = 0.01  # a GPU's attention and embedding do not sum in a fixed order
SETTINGS = {
    "model.dim": 64,
    "model.n_layers": 2,
    "model.n_heads": 2,
    "model.ffn_dim": 128,
    "model.vocab_size": VOCAB,
    "superposition.bag_size": 2,
    "superposition.steps": SWITCH,
    "stem.layers": 1,
    "training.steps": STEPS,
    "training.seq_len": 32,
    "training.local_batch_size": 2,
    "optimizer.lr": 0.01,
    "lr_scheduler.warmup_steps": 1,
    "metrics.log_freq": 1,
    "debug.seed": 0,
}


def check_training(folder: Path, nproc: int | None) -> Finding:
    """Uses the real entry point, on all ranks, in `folder`."""
    train_tokenizer(["unused"], 258, folder / "tokenizer")
    np.save(folder / "tokens.npy", np.tile(np.arange(2, 18, dtype=np.uint16), 10_000))  # quick to learn
    try:
        unbroken = _train(folder, nproc, "unbroken", "torchtitan_tst.plugin")
        stopped = _train(folder, nproc, "stopped", f"{__package__}.stop_at_switch")
        resumed = _train(folder, nproc, "stopped", "torchtitan_tst.plugin")
    except UsageError as error:
        return Finding(TRAINING, "FAILED", str(error))
    except KeyboardInterrupt:
        return Finding(TRAINING, "FAILED", "It was interrupted.")
    if (lengths := (len(unbroken), len(stopped), len(resumed))) != (STEPS, SWITCH + 1, STEPS):
        return Finding(TRAINING, "FAILED", f"The unbroken, stopped and resumed runs logged {lengths} steps.")
    if not all(math.isclose(a, b, rel_tol=TOLERANCE) for a, b in zip(unbroken, resumed, strict=True)):
        return Finding(TRAINING, "FAILED", f"The resumed run's losses are {resumed}, and not {unbroken}.")
    losses = f"loss {unbroken[0]:.2f} to {unbroken[-1]:.2f}"
    if not unbroken[-1] < unbroken[0]:
        return Finding(TRAINING, "FAILED", f"The model did not learn: {losses}.")
    return Finding(
        TRAINING, "ok", f"TST with STEM, {losses}; stopped after step {SWITCH + 1}, and resumed alike"
    )


def _train(folder: Path, nproc: int | None, name: str, module: str) -> list[float]:
    paths = {
        "job.dump_folder": folder / name,
        "job.custom_config_module": module,
        "model.hf_assets_path": folder / "tokenizer",
        "data.train": folder / "tokens.npy",
    }
    flags, log = [f"--{key}={value}" for key, value in (SETTINGS | paths).items()], folder / f"{name}.log"
    error_file = folder / f"{name}.error"
    status = run_on_all_ranks("torchtitan_tst.train", flags, nproc, log, SECONDS, error_file)
    if status is None:
        raise UsageError(f"The {name} run hung for {SECONDS} seconds.")
    if status:
        cause = error_file.read_text() if error_file.exists() else f"it exited with {status}. See {log.name}."
        raise UsageError(f"The {name} run failed: {cause}")
    return [line["loss"] for line in read_metrics(folder / name)]
