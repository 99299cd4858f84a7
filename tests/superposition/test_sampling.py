"""The sampled softmax and the z-loss, against plain PyTorch. test_kernels.py runs this file again on Triton."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.superposition.test_loss import assert_matches, case, papers_loop
from torchtitan_tst import bag_cross_entropy, draw_sample
from torchtitan_tst.superposition import sampling
from torchtitan_tst.superposition.loss_config import Loss, last_sampled_step


def reference(hidden, weight, targets, z_loss=0.0, sample=None):
    """All the logits in float64, with those outside a group's sample at −∞."""
    logits = hidden.double() @ weight.double().T
    if sample is not None:
        boosts = logits.new_full((len(sample.ids), len(weight) + 1), -torch.inf)
        boosts = boosts.scatter(1, sample.ids, sample.boosts.double())[:, None, :-1]
        logits = logits + boosts.repeat_interleave(len(hidden) // len(boosts), dim=0)
    log_sum = logits.logsumexp(-1, keepdim=True)
    losses = log_sum - logits.gather(-1, targets.clamp(min=0)) + z_loss * log_sum**2
    return losses[targets >= 0].sum()


@settings(max_examples=8)
@given(st.integers(1, 3), st.integers(2, 200), st.integers(1, 4), st.integers(0, 999))
def test_the_z_loss_follows_its_formula(positions, vocab, bag, seed):
    hidden, weight, targets = case((2, positions), 5, vocab, bag, seed=seed)
    actual = bag_cross_entropy(hidden, weight, targets, reduction="sum", z_loss=0.03)
    assert_matches(actual, reference(hidden, weight, targets, 0.03), (hidden, weight))


@pytest.mark.parametrize(
    ("vocab", "others", "bag", "chunk"), [(333, 64, 1, None), (2500, 1100, 3, 2), (90, 80, 2, 4)]
)
def test_a_sampled_loss_is_the_softmax_over_the_sample(vocab, others, bag, chunk, device):
    hidden, weight, targets = case((3, 5), 9, vocab, bag, device=device)
    sample = draw_sample(targets.cpu(), vocab, others, 0, device)
    assert len(sample.ids) == 3
    actual = bag_cross_entropy(
        hidden, weight, targets, reduction="sum", z_loss=0.01, sample=sample, chunk=chunk
    )
    assert_matches(actual, reference(hidden, weight, targets, 0.01, sample), (hidden, weight))


def test_a_sample_of_every_token_gives_the_plain_loss():
    hidden, weight, targets = case((2, 4), 5, 70, 2)
    actual = bag_cross_entropy(hidden, weight, targets, sample=draw_sample(targets, 70, 69, 0))
    assert_matches(actual, papers_loop(hidden, weight, targets, [1, 1]), (hidden, weight))


@pytest.mark.parametrize("frozen", [0, 1])
def test_a_frozen_operand_under_sampling(frozen):
    *operands, targets = case((2, 3), 5, 200, 1)
    operands[frozen].requires_grad_(False)
    sample = draw_sample(targets, 200, 64, 0)
    actual = bag_cross_entropy(*operands, targets, reduction="sum", sample=sample)
    assert_matches(actual, reference(*operands, targets, sample=sample), [operands[1 - frozen]])


def test_the_normalizer_is_unbiased():
    """Each token's weight in the estimate, averaged over many draws, is 1."""
    vocab, targets = 150, torch.arange(0, 150, 7).view(1, -1, 1)
    draws = [draw_sample(targets, vocab, 64, seed) for seed in range(6000)]
    weights = sum(torch.zeros(vocab).index_add(0, draw.ids[0], draw.boosts[0].exp()) for draw in draws) / len(
        draws
    )
    assert (weights[::7] == 1).all() and (weights - 1).abs().max() < 0.03


@given(st.integers(64, 400), st.integers(65, 3000), st.integers(1, 4), st.integers(0, 999))
def test_a_sample_holds_its_targets_and_enough_others(others, vocab, bag, seed):
    targets = case((2, 30), 1, vocab, bag, seed=seed)[2]
    sample = draw_sample(targets, vocab, others, seed)
    [ids], [boosts], own = sample.ids.tolist(), sample.boosts, set(targets[targets >= 0].tolist())
    assert ids == sorted(set(ids)) and own <= set(ids) <= set(range(vocab))
    assert min(vocab, len(own) + others) <= len(ids) < len(own) + others + 64
    assert boosts.exp().sum().item() == pytest.approx(vocab, rel=1e-5)
    assert not boosts[[token in own for token in ids]].any()


def test_a_groups_draw_depends_on_the_seed_and_not_on_its_microbatch():
    targets = torch.randint(50_000, (4, 4096, 1), generator=torch.Generator().manual_seed(0))
    together, alone = (draw_sample(part, 50_000, 512, [-7, 2**64 - 1, 1]) for part in (targets, targets[2:3]))
    assert torch.equal(together.ids[2, : alone.ids.shape[1]], alone.ids[0])
    assert not torch.equal(draw_sample(targets[2:3], 50_000, 512, [-7, 2**64 - 1, 2]).ids, alone.ids)


@pytest.mark.parametrize(
    ("shape", "vocab", "expected"),
    [
        ((64, 4096, 6), 128_256, 1),
        ((64, 2048, 1), 32_000, 2),
        ((64, 256, 4), 8192, 4),
        ((6, 256, 1), 8192, 2),
    ],
)
def test_groups_shrink_as_bags_grow(shape, vocab, expected):
    assert sampling.group_sequences(*shape, vocab) == expected


def test_a_sample_of_other_targets_is_refused():
    hidden, weight, targets = case((1, 40), 5, 3000, 1)
    with pytest.raises(RuntimeError, match="drawn for other targets"):
        bag_cross_entropy(hidden, weight, targets, sample=draw_sample(targets + 1, 3000, 64, 0))
    with pytest.raises(ValueError, match="another vocabulary"):
        bag_cross_entropy(hidden, weight, targets, sample=draw_sample(targets, 3001, 64, 0))


@pytest.mark.parametrize(
    ("ratio", "steps", "last"), [(0.1, 20_000, 18_000), (0.07, 100, 93), (0.1, 6, 5), (0, 6, 6)]
)
def test_the_last_part_of_a_run_is_never_rounded_away(ratio, steps, last):
    assert last_sampled_step(Loss(sampled_tokens=64, whole_vocab_ratio=ratio), steps) == last
