"""Each change of course equals an unbroken run that was configured that way from the start."""

import json
import shutil

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.runs import STOCK, Result, wait_until
from tests.titan.test_config import plan
from tests.titan.test_resume import assert_same_state, killed_after
from torchtitan_tst.cli import batch, rollback, switch
from torchtitan_tst.data.loading.skips import Skips
from torchtitan_tst.errors import UsageError
from torchtitan_tst.hub.export import export
from torchtitan_tst.runs.folder import RunFolder
from torchtitan_tst.runs.status import read_status

SMALL = {"model.n_layers": 2, "checkpoint.interval": 1, "validation.freq": 100}
STEM = {**SMALL, "stem.layers": "1", "model.ffn_dim": 46}
ONE_SOURCE = {**STEM, "data.weights": 1}


def assert_equal_runs(steered, unbroken):
    assert steered.curves == unbroken.curves
    last = unbroken.saved[-1]
    assert_same_state(steered.state(last), unbroken.state(last))


def history(folder):
    return "\n".join(read_status(folder).history)


def test_a_new_mix_and_a_larger_batch(train, assets, tmp_path, capsys):
    shutil.copytree(assets / "held-out", tmp_path / "more")
    course = {
        **ONE_SOURCE,
        "data.train": f"{assets}/train,{tmp_path}/more",
        "data.weights_from": "3: 1 1,5: 0 1",
        "training.global_batch_size_from": "3: 12,6: 4",
    }
    unbroken = train(course)
    assert unbroken.column("positions") == [16 * total for total in (8, 16, 28, 40, 52, 56)]
    steered = train(course, folder=killed_after(train.once(ONE_SOURCE), 2, tmp_path / "run"))
    assert_equal_runs(steered, unbroken)
    on_two_ranks = {**course, "speed.reduce_once": True}
    train(on_two_ranks, nproc=2, folder=killed_after(steered, 4, tmp_path / "two")).assert_close_to(unbroken)
    for folder in (steered.folder, unbroken.folder):
        assert 'data.weights_from = ["3: 1 1", "5: 0 1"]' in history(folder)

    for path in steered.folder.glob("checkpoint/step-[1-3]"):
        shutil.rmtree(path)
    for step, size, from_the_new_source in ((2, 8, 0), (3, 12, 6), (5, 12, 12), (6, 4, 4)):
        batch.main([str(steered.folder), "--step", str(step), "--json"])
        sequences = list(map(json.loads, capsys.readouterr().out.splitlines()))
        assert len(sequences) == size
        assert sum(each["source"].endswith("more") for each in sequences) == from_the_new_source


@pytest.mark.slow
def test_a_batch_ramp_in_a_pipeline_under_torchtitans_entry_point(train):
    ramp = {**SMALL, "training.global_batch_size_from": "3: 12,6: 4", "checkpoint.enable": True}
    seed = train.once(
        {**SMALL, "checkpoint.create_seed_checkpoint": True}
    )  # or each stage would draw its own
    split = {"parallelism.pipeline_parallel_degree": 2, "checkpoint.initial_load_path": seed.checkpoint(0)}
    train({**ramp, **split}, nproc=2, entry=STOCK).assert_close_to(train(ramp))


@pytest.mark.parametrize(
    ("settings", "steps", "switch_step"),
    [
        # A step is 128 positions, and a position reads 3 tokens before the switch.
        ({"training.tokens": "1536"}, 6, 3),
        ({"training.tokens": "1537"}, 7, 3),
        ({"training.tokens": "1.6k", "superposition.sides": "output"}, 13, 3),
        ({"training.tokens": "1.28M", "superposition.ratio": 0.5}, 5000, 2500),
        ({"training.tokens": "2560", "training.global_batch_size_from": "3: 16"}, 7, 3),
    ],
)
def test_a_length_in_tokens(tiny_config, tmp_path, settings, steps, switch_step):
    run = plan(tiny_config, {"job.dump_folder": tmp_path, **settings}).run
    assert (run.config.training.steps, run.schedule.switch_step) == (steps, switch_step)


def test_a_resume_counts_the_tokens_that_were_really_read(train, tiny_config, tmp_path):
    folder = killed_after(train.once(ONE_SOURCE), 4, tmp_path)  # 1,280 tokens
    resumed = {**ONE_SOURCE, "job.dump_folder": folder, "training.tokens": 1280 + 5 * 256}
    assert plan(tiny_config, {**resumed, "training.global_batch_size": 16}).run.config.training.steps == 9


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"training.tokens": "lots"}, "not a count of tokens"),
        ({"training.tokens": "0"}, "at least 1"),
        ({"training.tokens": "1k", "training.steps": 9}, "both set"),
        ({"training.tokens": "1k", "training.global_batch_size": -1}, "needs training.global_batch_size"),
        ({"training.global_batch_size_from": "3: 7"}, "7 must be a multiple of 2"),
        ({"training.global_batch_size_from": "3: 2.5"}, "whole number"),
        ({"training.global_batch_size_from": "decay: 4"}, "Write it like"),
        ({"optimizer.lr_scale_from": "1: 0.5"}, "Change optimizer.lr"),
        ({"optimizer.lr_scale_from": "3: 0.5 2"}, "one number"),
    ],
)
def test_a_bad_course_is_refused(tiny_config, settings, message):
    with pytest.raises(UsageError, match=message):
        plan(tiny_config, settings)


def test_ending_superposition_on_a_stopped_run(train, tmp_path):
    folder, unbroken = (
        killed_after(train.once(ONE_SOURCE), 1, tmp_path),
        train({**ONE_SOURCE, "superposition.steps": 2}),
    )
    switch.main([str(folder)])
    assert read_status(folder).pending == ["end superposition"]
    assert_equal_runs(train(ONE_SOURCE, folder=folder), unbroken)
    assert "step 2: superposition.steps = 2, was 3" in history(folder) and not read_status(folder).pending
    with pytest.raises(UsageError, match="past its switch"):
        switch.main([str(folder)])
    for step in (4, 5, 6):  # the user's own config still says 3
        shutil.rmtree(folder / f"checkpoint/step-{step}")
    train(ONE_SOURCE, nproc=2, folder=folder).assert_close_to(unbroken)


@pytest.mark.parametrize("model", [STEM, pytest.param(SMALL, marks=pytest.mark.slow)], ids=["stem", "dense"])
def test_ending_superposition_on_a_live_run(train, tmp_path, model):
    endless = {**model, "training.tokens": "1B", "checkpoint.interval": 10**6, "validation.freq": 10**6}
    job = train.start({**endless, "superposition.ratio": 0.5}, nproc=2, folder=tmp_path)
    wait_until(lambda: Result(tmp_path).lines)
    assert read_status(tmp_path).state == "running"
    switch.main([str(tmp_path)])
    wait_until(lambda: "next_token" in Result(tmp_path).column("phase"))
    RunFolder(tmp_path).stop_file.touch()
    live, status = job.wait(), read_status(tmp_path)
    assert live.code == 0 and live.saved == [status.switch_step, status.step], live.log[-3000:]
    restarted = plan(train.config, {**endless, "superposition.ratio": 0.5, "job.dump_folder": tmp_path}).run
    assert (restarted.config.training.steps, restarted.schedule.switch_step) == (
        status.steps,
        status.switch_step,
    )

    configured = {"superposition.steps": status.switch_step, "lr_scheduler.total_steps": status.steps}
    unbroken = train(
        {**model, **configured, "training.steps": status.step, "checkpoint.interval": 10**6}, nproc=2
    )
    assert unbroken.column("loss") == live.column("loss")
    assert_same_state(live.state(status.step), unbroken.state(status.step))


DECAYS = {**STEM, "lr_scheduler.decay_ratio": 0.34, "checkpoint.interval": 5, "checkpoint.keep_latest_k": 2}


def test_extending_a_finished_run(train, tiny_config, tmp_path):
    short = train(DECAYS, folder=tmp_path / "run")
    curves, weights = short.curves, short.state(6)
    (short.folder / "eval").mkdir()
    RunFolder(short.folder).new_score_file(6).write_text("{}")
    longer = {**DECAYS, "training.steps": 9}
    assert plan(tiny_config, {**longer, "job.dump_folder": short.folder}).run.start.step == 4
    other_batch = {**longer, "job.dump_folder": short.folder, "training.global_batch_size": 16}
    assert plan(tiny_config, other_batch).run.start.step == 4
    in_tokens = {**DECAYS, "job.dump_folder": short.folder, "training.tokens": "4k"}
    assert (
        plan(tiny_config, {**in_tokens, "training.global_batch_size": 16}).run.start.second_warmup.after_step
        == 6
    )
    assert_equal_runs(train(longer, folder=short.folder), train(longer))
    assert "step 5: extended, from before the decay" in history(short.folder)

    finished = Result(short.folder / "checkpoint/finished-at-6")
    assert finished.curves == curves and read_status(finished.folder).state == "finished"
    assert_same_state(finished.state(6), weights)
    assert export(finished.folder, tmp_path / "export").step == 6
    assert list(RunFolder(finished.folder).score_files()) == [6] and not RunFolder(short.folder).score_files()


def test_without_a_flat_part_the_rate_climbs_back_and_the_finished_model_stays(train, tmp_path):
    longer = {**ONE_SOURCE, "training.steps": 12, "checkpoint.keep_latest_k": 2}
    run = train(longer, folder=killed_after(train.once(ONE_SOURCE), 6, tmp_path / "run"))
    # The longer schedule falls by a tenth a step from step 3, and the warm-up has two steps.
    assert run.column("lr")[6:] == pytest.approx([0.003, 0.005, 0.004, 0.003, 0.002, 0.001])
    assert 6 in run.saved and 7 not in run.saved


def test_a_restart_repeats_the_second_warm_up(train, tmp_path):
    longer = {**ONE_SOURCE, "training.steps": 8, "lr_scheduler.warmup_steps": 4}
    run = train(longer, folder=killed_after(train.once(ONE_SOURCE), 6, tmp_path / "run"))
    assert_equal_runs(train(longer, folder=killed_after(run, 7, tmp_path / "again")), run)


def test_rolling_back_past_two_spikes(train, tiny_config, tmp_path, capsys):
    plain, folder = train.once(ONE_SOURCE), tmp_path / "run"
    killed_after(plain, 6, folder)
    rollback.main([str(folder), "--skip", "2"])
    rollback.main([str(folder), "--skip", "5", "--lr-scale", "0.5"])
    assert "replaces" in capsys.readouterr().out and read_status(folder).pending
    first = train(ONE_SOURCE, folder=folder)
    assert first.column("lr") == pytest.approx(
        [*plain.column("lr")[:4], *(lr / 2 for lr in plain.column("lr")[4:])]
    )

    rollback.main([str(folder), "--skip", "4,6", "--to", "3", "--lr-scale", "0.2"])
    configured = {"data.skip_steps": "5-5,6-6,4-4", "optimizer.lr_scale_from": "4: 0.2,5: 0.1"}
    unbroken = train({**ONE_SOURCE, **configured})
    assert_equal_runs(train(ONE_SOURCE, folder=folder), unbroken)
    assert history(folder).count("rolled back") == 2 and not read_status(folder).pending

    with pytest.raises(UsageError, match=r"already drops batches at step 5.*Skip only steps from 4 on"):
        rollback.main([str(folder), "--skip", "2"])

    shutil.rmtree(folder / "checkpoint/step-6")
    for config, flags in (
        (tiny_config, {**ONE_SOURCE, "job.dump_folder": folder}),
        (folder / "launch.toml", {}),
    ):
        again = plan(config, flags).run
        assert (again.start.step, again.config.data.skip_steps) == (5, ["5-5", "6-6", "4-4"])
    own = {**ONE_SOURCE, "job.dump_folder": folder, "optimizer.lr_scale_from": "6: 0.7"}
    with pytest.raises(UsageError, match=r'would undo `tst rollback`. Begin it with \["4: 0.2", "5: 0.1"\]'):
        plan(tiny_config, own)
    assert plan(tiny_config, {**own, "optimizer.lr_scale_from": "4: 0.2,5: 0.1,6: 0.7"})


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "Give --skip"),
        ("--skip 2 5", "phase changes at step 4.*--skip 5-5"),
        ("--skip 1-3", "must go back to an earlier step"),
        ("--skip 3 --to 4", "must go back to an earlier step"),
        ("--to 99", r"no checkpoint of step 99.*\[1, 2, 3, 4, 5, 6\]"),
        ("--skip 4-2", "--skip has '4-2'"),
        ("--skip 4 --lr-scale 0", "above 0"),
    ],
)
def test_a_bad_rollback_changes_nothing(train, flags, message):
    folder = train.once(ONE_SOURCE).folder
    with pytest.raises(UsageError, match=message):
        rollback.main([str(folder), *flags.split()])
    assert not RunFolder(folder).steering_file.exists()


def test_a_switch_does_not_move_the_batches_that_the_run_has_dropped(train, tmp_path):
    skipping = {**ONE_SOURCE, "superposition.steps": 5, "data.skip_steps": "3"}
    folder = RunFolder(killed_after(train(skipping), 3, tmp_path))
    switch.main([str(tmp_path)])
    with pytest.raises(UsageError, match="`tst switch` is still to be done"):
        rollback.main([str(tmp_path), "--to", "1"])
    folder.switch_file.unlink()
    rollback.main([str(tmp_path), "--to", "1"])


def test_a_switch_does_not_move_the_batches_that_a_rollback_drops(train, tmp_path):
    folder = RunFolder(killed_after(train.once(ONE_SOURCE), 1, tmp_path))
    switch.main([str(tmp_path)])
    with pytest.raises(UsageError, match=r"`tst switch` is still to be done.*Remove"):
        rollback.main([str(tmp_path), "--skip", "3"])
    folder.switch_file.unlink()
    rollback.main([str(tmp_path), "--skip", "3"])
    with pytest.raises(UsageError, match=r"drops batches at step 3.*set superposition.steps"):
        switch.main([str(tmp_path)])
    early = {**ONE_SOURCE, "job.dump_folder": tmp_path, "superposition.steps": 2}
    assert plan(train.config, early).run.schedule.switch_step == 2


@given(st.lists(st.tuples(st.integers(1, 20), st.integers(0, 9)), max_size=4))
def test_the_last_gap_is_the_last_step_that_drops_a_batch(ranges):
    skips = Skips([f"{first}-{first + more}" for first, more in ranges])
    assert skips.last_gap == max((step for step in range(1, 30) if skips.between(step - 1, step)), default=0)


def test_a_rollback_is_not_lost_on_a_job_that_was_already_starting(train, tmp_path):
    folder = killed_after(train.once(ONE_SOURCE), 5, tmp_path)
    late = {**ONE_SOURCE, "job.custom_config_module": "tests.lifecycle.late_rollback"}
    assert "while this job was starting. Launch again" in train.error(late, folder=folder)
    assert "Training starts at step 5" in train(ONE_SOURCE, folder=folder).log


def test_a_past_batch_size_need_not_fit_the_new_ranks(train, tmp_path):
    ramp = {**SMALL, "training.global_batch_size": 2, "training.global_batch_size_from": "2: 4"}
    unbroken = train(ramp)
    train(ramp, nproc=2, folder=killed_after(unbroken, 2, tmp_path)).assert_close_to(unbroken)


def test_an_average_is_the_mean_of_single_exports(train, tmp_path):
    from safetensors.torch import load_file

    folder = train.once(ONE_SOURCE).folder

    def weights(name, **options):
        export(folder, tmp_path / name, **options)
        return load_file(next((tmp_path / name).glob("*.safetensors")))

    singles, mean = [weights(str(step), step=step) for step in (4, 5, 6)], weights("mean", average=3)
    assert any("stem_tables" in name for name in mean)
    torch.testing.assert_close(mean, {name: sum(each[name] for each in singles) / 3 for name in singles[0]})
    with pytest.raises(UsageError, match=r"after the switch.*\[4, 5, 6\]"):
        weights("more", average=4)
