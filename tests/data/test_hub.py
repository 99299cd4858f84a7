"""Hub data sets, through the real `datasets` and hub clients and a local server that stands for the hub."""

import hashlib
import io
import json
import os
import re
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pyarrow as pa
import pyarrow.parquet
import pytest
import zstandard

from tests.data.support import folder_tokens, stock_tokens

COMMIT = "a" * 40
CARD = b"""---
configs:
- config_name: default
  data_files: [{split: train, path: data/*}]
- config_name: sample
  data_files: [{split: test, path: sample/*}]
---
"""
SCRIPT = """
import sys, datasets.config
datasets.config.USE_PARQUET_EXPORT = False  # That would call another host.
from torchtitan_tst.data.text.files import find_text
from torchtitan_tst.data.loading.stream import FileTexts
from torchtitan_tst.data.tokenize import tokenize
from torchtitan_tst.errors import UsageError

tokenizer, out = sys.argv[1:]
tokenize(["fineweb-edu"], tokenizer, f"{out}/named")
tokenize(["hf:HuggingFaceFW/fineweb-edu:sample:test"], tokenizer, f"{out}/sample")
tokenize(["mlfoundations/dclm-baseline-1.0-parquet"], tokenizer, f"{out}/bare")
files = find_text("dclm")
print([len(next(FileTexts("dclm", files, "text", (0,), rank, 2).chunks(None))[0]) for rank in (0, 1)])
for entry in "hf:HuggingFaceFW/fineweb-edu:sample", "hf:nobody/nothing":
    try:
        find_text(entry)
    except UsageError as error:
        print(error)
"""


def parquet(texts):
    buffer = io.BytesIO()
    pyarrow.parquet.write_table(pa.table({"text": texts}), buffer)
    return buffer.getvalue()


def handler(repositories):
    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            path = unquote(urlsplit(self.path).path)
            match = re.fullmatch(r"(?:/api)?/datasets/([^/]+/[^/]+)(?:/([\w-]+)/[^/]+/?(.*))?", path)
            files = match and repositories.get(match[1])
            if not files:
                return self.reply(404, b"", {"X-Error-Code": "RepoNotFound"})
            if match[2] == "tree":
                return self.tree(files, match[3])
            if match[2] != "resolve":
                return self.reply(200, json.dumps({"id": match[1], "sha": COMMIT}).encode())
            if match[3] not in files:
                return self.reply(404, b"", {"X-Error-Code": "EntryNotFound"})
            content = files[match[3]]
            if span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
                return self.reply(206, content[int(span[1]) : int(span[2]) + 1])
            return self.reply(200, content, {"ETag": hashlib.sha1(content).hexdigest()})

        do_HEAD = do_GET

        def tree(self, files, folder):
            entries = [{"type": "file", "path": name, "size": len(files[name])} for name in files]
            entries += [
                {"type": "directory", "path": name} for name in set(map(os.path.dirname, files)) if name
            ]
            deep = "recursive=true" in self.path.lower()
            listed = [
                entry | {"oid": COMMIT}
                for entry in entries
                if (parent := os.path.dirname(entry["path"])) == folder
                or (deep and parent.startswith(folder))
            ]
            if not listed:
                return self.reply(404, b"", {"X-Error-Code": "EntryNotFound"})
            return self.reply(200, json.dumps(listed).encode())

        def reply(self, status, body, headers=()):
            self.send_response(status)
            for name, value in {
                "Content-Length": len(body),
                "X-Repo-Commit": COMMIT,
                **dict(headers),
            }.items():
                self.send_header(name, str(value))
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)

        def log_message(self, *_):
            pass

    return Hub


@pytest.fixture
def hub(documents, tmp_path):
    def lines(texts):
        return zstandard.compress("\n".join(json.dumps({"text": text}) for text in texts).encode())

    repositories = {
        "HuggingFaceFW/fineweb-edu": {
            "README.md": CARD,
            "data/0.parquet": parquet(documents[:100]),
            "data/1.parquet": parquet(documents[100:]),
            "sample/0.parquet": parquet(documents[:7]),
        },
        "mlfoundations/dclm-baseline-1.0-parquet": {
            "README.md": b"About",
            "shards/0.jsonl.zst": lines(documents[:10]),
            "shards/1.jsonl.zst": lines(documents[10:30]),
        },
    }
    with ThreadingHTTPServer(("127.0.0.1", 0), handler(repositories)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path / "home"),
            "HF_UPDATE_DOWNLOAD_COUNTS": "0",
            "HF_HUB_DISABLE_TELEMETRY": "1",
        }
        server.shutdown()


def test_data_sets_by_name_config_and_split(hub, bpe_folder, stock_tokenizer, documents, tmp_path):
    command = [sys.executable, "-c", SCRIPT, bpe_folder, tmp_path]
    shares, no_split, absent = subprocess.check_output(
        command, env=hub, cwd=tmp_path, text=True
    ).splitlines()[:3]
    for name, count in {"named": 300, "sample": 7, "bare": 30}.items():
        assert folder_tokens(tmp_path / name) == stock_tokens(stock_tokenizer, documents[:count])
    assert shares == "[10, 20]"
    assert "has no split 'train', only ['test']" in no_split
    assert "the hub did not give" in absent
