"""A branch's settings, a dead node's lock, a lone damaged checkpoint, and TorchTitan's own conversions."""

import shutil
import sys
from pathlib import Path

import pytest

from tests.test_commands import run as run_command
from tests.titan.test_config import plan
from tests.titan.test_layouts import MODELS
from tests.titan.test_resume import STEM, killed_after
from torchtitan_tst.errors import UsageError
from torchtitan_tst.runs import lock
from torchtitan_tst.studies.report.outcome import read_outcome


def test_a_branch_applies_new_optimizer_settings_as_a_resume_does(train, tmp_path):
    parent = train.once(STEM)
    settings = {**STEM, "optimizer.lr": 0.003, "optimizer.weight_decay": 0.5, "optimizer.beta1": 0.7}
    origin = {
        "checkpoint.initial_load_path": parent.checkpoint(4),
        "checkpoint.initial_load_model_only": False,
    }
    branch = train({**settings, **origin})
    assert branch.column("lr") == pytest.approx([0.3 * lr for lr in parent.column("lr")[4:]])
    assert branch.curves == train(settings, folder=killed_after(parent, 4, tmp_path)).curves[4:]
    assert "optimizer.lr = 0.01 until step 4" in read_outcome(branch.folder).recipe["earlier"]


def test_a_job_that_is_requeued_on_another_node_takes_the_lock(tmp_path, monkeypatch):
    (tmp_path / "lock").write_text("SLURM job 7, process 1 on a-node-that-died\n")
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    monkeypatch.setattr(lock, "SECONDS_ELSEWHERE", 0)
    with lock.hold(tmp_path / "lock") as held:
        held.seek(0)
        assert "a-node-that-died" not in held.read()


def test_no_way_back_is_promised_when_the_only_checkpoint_is_damaged(stored):
    for step in (2, 3):
        shutil.rmtree(f"run/checkpoint/step-{step}")
    path = Path("run/checkpoint/step-4/__0_0.distcp")
    backup = path.read_bytes()
    path.write_bytes(backup[:100])
    with pytest.raises(UsageError, match=r"__0_0\.distcp is damaged.*No earlier checkpoint.*backup"):
        plan("run.toml")
    path.write_bytes(backup)
    assert plan("run.toml").run.start.step == 4


@pytest.mark.parametrize("mode", ["up", "gate", "add"])
def test_torchtitan_may_not_save_a_stem_model_for_hugging_face(stored, mode):
    settings = {"job.dump_folder": "new", "stem.mode": mode}
    with pytest.raises(UsageError, match=r"last_save_in_hf.*tables.*tst export"):
        plan("run.toml", {**settings, "checkpoint.last_save_in_hf": True})
    assert plan("run.toml", settings).run.start.stem["mode"] == mode


@pytest.mark.slow
def test_stock_torchtitan_cannot_read_a_balanced_moe(train):
    script = "import sys, torchtitan, torch.distributed.checkpoint as dcp\n"
    script += "dcp.FileSystemReader(sys.argv[1]).read_metadata()"
    checkpoint = train.once(MODELS["qwen-moe"]).checkpoint(6)
    assert "load-balancing biases, which stock" in run_command(
        sys.executable, "-c", script, checkpoint, code=1
    )


def test_only_the_data_of_a_stored_sweep_keeps_the_first_releases_rules(stored):
    from torchtitan_tst.studies.sweep.file import read_sweep
    from torchtitan_tst.studies.sweep.resolve import resolve

    shutil.copytree("tokens", "new")
    for flags, keeps in ([], True), (["--data.train=./tokens/"], True), (["--data.train=new"], False):
        (run,) = resolve(read_sweep(stored / "sweep.toml"), flags, 1, stored / "sweep")
        assert run.config["fingerprints"]["pins"]["version_1"] == keeps
