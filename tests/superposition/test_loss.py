"""The fused head against the paper's loop in float64. test_kernels.py runs this file again on Triton."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.checkpoint import checkpoint

from torchtitan_tst import bag_cross_entropy
from torchtitan_tst.superposition.schedule import slot_weights

WEIGHTINGS = ["auto", "uniform", "power_law", "exponential", "first"]


def papers_loop(hidden, weight, targets, weights, reduction="mean"):
    logits = (hidden.double() @ weight.double().T).flatten(0, -2)
    targets = targets.flatten(0, -2)
    total = sum(
        w * F.cross_entropy(logits, y, reduction="sum") for w, y in zip(weights, targets.T, strict=True)
    )
    count = sum(w * (y != -100).sum().double() for w, y in zip(weights, targets.T, strict=True))
    return total if reduction == "sum" or count == 0 else total / count


def case(positions, width, vocab, bag, *, seed=0, masked=0.2, device="cpu", dtype=torch.float32):
    generator = torch.Generator().manual_seed(seed)
    hidden = torch.randn(*positions, width, generator=generator)
    weight = torch.randn(vocab, width, generator=generator) * 2 / width**0.5
    targets = torch.randint(vocab, (*positions, bag), generator=generator)
    repeated = torch.rand(targets.shape, generator=generator) < 0.3
    targets = torch.where(repeated, targets[..., :1], targets)
    targets[torch.rand(targets.shape, generator=generator) < masked] = -100
    return *(t.to(device, dtype).requires_grad_() for t in (hidden, weight)), targets.to(device)


def assert_matches(actual, expected, inputs, tolerance=2e-5):
    got = (actual, *torch.autograd.grad(actual * 1.7, inputs))
    wanted = (expected, *torch.autograd.grad(expected * 1.7, inputs))
    for a, b in zip(got, wanted, strict=True):
        assert (a.double() - b.double()).norm() <= tolerance * b.double().norm() + 2e-6


@settings(max_examples=40)
@given(
    positions=st.lists(st.integers(1, 5), min_size=1, max_size=2),
    width=st.integers(1, 33),
    vocab=st.integers(2, 300),
    bag=st.integers(1, 17),
    weighting=st.sampled_from(WEIGHTINGS),
    reduction=st.sampled_from(["mean", "sum"]),
    seed=st.integers(0, 2**31),
)
def test_any_shape_matches_the_reference(positions, width, vocab, bag, weighting, reduction, seed):
    hidden, weight, targets = case(positions, width, vocab, bag, seed=seed)
    weights = slot_weights(weighting, bag)
    assert_matches(
        bag_cross_entropy(hidden, weight, targets, weights, reduction),
        papers_loop(hidden, weight, targets, weights.tolist(), reduction),
        (hidden, weight),
    )


@pytest.mark.parametrize("weighting", WEIGHTINGS)
def test_many_chunks_and_blocks(weighting, device):
    hidden, weight, targets = case([11], 7, 33_001, 6, device=device)
    weights = slot_weights(weighting, 6)
    assert_matches(
        bag_cross_entropy(hidden, weight, targets, weights, chunk=4),
        papers_loop(hidden, weight, targets, weights.tolist()),
        (hidden, weight),
    )


def test_float64_is_exact():
    hidden, weight, targets = case([9], 5, 41, 3, dtype=torch.float64)
    assert torch.autograd.gradcheck(
        lambda h, w: bag_cross_entropy(h, w, targets, [3, 2, 1]), (hidden, weight)
    )


def test_large_logits_stay_finite(device):
    hidden, weight, targets = case([9], 16, 101, 4, device=device)
    assert_matches(
        bag_cross_entropy(hidden * 300, weight, targets),
        papers_loop(hidden * 300, weight, targets, [1] * 4),
        (hidden, weight),
        tolerance=2e-4,  # fp32 logits near 2,000 are 1e-4 apart
    )


@pytest.mark.parametrize("positions", [0, 5])
def test_no_targets_give_zero_loss_and_gradients(positions, device):
    hidden, weight, targets = case([positions], 4, 9, 2, masked=1.1, device=device)
    loss = bag_cross_entropy(hidden, weight, targets)
    loss.backward()
    assert loss == 0 and not hidden.grad.any() and not weight.grad.any()


def test_bf16_sums_in_fp32(device):
    hidden, weight, targets = case([200], 16, 17, 4, device=device, dtype=torch.bfloat16)
    loss = bag_cross_entropy(hidden, weight, targets, chunk=1)  # a bf16 sum over 200 chunks would be 2% off
    assert loss.dtype == torch.float32
    assert_matches(loss, papers_loop(hidden, weight, targets, [1] * 4), (hidden, weight), tolerance=8e-3)


def test_autocast_rounds_the_operands(device):
    hidden, weight, targets = case([20], 16, 50, 3, device=device)
    with torch.autocast(device.type, torch.bfloat16):
        loss = bag_cross_entropy(hidden, weight, targets)
    assert loss == bag_cross_entropy(hidden.bfloat16(), weight.bfloat16(), targets)
    assert_matches(loss, papers_loop(hidden, weight, targets, [1] * 3), (hidden, weight), tolerance=2e-2)


@pytest.mark.parametrize("frozen", [0, 1])
def test_a_frozen_operand(frozen, device):
    *operands, targets = case([6], 5, 13, 2, device=device)
    operands[frozen].requires_grad_(False)
    expected = papers_loop(*operands, targets, [1, 1])
    assert_matches(bag_cross_entropy(*operands, targets), expected, [operands[1 - frozen]])
    with torch.no_grad():
        torch.testing.assert_close(bag_cross_entropy(*operands, targets), expected.float())


def test_backward_twice_on_a_retained_graph(device):
    hidden, weight, targets = case([6], 5, 13, 2, device=device)
    loss = bag_cross_entropy(hidden, weight, targets)
    first = torch.autograd.grad(loss, (hidden, weight), retain_graph=True)
    torch.testing.assert_close(torch.autograd.grad(loss, (hidden, weight)), first, rtol=0, atol=0)


@pytest.mark.parametrize("wrap", ["compile", "checkpoint"])
def test_tied_weights_under(wrap, device):
    _, weight, targets = case([3, 4], 8, 29, 3, device=device)
    ids = torch.randint(29, (3, 4), device=device)

    def loss(weight):
        return bag_cross_entropy(weight[ids].tanh(), weight, targets, [3.0, 2.0, 1.0])

    if wrap == "compile":
        actual = torch.compile(loss, fullgraph=True, backend="aot_eager")(weight)
    else:
        actual = checkpoint(loss, weight, use_reentrant=False)
    assert_matches(actual, papers_loop(weight[ids].tanh(), weight, targets, [3, 2, 1]), [weight])


@pytest.mark.parametrize("target", [13, -1])
def test_a_target_outside_the_vocabulary_is_an_error(target):
    hidden, weight, targets = case([6], 5, 13, 2)
    targets[3, 1] = target
    with pytest.raises(RuntimeError, match="outside the vocabulary"):
        bag_cross_entropy(hidden, weight, targets)


def test_wrong_shapes_are_named():
    hidden, weight, targets = case([2, 6], 5, 13, 2)
    with pytest.raises(ValueError, match=r"targets \(…, s\)"):
        bag_cross_entropy(hidden, weight, targets[..., 0])
    with pytest.raises(ValueError, match="slot_weights"):
        bag_cross_entropy(hidden, weight, targets, [1.0])
    with pytest.raises(ValueError, match="chunk"):
        bag_cross_entropy(hidden, weight, targets, chunk=0)


@pytest.mark.gpu
def test_no_host_sync():
    hidden, weight, targets = case([9000], 64, 5000, 6, device="cuda", dtype=torch.bfloat16)
    weights = slot_weights("power_law", 6).cuda()
    bag_cross_entropy(hidden, weight, targets, weights).backward()
    torch.cuda.set_sync_debug_mode("error")
    try:
        loss = bag_cross_entropy(hidden, weight, targets, weights)
        loss.backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert loss.isfinite()
