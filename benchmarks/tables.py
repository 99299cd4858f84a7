"""A STEM table's work in a step: lookup, gradient, clip and update. Then the bytes that ranks exchange."""

from collections.abc import Callable, Iterator
from functools import partial
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from benchmarks.measure import DEVICE, GPU, Table, race, seconds, show_time
from torchtitan_tst.stem.exchange import Layout, Route
from torchtitan_tst.stem.groups import sum_groups
from torchtitan_tst.stem.store import Store
from torchtitan_tst.stem.tables import Tables

BETAS, LR, DECAY = (0.9, 0.95), 1e-3, 0.1
ROW = 2048  # a batch is rows of this length, from all over the text
# Vocabulary, width and tokens a step. The block size was tuned on the first only.
SHAPES = [(49_152, 2560, 8192), (32_000, 1000, 65_536)] + [(128_256, 8192, 262_144)] * GPU
WARM_UP = 300  # steps, after which idle rows are as common as they will be


def batches(tokens: np.ndarray, count: int, vocab: int) -> Iterator[Tensor]:
    rng = np.random.default_rng(0)
    while True:
        starts = rng.integers(len(tokens) - ROW, size=(count // ROW, 1))
        yield torch.from_numpy(tokens[starts + np.arange(ROW)] % vocab).view(-1, 1)


def our_step(tables: Tables, upstream: Tensor, ids: Tensor) -> None:
    tables.expect(ids)
    rows, slots, *readers = tables.fetch(ids.to(DEVICE))[0]()
    F.embedding(slots, rows.detach())
    rows.backward(sum_groups(upstream, *readers, 1.0, rows.dtype))
    tables.step(LR, DECAY, 1.0)


def dense_step(adamw: torch.optim.AdamW, upstream: Tensor, ids: Tensor) -> None:
    [weight] = adamw.param_groups[0]["params"]
    adamw.zero_grad()
    F.embedding(ids[:, 0].to(DEVICE), weight).backward(upstream)
    torch.nn.utils.clip_grad_norm_(weight, 1.0)
    adamw.step()


def compare(tokens: np.ndarray, vocab: int, width: int, count: int, rounds: int) -> Table:
    torch.manual_seed(0)
    upstream, stream = torch.randn(count, width, device=DEVICE) / count, batches(tokens, count, vocab)

    def new_tables(columns: int) -> Tables:
        store = Store.zeros([0], vocab, columns, DEVICE, BETAS, 1e-8)
        store.draw(columns, range(columns), 1.0, 0, DEVICE)
        return Tables(store, columns, Layout(), DEVICE, torch.float32, host=False)

    # Steady state is a matter of the rows' clocks, which a narrow table reaches sooner.
    narrow, tables = new_tables(1), new_tables(width)
    for _ in range(WARM_UP):
        our_step(narrow, upstream[:, :1], next(stream))
    tables.store.load_clock_state(narrow.store.clock_state())
    for wide, thin in zip(tables.store.tables[0][1:], narrow.store.tables[0][1:], strict=True):
        wide.copy_(thin)
    settled = Store({0: type(tables.store.tables[0])(*map(torch.clone, tables.store.tables[0]))}, BETAS, 1e-8)
    settled.load_clock_state(tables.store.clock_state())
    settled.settle()
    start, exp_avg, exp_avg_sq = settled.tables[0]

    steps: dict[str, Callable[[Tensor], None]] = {"Ours": partial(our_step, tables, upstream)}
    for name, fused in {"Dense, fused AdamW": True, "The authors' way: dense, unfused": False}.items():
        weight = start.clone().requires_grad_()
        adamw = torch.optim.AdamW([weight], LR, BETAS, weight_decay=DECAY, fused=fused or None)
        step = torch.tensor(float(WARM_UP), device=DEVICE if fused else "cpu")
        adamw.state[weight] = {"step": step, "exp_avg": exp_avg.clone(), "exp_avg_sq": exp_avg_sq.clone()}
        steps[name] = partial(dense_step, adamw, upstream)

    def timer(step: Callable[[Tensor], None], same_batches: Iterator[Tensor]) -> Callable[[], float]:
        step(next(same_batches))
        return lambda: seconds(partial(step, next(same_batches)))

    shared = [next(stream) for _ in range(rounds + 1)]
    times = race({name: timer(step, iter(shared)) for name, step in steps.items()}, rounds)
    error = (tables.store.current(0, np.arange(vocab)) - weight).norm() / (weight - start).norm()
    assert error < 1e-3, f"the tables are off by {error:.1e} of the distance moved"
    distinct = len(shared[0].unique())
    return Table(
        f"One {vocab:,} × {width:,} table, {count:,} tokens a step ({distinct:,} distinct), after {WARM_UP} steps; "
        f"median of {rounds}.",
        ["", "Time", "Against ours"],
        [[name, show_time(time), f"{time / times['Ours']:.2f}×"] for name, time in times.items()],
    )


def exchanged(tokens: np.ndarray, ranks: int = 8, count: int = 16_384, width: int = 8192) -> Table:
    """What the real exchange hands to its collectives, on one rank of a group that exists in name only."""
    dist.init_process_group("fake", rank=0, world_size=ranks)
    stream, layout = batches(tokens, count, 2**31), Layout(shards=dist.group.WORLD)
    wanted = [np.unique(next(stream)) for _ in range(ranks)]
    touched = np.unique(np.concatenate(wanted))
    route = Route([touched.searchsorted(ids) for ids in wanted], layout, width, torch.device("cpu"), True)
    held = torch.zeros(len(touched), width // ranks)
    with mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as sent:
        route.send_back(route.fetch(held, torch.bfloat16)(), held)
    dist.destroy_process_group()
    leaving = sum(call.args[1][call.args[3][0] :].nbytes for call in sent.call_args_list)
    ours = leaving + 4 * len(wanted[0]) * (ranks - 1)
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


def suite(tokens: np.ndarray) -> Iterator[Table]:
    for shape in SHAPES:
        yield compare(tokens, *shape, rounds=7)
    yield exchanged(tokens)
