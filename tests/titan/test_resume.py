"""Checkpoints: resuming bit for bit, moving between layouts, branching, and trading them with stock TorchTitan."""

import json
import shutil

import pytest
import torch

from tests.runs import STOCK, Result

EVERY_STEP = {"checkpoint.interval": 1}
STEM = {**EVERY_STEP, "stem.layers": "1/2", "stem.lr_scale": 3, "model.ffn_dim": 46}
REDRAW = {**STEM, "superposition.redraw": True}
PIPELINED_MOE = {
    **EVERY_STEP,
    "model.name": "deepseek_v3",
    "model.n_layers": 2,
    "model.ffn_dim": 16,
    "model.expert_dim": 16,
    "parallelism.pipeline_parallel_degree": 2,
}


def killed_after(run, step, folder):
    """A copy of a run's folder that has lost its later checkpoints."""
    shutil.copytree(run.folder, folder, dirs_exist_ok=True)
    for later in run.saved:
        if later > step:
            shutil.rmtree(folder / f"checkpoint/step-{later}")
    return folder


def assert_same_state(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("settings", "nproc", "step"),
    [
        (EVERY_STEP, 1, 2),
        (EVERY_STEP, 1, 3),
        (EVERY_STEP, 1, 4),
        (REDRAW, 2, 2),
        (REDRAW, 2, 3),
        (REDRAW, 2, 4),
        pytest.param(PIPELINED_MOE, 2, 2, marks=pytest.mark.slow),
    ],
)
def test_resuming_around_the_switch_is_bit_identical(train, tmp_path, settings, nproc, step):
    unbroken = train.once(settings, nproc=nproc)
    resumed = train(settings, nproc=nproc, folder=killed_after(unbroken, step, tmp_path))
    assert f"Training starts at step {step + 1}" in resumed.log
    assert resumed.curves == unbroken.curves
    assert_same_state(resumed.state(6), unbroken.state(6))


def test_torchtitans_entry_point_gives_the_same_run(train, tmp_path):
    ours = train.once(REDRAW, nproc=2)
    settings = {**REDRAW, "checkpoint.enable": True}
    assert train(settings, nproc=2, entry=STOCK).curves == ours.curves
    assert train(settings, nproc=2, entry=STOCK, folder=killed_after(ours, 2, tmp_path)).curves == ours.curves


@pytest.mark.slow
def test_tables_and_their_moments_move_whole_between_layouts(train, tmp_path):
    unbroken = previous = train.once(STEM)
    hops = [
        (4, {"parallelism.data_parallel_replicate_degree": 2}),
        (1, {"stem.placement": "host"}),
        (4, {"parallelism.tensor_parallel_degree": 2}),
        (2, {}),
    ]
    for step, (nproc, layout) in enumerate(hops, 2):
        previous = train(
            {**STEM, **layout}, nproc=nproc, folder=killed_after(previous, step, tmp_path / str(step))
        )
    previous.assert_close_to(unbroken)
    state, expected = previous.state(6), unbroken.state(6)
    for name in ("stem_tables.1", "optimizer.stem_tables.3.exp_avg", "optimizer.stem_tables.3.exp_avg_sq"):
        assert state[name].shape == (333, 46)
        assert (state[name] - expected[name]).norm() < 1e-3 * expected[name].norm()


@pytest.mark.parametrize("last_is_weights_only", [False, True])
def test_a_new_stage_starts_from_tables_that_are_up_to_date(train, last_is_weights_only):
    first = train.once({**STEM, "checkpoint.last_save_model_only": last_is_weights_only})
    frozen = {"optimizer.lr": 0, "training.steps": 1, "superposition.bag_size": 1}
    second = train({**STEM, **frozen, "checkpoint.initial_load_path": first.checkpoint(6)}, nproc=2)
    assert second.column("val_loss") == pytest.approx(first.column("val_loss")[-1:], rel=1e-6)
    settled = train.once({**STEM, "checkpoint.last_save_model_only": True}).state(6)
    assert_same_state(second.state(1)["stem_tables.1"], settled["stem_tables.1"])


def test_mode_add_starts_as_the_dense_model_that_it_upgrades(train):
    dense = train.once(EVERY_STEP)
    upgrade = {"stem.layers": "all", "stem.mode": "add", "checkpoint.initial_load_path": dense.checkpoint(6)}
    stage = {"training.steps": 2, "superposition.bag_size": 1}
    upgraded = train({**upgrade, **stage})
    plain = train({"checkpoint.initial_load_path": dense.checkpoint(6), **stage})
    assert upgraded.column("loss")[0] == plain.column("loss")[0]
    assert upgraded.state(2)["stem_tables.3"].abs().max() > 0


def test_more_steps_and_new_data_do_not_go_back_into_superposition(train, assets, tmp_path):
    folder = killed_after(train.once(EVERY_STEP), 4, tmp_path)
    longer = {"training.steps": 8, "data.train": assets / "held-out"}
    assert "data" in train.error(longer, folder=folder)
    run = train({**longer, "checkpoint.exclude_from_loading": "dataloader"}, folder=folder)
    assert run.column("phase") == ["superposition"] * 3 + ["next_token"] * 5
    assert run.column("tokens")[-1] == 8 * 16 * (3 * 3 + 5)


def test_a_branch_with_its_own_switch_equals_a_separate_run(train):
    separate = train({"superposition.steps": 2})
    origin = {"checkpoint.initial_load_path": train.once(EVERY_STEP).checkpoint(2)}
    branch = train({"superposition.steps": 2, **origin, "checkpoint.initial_load_model_only": False})
    assert branch.curves == separate.curves[2:]


@pytest.mark.parametrize(
    ("change", "name"),
    [
        ({"superposition.bag_size": 4}, "superposition.bag_size"),
        ({"stem.layers": "1/3"}, "stem.layers"),
        ({"stem.mode": "add"}, "stem.mode"),
        ({"model.n_layers": 5}, "layers.4"),
        ({"model.rope_theta": 100}, "rope_theta"),
    ],
)
def test_a_resume_that_would_change_the_method_is_refused(train, tmp_path, change, name):
    before = train.once(STEM)
    assert name in train.error({**STEM, **change}, folder=killed_after(before, 4, tmp_path))
    assert Result(tmp_path).lines == before.lines


def test_weights_with_tables_do_not_load_into_a_dense_model(train):
    assert "stem.layers" in train.error({"checkpoint.initial_load_path": train.once(STEM).checkpoint(6)})


def test_rolling_back_skips_batches_and_happens_once(train, tmp_path):
    before = train.once(EVERY_STEP)
    rollback = {**EVERY_STEP, "checkpoint.load_step": 4, "data.skip_steps": "5-5"}
    after = train(rollback, folder=killed_after(before, 6, tmp_path))
    assert after.curves[:4] == before.curves[:4] and after.column("step") == [1, 2, 3, 4, 5, 6]
    assert after.column("loss")[4] != before.column("loss")[4]
    assert len(list(tmp_path.glob("checkpoint/rolled-back/*/step-[56]/.metadata"))) == 2
    superseded = (tmp_path / "metrics.superseded.jsonl").read_text().splitlines()
    assert list(map(json.loads, superseded)) == before.lines[4:]

    curves = after.curves
    shutil.rmtree(after.checkpoint(6))
    requeued = train(rollback, folder=tmp_path)
    assert "Training starts at step 6" in requeued.log and requeued.curves == curves
