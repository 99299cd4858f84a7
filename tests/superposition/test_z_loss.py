"""The z-loss, against plain PyTorch. test_kernels.py runs this file again on Triton."""

from hypothesis import given, settings
from hypothesis import strategies as st

from tests.superposition.test_loss import assert_matches, case
from torchtitan_tst import bag_cross_entropy


def reference(hidden, weight, targets, z_loss):
    logits = hidden.double() @ weight.double().T
    log_sum = logits.logsumexp(-1, keepdim=True)
    losses = log_sum - logits.gather(-1, targets.clamp(min=0)) + z_loss * log_sum**2
    return losses[targets >= 0].sum()


@settings(max_examples=8)
@given(st.integers(1, 3), st.integers(2, 200), st.integers(1, 4), st.integers(0, 999))
def test_the_z_loss_follows_its_formula(positions, vocab, bag, seed):
    hidden, weight, targets = case((2, positions), 5, vocab, bag, seed=seed)
    actual = bag_cross_entropy(hidden, weight, targets, reduction="sum", z_loss=0.03)
    assert_matches(actual, reference(hidden, weight, targets, 0.03), (hidden, weight))


def test_the_z_loss_over_many_chunks(device):
    hidden, weight, targets = case((3, 5), 9, 2500, 3, device=device)
    actual = bag_cross_entropy(hidden, weight, targets, reduction="sum", z_loss=0.01, chunk=2)
    assert_matches(actual, reference(hidden, weight, targets, 0.01), (hidden, weight))
