"""The folders that `tst tokenize` writes: what job they belong to, and the manifests that finish them."""

import fcntl
import json
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from torchtitan_tst.data.parts import Job, Part, Receipt, is_whole
from torchtitan_tst.data.pins import Pins
from torchtitan_tst.data.shards import formats
from torchtitan_tst.data.shards.manifest import EXTENDING, FILE, PROGRESS, VERSION, Manifest, read_manifest
from torchtitan_tst.data.shards.megatron import token_type
from torchtitan_tst.data.shards.shard_set import fingerprint
from torchtitan_tst.data.spread import digest, map_files
from torchtitan_tst.data.text.encoder import BatchEncoder
from torchtitan_tst.data.text.text_file import TextFile
from torchtitan_tst.data.text.tokenizer_folder import copy_tokenizer, foreign_tokenizer
from torchtitan_tst.errors import UsageError, refuse_newer_format
from torchtitan_tst.files import write_json

_RECORD = f"{PROGRESS}/job.json"
_PATHS, _CONTENT = "list of input files", "content of input files"

logger = logging.getLogger(__name__)


def pins_of(out: Path) -> Pins:
    """What the job in a folder fixed when it began. Nothing, for a new folder."""
    manifest, record = read_manifest(out), _read_record(out)
    if "pins" in record:
        return Pins(**record["pins"])
    if manifest:
        return Pins(dict(manifest.revisions), version_1=manifest.version == 1)
    return Pins(version_1=bool(record) and _has_shards(out))


class Output:
    """A job's folders. `digests` are the sampled digests of its input files."""

    def __init__(
        self, job: Job, parts: Sequence[Part], digests: dict[TextFile, str], encoder: BatchEncoder, pins: Pins
    ) -> None:
        self.job, self.parts, self.digests, self.encoder, self.pins = job, parts, digests, encoder, pins
        files = [file for part in parts for file in part.files]
        self._paths = digest([file.path for file in files])
        self._content = digest([[file.size for file in files], [*digests.values()]])
        self._settings = {
            "--tokenizer": encoder.fingerprint,
            "--text-field": job.text_field,
            "--validation-fraction": float(job.validation_fraction),
            "--parse-special-tokens": job.parse_special_tokens,
        }
        self._digest = digest([self._settings, self._content])

    def manifests(self) -> list[Manifest]:
        """One for each folder, or none if the job has not finished. Refuses those of another job."""
        found = {folder: manifest for folder in self.job.folders if (manifest := read_manifest(folder))}
        for folder, manifest in found.items():
            if manifest.job != (self._digest if manifest.version > 1 else self._version_1_digest()):
                raise _other_tokens(folder)
        return list(found.values()) if len(found) == len(self.job.folders) else []

    def has_enough(self, manifests: Sequence[Manifest]) -> bool:
        """Whether the folders hold what this command asks for, or more."""
        if not manifests:
            return False
        has, wanted = manifests[0].max_tokens, self.job.max_tokens
        return has is None or (wanted is not None and wanted <= has)

    def check_finished(self, manifests: Sequence[Manifest]) -> list[Manifest]:
        """Return the manifests if all their shards are whole. Otherwise withdraw them, so that the job goes on."""
        if not manifests:
            return []

        def is_unchanged(part: Part) -> bool:
            receipt = part.saved_receipt(self.job)
            return receipt is None or part.has_same_input(self.job, receipt)

        if not all(map_files(is_unchanged, self.parts)):
            raise _other_tokens(self.job.folders[0])
        shards = [
            (folder / name, tokens)
            for folder, manifest in zip(self.job.folders, manifests, strict=True)
            for name, tokens in manifest.shards.items()
        ]
        whole = map_files(lambda shard: is_whole(*shard), shards)
        if not (lost := [path for (path, _), is_there in zip(shards, whole, strict=True) if not is_there]):
            return list(manifests)
        if not all(map(_read_record, self.job.folders)):
            raise UsageError(
                f"{lost[0]} is missing or damaged. Copy it again, or delete its folder and run this again."
            )
        logger.warning(
            f"{len(lost):,} shards are missing or damaged, such as {lost[0]}. Tokenizing them again."
        )
        for folder in self.job.folders:
            (folder / FILE).unlink(missing_ok=True)
        return []

    def claim(self, earlier: Sequence[Manifest]) -> None:
        """Mark the folders as being written, unless that would overwrite someone's tokens or tokenizer."""
        if earlier:
            receipts = filter(None, (part.saved_receipt(self.job) for part in self.parts))
            if not earlier[0].shards.keys() <= {shard["name"] for r in receipts for shard in r.shards}:
                raise UsageError(
                    f"{self.job.folders[0]} cannot be extended without its hidden folder {PROGRESS}, which says how "
                    "far each file was read. Copy that too, or choose another folder."
                )
        for folder in self.job.folders:
            # Look for shards first: another task may be starting at this moment, and marks before it writes.
            has_shards, saved = _has_shards(folder), _read_record(folder)
            if not saved:
                self._refuse_foreign_folder(folder, has_shards)
            elif has_shards:
                self._refuse_other_job(folder, saved)
        record = {"version": VERSION, _PATHS: self._paths, _CONTENT: self._content, **self._settings}
        for folder in self.job.folders:
            (folder / PROGRESS).mkdir(parents=True, exist_ok=True)
            write_json(folder / _RECORD, {**record, "pins": asdict(self.pins)})
            if earlier:
                (folder / EXTENDING).touch()

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Two tasks may both find that they are the last. This makes them finish the folders in turn."""
        with (self.job.folders[0] / PROGRESS / "lock").open("a") as file:
            with suppress(OSError):  # Lustre may be mounted without locks, and such a meeting is rare.
                fcntl.flock(file, fcntl.LOCK_EX)
            yield

    def finish(self, receipts: Sequence[Receipt], tokenizer_name: str) -> list[Manifest]:
        """Write each folder's manifest, from one receipt for each part."""
        job, encoder = self.job, self.encoder
        is_complete = all(
            receipt.finished or not part.size for part, receipt in zip(self.parts, receipts, strict=True)
        )
        empty, broken = sum(r.empty for r in receipts), sum(r.broken for r in receipts)
        if not any(receipt.shards for receipt in receipts):
            if not is_complete:
                raise UsageError(f"No document fits into --max-tokens {job.max_tokens}. Raise it.")
            raise UsageError(
                f"The input has no text: {empty:,} empty documents, {broken:,} broken ones, and no others."
            )
        tokenizer = {
            "name": tokenizer_name,
            "fingerprint": encoder.fingerprint,
            "vocab_size": encoder.vocab_size,
        }
        tokenizer |= {name: getattr(encoder, name) for name in ("bos_id", "eos_id", "prefix", "suffix")}
        shared = Manifest(
            *(tokenizer, self._digest, 0, 0, 0, {}),
            max_tokens=None if is_complete else job.max_tokens,
            validation_fraction=job.validation_fraction,
            inputs=[value for file, value in self.digests.items() if file.size],
            revisions=self.pins.revisions,
        )
        sides = [
            replace(shared, empty_documents=empty, broken_records=broken),
            replace(shared, held_out=True),
        ]
        # The training side goes last, since a later command asks it whether the job is done.
        numbers = reversed(range(len(job.folders)))
        return [self._write_manifest(number, sides[number], receipts) for number in numbers][::-1]

    def _write_manifest(self, number: int, blank: Manifest, receipts: Sequence[Receipt]) -> Manifest:
        folder, vocab_size = self.job.folders[number], self.encoder.vocab_size
        written = {shard["name"]: shard for r in receipts for shard in r.shards if shard["folder"] == number}
        # New shards go after those that runs may already be reading.
        earlier = read_manifest(folder)
        if earlier and not earlier.shards.keys() <= written.keys():
            earlier = None
        shards = {name: written[name]["tokens"] for name in [*(earlier.shards if earlier else ()), *written]}
        for path in (*folder.glob("part-*-*.bin"), *folder.glob("part-*-*.idx")):
            if path.with_suffix(".bin").name not in shards:  # made from a file that has since changed
                path.unlink(missing_ok=True)
        files = [
            formats.Shard(folder / name, token_type(vocab_size), tokens) for name, tokens in shards.items()
        ]
        fingerprints = dict(earlier.fingerprints if earlier else ())
        if files:
            fingerprints[len(files)] = fingerprint(files, vocab_size)
        manifest = replace(
            blank,
            tokens=sum(shards.values()),
            documents=sum(shard["documents"] for shard in written.values()),
            shards=shards,
            fingerprints=[*fingerprints.items()],
        )
        copy_tokenizer(self.job.tokenizer, folder / "tokenizer")
        manifest.write(folder)
        (folder / EXTENDING).unlink(missing_ok=True)
        return manifest

    def _refuse_foreign_folder(self, folder: Path, has_shards: bool) -> None:
        if has_shards or (folder / FILE).exists():
            raise UsageError(f"{folder} already holds token files or a manifest. Choose an empty folder.")
        is_tokenizers_own = folder == self.job.tokenizer.resolve()
        if foreign_tokenizer(folder / "tokenizer", self.job.tokenizer) or (
            (folder / "config.json").exists() and not is_tokenizers_own
        ):
            raise UsageError(
                f"{folder} holds a config.json or a tokenizer/ of its own. Choose an empty folder."
            )

    def _refuse_other_job(self, folder: Path, saved: dict[str, Any]) -> None:
        """Files may have been mended where they are, or copied elsewhere as they are."""
        changed = [name for name, value in self._settings.items() if saved.get(name, value) != value]
        if saved[_PATHS] != self._paths and saved.get(_CONTENT) != self._content:
            changed.append(_PATHS)
        if changed:
            raise UsageError(
                f"{folder} was begun with another {changed[0]}. Repeat that command to finish it, choose "
                "another folder, or delete it."
            )

    def _version_1_digest(self) -> str:
        settings = {"version": 1, _PATHS: self._paths, **self._settings}
        del settings["--parse-special-tokens"]
        return digest([settings, [part.stamp() for part in self.parts]])


def _read_record(folder: Path) -> dict[str, Any]:
    path = folder / _RECORD
    record = json.loads(path.read_bytes()) if path.exists() else {}
    refuse_newer_format(path, record.get("version", 1), VERSION)
    return record


def _has_shards(folder: Path) -> bool:
    return any(path.suffix in formats.SUFFIXES for path in folder.glob("*"))


def _other_tokens(folder: Path) -> UsageError:
    return UsageError(
        f"{folder} holds tokens from other input or settings. Choose another folder, or delete it."
    )
