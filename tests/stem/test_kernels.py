from pathlib import Path

import numpy as np
import pytest
import torch

from tests.triton_checks import access_bits, architectures, compiling_for, passes_in_the_interpreter
from torchtitan_tst.stem import kernels
from torchtitan_tst.stem.adamw import Update
from torchtitan_tst.stem.groups import Groups
from torchtitan_tst.stem.store import Store


def test_the_table_tests_pass_on_the_kernels():
    assert passes_in_the_interpreter(
        Path(__file__).with_name("test_tables.py"), "-k", "adamw or gated or reading"
    )


def assert_lean(binaries, count):
    assert len(binaries) == count
    for binary in binaries:
        assert binary.spill_bytes == 0, binary.name
        assert 16 not in access_bits(binary.ptx), binary.name  # rows move as vectors


@architectures
@pytest.mark.parametrize("missing", ["up", "gate", None])
def test_gating_kernels_compile(architecture, missing):
    rows, slots = torch.empty(3, 8192, dtype=torch.bfloat16), torch.zeros(3, 6, dtype=torch.int64)
    operands = [None if name == missing else rows for name in ("gate", "up")]
    with compiling_for(architecture) as binaries:
        kernels.gate_forward(*operands, rows, slots, rows.dtype)
        kernels.gate_backward(rows, *operands, rows, slots)
    assert_lean(binaries, 2)


@architectures
@pytest.mark.parametrize("columns", [128, 8192])
def test_table_kernels_compile(architecture, columns):
    store, ids = Store.zeros([0], 3, columns, torch.device("cpu"), (0.9, 0.95), 1e-8), np.arange(3)
    address, rows = (
        (torch.from_numpy(ids), torch.from_numpy(store.coefficients(ids))),
        torch.empty(3, columns),
    )
    with compiling_for(architecture) as binaries:
        kernels.sum_groups(rows.bfloat16(), *Groups.of(address[0][:, None], 3), 1.0, torch.float32)
        kernels.read(store.table(0), *address, rows)
        kernels.update(
            store.table(0), *address, rows, rows, torch.ones(()), Update(1, 0.1, 0.1, (0.9, 0.95), 1e-8)
        )
    assert_lean(binaries, 3)
