"""What a run asks of the file server that holds its data, and what it does when that server fails."""

import os
import re
import shutil
import subprocess
import sys
from dataclasses import replace

import pytest

from tests.data import hub_server
from tests.runs import ROOT
from torchtitan_tst.data.shards.formats import open_shard
from torchtitan_tst.data.shards.manifest import read_manifest
from torchtitan_tst.data.shards.shard_set import fingerprint

SERVER = {"job.custom_config_module": "tests.titan.file_server"}
SEQUENCES_A_STEP = 4  # on each of two ranks


def many_shards(source, folder, count):
    """A tokenized folder in which one shard stands `count` times."""
    manifest = read_manifest(source)
    ((name, tokens),) = manifest.shards.items()
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("part-*"))
    for suffix in ".bin", ".idx":
        first = shutil.copy((source / name).with_suffix(suffix), folder / f"0{suffix}")
        for number in range(1, count):
            os.link(first, folder / f"{number}{suffix}")
    prints = [(count, fingerprint([open_shard(source / name, None)] * count, 333))]
    replace(manifest, shards={f"{n}.bin": tokens for n in range(count)}, fingerprints=prints).write(folder)
    return folder


@pytest.mark.parametrize("counts", [[300], pytest.param([300, 28_000], marks=pytest.mark.slow)], ids=str)
def test_start_up_makes_as_many_file_calls_however_many_shards_there_are(train, assets, tmp_path, counts):
    calls = set()
    for count in counts:
        folder = many_shards(assets / "train", tmp_path / str(count), count)
        settings = {**SERVER, "data.train": folder, "training.steps": 4}
        log = train(settings, nproc=2, env={"WATCHED": str(folder)}).log
        calls.add(tuple(int(re.search(rf"rank {rank} made (\d+)", log)[1]) for rank in (0, 1)))
    ((first, other),) = calls
    assert 0 < first < 100 and other == 0


@pytest.mark.parametrize(
    "methods", [{}, pytest.param({"stem.layers": "1/2"}, marks=pytest.mark.slow)], ids=str
)
def test_a_run_that_cannot_read_on_saves_first(train, assets, tmp_path, methods):
    env = {"WATCHED": str(assets / "train"), "FAIL_AFTER": str(4 * SEQUENCES_A_STEP + 1)}
    error = train.error(SERVER | methods, nproc=2, folder=tmp_path, env=env)
    step = 3 if methods else 4  # tables are planned a step ahead
    assert re.search(rf"Cannot read \S+\.bin: Stale file handle\. The run is saved at step {step}", error)
    assert train(methods, nproc=2, folder=tmp_path).curves == train.once(methods or None, nproc=2).curves


@pytest.mark.slow
def test_validation_needs_no_file_server_once_the_run_has_started(train, assets):
    env = {"WATCHED": str(assets / "held-out"), "FAIL_AFTER": "3"}  # rank 1's share of the sequences
    assert train(SERVER, nproc=2, env=env).curves == train.once(nproc=2).curves


@pytest.mark.slow
def test_a_read_that_hangs_ends_in_a_save(train, assets):
    env = {"WATCHED": str(assets / "train"), "FAIL_AFTER": "17", "HANG": "1"}
    assert re.search("Rank 1 has had no data.*saved at step 4", train.error(SERVER, nproc=2, env=env))


@pytest.mark.slow
def test_an_outage_may_outlast_the_collectives_timeout(train, assets):
    env = {"WATCHED": str(assets / "train"), "FAIL_AFTER": "17", "FAIL_SECONDS": "25", "RETRY_SECONDS": "2"}
    # On CPUs, the groups keep the timeout that they began with.
    result = train({**SERVER, "comm.init_timeout_seconds": 12}, nproc=2, env=env)
    assert "Trying again" in result.log and result.curves == train.once(nproc=2).curves


@pytest.mark.slow
def test_further_ranks_make_no_further_calls_to_the_hubs_api(tiny_config, assets, tmp_path):
    calls = []
    with hub_server.serving() as hub:
        hub.commit(
            "lab/tokenizer", {path.name: path.read_bytes() for path in (assets / "tokenizer").iterdir()}
        )
        hub.commit(
            "lab/text", {"README.md": b"About", "a.jsonl": (assets / "train-text/text.jsonl").read_bytes()}
        )
        for nproc in 1, 2:
            env = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
            env |= {
                "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
                "HF_HOME": str(tmp_path / f"home{nproc}"),
            }
            env |= {
                "HF_UPDATE_DOWNLOAD_COUNTS": "0",
                "HF_HUB_DISABLE_TELEMETRY": "1",
                "WATCHED": str(tmp_path / "none"),
            }
            flags = [f"--nproc={nproc}", f"--job.dump_folder={tmp_path}/{nproc}", "--data.train=hf:lab/text"]
            flags += [
                "--model.hf_assets_path=lab/tokenizer",
                "--job.custom_config_module=tests.titan.file_server",
            ]
            hub.requests.clear()
            subprocess.run(
                [sys.executable, "-m", "torchtitan_tst", "train", tiny_config, *flags],
                env=env,
                cwd=ROOT,
                check=True,
            )
            calls.append(sorted(path for path in hub.requests if path.startswith("/api")))
    assert calls[0] == calls[1] != []
