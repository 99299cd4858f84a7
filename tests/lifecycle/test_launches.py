"""What launches leave in a dump folder, and what they apply, through torchrun."""

import json
import os
import shutil
import signal
import subprocess
import sys

import pytest
import torch

from tests.runs import OURS, STOCK, TORCHRUN, Result, free_port, wait_until
from tests.test_commands import run as run_command
from tests.test_commands import tst
from tests.titan.test_resume import STEM, killed_after
from tests.titan.test_safety import ENDLESS
from torchtitan_tst.hub.saved_model import SavedModel
from torchtitan_tst.runs.folder import RunFolder
from torchtitan_tst.studies.report.outcome import read_outcome


def files_of(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*") if path.is_file()}


def test_new_optimizer_settings_apply_from_the_next_step(train, tmp_path):
    """Step 5 is redone by hand, from step 4's state and the gradient that step 5's first moment implies."""
    before, changes = train.once(STEM), {"optimizer.lr": 0.003, "optimizer.weight_decay": 0.5}
    changes |= {"optimizer.beta1": 0.7, "optimizer.beta2": 0.8, "optimizer.eps": 1e-3}
    after = train({**STEM, **changes}, folder=killed_after(before, 4, tmp_path))
    lr = after.column("lr")[4]
    assert lr == pytest.approx(0.3 * before.column("lr")[4])

    old, new = after.state(4), after.state(5)
    tables = [SavedModel.open(tmp_path, step).table(1) for step in (4, 5)]
    touched = (new["stem_tables.1"] == tables[1]).all(1)
    for start, end, prefix, rate, rows in (
        (old["norm.weight"], new["norm.weight"], "optimizer.state.norm.weight", lr, slice(None)),
        (*tables, "optimizer.stem_tables.1", 3 * lr, touched),
    ):
        mean, square = new[f"{prefix}.exp_avg"] / (1 - 0.7**5), new[f"{prefix}.exp_avg_sq"] / (1 - 0.8**5)
        expected = start * (1 - rate * 0.5) - rate * mean / (square.sqrt() + 1e-3)
        assert expected[rows].numel()
        torch.testing.assert_close(end[rows], expected[rows], rtol=0, atol=2e-7)

    first, second = RunFolder(tmp_path).launches()
    assert (first.first_step, first.changes, second.first_step) == (1, {}, 5)
    assert second.changes["optimizer.lr"] == [0.01, 0.003]
    assert "optimizer.lr = 0.01 until step 4" in read_outcome(tmp_path).recipe["earlier"]


@pytest.mark.parametrize("entry", [OURS, STOCK])
def test_a_finished_run_says_so_and_writes_nothing(train, tmp_path, entry):
    folder = killed_after(train.once(STEM), 6, tmp_path)
    before = files_of(folder)
    again = train({**STEM, "checkpoint.enable": True, "optimizer.lr": 1}, folder=folder, entry=entry)
    assert "already finished" in again.log and files_of(folder) == before


def test_load_only_writes_nothing(train, tmp_path):
    folder = killed_after(train.once(STEM), 4, tmp_path)
    before = files_of(folder)
    run = train(
        {**STEM, "checkpoint.load_only": True, "checkpoint.load_step": 2, "metrics.enable_tensorboard": True},
        folder=folder,
    )
    assert "step:  3" in run.log and files_of(folder) == before


def test_a_checkpoint_describes_itself(train, tmp_path):
    folder = killed_after(train.once(STEM), 6, tmp_path)
    description = json.loads((folder / "config.json").read_text())
    description["model_args"]["n_heads"] = 2
    (folder / "config.json").write_text(json.dumps(description))
    (folder / "tokenizer/tokenizer.json").write_text("{}")
    saved = SavedModel.open(folder)
    assert (
        saved.hf_config()["num_attention_heads"] == 4
        and (saved.tokenizer / "tokenizer.json").read_text() != "{}"
    )


def test_checkpoints_that_lost_their_hidden_file_are_kept(train, tmp_path):
    before = train.once(STEM)
    killed_after(before, 4, tmp_path)
    for step in (2, 4):
        (tmp_path / f"checkpoint/step-{step}/.metadata").unlink()
    assert "step-4 has lost its .metadata" in train.error(STEM, folder=tmp_path)
    shutil.copy(before.checkpoint(4) / ".metadata", tmp_path / "checkpoint/step-4")
    (tmp_path / "checkpoint/step-5").mkdir()
    (tmp_path / "checkpoint/step-5/__0_0.distcp").write_text("whose?")
    run = train(STEM, folder=tmp_path)
    assert "step-2 is not a complete checkpoint" in run.log and run.curves == before.curves
    assert any(tmp_path.glob("checkpoint/step-2/*.distcp"))
    assert next(tmp_path.glob("checkpoint/set-aside/*/step-5/*")).read_text() == "whose?"


def test_a_second_job_is_refused_and_a_killed_one_leaves_no_lock(train, tmp_path):
    args = ["-m", OURS, *train.args(tmp_path, ENDLESS)]
    world = {
        "RANK": "0",
        "LOCAL_RANK": "0",
        "WORLD_SIZE": "1",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(free_port()),
    }
    with subprocess.Popen(
        [sys.executable, *args], env={**os.environ, **world}, stdout=subprocess.DEVNULL
    ) as first:
        try:
            wait_until(lambda: 3 in Result(tmp_path).saved)
            assert f"in use by process {first.pid} on" in train.error(ENDLESS, folder=tmp_path)
        finally:
            first.send_signal(signal.SIGKILL)
    assert len(RunFolder(tmp_path).launches()) == 1
    assert train(folder=tmp_path).column("step") == [1, 2, 3, 4, 5, 6]


@pytest.mark.slow
def test_a_folder_that_the_machines_do_not_share_is_refused(train, tmp_path):
    nodes = ["--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    agents = []
    for node in "01":
        (tmp_path / node).mkdir()
        command = [*TORCHRUN, *nodes, f"--node-rank={node}", "-m", OURS, *train.args("run")]
        agents.append(
            subprocess.Popen(
                command, cwd=tmp_path / node, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True
            )
        )
    assert all("is not shared: rank 1 does not see" in agent.communicate(timeout=300)[1] for agent in agents)
    assert not any(tmp_path.glob("*/run/config.json"))


def test_under_tst_train_the_error_comes_last_and_alone(tiny_config, tmp_path):
    (tmp_path / "STOP").touch()
    shown = tst("train", tiny_config, "--nproc", "2", "--job.dump_folder", tmp_path, code=1)
    assert shown.splitlines()[-1].startswith("error: ") and "Remove that file" in shown.splitlines()[-1]
    assert shown.count("error: ") == 1 and "Traceback" not in shown and "ChildFailedError" not in shown


def test_torchtitans_entry_point_saves_the_switch_and_says_what_it_cannot_do(train):
    run = train({"checkpoint.enable": True, "evaluation.tasks": "piqa"}, entry=STOCK)
    assert run.saved == [3, 6] and "does not carry out [evaluation]" in run.log


def test_a_rollback_sets_scores_aside_and_starts_a_new_wandb_run(train, tmp_path):
    settings = {"metrics.enable_wandb": True, "checkpoint.interval": 2}
    env = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    train(settings, folder=tmp_path, env={**env, "WANDB_PROJECT": "ours"})
    folder = RunFolder(tmp_path)
    first = folder.wandb_run()
    (tmp_path / "eval").mkdir()
    for step in (4, 6):
        folder.new_score_file(step).write_text("{}")
    train({**settings, "checkpoint.load_step": 4}, folder=tmp_path, env=env)
    assert folder.wandb_run().id != first.id and folder.wandb_run().project == first.project == "ours"
    assert list(folder.score_files()) == [4] and any(tmp_path.glob("eval/superseded/*/step-6.json"))
    assert folder.launches()[-1].rolled_back


def test_a_stored_run_goes_on_and_can_then_be_moved(train, stored, tmp_path_factory, monkeypatch):
    expected = Result(stored / "run").lines
    tst("train", "run.toml")
    run = Result(stored / "run")
    for name in ("step", "tokens", "loss", "grad_norm", "table_grad_norm", "val_loss"):
        assert run.column(name) == pytest.approx([line[name] for line in expected if name in line], rel=1e-4)

    monkeypatch.chdir(tmp_path_factory.mktemp("elsewhere"))
    moved = Result(run.folder.rename("moved").absolute())
    curves = moved.curves
    shutil.rmtree(moved.checkpoint(6))
    job = train.ranks.start(
        OURS, ["--job.config_file", str(moved.folder / "launch.toml")], folder=moved.folder
    ).wait()
    assert "Training starts at step 5" in job.log and moved.curves == curves, job.log[-3000:]
    script = f"""
import sys
sys.modules["torchtitan"] = None
from torchtitan_tst.cli import export, inspect, report
export.main(["moved", "--out", "export", "--table-rows", "9"])
inspect.main(["moved"])
report.main(["moved", "{stored}/sweep"])
import torchtitan_tst.evaluation.evaluate
"""
    assert "Distinct rows" in run_command(sys.executable, "-c", script)


def test_stored_folders_export_and_sweep_as_before(stored, capsys):
    from safetensors.torch import load_file

    from torchtitan_tst.cli import sweep
    from torchtitan_tst.hub.export import export

    [swept] = stored.glob("sweep/run-*")
    export(swept, stored / "again")
    torch.testing.assert_close(
        *(load_file(next(stored.glob(f"{name}/*.safetensors"))) for name in ("again", "export")),
        rtol=0,
        atol=0,
    )
    sweep.main(["sweep.toml", "--out", "sweep", "--dry-run"])
    assert capsys.readouterr().out.split()[:4] == ["finished", "6", "steps", swept.name]


def test_stock_torchtitan_cannot_read_a_model_that_it_would_change(train):
    run = train.once({"stem.layers": "1/2", "stem.mode": "add", "checkpoint.async_mode": "async"})
    script = "import sys, torchtitan, torch.distributed.checkpoint as dcp\n"
    script += "dcp.FileSystemReader(sys.argv[1]).read_metadata()"
    assert "STEM tables, which stock TorchTitan would leave out" in run_command(
        sys.executable, "-c", script, run.checkpoint(3), code=1
    )
    assert SavedModel.open(run.folder).stem["mode"] == "add"


def test_one_ranks_failure_stops_all_ranks_at_one_saved_step(ranks, tmp_path):
    ended = ranks.start("tests.lifecycle.unreadable", [str(tmp_path)], nproc=3).wait()
    assert ended.code == 0, ended.log
    assert {(tmp_path / f"rank{rank}").read_text() for rank in range(3)} == {
        f"Cannot read a.bin. The run is saved at step 2 in {tmp_path}. The same command goes on from there."
    }
