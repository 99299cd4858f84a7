"""Muon against torch's own, and the plan by which ranks share its work."""

import itertools
from collections import Counter

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.distributed.tensor import DTensor, Shard, init_device_mesh

from torchtitan_tst.optim.groups import matching, with_settings
from torchtitan_tst.optim.muon import Muon, orthogonalize
from torchtitan_tst.optim.whole_matrices import Box, assign

SETTINGS = {"lr": 0.02, "weight_decay": 0.1}


def test_steps_match_torchs_muon_and_adamw(device):
    random = torch.Generator().manual_seed(0)
    shapes = [(24, 40), (40, 24), (24, 40), (16, 16), (3, 8, 20), (7,), (30, 5)]
    start = [torch.randn(shape, generator=random).to(device) for shape in shapes]
    ours = [nn.Parameter(values.clone()) for values in start]
    muon = Muon([{"params": ours[:5], "muon": True}, {"params": ours[5:]}], **SETTINGS)
    # Torch's takes no stack, so each expert is a parameter of its own there.
    theirs = [nn.Parameter(values.clone()) for values in (*start[:4], *start[4], *start[5:])]
    references = [
        torch.optim.Muon(theirs[:7], **SETTINGS, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(theirs[7:], **SETTINGS, betas=(0.9, 0.95)),
    ]
    for _ in range(5):
        grads = [torch.randn(shape, generator=random).to(device) for shape in shapes]
        for param, grad in zip(ours + theirs, (*grads, *grads[:4], *grads[4], *grads[5:]), strict=True):
            param.grad = grad.clone()
        for optimizer in (muon, *references):
            optimizer.step()
        assert all(torch.equal(param.grad, grad) for param, grad in zip(ours, grads, strict=True))
    expected = [*theirs[:4], torch.stack(theirs[4:7]), *theirs[7:]]
    for number, (got, wanted, before) in enumerate(zip(ours, expected, start, strict=True)):
        tolerance = 0.03 if number < 5 else 1e-4  # torch's orthogonalizes in bf16
        assert (got - wanted).norm() < tolerance * (wanted - before * (1 - 0.002) ** 5).norm()


@given(st.integers(1, 3), st.integers(1, 20), st.integers(1, 20), st.integers(0, 999))
def test_orthogonalizing_maps_each_singular_value_and_keeps_the_vectors(count, rows, columns, seed):
    random = torch.Generator().manual_seed(seed)
    matrices = torch.randn(count, rows, columns, generator=random, dtype=torch.float64)
    left, values, right = torch.linalg.svd(matrices, full_matrices=False)
    values = values / values.norm(dim=1, keepdim=True)
    for _ in range(5):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    torch.testing.assert_close(orthogonalize(matrices), left * values[:, None] @ right)


def test_a_zero_gradient_only_decays_and_a_missing_one_changes_nothing():
    skipped, zero = (nn.Parameter(torch.ones(4, 6)) for _ in range(2))
    zero.grad = torch.zeros(4, 6)
    Muon([{"params": [skipped, zero], "muon": True}], **SETTINGS).step()
    assert (skipped == 1).all() and (zero == 1 - 0.002).all()


def test_a_vector_is_refused():
    with pytest.raises(ValueError, match="2 or 3 dimensions"):
        Muon([{"params": [nn.Parameter(torch.ones(3))], "muon": True}])


def test_matrices_that_it_could_not_orthogonalize_are_refused():
    optimizer = Muon([{"params": [nn.Parameter(torch.ones(3, 3))], "muon": True}])
    with pytest.raises(ValueError, match="cannot be added later"):
        optimizer.add_param_group({"params": [nn.Parameter(torch.ones(3, 3))], "muon": True})
    dist.init_process_group("fake", rank=0, world_size=2)
    try:
        half = DTensor.from_local(torch.ones(2, 4), init_device_mesh("cpu", (2,)), [Shard(0)])
        with pytest.raises(ValueError, match="group must hold every rank"):
            Muon([{"params": [nn.Parameter(half)], "muon": True}])
        assert Muon([{"params": [nn.Parameter(half)], "muon": True}], group=dist.group.WORLD).param_groups
    finally:
        dist.destroy_process_group()


def boxes_of(size, splits, replicas):
    def chunks(length, parts):
        each = -(-length // parts)
        return [range(length)[n * each :][:each] for n in range(parts)]

    return [Box(*box) for box in itertools.product(*map(chunks, size, splits))] * replicas


@given(
    st.lists(st.tuples(st.integers(1, 5), st.integers(1, 6), st.integers(1, 6)), min_size=1, max_size=5),
    st.tuples(*[st.integers(1, 3)] * 3),
    st.integers(1, 2),
)
def test_each_element_goes_to_one_owner_and_back_to_all_who_hold_it(sizes, splits, replicas):
    boxes = [boxes_of(size, splits, replicas) for size in sizes]
    sent, returned, places = Counter(), Counter(), {}
    for part in assign([size[1:] for size in sizes], boxes):
        box = boxes[part.parameter][part.holder]
        assert (box.rows, box.columns) == tuple(range(s.start, s.stop) for s in part.in_batch[1:])
        for matrix, place in zip(box.matrices[part.in_shard], range(99)[part.in_batch[0]], strict=True):
            assert places.setdefault((part.owner, part.shape, place), (part.parameter, matrix)) == (
                part.parameter,
                matrix,
            )
            for element in itertools.product([part.parameter], [matrix], box.rows, box.columns):
                sent[element] += part.is_sent
                returned[element] += 1
    assert len(places) == sum(size[0] for size in sizes)
    assert len(sent) == sum(torch.Size(size).numel() for size in sizes)
    assert set(sent.values()) == {1} and set(returned.values()) == {replicas}


def test_64_ranks_share_a_3b_models_work_evenly():
    shapes = 36 * [
        (2048, 2048),
        (512, 2048),
        (512, 2048),
        (2048, 2048),
        (11008, 2048),
        (11008, 2048),
        (2048, 11008),
    ]
    work = Counter()
    for part in assign(shapes, [boxes_of((1, *shape), (1, 8, 1), 8) for shape in shapes]):
        work[part.owner] += max(part.shape) * min(part.shape) ** 2 * (part.holder == part.owner)
    assert len(work) == 64 and max(work.values()) < 1.05 * work.total() / 64


def test_patterns_match_names_and_whole_modules():
    names = [
        "tok_embeddings.weight",
        "layers.1.ffn_norm.weight",
        "layers.10.attention.wq.weight",
        "norm.weight",
    ]
    assert matching(names, ["*norm"]) == [names[1], names[3]]
    assert matching(names, ["layers.1", "tok_embeddings.weight"]) == names[:2]
    assert matching(names, ["norm"]) == [names[3]] and matching(names, ["embeddings"]) == []


def test_splitting_groups_keeps_their_other_settings():
    a, b, c = torch.ones(3, 2)
    groups = with_settings([{"params": [a, b], "lr": 1}, {"params": [c], "lr": 2}], [b, c], weight_decay=0)
    assert [(len(g["params"]), g["lr"], g.get("weight_decay")) for g in groups] == [
        (1, 1, None),
        (1, 1, 0),
        (1, 2, 0),
    ]
    assert groups[1]["params"][0] is b
