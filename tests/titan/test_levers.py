"""Muon, weight decay by name, the z-loss and the tables' options, through real runs."""

import json
from dataclasses import asdict

import pytest
import torch

from tests.runs import STOCK
from tests.titan.test_layouts import LAYOUTS, LLAMA, MODELS, TP
from tests.titan.test_resume import killed_after
from torchtitan_tst.runs.description import UNLISTED, flatten
from torchtitan_tst.runs.sections import JobConfig
from torchtitan_tst.studies.recipe import differences, recipe_of

FAST = {**MODELS["fast"], "checkpoint.interval": 1, "checkpoint.keep_latest_k": 0}
SECTIONS = ("optimizer", "training", "loss", "stem", "data")
AFRESH = {"checkpoint.exclude_from_loading": "optimizer"}


def test_a_resume_before_the_switch_repeats_every_bit(train, tmp_path):
    whole = train.once(FAST)
    resumed = train(FAST, folder=killed_after(whole, 2, tmp_path))
    assert "starts at step 3" in resumed.log and resumed.curves == whole.curves
    state = resumed.state(6)
    assert all(torch.equal(state[name], tensor) for name, tensor in whole.state(6).items())


def test_a_resume_on_other_ranks_goes_on_alike(train, tmp_path):
    whole = train.once(FAST)
    resumed = train({**FAST, **TP}, nproc=4, folder=killed_after(whole, 3, tmp_path))
    resumed.assert_close_to(whole)


def test_muon_takes_the_blocks_matrices_and_adamw_the_rest(train):
    state = train.once(MODELS["muon-qwen-moe"]).state(6)
    with_muon, with_adamw = (
        {k.split(".")[-3] for k in state if k.endswith(end)} for end in ("buffer", ".exp_avg")
    )
    assert with_muon == {"wq", "wk", "wv", "wo", "gate", "experts"}
    assert all("norm" in name or name in ("tok_embeddings", "output") for name in with_adamw)


@pytest.mark.parametrize("change", [{"optimizer.name": "AdamW"}, {"stem.optimizer": "adamw"}])
def test_another_optimizer_must_start_afresh(train, tmp_path, change):
    whole = train.once(FAST)
    folder = killed_after(whole, 4, tmp_path)
    assert "--checkpoint.exclude_from_loading optimizer" in train.error({**FAST, **change}, folder=folder)
    run = train({**FAST, **change, **AFRESH}, folder=folder)
    # The first step after it computes with the same weights, idle rows' decay included.
    assert run.column("loss")[4] == pytest.approx(whole.column("loss")[4], rel=1e-6)


def test_other_bigram_rows_are_refused_on_a_resume(train, tmp_path):
    folder = killed_after(train.once(FAST), 4, tmp_path)
    assert "stem.bigram_rows is 0" in train.error({**FAST, "stem.bigram_rows": 0}, folder=folder)


def test_bigram_rows_start_as_plain_stem(train):
    plain, more = train.once(MODELS["stem"]), train({**MODELS["stem"], "stem.bigram_rows": 101})
    assert more.column("loss")[0] == pytest.approx(plain.column("loss")[0], rel=1e-6)
    assert more.state(6)["stem_tables.1"][333:].any(1).sum() > 90


def test_a_users_own_call_of_the_model_reads_bigram_rows_too(train):
    assert "calls agree: True" in train({**FAST, "job.custom_config_module": "tests.titan.own_forward"}).log


def test_only_the_named_parameters_keep_from_decaying_and_a_resume_may_name_others(train, tmp_path):
    """No token reads the embedding's last row, so only decay changes it."""
    first = train({**LLAMA, "optimizer.no_weight_decay": "*norm", "checkpoint.interval": 2})
    folder = killed_after(first, 2, tmp_path)
    second = train({**LLAMA, "optimizer.no_weight_decay": "tok_embeddings"}, folder=folder)
    before, decayed, kept = (
        run.state(n)["tok_embeddings.weight"][-1] for run, n in ((first, 2), (first, 6), (second, 6))
    )
    assert torch.equal(kept, before) and (decayed.abs() < before.abs()).all()


@pytest.mark.parametrize("layout", ["one", pytest.param("pp-interleaved", marks=pytest.mark.slow)])
def test_a_resume_may_have_fewer_parameter_groups(train, tmp_path, layout):
    """In a pipeline, a rank's second stage has fewer than its first."""
    nproc, changes = LAYOUTS.get(layout, (1, {}))
    settings = {**LLAMA, **changes, "optimizer.name": "Muon", "checkpoint.interval": 4}
    first = train({**settings, "optimizer.no_weight_decay": "tok_embeddings"}, nproc=nproc)
    second = train(settings, nproc=nproc, folder=killed_after(first, 4, tmp_path))
    assert second.column("lr") == first.column("lr") and second.column("loss")[:5] == first.column("loss")[:5]


def test_a_config_module_may_have_sections_by_our_names(train):
    own = {"job.custom_config_module": "tests.titan.own_sections", "loss.mine": 2, "optimizer.mine": 3}
    assert train({**LLAMA, **own}, entry=STOCK).curves == train.once(LLAMA).curves


def test_a_stored_run_differs_from_one_with_a_lever(train):
    values = json.loads((train.once(FAST).folder / "config.json").read_text())
    older = {
        name: {key: v for key, v in section.items() if f"{name}.{key}" not in UNLISTED}
        if name in SECTIONS
        else section
        for name, section in values.items()
    }
    assert set(differences(recipe_of(values), recipe_of(older))) == {key for key in UNLISTED if key in FAST}
    defaults = flatten(asdict(JobConfig()))
    assert {key: defaults[key] for key in UNLISTED} == UNLISTED


def test_the_z_loss_is_in_the_training_loss_and_not_in_validations(train):
    frozen = {**LLAMA, "optimizer.lr": 0, "training.steps": 4, "checkpoint.enable": False}
    plain, with_z = train(frozen), train({**frozen, "loss.z_loss": 0.01})
    assert with_z.column("val_loss") == plain.column("val_loss")
    # At the start the logits are about standard normal, so their logsumexp is about ln 333 + 1/2.
    assert with_z.column("loss")[0] - plain.column("loss")[0] == pytest.approx(0.01 * 6.3**2, rel=0.05)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"optimizer.no_weight_decay": "embedding"}, "'embedding', which matches no parameter"),
        ({"loss.z_loss": -1}, "loss.z_loss = -1.0 must be 0 or more"),
        ({"stem.layers": "1", "stem.bigram_rows": 2**25}, "must be from 0 to 16,777,216"),
    ],
)
def test_bad_settings_are_refused_by_name(train, tmp_path, settings, message):
    from torchtitan_tst import plugin  # noqa: F401
    from torchtitan_tst.errors import UsageError
    from torchtitan_tst.hosts.titan_toml.dry_run import dry_run

    with pytest.raises(UsageError, match=message):
        dry_run(train.args(tmp_path, settings), 1, 2**40)
