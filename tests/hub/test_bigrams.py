"""Exports with bigram rows. test_export.py compares their logits with the training model's."""

import json

import pytest
import torch

from tests.hub.support import BOS, EOS, IDS, assert_close, export_of, logits_of, run_of, training_model
from torchtitan_tst.errors import UsageError
from torchtitan_tst.hub.edit import Edit
from torchtitan_tst.hub.export import export
from torchtitan_tst.hub.load import load
from torchtitan_tst.hub.options import Loading

KIND = "stem-bigram"


@pytest.fixture(scope="module")
def model(train):
    return load(export_of(train, KIND), Loading(device="cpu")).model


def test_only_an_export_with_bigram_rows_has_the_new_version(train):
    stem, plain = (
        json.loads((export_of(train, k) / "config.json").read_text())["stem"] for k in (KIND, "stem-up")
    )
    assert (stem["version"], stem["rows"], stem["markers"], plain["version"]) == (2, 333 + 97, [EOS, BOS], 1)


def test_the_export_has_the_trainers_validation_loss(train, assets):
    from torchtitan_tst.data.shards.formats import open_shard
    from torchtitan_tst.data.shards.shard_set import ShardSet

    run = run_of(train, KIND, {"validation.steps": -1})
    [shard] = [open_shard(path, None) for path in (assets / "held-out").glob("*.bin")]
    ShardSet([shard], 333).read(0, (tokens := torch.empty(shard.tokens, dtype=torch.int64)).numpy())
    sequences = tokens.unfold(0, 17, 17)
    assert (sequences == EOS).any()
    logits = logits_of(load(run.folder).model, sequences[:, :-1])
    loss = torch.nn.functional.cross_entropy(logits.mT, sequences[:, 1:])
    assert loss.item() == pytest.approx(run.column("val_loss")[-1], rel=1e-5)


@pytest.mark.parametrize(
    "how", [{"num_beams": 3}, {"cache_implementation": "static"}, {"prompt_lookup_num_tokens": 3}]
)
def test_each_way_of_generating_gives_the_text_that_it_gives_without_a_cache(model, how):
    ids = IDS[:1].repeat(1, 2) if "prompt_lookup_num_tokens" in how else IDS
    mask = (torch.arange(ids.shape[1]) >= torch.tensor([[0], [5], [11]])[: len(ids)]).long()
    shared = {"attention_mask": mask, "max_new_tokens": 8, "eos_token_id": None, "pad_token_id": 0}
    shared |= {"output_logits": True, "return_dict_in_generate": True}
    expected = model.generate(ids, **shared, num_beams=how.get("num_beams", 1), use_cache=False)
    actual = model.generate(ids, **shared, **how)
    assert torch.equal(actual.sequences, expected.sequences)
    assert_close(torch.stack(actual.logits), torch.stack(expected.logits))


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32])
def test_no_pair_spans_documents_that_have_either_marker(train, model, dtype):
    ids = IDS.index_fill(1, torch.tensor([4]), BOS).index_fill(1, torch.tensor([9]), EOS)
    assert_close(logits_of(model, ids.to(dtype)), training_model(train, KIND)(ids))


def test_padding_inside_a_text_is_skipped(model):
    mask = torch.ones_like(IDS).index_fill(1, torch.tensor([0, 6, 7]), 0)
    padded = model(IDS, mask, (mask.cumsum(1) - 1).clamp(min=0)).logits
    assert_close(padded[:, mask[0] == 1], logits_of(model, IDS[:, mask[0] == 1]))


def test_a_loop_of_ones_own_must_give_the_previous_token(model):
    cache = model.model(IDS[:, :-1], use_cache=True)[1]
    with pytest.raises(ValueError, match="pass previous_ids"):
        model(IDS[:, -1:], None, None, cache)
    logits = model(IDS[:, -1:], None, None, cache, previous_ids=IDS[:, -2:-1]).logits
    assert_close(logits, logits_of(model)[:, -1:])


@pytest.mark.parametrize("tables", ["host", "disk"])
def test_served_tables_give_the_same_logits(train, model, tables):
    served = load(export_of(train, KIND), Loading(tables=tables, device="cpu")).model
    assert torch.equal(logits_of(served), logits_of(model))


def test_tables_shrink_to_8_bits_and_not_to_fewer_rows(train, tmp_path):
    run = run_of(train, KIND).folder
    with pytest.raises(UsageError, match="Use --table-bits 8"):
        export(run, tmp_path / "fewer", table_rows=100)
    export(run, tmp_path / "small", table_bits=8)
    error = logits_of(load(tmp_path / "small").model) - training_model(train, KIND)(IDS)
    assert 0 < error.abs().max() < 0.02


def test_an_edit_is_refused(train):
    with pytest.raises(UsageError, match=r"stem\.bigram_rows = 0"):
        Edit("self", "None").apply(load(export_of(train, KIND)))
