import os
from pathlib import Path

import pytest
import torch

from tests.triton_checks import architectures, compile_for, passes_in_the_interpreter
from torchtitan_tst.superposition import kernels, softmax

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"


def test_the_loss_tests_pass_on_the_kernel():
    assert passes_in_the_interpreter(Path(__file__).with_name("test_loss.py"), f"{__file__}::TestKernel")


@architectures
@pytest.mark.parametrize("dtype", ["*bf16", "*fp32"])
def test_kernels_compile(architecture, dtype):
    settings = {"vocab": 128_256, **kernels.launch_settings(128_256)}
    assert compile_for(architecture, kernels.logsumexp_kernel, [dtype, "*fp32", "i32"], **settings)
    types = [dtype, "*i64", "*fp32", "*fp32"]
    for more, constants in [
        (["*fp32", "i32"], {"SHARDED": True, "SLOTS": 8, "bag": 6}),
        (["i32"], {"SHARDED": False, "SLOTS": 1, "bag": 1, "whole": None}),
    ]:
        assert compile_for(architecture, kernels.gradient_kernel, types + more, **constants, **settings)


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

    def test_vocabulary_shards_add_up(self, where):
        logits = torch.randn(5, 41, device=where)
        targets, shares = torch.randint(41, (5, 3), device=where), torch.rand(5, 3, device=where)
        shards = {0: logits[:, :21].clone(), 21: logits[:, 21:].clone()}
        whole = torch.stack([kernels.logsumexp(shard) for shard in shards.values()]).logsumexp(0)
        losses = sum(kernels.to_gradient_(z, targets - first, shares, whole) for first, z in shards.items())
        torch.testing.assert_close(losses, softmax.to_gradient_(logits, targets, shares, None))
        torch.testing.assert_close(torch.cat(list(shards.values()), 1), logits)
