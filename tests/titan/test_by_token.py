"""A value made from the token ids reaches a block's child as an argument, through the block's own `forward`."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torchtitan.models.llama3.model.args import TransformerModelArgs
from torchtitan.models.llama3.model.model import TransformerBlock, precompute_freqs_cis

from tests.titan.test_config import plan
from tests.titan.test_layouts import MODELS
from torchtitan_tst.hosts.titan_toml.model.by_token import pass_on
from torchtitan_tst.hosts.titan_toml.spec import build_model


class UsersBlock(TransformerBlock):
    def forward(self, *args):
        return super().forward(*args).tanh()


class Scale(nn.Module):
    def forward(self, x, *, by_token):
        return x * by_token


def gradients(outputs, inputs):
    return torch.autograd.grad(sum(output.square().sum() for output in outputs), inputs)


@pytest.mark.parametrize("compiled", [False, True])
def test_each_pass_is_recomputed_with_its_own_value_and_layers_share_a_graph(compiled):
    torch.manual_seed(0)
    torch.compiler.reset()
    rope, graphs = precompute_freqs_cis(4, 3), []

    def backend(module, inputs):
        graphs.append(module)
        return module

    for layer in range(2):
        block = UsersBlock(layer, TransformerModelArgs(dim=8, n_heads=2, multiple_of=8))
        block.feed_forward = child = Scale()
        x, *values = inputs = [torch.randn(2, 3, 8, requires_grad=True) for _ in range(3)]
        h = x + block.attention(block.attention_norm(x), rope, None)
        expected = [(h + block.ffn_norm(h) * value).tanh() for value in values]

        pass_on(block, "feed_forward")
        run = checkpoint_wrapper(block)
        if compiled:
            run = torch.compile(run, backend=backend, fullgraph=True)
        actual = [run(x, rope, None, by_token=value) for value in values]
        torch.testing.assert_close(actual, expected)
        torch.testing.assert_close(gradients(actual, inputs), gradients(expected, inputs))
        assert block.feed_forward is child
    assert len(graphs) == compiled


def test_the_hash_moe_sends_each_position_to_the_expert_that_it_is_given(tiny_config, monkeypatch):
    # TorchTitan counts with histc, which takes no integers on a CPU.
    monkeypatch.setattr(torch, "histc", lambda ids, bins, **limits: ids.bincount(minlength=bins))
    model = build_model(plan(tiny_config, MODELS["hash-moe"]).run).to_empty(device="cpu")
    with torch.no_grad():
        model.init_weights()
    moe = model.layers[str(model.by_token.layers[0])].moe
    x, chosen = torch.randn(1, 9, 32), torch.tensor([3, 0, 0, 2, 1, 3, 3, 2, 0])
    times = partial(torch.einsum, "pij,pj->pi")
    w1, w2, w3 = (weight[chosen] for weight in (moe.experts.w1, moe.experts.w2, moe.experts.w3))
    expected = times(w2, nn.functional.silu(times(w1, x[0])) * times(w3, x[0]))
    torch.testing.assert_close(moe(x, by_token=chosen)[0], expected, rtol=1e-4, atol=1e-8)
    assert moe.expert_bias is None
