import os
from pathlib import Path

import pytest
import torch

from tests.triton_checks import access_bits, architectures, compiling_for, passes_in_the_interpreter
from torchtitan_tst.superposition import kernels, softmax
from torchtitan_tst.superposition.loss import logits_buffer

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"


def test_the_loss_tests_pass_on_the_kernel():
    assert passes_in_the_interpreter(
        *map(Path(__file__).with_name, ["test_loss.py", "test_z_loss.py"]), f"{__file__}::TestKernel"
    )


@architectures
@pytest.mark.parametrize(
    ("vocab", "dtype", "bag"),
    [(128_256, torch.bfloat16, 6), (50_257, torch.bfloat16, 1), (151_936, torch.float32, 16)],
)
def test_the_launched_kernels_are_lean(architecture, vocab, dtype, bag):
    logits = logits_buffer(2, vocab, dtype, torch.device("cpu"))
    targets, shares = torch.zeros(2, bag, dtype=torch.int64), torch.ones(2, bag)
    with compiling_for(architecture) as binaries:
        kernels.to_gradient_(logits, targets, shares, None)
        kernels.to_gradient_(logits, targets, shares, kernels.logsumexp(logits))
    for binary, passes in zip(binaries, (2, 1, 1), strict=True):
        # At 64 registers or fewer, an SM holds two programs or more.
        assert binary.spill_bytes == 0 and binary.registers <= 64
        assert not any("bar." in loop or "barrier." in loop for loop in binary.loops)
        over_the_row = [loop for loop in binary.loops if "ex2" in loop]
        assert len(over_the_row) == passes
        assert {bits for loop in over_the_row for bits in access_bits(loop)} == {128}
        assert access_bits(binary.ptx).count(16) <= 2  # the targets' logits, and no scalar tail


@pytest.mark.parametrize("where", ["cpu"] if INTERPRETED else [pytest.param("cuda", marks=pytest.mark.gpu)])
class TestKernel:
    def test_rows_past_two_billion_logits(self, where):
        # On a CPU, the pages between the rows are never touched, so they take no memory.
        logits = torch.empty(3, 2**30 + 64, dtype=torch.float16, device=where)[:, :50].normal_()
        targets, shares = torch.randint(50, (3, 4), device=where), torch.rand(3, 4, device=where)
        expected = logits.float().contiguous()
        losses = softmax.to_gradient_(expected, targets, shares, None)
        torch.testing.assert_close(kernels.to_gradient_(logits, targets, shares, None), losses)
        torch.testing.assert_close(logits, expected.half())

    @pytest.mark.parametrize("vocab", [1, 7, 8, 4096, 4097, 8192 + 9])
    def test_the_padding_after_a_row_is_not_read(self, where, vocab):
        padded = torch.full((3, vocab + 16), torch.nan, device=where)
        logits = padded[:, :vocab].normal_(std=5)
        targets, shares = torch.randint(vocab, (3, 2), device=where), torch.rand(3, 2, device=where)
        expected = logits.double()
        losses = softmax.to_gradient_(expected, targets, shares.double(), None)
        torch.testing.assert_close(kernels.to_gradient_(logits, targets, shares, None), losses.float())
        torch.testing.assert_close(logits, expected.float())
        assert padded[:, vocab + 3 :].isnan().all()

    def test_vocabulary_shards_add_up(self, where):
        logits = torch.randn(5, 41, device=where)
        targets, shares = torch.randint(41, (5, 3), device=where), torch.rand(5, 3, device=where)
        shards = {0: logits[:, :21].clone(), 21: logits[:, 21:].clone()}
        whole = torch.stack([kernels.logsumexp(shard) for shard in shards.values()]).logsumexp(0)
        losses = sum(kernels.to_gradient_(z, targets - first, shares, whole) for first, z in shards.items())
        torch.testing.assert_close(losses, softmax.to_gradient_(logits, targets, shares, None))
        torch.testing.assert_close(torch.cat(list(shards.values()), 1), logits)
