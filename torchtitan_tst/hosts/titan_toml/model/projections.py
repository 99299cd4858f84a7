"""Make one matrix product of the projections that share an input: Q, K and V, or gate and up.

This is a pass over a compiled block's graph. So the weights keep their names and shards, no `forward` is copied,
and projections that are not plain linear layers, such as float8 ones, are left alone.
"""

from collections import defaultdict
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from torchtitan_tst.hosts.titan_toml.config import Config
from torchtitan_tst.torch_internals import (
    is_operator,
    is_plain_example,
    set_inductor_pass,
    was_changed_in_place,
)

VIEWS = ("view", "reshape", "flatten", "unflatten", "transpose")


def saves_bytes(positions: int, width: int, outputs: list[int], copied: int) -> bool:
    """Whether joining projections from `width` to each of `outputs` moves fewer bytes, forward and backward.

    Each projection beyond the first reads the input twice more, and writes a gradient of it that is read again to
    be summed. Against that, the weights are copied into one matrix and their gradients out of one, and so are
    `copied` features of each position's result. The joint weight is kept for the backward pass.
    """
    return (len(outputs) - 1) * positions * width > width * sum(outputs) + positions * copied


def join_projections(graph: fx.Graph) -> None:
    """Runs on Dynamo's graph, before autograd, so that the backward pass has joint products too."""
    by_input = defaultdict(list)
    for node in graph.find_nodes(op="call_function", target=F.linear):
        if _is_plain(node):
            # Autocast or no_grad may hold for one projection and not for the next.
            by_input[node.args[0], _value(node).dtype, _value(node).requires_grad].append(node)
    for (x, *_), linears in by_input.items():
        outputs = [_value(node).shape[-1] for node in linears]
        copied = sum(size for size, node in zip(outputs, linears, strict=True) if _needs_a_copy(node))
        if saves_bytes(_value(x).shape[:-1].numel(), _value(x).shape[-1], outputs, copied):
            _join(graph, linears, outputs)


def install(config: Config) -> None:
    """A pass that the user has set stays in charge."""
    recomputation = config.activation_checkpoint
    if (recomputation.mode, recomputation.selective_ac_option) == ("selective", "op"):
        return  # it keeps every other product, and joint ones would make it keep far more
    set_inductor_pass(join_projections, __file__)


def _value(node: fx.node.Argument) -> Tensor:
    assert isinstance(node, fx.Node)
    return node.meta["example_value"]


def _is_plain(linear: fx.Node) -> bool:
    """Without a bias, on ordinary tensors of fixed sizes that nothing changes in place, with a weight of its own."""
    if linear.kwargs or linear.args[2:] not in ((), (None,)) or len(linear.all_input_nodes) != 2:
        return False
    x, weight = linear.all_input_nodes
    values: list[Any] = [node.meta.get("example_value") for node in (linear, x, weight)]
    if not all(is_plain_example(v) and all(type(size) is int for size in v.shape) for v in values):
        return False
    return (
        weight.op == "placeholder"
        and len(weight.users) == 1
        and not any(map(was_changed_in_place, values[:2]))
    )


def _needs_a_copy(node: fx.Node) -> bool:
    """Whether this result goes, as it is, into a kernel that Inductor does not write, such as attention.

    Given a view, that kernel would keep the whole joint result alive for its backward pass.
    """
    for user in node.users:
        if user.op == "call_method" and user.target in VIEWS:
            if _needs_a_copy(user):
                return True
        elif user.target is F.scaled_dot_product_attention or is_operator(user.target):
            return True
    return False


def _join(graph: fx.Graph, linears: list[fx.Node], outputs: list[int]) -> None:
    with graph.inserting_before(linears[0]):
        weight = graph.call_function(torch.cat, ([node.args[1] for node in linears],))
        joint = graph.call_function(F.linear, (linears[0].args[0], weight))
        parts = graph.call_method("split", (joint, outputs, -1))
        results = [graph.call_method("__getitem__", (parts, index)) for index in range(len(linears))]
        results = [
            graph.call_method("contiguous", (result,)) if _needs_a_copy(node) else result
            for node, result in zip(linears, results, strict=True)
        ]
    for node, result in zip(linears, results, strict=True):
        node.replace_all_uses_with(result)
        graph.erase_node(node)
