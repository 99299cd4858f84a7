"""A local server that stands for the hub, and a process whose real `datasets` and hub clients talk to it."""

import hashlib
import json
import os
import re
import threading
from contextlib import closing, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import islice
from urllib.parse import unquote, urlsplit


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.commits, self.requests = {}, []
        self.failures = []  # the answers to the next downloads: a status, or None to drop the connection

    def commit(self, repository, files):
        sha = hashlib.sha1(repr([repository, files]).encode()).hexdigest()
        self.commits[repository, sha] = self.commits[repository, "main"] = sha, files
        return sha


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(path := unquote(urlsplit(self.path).path))
        match = re.fullmatch(
            r"(?:/api)?(?:/datasets|/models)?/([^/]+/[^/]+)(?:/([\w-]+)/([^/]+)/?(.*))?", path
        )
        self.sha, files = self.server.commits.get(match and (match[1], match[3] or "main"), ("", None))
        if not files:
            return self.reply(404, b"", {"X-Error-Code": "RepoNotFound"})
        if match[2] == "tree":
            return self.tree(files, match[4])
        if match[2] != "resolve":
            siblings = [{"rfilename": name} for name in files]
            return self.reply(
                200, json.dumps({"id": match[1], "sha": self.sha, "siblings": siblings}).encode()
            )
        if match[4] not in files:
            return self.reply(404, b"", {"X-Error-Code": "EntryNotFound"})
        content = files[match[4]]
        if not (span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))):
            return self.reply(200, content, {"ETag": hashlib.sha1(content).hexdigest()})
        if self.server.failures:
            return (status := self.server.failures.pop(0)) and self.reply(status, b"")
        return self.reply(206, content[int(span[1]) : int(span[2]) + 1])

    do_HEAD = do_GET

    def tree(self, files, folder):
        entries = [
            {"type": "file", "path": name, "size": len(content), "oid": hashlib.sha1(content).hexdigest()}
            for name, content in files.items()
        ]
        folders = set(map(os.path.dirname, files)) - {""}
        entries += [{"type": "directory", "path": name, "oid": self.sha} for name in folders]
        deep = "recursive=true" in self.path.lower()
        listed = [
            entry
            for entry in entries
            if (parent := os.path.dirname(entry["path"])) == folder or (deep and parent.startswith(folder))
        ]
        if not listed:
            return self.reply(404, b"", {"X-Error-Code": "EntryNotFound"})
        return self.reply(200, json.dumps(listed).encode())

    def reply(self, status, body, headers=()):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), "X-Repo-Commit": self.sha, **dict(headers)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextmanager
def serving():
    with Hub() as hub:
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()


def start_client(port, home):
    """The clients read their settings once, when they are imported."""
    for name in "HF_HUB_OFFLINE", "HF_ASSETS_CACHE":
        os.environ.pop(name, None)
    os.environ.update(HF_ENDPOINT=f"http://127.0.0.1:{port}", HF_HOME=home, HF_HUB_CACHE=f"{home}/hub")
    os.environ.update(HF_UPDATE_DOWNLOAD_COUNTS="0", HF_HUB_DISABLE_TELEMETRY="1", HF_HUB_ETAG_TIMEOUT="60")
    os.chdir(home)
    import datasets.config

    from torchtitan_tst.data import retry

    datasets.config.USE_PARQUET_EXPORT = False  # That would call another host.
    retry.WAIT_SECONDS = retry.SERVER_ERROR_SECONDS = retry.RATE_LIMIT_SECONDS = 0


def survey(data, tokenizer, begun=None):
    from torchtitan_tst.data.loading.survey import survey_data
    from torchtitan_tst.data.text.tokenizer_folder import load_encoder

    return survey_data(data, load_encoder(tokenizer), 1000, begun=begun)


def read(found, data, tokenizer, steps, saved=None, rank=0, ranks=1):
    """A rank's next microbatches, and its state after them."""
    from torchtitan_tst.data.loading.loader import SequenceLoader
    from torchtitan_tst.data.loading.plan import ReadPlan
    from torchtitan_tst.data.loading.sources import open_sources
    from torchtitan_tst.data.loading.state import LoaderState
    from torchtitan_tst.data.text.tokenizer_folder import load_encoder

    sources, plan = open_sources(found, data, 1000, rank, ranks), ReadPlan(15, ranks, 9)
    where = {"batch_size": 1, "rank": rank, "ranks": ranks, "saved": saved}
    with closing(SequenceLoader(sources, found, data, load_encoder(tokenizer), plan, **where)) as sequences:
        return [batch.tolist() for batch in islice(sequences, steps)], LoaderState.restore(
            sequences.state_dict().get, rank
        )
