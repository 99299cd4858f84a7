"""Plans are keyed by microbatch and made ahead, and neither changes what the tables learn."""

import threading

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from tests.stem.test_tables import every_row, make_tables, run_step
from torchtitan_tst.stem import adamw
from torchtitan_tst.stem.plan import Planner


def backward(tables, ids, number=None):
    for arrive in tables.fetch(ids.to(tables.device), number).values():
        lookup = arrive()
        lookup.rows[lookup.slots].square().sum().backward()


@settings(max_examples=25)
@given(
    sizes=st.lists(st.sampled_from([1, 3, 30]), min_size=2, max_size=6),  # 30 makes a CPU take whole tables
    order=st.permutations(range(3)),
    by_number=st.booleans(),
    host=st.booleans(),
    ahead=st.integers(0, 2),
    settle_at=st.integers(0, 5),
)
def test_any_order_and_lead_gives_dense_adamw(sizes, order, by_number, host, ahead, settle_at):
    tables, random = make_tables(40, 4, host=host, layers=(1, 2)), torch.Generator().manual_seed(0)
    reference = every_row(tables).requires_grad_()
    optimizer = torch.optim.AdamW([reference], lr=0.01, betas=(0.9, 0.95), weight_decay=0.1)
    steps = [torch.randint(40, (3, size, 1), generator=random) for size in sizes]
    planned = 0
    for step, microbatches in enumerate(steps):
        for coming in steps[planned : step + ahead + 1]:
            assert [tables.expect(ids) for ids in coming] == [0, 1, 2]
            tables.plan()
            planned += 1
        if step == settle_at:  # outdates what was worked out ahead
            tables.store.settle()
        for number in order:
            backward(tables, microbatches[number], number if by_number else None)
        tables.step(0.01, 0.1, float("inf"))
        optimizer.zero_grad()
        nn.functional.embedding(microbatches, reference).square().sum().backward()
        optimizer.step()
    torch.testing.assert_close(every_row(tables), reference.detach(), rtol=0, atol=2e-6)


def test_planning_ahead_changes_no_bit_and_stays_off_the_main_thread(device, monkeypatch):
    threads, plan = set(), Planner.plan
    monkeypatch.setattr(
        Planner, "plan", lambda *args, **how: threads.add(threading.current_thread()) or plan(*args, **how)
    )
    steps, results = torch.randint(200, (5, 9, 2), generator=torch.Generator().manual_seed(0)), []
    for ahead in (False, True):
        tables = make_tables(200, 5, device=device)
        for ids in steps if ahead else []:
            tables.expect(ids)
            tables.plan()
        for ids in steps:
            if not ahead:
                tables.expect(ids)
            backward(tables, ids)
            tables.step(0.01, 0.1, 0.01)
        results.append(every_row(tables))
    assert torch.equal(*results) and threads and threading.main_thread() not in threads


def test_announced_ids_may_be_overwritten():
    tables, buffer = make_tables(10, 4), torch.empty(1, 1, dtype=torch.int64)
    for token in (3, 4):
        tables.expect(buffer.fill_(token))
    for token in (3, 4):
        lookup = tables.fetch(buffer.fill_(token))[1]()
        assert torch.equal(lookup.rows[lookup.slots[0, 0]].double(), every_row(tables)[token])


def test_a_microbatch_cannot_be_fetched_twice():
    tables, ids = make_tables(10, 4), torch.tensor([[1]])
    tables.expect(ids)
    tables.fetch(ids, 0)
    with pytest.raises(RuntimeError, match="second time"):
        tables.fetch(ids, 0)


def test_a_host_tables_first_layer_runs_beside_the_later_layers_updates(device, monkeypatch):
    tables, ids = make_tables(50, 4, device=device, host=True, layers=(1, 4)), torch.tensor([[[7]]])
    last, may_go_on, update = tables.store.tables[4], threading.Event(), adamw.update
    before = last.weight[7].clone()

    def held_up(table, *args):
        assert table is not last or may_go_on.wait(20)
        update(table, *args)

    monkeypatch.setattr(adamw, "update", held_up)
    run_step(tables, ids, torch.ones(1, 4))
    tables.expect(ids[0])
    lookups = tables.fetch(ids[0].to(device))
    lookups[1]()
    assert torch.equal(last.weight[7], before)
    may_go_on.set()
    assert torch.equal(lookups[4]().rows[0].cpu(), last.weight[7]) and not torch.equal(last.weight[7], before)


def test_an_update_that_fails_in_the_background_is_not_lost(monkeypatch):
    tables = make_tables(50, 4, host=True)
    monkeypatch.setattr(adamw, "update", lambda *args: 1 / 0)
    run_step(tables, torch.tensor([[[7]]]), torch.ones(1, 4))
    tables._serving.prefetcher.worker.submit(tables.store.apply_updates).exception()
    with pytest.raises(RuntimeError, match="failed part of the way") as failure:
        tables.store.apply_updates()
    assert isinstance(failure.value.__cause__, ZeroDivisionError)


@pytest.mark.parametrize("host", [False, True])
def test_only_the_update_writes_to_a_table(host):
    """A save in the background may be copying the tables until then. The third step takes every row."""
    tables = make_tables(20, 4, host=host)
    for ids in (
        torch.tensor([[3]]),
        torch.tensor([[4]]),
        torch.arange(15)[:, None],
        torch.arange(15)[:, None],
    ):
        before = [tensor.clone() for tensor in tables.store.tables[1]]
        tables.expect(ids)
        backward(tables, ids)
        assert all(map(torch.equal, before, tables.store.tables[1]))
        tables.step(0.01, 0.1, 1.0)
