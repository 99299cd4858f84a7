from pathlib import Path

import pytest

from tests.triton_checks import architectures, compile_for, passes_in_the_interpreter
from torchtitan_tst.stem import kernels


def test_the_table_tests_pass_on_the_kernels():
    assert passes_in_the_interpreter(
        Path(__file__).with_name("test_tables.py"), "-k", "adamw or gated or reading"
    )


@architectures
@pytest.mark.parametrize("missing", ["up", "gate", None])
def test_gating_kernels_compile(architecture, missing):
    constants = {"BAG": 6, "BLOCK": kernels.MAX_BLOCK, **({missing: None} if missing else {})}
    inputs = ["*bf16"] * (2 if missing else 3) + ["*i64"]
    assert compile_for(architecture, kernels.gate_forward_kernel, [*inputs, "*bf16", "i32"], **constants)
    assert compile_for(
        architecture, kernels.gate_backward_kernel, [*inputs, *["*bf16"] * 3, "i32"], **constants
    )


@architectures
def test_table_kernels_compile(architecture):
    grouping = ["*bf16", "*i64", "*i64", "*fp32", "fp32", "i32"]
    sizes = {"TILE": kernels.GROUP_TILE, "BLOCK": kernels.GROUP_BLOCK}
    assert compile_for(architecture, kernels.sum_groups_kernel, grouping, **sizes)
    table, sizes = ["*fp32"] * 3 + ["*i64", "*fp32"], {"TERMS": 4, "BLOCK": kernels.MAX_BLOCK}
    assert compile_for(architecture, kernels.read_kernel, [*table, "*fp32", "i32"], **sizes)
    assert compile_for(
        architecture, kernels.update_kernel, [*table, *["*fp32"] * 3, *["fp32"] * 6, "i32"], **sizes
    )
