"""Planning sweeps, and training them under torchrun."""

import shutil
import signal
import subprocess
import sys
import tomllib
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.runs import Result, wait_until
from torchtitan_tst.data.tokenize import tokenize
from torchtitan_tst.errors import UsageError
from torchtitan_tst.studies.report.outcome import read_outcome, read_outcomes
from torchtitan_tst.studies.slurm import chains
from torchtitan_tst.studies.sweep.queue import RUN_FILE

TST = [sys.executable, "-m", "torchtitan_tst"]
TREE = """
baseline_steps = [16]
[settings]
training.steps = 10
lr_scheduler.decay_ratio = 0.4
checkpoint.keep_latest_k = 2
checkpoint.interval = 2
stem.layers = "1/2"
[variants.ratio]
grid.superposition.ratio = [0.2, 0.5]
[variants.longer]
superposition.steps = 5
training.steps = 14
[variants.redraw]
superposition.steps = 5
superposition.redraw = true
"""
RATIOS = "baseline = false\n[settings]\ntraining.steps = 60\n[grid]\nsuperposition.ratio = [0.1, 0.5]"


def run_job(train, job):
    job.path.mkdir(parents=True, exist_ok=True)
    (job.path / RUN_FILE).write_text(job.branched or job.alone)
    return train(config=job.path / RUN_FILE, folder=job.path)


def test_branches_equal_separate_runs_bit_for_bit(plan, train, tmp_path):
    jobs = plan(TREE)
    assert [job.steps for job in jobs] == [10, 10, 10, 14, 10, 14, 16]
    assert [job.start for job in jobs] == [0, 2, 5, 6, 0, 6, 8]
    assert list(map(len, chains(jobs))) == [4, 3]
    alone = {}
    for job in jobs:
        branch = run_job(train, job)
        if all(other.parent != job.path.name for other in jobs):  # it has inherited any parent's faults
            (tmp_path / "alone.toml").write_text(job.alone)
            alone[job.path.name] = separate = train(config=tmp_path / "alone.toml")
            assert branch.curves == separate.curves[job.start :]
            torch.testing.assert_close(branch.state(job.steps), separate.state(job.steps), rtol=0, atol=0)

    assert all(job.is_finished() for job in plan(TREE))
    longer = [job for job in plan(TREE.replace("[16]", "[16, 30]")) if not job.is_finished()]
    assert [(job.steps, job.start > 0) for job in longer] == [(30, True)]

    moved = (tmp_path / "runs").rename(tmp_path / "moved")
    for name, separate in alone.items():
        joined, whole = (
            [{**point, "seconds": 0} for point in read_outcome(folder).curve]
            for folder in (moved / name, separate.folder)
        )
        assert all(point in joined for point in whole)


SCHEDULES = st.fixed_dictionaries(
    {
        "warmup_steps": st.sampled_from([0, 3, 3, 3, 30]),
        "decay_ratio": st.sampled_from([None, 0.0, 0.1, 0.5, 1.0]),
        "decay_type": st.sampled_from(["linear", "cosine"]),
        "total_steps": st.sampled_from([None, None, 40]),
    }
)


@given(st.lists(st.tuples(st.integers(2, 40), SCHEDULES), min_size=2, max_size=2))
def test_runs_share_steps_only_while_torchtitans_schedules_agree(pair):
    from torchtitan.components.lr_scheduler import build_lr_schedulers
    from torchtitan.config.job_config import LRScheduler

    from torchtitan_tst.runs.learning_rate import lr_phases
    from torchtitan_tst.studies.sweep.branches import common_steps

    runs, factors = [], []
    for steps, values in pair:
        section = LRScheduler(**values)
        recipe = {f"lr_scheduler.{key}": value for key, value in vars(section).items()}
        recipe |= {"training.steps": steps, "superposition.steps": None, "superposition.redraw": None}
        runs.append(SimpleNamespace(recipe=recipe, config={"lr_phases": lr_phases(section, steps)}))
        optimizer = torch.optim.SGD([torch.zeros(1)], lr=1)
        factors.append(build_lr_schedulers([optimizer], section, steps).schedulers[0].lr_lambdas[0])
    if shared := common_steps(*runs):
        assert all(factors[0](done) == factors[1](done) for done in range(shared + 1))


def test_a_branch_keeps_the_steps_that_its_length_in_tokens_gave(plan):
    text = "baseline = false\n[settings]\ntraining.tokens = 32256\nsuperposition.bag_size = 6\n"
    text += "lr_scheduler.decay_ratio = 0.1\n"
    jobs = plan(text + "[grid]\nsuperposition.ratio = [0.2, 0.3]")
    assert [(job.steps, job.start) for job in jobs] == [(127, 0), (102, 25)]
    assert "training.steps = 102" in jobs[1].branched and "tokens =" not in jobs[1].branched


def test_baselines_are_added_once_and_settings_that_do_nothing_add_no_run(plan):
    text = "seeds = [3, 4]\n[grid]\nsuperposition.bag_size = [1, 2]\nsuperposition.sides = ['both', 'input']"
    files = [
        tomllib.loads(job.alone) for job in plan(text, "--training.steps", "9", "--metrics.no-enable-wandb")
    ]
    assert [(file["debug"]["seed"], file["data"]["seed"]) for file in files] == [(3, 3)] * 3 + [(4, 4)] * 3
    assert [file["superposition"]["bag_size"] for file in files[:3]] == [1, 2, 2]
    assert {file["training"]["steps"] for file in files} == {9}


def test_a_run_is_known_by_its_settings_and_the_contents_of_its_data(plan, train, assets, tmp_path):
    (job,) = plan("baseline = false")
    run_job(train, job)
    copy = shutil.copytree(assets / "held-out", tmp_path / "copy")
    (renamed,) = plan("baseline = false\n[variants.other]\nmetrics.log_freq = 3", f"--data.validation={copy}")
    assert renamed.path == job.path and renamed.is_finished()
    for flag in ("--optimizer.beta2=0.9", f"--data.validation={assets / 'train'}", f"--data.train={copy}"):
        assert plan("baseline = false", flag)[0].path != job.path

    (job.run_folder.checkpoints / "step-6/.metadata").unlink()  # as if killed during the last save
    assert not job.is_finished()
    shutil.rmtree(job.run_folder.checkpoints)
    assert job.is_finished()
    (job.path / RUN_FILE).unlink()
    with pytest.raises(UsageError, match="Move it away"):
        plan("baseline = false")


@pytest.mark.parametrize(
    ("text", "flags", "message"),
    [
        ("[grid]\nsuperposition.ratio = [0.5, 1.5]", [], "ratio=1.5.*below 1"),
        ("[variants.a]\noptimizer.lr = [1, 2]", [], "write grid.optimizer.lr"),
        ("[grid]\noptimizer.lrr = [1]", [], "Did you mean optimizer.lr"),
        ("[grid]\noptimizer.lr = [1]", ["--optimizer.lr=2"], "that the sweep varies"),
        ("[settings]\ndata.validation = []\nvalidation.enable = false", [], "Set data.validation"),
        ("", ["--data.train=/no/such/folder"], "data.train"),
    ],
)
def test_a_bad_run_stops_the_sweep_before_anything_is_written(plan, tmp_path, text, flags, message):
    with pytest.raises(UsageError, match=message):
        plan(text, *flags)
    assert not (tmp_path / "runs").exists()


@pytest.mark.slow
def test_the_command_trains_a_run_and_its_baseline_at_once(sweep_file, train, tmp_path):
    out = tmp_path / "a sweep; with $(odd) text"
    subprocess.run([*TST, "sweep", sweep_file("[variants.'../tst']"), "--out", out, "--jobs=2"], check=True)
    baseline, tst = read_outcomes([out])[::-1]
    assert baseline.finished and not baseline.recipe["superposition.steps"]
    assert Result(tst.folder).curves == train.once().curves


@pytest.mark.slow
def test_a_stopped_sweep_goes_on_and_two_can_share_a_folder(sweep_file, train, tmp_path):
    command = [*TST, "sweep", sweep_file(RATIOS), "--out", tmp_path / "runs"]
    with subprocess.Popen(command) as first:
        wait_until(lambda: any(len(Result(path).lines) > 2 for path in tmp_path.glob("runs/*")))
        first.send_signal(signal.SIGINT)
    (stopped,) = map(Result, tmp_path.glob("runs/*"))
    assert first.returncode == 1 and stopped.saved[-1] == stopped.column("step")[-1] < 60

    both = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for _ in range(2)]
    assert "".join(process.communicate()[0] for process in both).count("Started") == 2
    assert [process.returncode for process in both] == [0, 0]
    assert stopped.curves == train({"training.steps": 60, "superposition.steps": 6}).curves


@pytest.mark.slow
def test_a_run_that_fails_is_named_and_the_others_finish(sweep_file, tmp_path):
    file = sweep_file("baseline = false\n[grid]\noptimizer.lr = [1e30, 0.01]")
    done = subprocess.run([*TST, "sweep", file, "--out", tmp_path / "runs"], capture_output=True, text=True)
    assert done.returncode == 1 and "not finite" in done.stdout and "1 of 2 runs" in done.stderr
    assert [run.finished for run in read_outcomes([tmp_path / "runs"])] == [True, False]


def test_a_sweep_keeps_to_its_data_when_the_folder_is_extended(plan, train, assets, tmp_path):
    arguments = [assets / "train-text"], assets / "tokenizer", tmp_path / "tokens"
    tokenize(*arguments, max_tokens=5000)
    sweep = (
        f"baseline = false\n[settings]\ndata.train = ['{arguments[2]}']\n[grid]\noptimizer.lr = [0.01, 0.02]"
    )
    first, second = plan(sweep)
    run_job(train, first)
    tokenize(*arguments)
    assert plan(sweep)[0].is_finished() and plan(sweep)[1] == second
    train(config=plan(sweep)[1].write_files(), folder=second.path)
    assert all(job.is_finished() for job in plan(sweep))


def test_text_of_the_same_name_and_size_is_other_data(plan, assets, tmp_path):
    for name, word in ("one", "a"), ("other", "b"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "a.jsonl").write_text(
            (assets / "held-out-text/text.jsonl").read_text().replace("i", word)
        )
    assert (
        len(plan(f"baseline = false\n[grid]\ndata.train = [['{tmp_path}/one'], ['{tmp_path}/other']]")) == 2
    )
