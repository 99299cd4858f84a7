"""Whole training steps, through the real trainers. Each contender has a process, and so a peak, of its own."""

import math
import multiprocessing
import os
import tempfile
import tomllib
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field, fields
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np
import torch

from benchmarks.measure import GPU, Table, peak_bytes, race, reset_peak, seconds, show_time
from torchtitan_tst.demo.corpus import train_tokenizer
from torchtitan_tst.runs.description import flatten

Settings = dict[str, Any]
COMPILED = {"compile.enable": ""}
FASTEST = COMPILED if GPU else {}  # on a CPU, compiling takes a minute and gains little
STUDY = Path(__file__).parent.parent / "train_configs/study"
TST = {"superposition.bag_size": 6}


@dataclass(frozen=True)
class Contender:
    name: str
    settings: Settings = field(default_factory=dict)
    ours: bool = True


@dataclass(frozen=True)
class Step:
    loss: float
    seconds: float
    waited: float  # for data
    update: float  # in the optimizer. On a GPU, that is only the time to launch its kernels
    peak: int


def serve(pipe: Connection, flags: list[str], ours: bool, steps_a_turn: int) -> None:
    os.environ.update(LOCAL_RANK="0", RANK="0", WORLD_SIZE="1", MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    from torchtitan import train
    from torchtitan.config import JobConfig
    from torchtitan.tools.logging import logger

    from benchmarks import recipes
    from torchtitan_tst import plugin  # noqa: F401
    from torchtitan_tst.hosts.titan_toml import config, registry, run

    logger.setLevel("ERROR")
    job = config.load_config(flags)
    if ours:
        subject = train.Trainer(job)
    else:
        plan = run.Run.plan(job, registry.extended_spec(job).builder.stock, 1)
        stock = JobConfig(**{section.name: getattr(job, section.name) for section in fields(JobConfig)})
        stock.model.name = recipes.register(plan)
        subject = train.Trainer(stock)
    metrics, batches, logged = subject.metrics_processor, subject.batch_generator(subject.dataloader), []
    metrics.should_log, metrics.log = lambda step: True, lambda step, loss, *rest, **more: logged.append(loss)

    marks: list[float] = []
    subject.optimizers.register_step_pre_hook(lambda *args: marks.append(perf_counter()))
    subject.optimizers.register_step_post_hook(lambda *args: marks.append(perf_counter()))

    def take_steps(count: int) -> None:
        metrics.data_loading_times.clear()
        for _ in range(count):
            subject.step += 1
            subject.train_step(batches)

    while pipe.recv():
        count = steps_a_turn if subject.step else 1
        try:
            if GPU and subject.step:
                take_steps(1)  # refills the allocator's cache, so that the timed steps call no cudaMalloc
            time = seconds(partial(take_steps, count)) / count
        except torch.OutOfMemoryError:
            return pipe.send(None)
        waited = sum(metrics.data_loading_times) / count
        pipe.send(Step(logged[-1], time, waited, marks[-1] - marks[-2], peak_bytes()))
        if subject.step == 1:  # leave compilation out of the peak
            reset_peak()
        torch.cuda.empty_cache()  # the others need the GPU's memory for their turn


def compare(
    method: str,
    tokens: np.ndarray,
    shared: Settings,
    contenders: list[Contender],
    rounds: int,
    steps_a_turn: int = 1,
) -> Table:
    steps: dict[str, list[Step]] = {}
    # Only small models need several steps a turn. Those fit side by side, so all can compile at once.
    start_together = steps_a_turn > 1
    timers, first_losses, started = {}, {}, []
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        np.save(Path(folder, "tokens.npy"), (tokens % shared["model.vocab_size"]).astype(np.uint32))
        train_tokenizer(["unused"], 258, Path(folder))
        base = {
            "model.hf_assets_path": folder,
            "data.train": f"{folder}/tokens.npy",
            "data.no-check-tokenizer": "",
            "debug.seed": 0,
            "activation_checkpoint.mode": "none",
            "training.mixed_precision_param": "bfloat16" if GPU else "float32",
        }
        for number, contender in enumerate(contenders):
            settings = {**base, "job.dump_folder": f"{folder}/{number}", **shared, **contender.settings}
            flags = [f"--{key}={value}".removesuffix("=") for key, value in settings.items()]
            pipe, theirs = multiprocessing.Pipe()
            worker = multiprocessing.get_context("spawn").Process(
                target=serve, args=(theirs, flags, contender.ours, steps_a_turn)
            )
            worker.start()
            stack.callback(worker.kill)
            theirs.close()
            started.append((contender, settings, pipe))
            if start_together:
                pipe.send(True)
        for contender, settings, pipe in started:

            def take_step(pipe: Connection = pipe, name: str = contender.name) -> float:
                if name in steps or not start_together:
                    pipe.send(True)
                steps.setdefault(name, []).append(step := pipe.recv())
                return step and step.seconds

            if take_step() is None:  # out of memory
                continue
            timers[contender.name] = take_step
            # The same seed and data give the same first loss, except that the authors draw other tables.
            loss = steps[contender.name][0].loss
            method_used = [settings.get(key) for key in ("superposition.bag_size", "stem.layers")]
            first = first_losses.setdefault(str(method_used), loss)
            assert math.isclose(loss, first, rel_tol=1e-2 if GPU or method_used[1] else 1e-5), (
                f"{contender.name} starts at a loss of {loss}, not {first}"
            )
        times = race(timers, rounds)
    rows = [
        [
            name,
            show_time(time),
            f"{time / next(iter(times.values())):.2f}×",
            f"{steps[name][-1].peak / 2**30:.2f} GiB",
            f"{sum(step.waited for step in steps[name][1:]) / (rounds * time):.2%}",
            *([] if GPU else [f"{sum(step.update for step in steps[name][1:]) / (rounds * time):.2%}"]),
        ]
        for name, time in times.items()
    ]
    header = [
        "",
        "Step",
        "Against the first",
        "Peak memory",
        "Waiting for data",
        *([] if GPU else ["The update"]),
    ]
    return Table(f"{method}; median of {rounds}.", header, rows)


def _batch(rows: int, at_once: int, length: int) -> Settings:
    return {
        "training.global_batch_size": rows,
        "training.local_batch_size": at_once,
        "training.seq_len": length,
    }


# Two of 30 layers, and 2/30 of the vocabulary, leave the head its share of the FLOPs.
CUT_270M = {"model.flavor": "tst-270m", "model.n_layers": 2, "model.vocab_size": 8550}
MODEL_270M = {"model.flavor": "tst-270m", "model.vocab_size": 128_256} if GPU else CUT_270M
NAME_270M = "`tst-270m`" + ("" if GPU else " cut to 2 layers and a vocabulary of 8,550")
PAPER, STOCK = "The paper's recipe", "Stock TorchTitan"


def superposition(tokens: np.ndarray) -> Iterator[Table]:
    rows, at_once = (16, 8) if GPU else (1, 1)
    eager = {"training.local_batch_size": 2 if GPU else 1}  # the paper's fp32 logits leave room for no more
    contenders = [
        Contender("Ours, s=6", {**FASTEST, **TST}),
        Contender("Ours, s=16", {**FASTEST, "superposition.bag_size": 16}),
        Contender("Ours, next-token", FASTEST),
        *([] if GPU else [Contender("Ours, s=6, compiled", {**TST, **COMPILED})]),
        Contender(f"{PAPER}, s=6, eager", {**TST, **eager}, ours=False),
        Contender(f"{PAPER}, s=6, compiled", {**TST, **COMPILED}, ours=False),
        Contender(f"{STOCK}, next-token, compiled", COMPILED, ours=False),
    ]
    method = f"{NAME_270M}, {rows * 4096:,} positions a step in sequences of 4,096"
    yield compare(method, tokens, {**MODEL_270M, **_batch(rows, at_once, 4096)}, contenders, rounds=5)


def levers(tokens: np.ndarray) -> Iterator[Table]:
    muon, stem = {"optimizer.name": "Muon"}, {"stem.layers": "1/3"}
    tables = {"stem.bigram_rows": 2 * MODEL_270M["model.vocab_size"], "stem.optimizer": "rowwise"}
    contenders = [
        Contender("AdamW"),
        Contender("Muon", muon),
        Contender("Muon, STEM 1/3, bigram rows, row-wise tables", {**muon, **stem, **tables}),
    ]
    shared = {**MODEL_270M, **FASTEST, **_batch(16, 8 if GPU else 1, 4096)}
    yield compare(f"{NAME_270M}, 65,536 positions a step", tokens, shared, contenders, rounds=7 if GPU else 1)


def study(tokens: np.ndarray) -> Iterator[Table]:
    """The step of each variant in docs/results.md, timed in turns."""
    base, main, one_lever = (
        tomllib.loads((STUDY / f"{name}.toml").read_text()) for name in ("run", "main", "levers")
    )
    shared = {key: value for key, value in flatten(base).items() if key.startswith(("model.", "training."))}
    del shared["model.hf_assets_path"]
    contenders = [Contender(STOCK, ours=False)]
    for name, variant in (main["variants"] | one_lever["variants"]).items():
        contenders.append(Contender(name, flatten({key: variant[key] for key in variant if key != "grid"})))
    yield compare(
        "The study's model", tokens, shared | FASTEST, contenders, rounds=15, steps_a_turn=15 if GPU else 2
    )


def memory(tokens: np.ndarray) -> Iterator[Table]:
    contenders = [
        Contender("Ours, s=6", {**TST, **FASTEST}),
        Contender(f"{PAPER}, s=6, eager", TST, ours=False),
    ]
    method = f"{NAME_270M}, 16,384 positions in one microbatch"
    yield compare(method, tokens, {**MODEL_270M, **_batch(4, 4, 4096)}, contenders, rounds=1)


def stem(tokens: np.ndarray) -> Iterator[Table]:
    half = {"stem.layers": "1/2"}
    contenders = [
        Contender("Dense", FASTEST),
        Contender("STEM 1/2", {**half, **FASTEST}),
        Contender("STEM 1/2, the authors' way", {**half, "optimizer.implementation": "foreach"}, ours=False),
    ]
    model, name = (
        {"model.flavor": "stem-350m", "model.vocab_size": 32_000, **_batch(32, 8, 2048)},
        "`stem-350m`",
    )
    if not GPU:
        cut = {"dim": 384, "n_layers": 2, "n_heads": 6, "n_kv_heads": 2, "ffn_dim": 1024, "vocab_size": 8192}
        model |= {**{f"model.{key}": value for key, value in cut.items()}, **_batch(256, 16, 256)}
        name += " cut to width 384, 2 layers, a vocabulary of 8,192 and rows of 256, eager"
    yield compare(f"{name}, 65,536 positions a step", tokens, model, contenders, rounds=5 if GPU else 3)
    if GPU:
        host = {**COMPILED, "stem.layers": "1/3", "stem.placement": "host"}
        model = {"model.flavor": "stem-1b", "model.vocab_size": 128_256, **_batch(64, 2, 4096)}
        contenders = [Contender("Dense", COMPILED), Contender("STEM 1/3, host tables", host)]
        yield compare("`stem-1b`, 262,144 positions a step", tokens, model, contenders, rounds=2)
