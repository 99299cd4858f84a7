"""What we change in a compiled block: RoPE's arithmetic, and joint projections."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchtitan.models.llama3.model.model import precompute_freqs_cis

from tests.titan.test_config import plan
from tests.titan.test_layouts import MODELS
from torchtitan_tst.hosts.titan_toml.fixes import rope
from torchtitan_tst.hosts.titan_toml.model import projections
from torchtitan_tst.hosts.titan_toml.spec import build_model


@given(
    shape=st.tuples(st.integers(1, 3), st.integers(1, 9), st.integers(1, 3), st.sampled_from([2, 6, 16])),
    positions=st.sampled_from(["in order", "shared", "own"]),
    seed=st.integers(0, 999),
)
def test_real_rope_is_the_complex_product(shape, positions, seed):
    random = torch.Generator().manual_seed(seed)
    x, upstream = torch.randn(2, *shape, generator=random)
    table, places = precompute_freqs_cis(shape[-1], 20), torch.randint(20, shape[:2], generator=random)
    places = {"in order": None, "shared": places[:1], "own": places}[positions]
    ours, theirs = (turn(x.requires_grad_(), table, places) for turn in (rope.rotate, rope._complex_one))
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(y, x, upstream) for y in (ours, theirs)))


@pytest.mark.parametrize(
    ("model", "batch", "products"),
    [("llama", 64, 4), ("llama", 1, 7), ("tied-qwen", 64, 4), ("llama4", 64, 4), ("deepseek", 512, 5)],
)
def test_a_compiled_block_computes_what_the_eager_one_does(tiny_config, model, batch, products):
    whole = build_model(plan(tiny_config, MODELS[model]).run).to_empty(device="cpu")
    with torch.no_grad():
        whole.init_weights()
    block, table = whole.layers["0"], next(whole.buffers())
    graphs = []

    def backend(module, inputs):
        projections.join_projections(module.graph)
        module.recompile()
        graphs.append(module)
        return module

    rope.install()
    torch.compiler.reset()
    x = torch.randn(batch, 16, 32, requires_grad=True)
    results = []
    for run in (block, torch.compile(block, backend=backend, fullgraph=True)):
        out = run(x, table, None)
        results.append([out, *torch.autograd.grad(out.square().mean(), [x, *block.parameters()])])
    torch.testing.assert_close(*results)
    assert graphs[0].code.count("_nn.linear(") == products
    assert "view_as_complex" not in graphs[0].code


@pytest.mark.parametrize(
    ("positions", "width", "outputs", "copied", "joined"),
    [
        (262_144, 576, [576] * 3, 576, True),  # tst-270m's attention
        (32_768, 2048, [8192] * 2, 0, True),  # stem-1b's feed-forward
        (16_384, 2048, [11_008] * 2, 0, False),  # tst-3b's, on half its microbatch
        (32_768, 2048, [8192] * 2, 2 * 8192, False),  # STEM's mode add, whose kernel takes each half apart
    ],
)
def test_projections_are_joined_only_where_that_moves_fewer_bytes(positions, width, outputs, copied, joined):
    assert projections.saves_bytes(positions, width, outputs, copied) == joined


def in_fp32(a, b, x):
    with torch.autocast("cpu", torch.bfloat16):
        first = a(x)
    return first, b(x)


def without_a_gradient(a, b, x):
    with torch.no_grad():
        first = a(x)
    return first, b(x)


def changed_in_place(a, b, x):
    return torch.nn.functional.silu(a(x), inplace=True), b(x)


def on_a_changed_input(a, b, x):
    x = x.detach() + 1
    first = a(x).detach()
    return first, b(x.mul_(2))


@pytest.mark.parametrize("model", [in_fp32, without_a_gradient, changed_in_place, on_a_changed_input])
def test_projections_that_differ_in_more_than_their_weights_stay_apart(model):
    def backend(module, inputs):
        projections.join_projections(module.graph)
        module.recompile()
        assert module.code.count("_nn.linear(") == 2
        return module

    args = torch.nn.Linear(4, 4, bias=False), torch.nn.Linear(4, 4, bias=False), torch.randn(99, 4)
    torch.testing.assert_close(torch.compile(model, backend=backend, fullgraph=True)(*args), model(*args))
