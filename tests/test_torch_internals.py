"""Each private name of torch that we use still does what we use it for."""

import pickle
import re

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

from tests.runs import ROOT
from torchtitan_tst import torch_internals as internals


def test_no_other_file_uses_a_private_name_or_swaps_a_class():
    private = re.compile(r"\btorch(\.\w+)*\._[a-zA-Z]|from torch\b\S* import _|__class__ =")
    files = [path for path in (ROOT / "torchtitan_tst").rglob("*.py") if private.search(path.read_text())]
    assert sorted(path.name for path in files) == [
        "pickles.py",
        "torch_internals.py",
    ]  # the first only names some


def test_a_mixin_comes_first_and_keeps_the_name():
    class Doubled(nn.Module):
        def forward(self, x):
            return 2 * super().forward(x)

    module = internals.mix_in(nn.Identity(), Doubled)
    assert module(3) == 6 and type(module).__name__ == "Identity"


def test_tensor_operations():
    with pytest.raises(RuntimeError, match="no"):
        internals.assert_on_device(torch.tensor(False), "no")
    x = torch.ones(2)
    alias = internals.not_a_view(x)
    assert alias.data_ptr() == x.data_ptr() and alias._base is None and not internals.was_changed_in_place(x)
    internals.zero_all_([x])
    assert not x.any() and internals.was_changed_in_place(x)
    assert internals.accelerator_type() == ("cuda" if torch.cuda.is_available() else None)
    assert internals.is_operator(torch.ops.aten.mm.default) and not internals.is_operator(torch.mm)


def test_a_backward_pass_knows_whether_its_graph_is_kept():
    seen, x = [], torch.ones(1, requires_grad=True)
    x.register_hook(lambda grad: seen.append(internals.graph_is_retained()))
    for keep in (True, False):
        (2 * x).backward(retain_graph=keep)
    assert seen == [True, False]


def test_hooks_and_rates():
    module, order = nn.Linear(1, 1), []
    module.register_forward_hook(lambda *args: order.append("forward"))
    internals.remove_forward_hooks(module, __name__)
    optimizer = torch.optim.SGD(module.parameters())
    optimizer.register_step_pre_hook(lambda *args: order.append("theirs"))
    internals.before_other_hooks(optimizer, lambda: order.append("ours"))
    module(torch.ones(1))
    optimizer.step()
    assert order == ["ours", "theirs"]
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1)
    internals.set_last_lr(scheduler, [7])
    assert scheduler.get_last_lr() == [7]


def test_groups_and_shards():
    dist.init_process_group("fake", rank=0, world_size=2)
    try:
        assert internals.group_named(dist.group.WORLD.group_name) is dist.group.WORLD
        like, local = DTensor.from_local(torch.zeros(3), DeviceMesh("cpu", [0, 1]), [Shard(0)]), torch.ones(3)
        whole = internals.with_local_tensor(like, local)
        assert whole.shape == (6,) and internals.local_tensor(whole) is local
    finally:
        dist.destroy_process_group()


def test_a_varying_size_compiles_once_to_a_graph_of_plain_tensors():
    graphs = []
    compiled = torch.compile(lambda x: x + 1, backend=lambda graph, inputs: graphs.append(graph) or graph)
    internals.allow_recompiles(9)
    for rows in (3, 4):
        internals.vary_first_size(x := torch.ones(rows))
        compiled(x)
    assert len(graphs) == 1 and torch._dynamo.config.recompile_limit >= 9
    assert any(internals.is_plain_example(node.meta.get("example_value")) for node in graphs[0].graph.nodes)


def test_inductor_runs_our_pass():
    from torch._inductor.fx_passes.pre_grad import pre_grad_passes

    seen = []
    with torch._inductor.config.patch(pre_grad_custom_pass=None):
        internals.set_inductor_pass(seen.append, __file__)
        pre_grad_passes(torch.fx.symbolic_trace(nn.ReLU()), [])
    assert len(seen) == 1


def test_an_inductor_pass_can_be_part_of_a_cache_key():
    with torch._inductor.config.patch(pre_grad_custom_pass=None):
        internals.set_inductor_pass(print, __file__)
        installed = torch._inductor.config.pre_grad_custom_pass
    assert pickle.loads(pickle.dumps(installed)).uuid() == installed.uuid()


def test_each_item_of_a_checkpoint_is_shown(tmp_path):
    dcp.save({"x": torch.ones(2)}, checkpoint_id=tmp_path, no_dist=True)
    reader, seen, state = dcp.FileSystemReader(tmp_path), [], {"x": torch.zeros(2)}
    internals.check_items(reader, lambda content, name: seen.append((content[:2], name)))
    dcp.load(state, storage_reader=reader, no_dist=True)
    assert seen == [(b"PK", "__0_0.distcp")] and state["x"].all()
