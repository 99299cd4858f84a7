"""Hub data sets, through the real `datasets` and hub clients and a local server that stands for the hub."""

import io
import json
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pyarrow as pa
import pyarrow.parquet
import pytest
import zstandard

from tests.data import hub_server
from tests.data.hub_server import read, survey
from tests.data.support import folder_tokens, stock_tokens
from torchtitan_tst.data import retry
from torchtitan_tst.data.config import Data
from torchtitan_tst.data.tokenize import tokenize
from torchtitan_tst.errors import UsageError

CARD = b"""---
configs:
- config_name: default
  data_files: [{split: train, path: data/*}]
- config_name: sample
  data_files: [{split: test, path: sample/*}]
---
"""


def parquet(texts):
    buffer = io.BytesIO()
    pyarrow.parquet.write_table(pa.table({"text": texts}), buffer)
    return buffer.getvalue()


def two_files(texts):
    halves = texts[: len(texts) // 2], texts[len(texts) // 2 :]
    lines = ["\n".join(json.dumps({"text": text}) for text in half).encode() for half in halves]
    return {"README.md": b"About", **{f"shards/{n}.jsonl.zst": zstandard.compress(lines[n]) for n in (0, 1)}}


@pytest.fixture(scope="module")
def hub():
    with hub_server.serving() as server:
        yield server


@pytest.fixture(scope="module")
def client(hub, tmp_path_factory):
    setup = hub.server_port, str(tmp_path_factory.mktemp("home"))
    with ProcessPoolExecutor(
        1, multiprocessing.get_context("spawn"), hub_server.start_client, setup
    ) as process:
        yield lambda function, *args, **kwargs: process.submit(function, *args, **kwargs).result()


def test_data_sets_by_name_config_and_split(hub, client, bpe_folder, stock_tokenizer, documents, tmp_path):
    files = {
        "data/0.parquet": documents[:100],
        "data/1.parquet": documents[100:],
        "sample/0.parquet": documents[:7],
    }
    hub.commit("HuggingFaceFW/fineweb-edu", {"README.md": CARD, **{k: parquet(v) for k, v in files.items()}})
    hub.commit("mlfoundations/dclm-baseline-1.0-parquet", two_files(documents[:30]))
    counts = {
        "fineweb-edu": 300,
        "hf:HuggingFaceFW/fineweb-edu:sample:test": 7,
        "mlfoundations/dclm-baseline-1.0-parquet": 30,
    }
    for entry, count in counts.items():
        client(tokenize, [entry], bpe_folder, tmp_path / str(count))
        assert folder_tokens(tmp_path / str(count)) == stock_tokens(stock_tokenizer, documents[:count])
    with pytest.raises(UsageError, match=r"has no split 'train', only \['test'\]"):
        client(survey, Data(["hf:HuggingFaceFW/fineweb-edu:sample"]), bpe_folder)
    with pytest.raises(UsageError, match="the hub did not give"):
        client(survey, Data(["hf:nobody/nothing"]), bpe_folder)
    (warning,) = client(
        survey, Data(["dclm"], ["hf:mlfoundations/dclm-baseline-1.0-parquet"]), bpe_folder
    ).warnings
    assert "VALIDATION OVERLAPS TRAINING" in warning


def test_tokenizing_keeps_to_the_commit_that_it_began_with(
    hub, client, bpe_folder, stock_tokenizer, documents, tmp_path
):
    began = hub.commit("lab/growing", two_files(documents[:40]))
    assert client(tokenize, ["hf:lab/growing"], bpe_folder, tmp_path, max_tokens=1000, tasks=2) == []
    hub.commit("lab/growing", two_files(documents[100:140]))
    client(tokenize, ["hf:lab/growing"], bpe_folder, tmp_path, max_tokens=1000)
    (manifest,) = client(tokenize, ["hf:lab/growing"], bpe_folder, tmp_path)
    assert manifest.revisions == {"hf:lab/growing": began}
    assert sorted(folder_tokens(tmp_path)) == sorted(stock_tokens(stock_tokenizer, documents[:40]))


def test_a_run_keeps_its_commit_and_refuses_other_files_of_the_same_names(hub, client, bpe_folder, documents):
    hub.commit("lab/one", two_files(documents[:40]))
    hub.commit("lab/mirror", two_files(documents[:40]))
    hub.commit("lab/other", two_files(documents[40:80]))

    def resumed(name, saved):
        data = Data([f"hf:lab/{name}"])
        return client(
            read, client(survey, data, bpe_folder, saved and saved.pins), data, bpe_folder, 3, saved
        )

    _, saved = resumed("one", None)
    hub.requests.clear()
    expected, _ = resumed("one", saved)
    assert not [path for path in hub.requests if path.startswith("/api")]
    hub.commit("lab/one", two_files(documents[80:120]))
    assert resumed("one", saved)[0] == resumed("mirror", saved)[0] == expected
    with pytest.raises(UsageError, match=r"content of data\.train has changed"):
        resumed("other", saved)


def test_the_other_ranks_only_download_their_files_and_outlast_an_outage(hub, client, bpe_folder, documents):
    sha, data = hub.commit("lab/shaky", two_files(documents[:40])), Data(["hf:lab/shaky"])
    found = client(survey, data, bpe_folder)
    hub.requests.clear()
    expected, _ = client(read, found, data, bpe_folder, 3, rank=1, ranks=2)
    assert set(hub.requests) == {f"/datasets/lab/shaky/resolve/{sha}/shards/1.jsonl.zst"}
    hub.failures[:] = [None, 500, 502, 503, 504, 429] * 3
    assert client(read, found, data, bpe_folder, 3, rank=1, ranks=2)[0] == expected and not hub.failures
    for hub.failures[:] in [503] * retry.ATTEMPTS, [403]:
        with pytest.raises(UsageError, match=r"Cannot read hf://\S+1\.jsonl\.zst"):
            client(read, found, data, bpe_folder, 3, rank=1, ranks=2)
        assert not hub.failures
