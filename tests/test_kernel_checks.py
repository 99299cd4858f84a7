"""The start-up comparison of kernels with their twins. Without a GPU, the kernels run in Triton's interpreter."""

import os

import pytest
import torch

from tests.triton_checks import passes_in_the_interpreter
from torchtitan_tst import kernel_checks
from torchtitan_tst.errors import UsageError
from torchtitan_tst.stem import kernels as stem_kernels
from torchtitan_tst.superposition import kernels as head_kernels

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"


def check_all(device, dtype, width):
    for sharded in (False, True):
        kernel_checks.check_head(width, [1, 3], dtype, device, sharded=sharded)
    for mode in ("up", "gate", "add"):
        kernel_checks.check_feed_forward(width, mode, [3], dtype, device, 2 if mode == "add" else 1)
    kernel_checks.check_gradient_sum(width, dtype, device)
    kernel_checks.check_table_update(width, (0.9, 0.95), 1e-8, device)


@pytest.mark.slow
def test_the_checks_hold_in_the_interpreter():
    assert passes_in_the_interpreter(f"{__file__}::TestOnKernels")


@pytest.mark.parametrize("where", ["cpu"] if INTERPRETED else [pytest.param("cuda", marks=pytest.mark.gpu)])
class TestOnKernels:
    @pytest.mark.parametrize(("dtype", "width"), [(torch.float32, 1), (torch.bfloat16, 77)])
    def test_right_kernels_pass(self, where, dtype, width):
        check_all(torch.device(where), dtype, width)

    @pytest.mark.parametrize(
        ("module", "name", "spoil"),
        [
            (head_kernels, "to_gradient_", lambda result, args: args[0][:, 5].zero_()),  # one logit of a row
            (head_kernels, "logsumexp", lambda result, args: result.add_(0.01)),
            (stem_kernels, "gate_backward", lambda result, args: result[1].mul_(1.025)),
            (stem_kernels, "sum_groups", lambda result, args: result[0].fill_(torch.nan)),
            (stem_kernels, "update", lambda result, args: args[0].exp_avg_sq.mul_(1.001)),
        ],
    )
    @pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
    def test_a_wrong_kernel_is_refused(self, where, monkeypatch, module, name, spoil, dtype):
        def wrong(*args, right=getattr(module, name), **more):  # noqa: B008
            spoil(result := right(*args, **more), args)
            return result

        monkeypatch.setattr(module, name, wrong)
        with pytest.raises(UsageError, match="kernel gives wrong results"):
            check_all(torch.device(where), dtype, 9)
