"""What a run tells of itself: its status, its log, each held-out entry's loss and its batches."""

import json
import math
import os
import pty
import shutil
import signal
import subprocess
import sys
import termios
import threading
from contextlib import suppress

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from tests.lifecycle.test_steering import ONE_SOURCE, SMALL
from tests.runs import Result, wait_until
from tests.titan.test_resume import killed_after
from torchtitan_tst.cli import batch, rollback, status
from torchtitan_tst.data.loading.validation import short_names
from torchtitan_tst.errors import UsageError
from torchtitan_tst.evaluation import watch
from torchtitan_tst.hub.load import load
from torchtitan_tst.hub.options import Loading
from torchtitan_tst.runs import lock
from torchtitan_tst.runs.folder import RunFolder
from torchtitan_tst.runs.progress import Progress
from torchtitan_tst.runs.status import read_status
from torchtitan_tst.timeline import Timeline

ENDLESS = {**SMALL, "training.steps": 10**6}


def test_a_finished_run(train, capsys):
    run = train.once(ONE_SOURCE)
    status.main([str(run.folder), "--json"])
    [shown], last = json.loads(capsys.readouterr().out), run.lines[-1]
    expected = {"state": "finished", "step": 6, "phase": "next_token", "seconds_left": 0, "last_error": None}
    expected |= {key: last[key] for key in ("loss", "val_loss", "tokens")} | {"checkpoints": run.saved}
    assert {key: shown[key] for key in expected} == expected
    assert shown["tokens_per_second"] == pytest.approx(2 * 128 / (last["seconds"] - run.lines[3]["seconds"]))
    status.main([str(run.folder)])
    assert capsys.readouterr().out.startswith(
        f"{run.folder}: finished\n  Step           6 of 6: 100.0% done\n"
    )
    assert "33.3% done, switch in " in run.log and "66.7% done, end in " in run.log


def test_running_then_stopped_then_killed(train, tmp_path):
    job = train.start(ENDLESS, folder=tmp_path)
    wait_until(lambda: len(Result(tmp_path).lines) > 4)
    now = read_status(tmp_path)
    assert now.state == "running" and now.seconds_left > 1000 and now.seconds_to_switch is None
    rollback.main([str(tmp_path), "--skip", "4"])  # which stops a live run
    stopped = job.wait()
    assert (read_status(tmp_path).state, read_status(tmp_path).step) == ("stopped", stopped.saved[-1])

    job = train.start(ENDLESS, folder=tmp_path)
    wait_until(lambda: len(RunFolder(tmp_path).launches()) == 2)
    job.signal(signal.SIGKILL)
    job.wait()
    assert RunFolder(tmp_path).launches()[-1].first_step == 4
    assert read_status(tmp_path).state == "failed" and "killed" in read_status(tmp_path).last_error


def test_a_failure_leaves_its_error_and_its_advice_works(train, tmp_path):
    exploding = {**SMALL, "optimizer.lr_scale_from": "4: 1e38"}
    error = train.error(exploding, folder=tmp_path).strip()
    failed = read_status(tmp_path)
    assert failed.state == "failed" and failed.last_error == error and "tst rollback" in error
    rollback.main([str(tmp_path), "--to", "3", "--lr-scale", "1e-38"])
    train(exploding, folder=tmp_path)
    assert (read_status(tmp_path).state, read_status(tmp_path).last_error) == ("finished", error)


@pytest.mark.parametrize("fault", [{"data.train": "gone"}, {"parallelism.tensor_parallel_degree": 2}])
def test_a_refused_restart_leaves_its_error(train, tmp_path, fault):
    error = train.error({**ONE_SOURCE, **fault}, folder=killed_after(train.once(ONE_SOURCE), 4, tmp_path))
    assert (read_status(tmp_path).state, read_status(tmp_path).last_error) == ("failed", error.strip())


@pytest.mark.slow
def test_an_uncaught_exception_is_kept_and_a_terminal_gets_a_bar(tiny_config, tmp_path):
    (tmp_path / "crash.py").write_text(
        "from torchtitan_tst.plugin import JobConfig, on_switch\non_switch(lambda *args: 1 / 0)"
    )
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (40, 200))
    command = [sys.executable, "-m", "torchtitan_tst", "train", tiny_config, "--job.dump_folder=run"]
    with subprocess.Popen(
        [*command, "--job.custom_config_module=crash"], cwd=tmp_path, stdout=theirs, stderr=theirs
    ):
        os.close(theirs)
        shown = b""
        with suppress(OSError):
            while more := os.read(ours, 4096):
                shown += more
    assert any("█" in line and "50.0% done" in line for line in shown.decode().split("\r"))
    assert read_status(tmp_path / "run").last_error == "ZeroDivisionError: division by zero"


def test_folders_of_the_first_release_and_damaged_ones(stored):
    assert read_status(stored / "run").state == "stopped"
    assert read_status(next(stored.glob("sweep/run-*"))).state == "finished"
    (stored / "run/state.json").write_text("{")
    with pytest.raises(UsageError, match=r"state\.json is damaged.*Delete it"):
        read_status(stored / "run")
    (stored / "run/state.json").unlink()
    assert read_status(stored / "run").step
    with pytest.raises(UsageError, match="There is no folder nowhere"):
        status.main(["nowhere"])
    with pytest.raises(UsageError, match=r"neither a run's dump folder.*job\.dump_folder"):
        status.main([str(stored / "run/metrics.jsonl")])


def test_where_locks_stay_on_one_machine_a_job_lives_while_it_writes(tmp_path, monkeypatch):
    monkeypatch.setattr(lock, "local_only_option", lambda path: "localflock")
    (path := tmp_path / "lock").write_text("process 7 on another-machine\n")
    assert lock.is_held(path, tmp_path / "metrics")
    os.utime(path, (0, 0))
    assert not lock.is_held(path, tmp_path / "metrics")
    (tmp_path / "metrics").touch()
    assert lock.is_held(path, tmp_path / "metrics")


def test_the_time_left_allows_for_a_larger_batch():
    lines = [{"step": 10, "seconds": 100}, {"step": 20, "seconds": 120}]
    progress = Progress.of(20, 1000, 50, Timeline.of(4, [(101, 8)]), lines)
    assert str(progress) == "1.1% done, switch in 1m 0s, end in 1h 2m"


@pytest.mark.parametrize("nproc", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_each_held_out_entry_has_its_own_loss_and_bits_per_byte(train, assets, tmp_path, nproc):
    """Against the exported model under transformers, with bytes counted from the vocabulary's own spelling."""
    tokens = np.fromfile(next((assets / "held-out").glob("*.bin")), np.uint16)
    parts = {"first.npy": tokens[:170], "second.npy": tokens[300:351], "tiny.npy": tokens[400:405]}
    for name, part in parts.items():
        np.save(tmp_path / name, part)
    entries = ",".join(str(tmp_path / name) for name in parts)
    run = train({**SMALL, "data.validation": entries, "validation.steps": -1}, nproc=nproc)
    loaded, last = load(run.folder), run.lines[-1]
    assert "tiny.npy does not fill one" in run.log and "val_loss/tiny.npy" not in last
    for suffix, part in {
        "": np.concatenate([*parts.values()]),
        **{f"/{n}": parts[n] for n in list(parts)[:2]},
    }.items():
        ids = torch.from_numpy(part[: len(part) // 17 * 17].astype(int)).view(-1, 17)
        nats = F.cross_entropy(
            loaded.model(ids[:, :-1]).logits.flatten(0, 1), ids[:, 1:].flatten(), reduction="sum"
        )
        spelled = loaded.tokenizer.convert_ids_to_tokens(
            ids[:, 1:].flatten().tolist(), skip_special_tokens=True
        )
        assert last[f"val_loss{suffix}"] == pytest.approx(nats.item() / ids[:, 1:].numel(), rel=1e-5)
        assert last[f"val_bits_per_byte{suffix}"] == pytest.approx(
            nats.item() / math.log(2) / len("".join(spelled)), rel=1e-5
        )


def test_entries_are_named_by_the_ends_of_their_paths():
    entries = ["tokens/web-val/", "/a/code/val", "/a/math/val", "books/*.jsonl"]
    assert short_names(entries) == ["web-val", "code/val", "math/val", "books/*.jsonl"]


@pytest.mark.parametrize("source", ["train", pytest.param("train-text", marks=pytest.mark.slow)])
def test_a_printed_batch_has_the_loss_that_its_step_logged(train, assets, tmp_path, capsys, source):
    run = train({**SMALL, "data.train": assets / source, "data.skip_steps": "2-3"}, nproc=2)
    model = load(run.folder, Loading(step=4)).model
    for path in run.folder.glob("checkpoint/step-[1-5]"):
        shutil.rmtree(path)
    batch.main([str(run.folder), "--step", "5", "--json"])
    sequences = list(map(json.loads, capsys.readouterr().out.splitlines()))
    ids = torch.tensor([each["tokens"] for each in sequences])
    assert model(ids, labels=ids).loss.item() == pytest.approx(run.column("loss")[4], rel=1e-5)
    for each in sequences if source == "train" else ():
        stored = np.fromfile(assets / source / each["file"], np.uint16)
        assert stored[each["offset"] :][:17].tolist() == each["tokens"]
    batch.main([str(run.folder), "--step", "5"])
    shown = capsys.readouterr().out
    assert f"sequence 8 of 8: {assets / source}" in shown and sequences[0]["text"] in shown
    with pytest.raises(UsageError, match="from 1 to 6"):
        batch.main([str(run.folder), "--step", "7"])


@pytest.mark.slow
def test_text_that_was_read_in_other_microbatches_is_not_guessed_at(train, assets, tmp_path):
    ramp = {**SMALL, "data.train": assets / "train-text", "training.global_batch_size": 2}
    ramp["training.global_batch_size_from"] = "3: 8"
    train({**ramp, "training.local_batch_size": 4}, folder=killed_after(train(ramp), 2, tmp_path))
    with pytest.raises(UsageError, match="What step 2 read is not known"):
        batch.main([str(tmp_path), "--step", "2"])
    batch.main([str(tmp_path), "--step", "4"])


def test_watching_scores_each_checkpoint_after_the_switch_once(train, tmp_path, monkeypatch):
    monkeypatch.setattr(watch, "POLL_SECONDS", 0.05)
    folder, scored = RunFolder(killed_after(train.once(ONE_SOURCE), 4, tmp_path)), []
    folder.state_file.unlink()

    def score(step):
        scored.append(step)
        folder.new_score_file(step).write_text('{"config": {"tasks": ["piqa"]}}')

    (tmp_path / "eval").mkdir()
    folder.new_score_file(4).write_text('{"config": {"tasks": ["boolq"]}}')
    folder.new_score_file(4).write_text('{"config": {"tasks": ["piqa"], "limit": 2}}')
    (damaged := folder.new_score_file(4)).write_text("{")
    with pytest.raises(UsageError, match=r"is damaged.*Delete it"):
        watch.watch(tmp_path, ["piqa"], score, 0)
    damaged.unlink()

    with pytest.raises(UsageError, match="is stopped, and --patience has run out"):
        watch.watch(tmp_path, ["piqa"], score, 0)
    watcher = threading.Thread(target=watch.watch, args=(tmp_path, ["piqa"], score, 120))
    watcher.start()
    train(ONE_SOURCE, folder=tmp_path)
    watcher.join(60)
    assert not watcher.is_alive() and scored == [4, 5, 6]
