"""The output projection and its loss, forward and backward."""

from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.measure import DEVICE, DTYPE, GPU, Table, peak_bytes, race, reset_peak, seconds, show_time
from torchtitan_tst import bag_cross_entropy

Loss = Callable[[Tensor, Tensor, Tensor], Tensor]
FLOOR = "The three matrix products"
# Positions, width and vocabulary. Chunk and tile sizes were tuned on the CPU's first shape only.
SHAPES = (
    [(8192, 576, 128_256), (8192, 2048, 128_256), (3000, 960, 50_257)]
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
