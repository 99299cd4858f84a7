"""The output projection and its loss, forward and backward."""

from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.measure import DEVICE, DTYPE, GPU, Table, peak_bytes, race, reset_peak, seconds, show_time
from torchtitan_tst import bag_cross_entropy, draw_sample

Loss = Callable[[Tensor, Tensor, Tensor], Tensor]
SEQ_LEN = 4096
FLOOR = "The three matrix products"
# Positions, width and vocabulary. Chunk and tile sizes were tuned on the CPU's first shape only.
SHAPES = (
    [(16384, 576, 128_256), (16384, 2048, 128_256), (3000, 960, 50_257)]
    if GPU
    else [(2048, 576, 49_152), (300, 960, 32_000), (5000, 128, 10_007)]
)


def bag_loop(logits: Tensor, targets: Tensor) -> Tensor:
    """The paper's listing: one cross-entropy for each slot, on all the logits in fp32."""
    logits = logits.float()
    return sum(F.cross_entropy(logits, slot) for slot in targets.unbind(1)) / targets.shape[1]


def papers_head(hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    return bag_loop(hidden @ weight.T, targets)


def single_target_rivals() -> Iterator[tuple[str, Loss]]:
    if hasattr(F, "linear_cross_entropy"):
        yield "`F.linear_cross_entropy`", F.linear_cross_entropy
        yield (
            "The same, chunked",
            partial(F.linear_cross_entropy, options=torch.nn.LinearCrossEntropyOptions()),
        )
    if GPU and find_spec("liger_kernel"):
        from liger_kernel.transformers.functional import liger_fused_linear_cross_entropy

        yield "Liger", liger_fused_linear_cross_entropy
    if GPU and find_spec("cut_cross_entropy"):
        from cut_cross_entropy import linear_cross_entropy

        yield "cut-cross-entropy, unfiltered", partial(linear_cross_entropy, filter_eps=None)
    if GPU and find_spec("quack"):
        from quack.linear_cross_entropy import chunked_linear_cross_entropy

        yield "quack", chunked_linear_cross_entropy


def compare(positions: int, width: int, vocab: int, rounds: int) -> Table:
    torch.manual_seed(0)
    torch.compiler.reset()
    hidden = torch.randn(positions, width, device=DEVICE, dtype=DTYPE, requires_grad=True)
    weight = (torch.randn(vocab, width, device=DEVICE, dtype=DTYPE) / width**0.5).requires_grad_()
    targets = {s: torch.randint(vocab, (positions, s), device=DEVICE) for s in (1, 6, 16)}

    def run(loss_of: Loss, bag: Tensor) -> tuple[Tensor, ...]:
        loss = loss_of(hidden, weight, bag)
        return loss.detach(), *torch.autograd.grad(loss, (hidden, weight))

    logits, of_hidden, of_weight = (
        hidden.new_empty(positions, vocab),
        *map(torch.empty_like, (hidden, weight)),
    )

    @torch.no_grad()
    def floor() -> None:
        torch.mm(hidden, weight.T, out=logits)
        torch.mm(logits, weight, out=of_hidden)
        torch.mm(logits.T, hidden, out=of_weight)

    compiled = torch.compile(papers_head, dynamic=False)
    work = {
        **{("Ours", s): partial(run, bag_cross_entropy, bag) for s, bag in targets.items()},
        **{("The paper's loop", s): partial(run, papers_head, targets[s]) for s in (1, 6)},
        **{("The paper's loop, compiled", s): partial(run, compiled, targets[s]) for s in (1, 6)},
        **{(name, 1): partial(run, rival, targets[1][:, 0]) for name, rival in single_target_rivals()},
    }
    expected, memory = {}, {}
    for (name, s), call in work.items():
        results = call()
        for actual, wanted in zip(results, expected.setdefault(s, results), strict=True):
            error = (actual.float() - wanted.float()).norm() / wanted.float().norm()
            assert error < (2e-2 if GPU else 1e-4), f"{name} at s={s} is off by {error:.1e}"
    for key, call in work.items():
        before = reset_peak()
        call()
        memory[key] = f"{(peak_bytes() - before) / 2**20:,.0f} MiB"
    floor()
    work["Ours", 1]()  # measuring memory took its buffers away
    times = race({key: partial(seconds, call) for key, call in {(FLOOR, ""): floor, **work}.items()}, rounds)
    rows = [
        [
            name,
            str(s),
            show_time(time),
            f"{time / times[FLOOR, '']:.2f}×",
            f"{time / times['Ours', s]:.2f}×" if s else "",
            memory.get((name, s), ""),
        ]
        for (name, s), time in times.items()
    ]
    method = f"{positions:,} positions, width {width:,}, vocabulary {vocab:,}; median of {rounds}."
    return Table(method, ["", "s", "Time", "Against the floor", "Against ours", "Added memory"], rows)


def suite(tokens: object) -> Iterator[Table]:
    for shape in SHAPES:
        yield compare(*shape, rounds=9 if GPU else 5)


def compare_sampled(
    tokens: np.ndarray, sequences: int, width: int, vocab: int, others: int, rounds: int
) -> Table:
    """On real text, since the work depends on how many of the targets are distinct."""
    torch.manual_seed(0)
    hidden = torch.randn(sequences, SEQ_LEN, width, device=DEVICE, dtype=DTYPE, requires_grad=True)
    weight = (torch.randn(vocab, width, device=DEVICE, dtype=DTYPE) / width**0.5).requires_grad_()
    starts = np.random.default_rng(0).integers(len(tokens) - 6 * SEQ_LEN, size=(sequences, 1))

    def run(targets: Tensor, sample: object) -> float:
        loss = bag_cross_entropy(hidden, weight, targets, sample=sample)
        torch.autograd.grad(loss, (hidden, weight))
        return loss.item()

    rows = []
    for s in (1, 6):
        targets = torch.from_numpy(tokens[starts + np.arange(s * SEQ_LEN)] % vocab).view(
            sequences, SEQ_LEN, s
        )
        draw = partial(draw_sample, targets, vocab, others, 0, DEVICE)
        whole, sampled = (partial(run, targets.to(DEVICE), sample) for sample in (None, draw()))
        assert abs(sampled() / whole() - 1) < 1e-3, f"the sampled loss at s={s} is off"
        times = race({work: partial(seconds, work) for work in (whole, sampled, draw)}, rounds)
        size, speed_up = draw().sizes().float().mean(), times[whole] / times[sampled]
        timings = (
            show_time(times[whole]),
            show_time(times[sampled]),
            f"{speed_up:.1f}×",
            show_time(times[draw]),
        )
        rows.append([str(s), f"{size:,.0f}", *timings])
    method = (
        f"{sequences * SEQ_LEN:,} positions, width {width:,}, vocabulary {vocab:,}, {others:,} sampled tokens; "
        f"median of {rounds}."
    )
    return Table(
        method, ["s", "Rows for a group", "Whole", "Sampled", "Speed-up", "Drawing, a step ahead"], rows
    )


def sampled_suite(tokens: np.ndarray) -> Iterator[Table]:
    for shape in [(8, 576, 128_256, 8192), (3, 2048, 50_257, 3000)] if GPU else [(1, 576, 128_256, 8192)]:
        yield compare_sampled(tokens, *shape, rounds=9 if GPU else 3)
