"""A STEM table's work in a step: lookup, gradient, clip and update. Then the bytes that ranks exchange."""

import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from benchmarks.measure import DEVICE, GPU, Table, race, seconds, show_time
from torchtitan_tst.stem.exchange import Layout, Route
from torchtitan_tst.stem.groups import sum_groups
from torchtitan_tst.stem.plan import Planner
from torchtitan_tst.stem.store import Store
from torchtitan_tst.stem.tables import Tables

BETAS, LR, DECAY = (0.9, 0.95), 1e-3, 0.1
ROW = 2048  # a batch is rows of this length, from all over the text
# Vocabulary, width and tokens a step. The last is what one of 8 ranks holds of a `stem-1b` table.
SHAPES = [(49_152, 2560, 8192), (32_000, 1000, 65_536)] + [(128_256, 1024, 262_144)] * GPU
SHARES = (0.1, 0.25, 0.35, 0.45, 0.7, 1.0)
WARM_UP = 300  # steps, after which idle rows are as common as they will be
OURS, FUSED, AUTHORS = "Ours", "Dense, fused AdamW", "The authors' way: dense, unfused"


def batches(tokens: np.ndarray, count: int, vocab: int) -> Iterator[Tensor]:
    rng = np.random.default_rng(0)
    while True:
        starts = rng.integers(len(tokens) - ROW, size=(count // ROW, 1))
        yield torch.from_numpy(tokens[starts + np.arange(ROW)] % vocab).view(-1, 1)


class Lookup(torch.autograd.Function):
    """The table's part of `gated_lookup`, without the gating that the dense rivals lack too."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, slots: Tensor, members: Tensor, starts: Tensor) -> Tensor:
        ctx.readers = members, starts
        return F.embedding(slots[:, 0], rows)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return sum_groups(grad, *ctx.readers, 1.0, grad.dtype), None, None, None


def our_step(tables: Tables, upstream: Tensor, ids: Tensor) -> None:
    tables.expect(ids)
    Lookup.apply(*tables.fetch(ids.to(DEVICE))[0]()[:4]).backward(upstream)
    tables.step(LR, DECAY, 1.0)


def dense_step(adamw: torch.optim.AdamW, upstream: Tensor, ids: Tensor) -> None:
    [weight] = adamw.param_groups[0]["params"]
    adamw.zero_grad()
    F.embedding(ids[:, 0].to(DEVICE), weight).backward(upstream)
    torch.nn.utils.clip_grad_norm_(weight, 1.0)
    adamw.step()


def new_tables(vocab: int, columns: int) -> Tables:
    store = Store.zeros([0], vocab, columns, DEVICE, BETAS, 1e-8)
    store.draw(columns, range(columns), 1.0, 0, DEVICE)
    return Tables(store, columns, Layout(), DEVICE, torch.float32, host=False)


def time_steps(
    stream: Iterator[Tensor], vocab: int, width: int, rivals: list[str], rounds: int
) -> dict[str, float]:
    """Each contender's median step on the same batches, from the same state. All must end with the same table."""
    torch.manual_seed(0)
    count = len(next(stream))
    upstream = torch.randn(count, width, device=DEVICE) / count

    # Steady state is a matter of the rows' clocks, which a narrow table reaches sooner.
    narrow, tables = new_tables(vocab, 1), new_tables(vocab, width)
    for _ in range(WARM_UP):
        our_step(narrow, upstream[:, :1], next(stream))
    tables.store.load_clock_state(narrow.store.clock_state())
    for wide, thin in zip(tables.store.tables[0][1:], narrow.store.tables[0][1:], strict=True):
        wide.copy_(thin)
    start = tables.store.current(0, np.arange(vocab))
    narrow.store.settle()

    steps: dict[str, Callable[[Tensor], None]] = {OURS: partial(our_step, tables, upstream)}
    for name in rivals:
        weight, fused = start.clone().requires_grad_(), name == FUSED
        adamw = torch.optim.AdamW([weight], LR, BETAS, weight_decay=DECAY, fused=fused or None)
        exp_avg, exp_avg_sq = (moment.repeat(1, width) for moment in narrow.store.tables[0][1:])
        step = torch.tensor(float(WARM_UP), device=DEVICE if fused else "cpu")
        adamw.state[weight] = {"step": step, "exp_avg": exp_avg, "exp_avg_sq": exp_avg_sq}
        steps[name] = partial(dense_step, adamw, upstream)

    def timer(step: Callable[[Tensor], None], same_batches: Iterator[Tensor]) -> Callable[[], float]:
        step(next(same_batches))
        return lambda: seconds(partial(step, next(same_batches)))

    shared = [next(stream) for _ in range(rounds + 1)]
    times = race({name: timer(step, iter(shared)) for name, step in steps.items()}, rounds)
    error = (tables.store.current(0, np.arange(vocab)) - weight).norm() / (weight - start).norm()
    assert error < 1e-3, f"the tables are off by {error:.1e} of the distance moved"
    return times


def on_text(tokens: np.ndarray, vocab: int, width: int, count: int, rounds: int = 7) -> Table:
    stream = batches(tokens, count, vocab)
    times = time_steps(stream, vocab, width, [FUSED, AUTHORS], rounds)
    return Table(
        f"One {vocab:,} × {width:,} table, {count:,} tokens a step ({len(next(stream).unique()):,} distinct), "
        f"after {WARM_UP} steps; median of {rounds}.",
        ["", "Time", "Against ours"],
        [[name, show_time(time), f"{time / times[OURS]:.2f}×"] for name, time in times.items()],
    )


def by_share(vocab: int = 32_000, width: int = 1000, rounds: int = 15) -> Table:
    """The hardest batches for us: no id repeats, and every row is as likely to have idled as any other."""
    rows = []
    for share in SHARES:
        stream = iter(lambda share=share: torch.randperm(vocab)[: round(share * vocab), None], None)
        times = time_steps(stream, vocab, width, [FUSED], rounds)
        rows.append([f"{share:.0%}", *map(show_time, times.values()), f"{times[FUSED] / times[OURS]:.2f}×"])
    return Table(
        f"One {vocab:,} × {width:,} table, with each step reading a random share of its rows once; median of {rounds}.",
        ["Rows touched", OURS, FUSED, "Against ours"],
        rows,
    )


@contextmanager
def first_of(ranks: int, stream: Iterator[Tensor], vocab: int) -> Iterator[Layout]:
    """Rank 0 of a group that exists in name only. The planner hears batches of `stream` from the others."""
    alone, random = Planner(Layout(), vocab, DEVICE, on_cpu=False), np.random.default_rng(0)
    heard = np.stack([alone._bits(next(stream))[None] for _ in range(8 * ranks)])

    def gather(planner: Planner, mine: np.ndarray) -> np.ndarray:
        return np.concatenate([mine[None], random.choice(heard, ranks - 1, replace=False)])

    dist.init_process_group("fake", rank=0, world_size=ranks)
    try:
        with mock.patch.object(Planner, "_gather", gather):
            yield Layout(shards=dist.group.WORLD)
    finally:
        dist.destroy_process_group()


def exchanged(tokens: np.ndarray, ranks: int = 8, count: int = 16_384, width: int = 8192) -> Table:
    """What the real exchange hands to its collectives."""
    vocab, cpu = 128_256, torch.device("cpu")
    stream = batches(tokens, count, vocab)
    with first_of(ranks, stream, vocab) as layout:
        plan = Planner(layout, vocab, cpu, on_cpu=False).plan(
            [next(stream)], np.zeros(vocab, np.int64), training=True
        )
        route = Route(plan.microbatches[0].transfers, layout, width)
        with mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as sent:
            route.send_back(route.fetch(torch.zeros(len(plan.touched), width // ranks), torch.bfloat16)())
    leaving = sum(call.args[1][call.args[3][0] :].nbytes for call in sent.call_args_list)
    ours = leaving + vocab // 8 * (ranks - 1)
    authors = 2 * 4 * count * width * (ranks - 1) // ranks + 8 * count * (ranks - 1)
    return Table(
        f"Bytes that one of {ranks} ranks sends for one table of width {width:,}, at {count:,} tokens a rank.",
        ["", "Sent", "Against ours"],
        [
            [name, f"{size / 2**20:,.0f} MiB", f"{size / ours:.2f}×"]
            for name, size in {
                "Ours: distinct rows, bf16": ours,
                "The authors': each position, fp32": authors,
            }.items()
        ],
    )


def planning(tokens: np.ndarray, ranks: int = 64, count: int = 32_768, steps: int = WARM_UP) -> Table:
    """The time of `expect`, `plan` and `fetch` in a `stem-1b` step. Its five tables have no columns to read."""
    vocab, layers, main, waited, others = 128_256, range(5), [], [], []
    stream = batches(tokens, count, vocab)
    with first_of(ranks, stream, vocab) as layout:
        store = Store.zeros(layers, vocab, 0, DEVICE, BETAS, 1e-8)
        tables = Tables(store, 0, layout, DEVICE, torch.float32, host=False)
        ids = next(stream)
        tables.expect(ids)
        tables.plan()
        for _ in range(steps):
            coming, on_device = next(stream), ids.to(DEVICE)
            time.sleep(0.05)  # the rest of a step, which on a GPU leaves the CPU free
            start = time.perf_counter(), time.thread_time()
            tables.expect(coming)
            tables.plan()
            tables.fetch(on_device, 0)
            waited.append(time.perf_counter() - start[0])
            main.append(time.thread_time() - start[1])
            tables.step(LR, DECAY, 1.0)
            others.append(time.process_time() - time.thread_time())
            ids = coming
        tables.fetch(ids.to(DEVICE), 0)  # waits for the last plan
    times = {
        "Main, CPU time": main,
        "Main, with any waiting": waited,
        "Background, a step ahead": np.diff(others),
    }
    return Table(
        f"Planning a step on one of {ranks} ranks, at {count:,} tokens a rank; median of the last 50 steps.",
        ["Thread", "Time"],
        [[name, show_time(statistics.median(each[-50:]))] for name, each in times.items()],
    )


def suite(tokens: np.ndarray) -> Iterator[Table]:
    for shape in SHAPES:
        yield on_text(tokens, *shape)
    yield by_share()
    yield exchanged(tokens)
    yield planning(tokens)
