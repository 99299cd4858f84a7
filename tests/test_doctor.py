import os

import pytest

from tests.test_commands import tst
from torchtitan_tst.doctor import probe, training
from torchtitan_tst.doctor.finding import KERNELS, VERSIONS, Finding, findings_in
from torchtitan_tst.doctor.report import sum_up
from torchtitan_tst.errors import UsageError


@pytest.mark.parametrize(
    "where", [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)]
)
def test_a_sound_machine_passes_and_nothing_is_left(tmp_path, monkeypatch, where):
    if where == "cpu":
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    shown = tst("doctor", cwd=tmp_path)
    assert [line.split()[0] for line in shown.splitlines()[-7:]] == [*["ok"] * 6, "All"]
    assert ("over nccl" in shown) == (where == "cuda") and not any(tmp_path.iterdir())


def test_a_gpu_that_torch_cannot_use_fails_the_check(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "63")
    shown = tst("doctor", "--dump-folder", tmp_path, code=1)
    assert "FAILED  Devices      rank 0 on " in shown and "and 1 more: " in shown
    assert (
        "ok      Dump folder" in shown and "skipped Training" in shown and any(tmp_path.glob("*/probe.log"))
    )


@pytest.mark.slow
def test_a_refused_run_is_reported_in_its_own_words(tmp_path, monkeypatch):
    monkeypatch.setitem(training.SETTINGS, "superposition.bag_size", 0)
    finding = training.check_training(tmp_path, 1)
    assert finding.state == "FAILED"
    assert finding.detail.startswith("The unbroken run failed: superposition.bag_size")


def test_a_folder_that_a_machine_does_not_share_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("RANK", "9")
    with pytest.raises(UsageError, match="not shared with this machine"):
        probe.shared_folder(tmp_path)
    (tmp_path / probe.MARKER).touch()
    assert "shared and writable" in probe.shared_folder(tmp_path) and "rank-9" in os.listdir(tmp_path)


def test_a_package_outside_our_range_is_named(monkeypatch):
    version = probe._version
    monkeypatch.setattr(probe, "_version", lambda name: "1.0.0" if name == "tokenizers" else version(name))
    with pytest.raises(UsageError, match=r"tokenizers is 1\.0\.0"):
        probe.versions()


def test_ranks_that_differ_or_stay_silent_fail():
    found = [
        Finding(VERSIONS, "ok", f"torch 2.{13 + rank // 2}", f"node{rank // 2}", rank, 4) for rank in range(4)
    ]
    found += [Finding(KERNELS, "ok", "match", "node0", 0, 4)]
    assert findings_in("noise".join(finding.to_line() for finding in found)) == found
    versions, kernels = (sum_up(check, found, "it hung") for check in (VERSIONS, KERNELS))
    assert versions.state == "FAILED" and "rank 2 on node1 and 1 more: torch 2.14" in versions.detail
    assert (kernels.state, kernels.detail) == ("FAILED", "1 of 4 ranks answered: it hung")
    assert sum_up(VERSIONS, [], "no srun").state == "FAILED"
