"""A file of documents, on disk or on the Hugging Face hub: its bytes, and what identifies its content."""

import io
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from hashlib import file_digest, sha256
from typing import Any, BinaryIO

from torchtitan_tst.data.retry import cause_of, retrying
from torchtitan_tst.data.spread import map_files, spread
from torchtitan_tst.errors import UsageError

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
TABLE_SUFFIXES = (".parquet", ".arrow")
PLAIN_SUFFIXES = (".txt", ".text", ".md", ".rst")
SUFFIXES = JSON_SUFFIXES + TABLE_SUFFIXES + PLAIN_SUFFIXES
_CODECS = {".gz": "gzip", ".zst": "zstd", ".zstd": "zstd", ".bz2": "bz2"}
_ENDING = re.compile(r"((\.[^./]+)(?:\.gz|\.zstd?|\.bz2)?)$", re.IGNORECASE)

_SAMPLE_BYTES, _FILES_SAMPLED = 2**14, 4096  # Digests are stored, so these must never change.
_DISK_BUFFER, _HUB_BUFFER = 2**18, 2**24  # Each buffer from the hub is one request.


@dataclass(frozen=True)
class TextFile:
    """A file of documents."""

    path: str
    """A local path, or an `hf://` address that includes a commit."""
    size: int
    """In bytes."""
    hub_id: str | None = None
    """The hub's hash of the content. None for a local file."""

    @property
    def codec(self) -> str | None:
        """The compression that the file's last suffix names, or None if it names none."""
        return _CODECS.get(os.path.splitext(self.path)[1].lower())

    @property
    def suffix(self) -> str:
        """The one that gives the format, under any for compression."""
        return format_of(self.path)

    @property
    def ending(self) -> str:
        """The suffixes for format and compression, as they are written."""
        return _ENDING.findall(self.path)[0][0]

    @property
    def local_size(self) -> int | None:
        """The size, or None for a file on the hub. Stored orders and fingerprints go by this."""
        return None if self.hub_id else self.size

    def open(self) -> BinaryIO:
        """Open the file's raw bytes, without decompressing them. Reads outlast a passing failure."""
        return io.BufferedReader(_RawFile(self), _HUB_BUFFER if self.hub_id else _DISK_BUFFER)

    def sampled_digest(self) -> str:
        """Identifies the content by its size, start, middle and end. Moving or touching the file keeps it."""

        def samples(raw: "_RawFile") -> Any:
            starts = (max(0, self.size - _SAMPLE_BYTES) * place // 2 for place in range(3))
            return sha256(b"%d" % self.size + b"".join(raw.read_at(start, _SAMPLE_BYTES) for start in starts))

        return self._digest(samples)

    def whole_digest(self) -> str:
        """Identifies the content by all its bytes."""
        return self._digest(lambda raw: file_digest(raw, "sha256"))

    def _digest(self, hash_of: Callable[["_RawFile"], Any]) -> str:
        if self.hub_id:
            return self.hub_id[:16]
        try:
            with _RawFile(self) as raw:
                return hash_of(raw).hexdigest()[:16]
        except OSError as error:
            raise UsageError(f"Cannot read {self.path}: {cause_of(error)}.") from error


def format_of(path: str) -> str:
    """The suffix that gives a file's format, under any for compression, in lower case."""
    match = _ENDING.search(path)
    return match[2].lower() if match else ""


def glob_of(paths: Sequence[str], ending: str) -> str:
    """A glob for the files with an ending, anywhere under the folder that holds all the paths."""
    return f"{os.path.commonpath([os.path.dirname(os.path.abspath(path)) for path in paths])}/**/*{ending}"


def sampled_digests(files: Sequence[TextFile]) -> dict[TextFile, str]:
    """The digests of all files on the hub, which cost nothing, and of a bounded spread of the local ones."""
    chosen = [file for file in files if file.hub_id] + spread(
        [f for f in files if not f.hub_id], _FILES_SAMPLED
    )
    return dict(zip(chosen, map_files(TextFile.sampled_digest, chosen), strict=True))


class _RawFile(io.RawIOBase):
    """Reads by offset, so that a failed read can be repeated on a new connection or file handle."""

    def __init__(self, file: TextFile) -> None:
        self._file, self._position = file, 0
        self._descriptor: int | None = None

    def read_at(self, start: int, count: int) -> bytes:
        count = min(count, self._file.size - start)
        if count <= 0:
            return b""
        read = partial(_download, self._file.path) if self._file.hub_id else self._read_disk
        return retrying(self._file.path, partial(read, start, count))

    def readinto(self, buffer: Any) -> int:
        content = self.read_at(self._position, len(buffer))
        buffer[: len(content)] = content
        self._position += len(content)
        return len(content)

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origins = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._file.size}
        self._position = origins[whence] + offset
        return self._position

    def tell(self) -> int:
        return self._position

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def close(self) -> None:
        self._release()
        super().close()

    def _read_disk(self, start: int, count: int) -> bytes:
        try:
            if self._descriptor is None:
                self._descriptor = os.open(self._file.path, os.O_RDONLY)
                if os.fstat(self._descriptor).st_size != self._file.size:
                    raise OSError("its size has changed since this command started")
            if not (content := os.pread(self._descriptor, count, start)):
                raise OSError("it has been truncated since this command started")
        except OSError:
            self._release()
            raise
        return content

    def _release(self) -> None:
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            os.close(descriptor)


def split_hub_path(path: str) -> tuple[str, str, str]:
    """The repository, commit and file name in `hf://datasets/OWNER/NAME@COMMIT/FILE`."""
    repository, _, rest = path.removeprefix("hf://datasets/").partition("@")
    commit, _, name = rest.partition("/")
    return repository, commit, name


def _download(path: str, start: int, count: int) -> bytes:
    """`HfFileSystem` would also ask the hub's API about each file, and the API allows few calls."""
    from huggingface_hub import constants, get_session, hf_hub_url
    from huggingface_hub.utils import build_hf_headers, hf_raise_for_status

    repository, commit, name = split_hub_path(path)
    url = hf_hub_url(repository, name, repo_type="dataset", revision=commit)
    headers = {**build_hf_headers(), "Range": f"bytes={start}-{start + count - 1}"}
    try:
        response = get_session().get(url, headers=headers, timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT)
    except Exception as error:  # Which HTTP library raised it depends on the hub client's release.
        raise ConnectionError(cause_of(error) or type(error).__name__) from error
    hf_raise_for_status(response)
    if len(response.content) != count:
        raise ConnectionError(f"the hub sent {len(response.content):,} bytes in place of {count:,}")
    return response.content
