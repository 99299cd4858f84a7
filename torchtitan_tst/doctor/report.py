"""Run the checks, and sum up what all ranks found in a few lines."""

import shutil
import tempfile
import time
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

from torchtitan_tst.doctor import probe
from torchtitan_tst.doctor.finding import (
    COLLECTIVES,
    DEVICES,
    FOLDER,
    KERNELS,
    TRAINING,
    VERSIONS,
    Finding,
    findings_in,
)
from torchtitan_tst.doctor.training import check_training
from torchtitan_tst.errors import UsageError
from torchtitan_tst.runs.allocation import in_allocation, run_on_all_ranks
from torchtitan_tst.runs.launch import count_gpus

PROBE_SECONDS = 240
CPU_RANKS = 2  # so that the collectives have someone to talk to


def examine(dump_folder: Path, nproc: int | None) -> bool:
    """Print the report, and return whether every check passed. After a failure, the logs are kept."""
    start, existed = time.monotonic(), dump_folder.exists()
    try:
        dump_folder.mkdir(parents=True, exist_ok=True)
        folder = Path(tempfile.mkdtemp(prefix="tst-doctor-", dir=dump_folder)).absolute()
    except OSError as error:
        raise UsageError(
            f"Cannot write in {dump_folder}: {error.strerror}. Choose another --dump-folder."
        ) from error
    if nproc is None and not in_allocation() and not count_gpus():
        nproc = CPU_RANKS

    print("Checking versions, devices, the folder, kernels and collectives on every rank.", flush=True)
    (folder / probe.MARKER).touch()
    status = None
    with suppress(KeyboardInterrupt):  # what the ranks have found so far is still worth showing
        status = run_on_all_ranks(probe.__name__, [str(folder)], nproc, folder / "probe.log", PROBE_SECONDS)
    found = findings_in((folder / "probe.log").read_text(errors="replace"))
    silence = f"it exited with {status}. See probe.log." if status else None
    if status is None:
        silence = "it hung, or was interrupted"
    report = [sum_up(check, found, silence) for check in (VERSIONS, DEVICES, FOLDER, KERNELS, COLLECTIVES)]
    if all(finding.state == "ok" for finding in report):
        print("Training a tiny model, stopping it and resuming it.", flush=True)
        report.append(check_training(folder, nproc))
    else:
        report.append(Finding(TRAINING, "skipped", "an earlier check failed"))

    passed = all(finding.state == "ok" for finding in report)
    ranks, hosts = found[0].ranks if found else 0, {finding.host for finding in found}
    print(f"\ntst doctor: {ranks} rank(s) on {len(hosts)} machine(s), {time.monotonic() - start:.0f} s")
    for finding in report:
        print(f"{finding.state:<8}{finding.check:<13}{finding.detail}")
    print("All checks passed." if passed else f"Some checks failed. Their logs are in {folder}.")
    if passed:
        shutil.rmtree(folder, ignore_errors=True)
        with suppress(OSError):
            if not existed:
                dump_folder.rmdir()
    return passed


def sum_up(check: str, found: list[Finding], silence: str | None) -> Finding:
    """One finding for all ranks. `silence` says why the job ended early, if it did."""
    mine = sorted((finding for finding in found if finding.check == check), key=lambda finding: finding.rank)
    if failed := [finding for finding in mine if finding.state != "ok"]:
        return Finding(check, "FAILED", f"{_who(failed)}: {failed[0].detail}")
    ranks = found[0].ranks if found else None
    if len(mine) != ranks:
        if silence is None and found:
            return Finding(check, "skipped", "an earlier check failed")
        return Finding(check, "FAILED", f"{len(mine)} of {ranks or 'the'} ranks answered: {silence}")
    by_detail = defaultdict(list)
    for finding in mine:
        by_detail[finding.detail].append(finding)
    if len(by_detail) == 1 or check not in (VERSIONS, DEVICES):  # free space and speeds differ anyway
        return mine[0]
    differences = " | ".join(f"{_who(group)}: {detail}" for detail, group in by_detail.items())
    return Finding(check, "FAILED" if check == VERSIONS else "ok", f"the machines differ. {differences}")


def _who(findings: list[Finding]) -> str:
    more = f" and {len(findings) - 1} more" if len(findings) > 1 else ""
    return f"rank {findings[0].rank} on {findings[0].host}{more}"
