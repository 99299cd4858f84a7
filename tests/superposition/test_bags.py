import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from torchtitan_tst import bag_cross_entropy, bag_embedding, fold
from torchtitan_tst.runs.length import tokens_read
from torchtitan_tst.superposition.bags import shard_of_bag_embedding, stand_ins
from torchtitan_tst.superposition.schedule import Schedule, slot_weights
from torchtitan_tst.timeline import Timeline


@given(length=st.integers(1, 9), s=st.integers(1, 9))
def test_fold_follows_the_papers_indices(length, s):
    tokens = torch.arange((length + 1) * s)
    bags = [[j * s + i for i in range(s)] for j in range(length + 1)]
    assert [t.tolist() for t in fold(tokens, s)] == [bags[:-1], bags[1:]]
    assert [t.tolist() for t in fold(tokens, s, "input")] == [bags[:-1], [bag[:1] for bag in bags[1:]]]
    inputs, targets = fold(torch.arange(length + s), s, "output")
    assert inputs.tolist() == [[j] for j in range(length)]
    assert targets.tolist() == [[j + 1 + i for i in range(s)] for j in range(length)]


@pytest.mark.parametrize(("length", "s"), [(10, 3), (3, 3), (8, 0)])
def test_fold_refuses_rows_that_are_not_whole_bags(length, s):
    with pytest.raises(ValueError, match="bag"):
        fold(torch.arange(length), s)


@pytest.mark.parametrize("s", [1, 3, 16])
def test_bag_embedding_is_the_mean(s, device):
    weight = torch.randn(11, 7, device=device, requires_grad=True)
    ids = torch.randint(11, (2, 5, s), device=device)
    actual, expected = bag_embedding(ids, weight), weight[ids].mean(-2)
    upstream = torch.randn_like(actual)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(out, weight, upstream) for out in (actual, expected)))
    shards = shard_of_bag_embedding(ids, weight[:6], 0) + shard_of_bag_embedding(ids, weight[6:], 6)
    torch.testing.assert_close(shards, expected)


def test_bf16_bags_are_rounded_once(device):
    weight = torch.tensor([[256.0], [1.0]], dtype=torch.bfloat16, device=device)  # in bf16, 256 + 1 is 256
    assert bag_embedding(torch.tensor([[0] + [1] * 15], device=device), weight) == 17


class LargestTensor(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        out = func(*args, **(kwargs or {}))
        if func.is_view or func._schema.is_mutable:  # no new memory
            return out
        sizes = [t.numel() for t in torch.utils._pytree.tree_leaves(out) if isinstance(t, torch.Tensor)]
        self.elements = max([self.elements, *sizes])
        return out


def test_bag_embedding_never_builds_a_row_for_each_token():
    weight = torch.randn(50, 64, requires_grad=True)
    with LargestTensor() as largest:
        bag_embedding(torch.randint(50, (200, 16)), weight).sum().backward()
    assert largest.elements == 200 * 64


def test_the_heads_buffer_does_not_grow_with_positions(monkeypatch):
    from torchtitan_tst.superposition import loss

    sizes, allocate = [], loss.large_empty
    monkeypatch.setattr(loss, "large_empty", lambda r, c, *rest: sizes.append(r * c) or allocate(r, c, *rest))
    for positions in (2048, 16384):
        bag_cross_entropy(torch.randn(positions, 4), torch.randn(512, 4), torch.randint(512, (positions, 2)))
    assert sizes[:2] == sizes[2:] and max(sizes) < 2048 * 512


def test_a_bag_with_a_separator_stands_in_as_one():
    bags = torch.tensor([[[5, 6, 7], [8, 0, 9], [3, 4, 0]]])
    assert stand_ins(bags, 0).tolist() == [[7, 0, 0]]


def test_slot_weights_follow_the_paper():
    for weighting, expected in {
        "uniform": [1, 1, 1],
        "power_law": [1, 1 / 2, 1 / 3],
        "exponential": [1, 1 / math.e, 1 / math.e**2],
        "first": [1, 0, 0],
    }.items():
        weights = slot_weights(weighting, 3)
        assert (weights / weights[0]).tolist() == pytest.approx(expected)
        assert weights.mean() == pytest.approx(1)
    assert torch.equal(slot_weights("auto", 7), slot_weights("uniform", 7))
    assert torch.equal(slot_weights("auto", 8), slot_weights("power_law", 8))


@given(switch=st.integers(0, 9), first=st.integers(1, 12), count=st.integers(0, 12))
def test_tokens_add_up_across_the_switch(switch, first, count):
    schedule = Schedule(switch, bag_size=6)
    expected = sum(schedule.bag_size_at(step) for step in range(first, first + count))
    assert tokens_read(Timeline.of(1), schedule, 1, first - 1, first + count - 1) == expected
