"""The tables against a plain nn.Embedding under torch.optim.AdamW. test_kernels.py runs this on Triton too."""

import math
import os

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from tests.superposition.test_bags import LargestTensor
from torchtitan_tst.errors import UsageError
from torchtitan_tst.stem.exchange import Layout
from torchtitan_tst.stem.feed_forward import gated_lookup
from torchtitan_tst.stem.idle import IdleSteps
from torchtitan_tst.stem.store import Store
from torchtitan_tst.stem.tables import Tables

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
CPU = torch.device("cpu")


def make_tables(vocab, width, *, betas=(0.9, 0.95), device=CPU, host=False, layers=(1,), optimizer="adamw"):
    store = Store.zeros(layers, vocab, width, CPU if host else device, betas, 1e-8, optimizer)
    store.draw(width, range(width), 1.0, 0, device)
    return Tables(store, width, Layout(), device, torch.float32, host=host)


def run_step(tables, microbatches, upstream, lr=1e-3, decay=0.1, max_norm=1.0):
    """A step in which each bag's mean row gets the gradient `upstream`."""
    for ids in microbatches:
        tables.expect(ids)
    for ids in microbatches:
        for arrive in tables.fetch(ids.to(tables.device)).values():
            lookup = arrive()
            (lookup.rows[lookup.slots].mean(1) * upstream.to(tables.device)).sum().backward()
    tables.step(lr, decay, max_norm)


def every_row(tables):
    return tables.store.current(1, np.arange(tables.store.vocab)).cpu().double()


@pytest.mark.parametrize(
    ("betas", "host", "decay"),
    [
        ((0.9, 0.95), False, 0.1),
        ((0.9, 0.999), True, 0.1),
        ((0.95, 0.95), False, 0.0),
        ((0.0, 0.9), False, 0.3),
    ][: 1 if INTERPRETED else None],
)
def test_matches_dense_adamw(betas, host, decay, device):
    vocab, width, steps, positions = (12, 9, 40, 1) if INTERPRETED else (300, 9, 420, 6)
    tables = make_tables(vocab, width, betas=betas, device=device, host=host)
    start = every_row(tables)
    reference = nn.Embedding.from_pretrained(start.clone(), freeze=False)
    adamw = torch.optim.AdamW(reference.parameters(), betas=betas, eps=1e-8, weight_decay=decay)
    generator = torch.Generator().manual_seed(0)
    zipf = torch.arange(1.0, vocab - 1) ** -1.5  # the last two ids never occur
    magnitudes = torch.logspace(0, -10, width)  # on both sides of eps

    for step in range(1, steps + 1):
        lr = 0.02 * min(step / 30, 0.55 + 0.45 * math.cos(math.pi * step / steps))
        bag = 3 if step < steps // 3 else 1
        ids = torch.multinomial(zipf, 2 * positions * bag, True, generator=generator).view(2, positions, bag)
        upstream = torch.randn(positions, width, generator=generator) * magnitudes
        run_step(tables, ids, upstream, lr, decay, max_norm=2.0)

        adamw.zero_grad()
        (reference(ids).mean(-2) * upstream).sum().backward()
        norm = nn.utils.clip_grad_norm_(reference.parameters(), 2.0)
        assert tables.last_norm.item() == pytest.approx(norm.item(), rel=1e-5)
        adamw.param_groups[0]["lr"] = lr
        adamw.step()

    idle = tables.store.idle.step - tables.store.clocks
    assert INTERPRETED or ((idle > 300) & (idle < steps)).any()
    moved = (reference.weight - start).norm(dim=1)
    assert ((every_row(tables) - reference.weight).norm(dim=1) <= 1e-4 * moved).all()
    tables.store.settle()
    weight, exp_avg, exp_avg_sq = (tensor.cpu().double() for tensor in tables.store.tables[1])
    assert ((weight - reference.weight).norm(dim=1) <= 1e-4 * moved).all()
    torch.testing.assert_close(exp_avg, adamw.state[reference.weight]["exp_avg"], rtol=1e-3, atol=1e-7)
    torch.testing.assert_close(exp_avg_sq, adamw.state[reference.weight]["exp_avg_sq"], rtol=1e-4, atol=1e-30)


@settings(max_examples=30)
@given(
    betas=st.sampled_from([(0.9, 0.95), (0.9, 0.999), (0.8, 0.99), (0.95, 0.98), (0.5, 0.5)]),
    clock=st.sampled_from([1, 2, 17, 400]),
    idle=st.sampled_from([1, 2, 3, 5, 40, 1200]),
    seed=st.integers(0, 999),
)
def test_idle_steps_equal_a_replay(betas, clock, idle, seed):
    steps, rng = IdleSteps(betas, 1e-8), np.random.default_rng(seed)
    root = np.logspace(-12, 1, 14)
    weight, mean, square = np.zeros(14), root.copy(), root**2
    for step in range(1, clock + idle + 1):
        lr = rng.choice([0, 1e-2, 1e-2, 3e-3]) * rng.random()
        steps.advance(lr, 0.1)
        if step > clock:
            mean, square = mean * betas[0], square * betas[1]
            unbiased = mean / (1 - betas[0] ** step), square / (1 - betas[1] ** step)
            weight = weight * (1 - lr * 0.1) - lr * unbiased[0] / (np.sqrt(unbiased[1]) + 1e-8)
    decay, _, _, *rule = steps.coefficients(np.array([clock]))[0].astype(float)
    weights, offsets = np.split(np.array(rule)[:, None], 2)
    np.testing.assert_allclose(-decay * root * (weights / (root + offsets)).sum(0), weight, rtol=5e-6)


def test_betas_under_which_rows_never_rest_are_refused():
    with pytest.raises(UsageError, match="beta1"):
        IdleSteps((0.99, 0.9), 1e-8)


def test_reading_rows_does_not_change_the_run(device):
    results = []
    for reads in (False, True):
        tables = make_tables(20, 4, device=device)
        for step in range(8):
            run_step(tables, torch.tensor([[[step % 5]]]), torch.ones(1, 4))
            if reads:
                with torch.no_grad():
                    seen = tables.fetch(torch.arange(20, device=device)[:, None])[1]()
                assert torch.equal(seen.rows[seen.slots[:, 0]].cpu().double(), every_row(tables))
        results.append(every_row(tables))
    assert torch.equal(*results)


def test_no_step_allocates_a_whole_table():
    tables = make_tables(1000, 64)
    with LargestTensor() as largest:
        run_step(tables, torch.randint(1000, (2, 8, 1)), torch.ones(8, 64))
    assert largest.elements < 1000 * 64 / 10


def test_ids_that_were_not_announced_are_an_error():
    tables = make_tables(10, 4)
    tables.expect(torch.tensor([1, 2]))
    with pytest.raises(RuntimeError, match="expect"):
        tables.fetch(torch.tensor([[1], [3]]))


def test_the_start_is_xavier_normal_however_the_columns_are_split():
    whole = make_tables(500, 100, layers=(1, 4)).store.tables
    assert whole[1].weight.std() == pytest.approx(math.sqrt(2 / 600), rel=0.02)
    assert not torch.equal(whole[1].weight, whole[4].weight)
    part = Store.zeros([4], 500, 47, CPU, (0.9, 0.95), 1e-8)
    part.draw(100, range(25, 72), 1.0, 0, CPU)
    assert torch.equal(part.tables[4].weight, whole[4].weight[:, 25:72])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize(("bag", "width"), [(1, 1031), (5, 7)])
@pytest.mark.parametrize("mode", ["up", "gate", "add"])
def test_gated_lookup_follows_the_paper(mode, bag, width, dtype, device):
    from torchtitan_tst.stem.groups import Groups

    generator = torch.Generator().manual_seed(0)
    gate, up, rows, upstream = (
        torch.randn(n, width, generator=generator).to(device, dtype) for n in (11, 11, 4, 11)
    )
    slots = torch.randint(3, (11, bag), generator=generator).to(device)  # the last row is never read
    ours = [tensor.requires_grad_() for tensor in (gate, up, rows)]
    g, u, table = exact = [tensor.detach().double().requires_grad_() for tensor in ours]
    row, silu = table[slots].mean(1), nn.functional.silu
    expected = {"up": silu(g) * row, "gate": silu(row) * u, "add": silu(g) * (u + row)}[mode]
    actual = gated_lookup(
        None if mode == "gate" else gate, None if mode == "up" else up, rows, slots, *Groups.of(slots, 4)
    )
    actual.backward(upstream)
    expected.backward(upstream.double())
    for got, wanted in [(actual, expected), *((a.grad, b.grad) for a, b in zip(ours, exact, strict=True))]:
        assert (got is None) == (wanted is None)
        assert got is None or (got - wanted).norm() <= 4 * torch.finfo(dtype).eps * wanted.norm()
