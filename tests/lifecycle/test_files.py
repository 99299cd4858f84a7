"""The lock, metrics.jsonl and scores, on files alone."""

import errno
import fcntl
import json
import tracemalloc
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from torchtitan_tst.data.tokenize import tokenize
from torchtitan_tst.errors import UsageError
from torchtitan_tst.runs import lock, metrics_file
from torchtitan_tst.runs.folder import RunFolder
from torchtitan_tst.runs.metrics_file import MetricsFile, last_metrics, read_metrics
from torchtitan_tst.studies.report.outcome import read_outcome
from torchtitan_tst.studies.report.scores import read_scores

MOUNTS = """/dev/sda / ext4 rw 0 0
10.0.0.1@tcp:/fs /lustre lustre rw,localflock,lazystatfs 0 0
10.0.0.1@tcp:/fs /lustre/good lustre rw,flock 0 0
systemd-1 /home autofs rw 0 0
server:/home /home nfs rw,vers=3,nolock,local_lock=all 0 0
server:/data /data nfs4 rw,local_lock=none 0 0
"""


@pytest.mark.parametrize(
    ("path", "option"),
    [
        ("/lustre/run", "localflock"),
        ("/lustre/good/run", None),
        ("/home/me", "nolock"),
        ("/data/x", None),
        ("/homely", None),
    ],
)
def test_mounts_on_which_a_lock_is_local_are_known(path, option):
    assert lock.local_only_option(Path(path), MOUNTS) == option


def test_a_file_system_without_locks_says_why(tmp_path, monkeypatch, caplog):
    def as_on_lustre_without_flock(*args):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "lockf", as_on_lustre_without_flock)
    lock.hold(tmp_path / "lock").close()
    assert "cannot be locked" in caplog.text and "mount option flock" in caplog.text


@given(
    st.integers(0, 12), st.integers(0, 13), st.sampled_from(["", '{"step": 9', "\0\0"]), st.integers(1, 60)
)
def test_a_restart_keeps_the_earlier_lines_and_moves_the_later(tmp_path_factory, count, step, torn, block):
    folder, lines = tmp_path_factory.mktemp("run"), [{"step": n, "loss": 1 / n} for n in range(1, count + 1)]
    (folder / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines) + torn)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(metrics_file, "BLOCK", block)
        assert last_metrics(folder) == (lines[-1] if lines else {})
        MetricsFile(folder, step).write({"step": 99})
    assert list(read_metrics(folder)) == [*lines[:step], {"step": 99}]
    superseded = folder / "metrics.superseded.jsonl"
    assert (
        list(map(json.loads, superseded.read_text().splitlines())) if superseded.exists() else []
    ) == lines[step:]


@pytest.mark.parametrize("all_validated", [False, True])
def test_memory_does_not_grow_with_the_lines(stored, monkeypatch, all_validated):
    monkeypatch.setattr("torchtitan_tst.studies.report.outcome.MAX_POINTS", 100)
    line = last_metrics(stored / "run")
    validated = json.dumps(line) + "\n"
    if not all_validated:
        del line["val_loss"]
    with (stored / "run/metrics.jsonl").open("w") as file:
        file.writelines(json.dumps({**line, "step": 1}) + "\n" for _ in range(20_000))
        file.write(validated)
    tracemalloc.start()
    MetricsFile(stored / "run", 6)
    assert read_outcome(stored / "run").finished
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1e6


def test_only_plain_evaluations_are_a_runs_score(tmp_path):
    (tmp_path / "eval").mkdir()
    needle = {"4096,none": 0.75, "4096_stderr,none": "N/A", "8192,none": -1}
    for results, loading in (
        (
            {
                "piqa": {"acc,none": 0.5},
                "longbench_qasper": {"qa_f1_score,none": 0.25},
                "niah_single_1": needle,
            },
            {},
        ),
        ({"piqa": {"acc,none": 0.875}}, {"edits": ["edit.json"]}),
        ({"piqa": {"acc,none": 0.125}}, {"bos": False, "edits": []}),
    ):
        RunFolder(tmp_path).new_score_file(6).write_text(
            json.dumps({"results": results, "config": {"model_args": loading}})
        )
    assert read_scores(tmp_path, 6) == {
        "piqa (acc)": 50,
        "piqa (acc, without BOS)": 12.5,
        "longbench_qasper (qa_f1_score)": 25,
        "niah_single_1 (4096)": 75,
    }


@pytest.mark.parametrize("name", ["config.json", "tokenizer/tokenizer.json"])
def test_tokenizing_into_someone_elses_folder_is_refused(assets, tmp_path, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("mine")
    with pytest.raises(UsageError, match="Choose an empty folder"):
        tokenize([assets / "held-out-text"], assets / "tokenizer", tmp_path)
    assert (tmp_path / name).read_text() == "mine"
