"""The folders that `tst tokenize` writes: what job they belong to, and the manifests that finish them."""

import json
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from torchtitan_tst.data.parts import Job, Part, changed_input, is_whole
from torchtitan_tst.data.pins import Pins
from torchtitan_tst.data.receipts import Receipt, receipt_path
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

    def manifests(self) -> list[Manifest | None]:
        """Each folder's, if it has one. Refuses those of another job."""
        found = [read_manifest(folder) for folder in self.job.folders]
        for folder, manifest in zip(self.job.folders, found, strict=True):
            if manifest and manifest.job != (
                self._digest if manifest.version > 1 else self._version_1_digest()
            ):
                raise changed_input(folder)
        return found

    def receipts(self) -> list[Receipt | None]:
        """Each part's, if it has one."""
        return [*map_files(lambda part: Receipt.read(self.job.folders[0], part.number), self.parts)]

    def is_intact(self, manifests: Sequence[Manifest | None]) -> bool:
        """Whether each folder has its manifest, and all the shards that it lists."""
        shards = [
            (folder / name, tokens)
            for folder, manifest in zip(self.job.folders, manifests, strict=True)
            for name, tokens in (manifest.shards.items() if manifest else ())
        ]
        return all(manifests) and all(map_files(lambda shard: is_whole(*shard), shards))

    def end_extension(self, manifests: Sequence[Manifest]) -> None:
        """Remove the mark which says that shards are being added, unless an extension has yet to list some."""
        for folder, manifest in zip(self.job.folders, manifests, strict=True):
            if (folder / EXTENDING).exists() and not _unlisted(folder, manifest):
                (folder / EXTENDING).unlink(missing_ok=True)

    def is_being_extended(
        self, manifests: Sequence[Manifest | None], receipts: Sequence[Receipt | None]
    ) -> bool:
        """Whether shards have been written that the training side's manifest does not list yet."""
        written = sum(receipt.tokens for receipt in receipts if receipt)
        return manifests[0] is not None and written > manifests[0].tokens

    def claim(
        self, manifests: Sequence[Manifest | None], receipts: Sequence[Receipt | None], *, extends: bool
    ) -> None:
        """Mark the folders as being written, unless that would overwrite someone's tokens or tokenizer."""
        known = {shard["name"] for receipt in receipts if receipt for shard in receipt.shards}
        for folder, manifest in zip(self.job.folders, manifests, strict=True):
            if manifest is None:
                continue
            if not manifest.shards.keys() <= known:
                if not self.job.has_manifest:
                    raise UsageError(
                        f"{folder} is the held-out side of another folder, or of one that was deleted. Delete it "
                        "too, or choose another --validation-out."
                    )
                raise UsageError(
                    f"{folder} cannot be extended or repaired without its job's hidden folder {PROGRESS}, "
                    "which says how far each file was read. Copy that too, or choose another folder."
                )
            added = (
                [path for path in _unlisted(folder, manifest) if path.name not in known] if extends else []
            )
            if added and not (folder / EXTENDING).exists() and read_manifest(folder) == manifest:
                raise UsageError(f"{added[0]} was added to {folder}. Move it to a folder of its own.")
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
            if extends:
                (folder / EXTENDING).touch()

    def finish(self, receipts: Sequence[Receipt | None], tokenizer_name: str) -> list[Manifest]:
        """Write each folder's manifest, from each part's receipt."""
        job, encoder, begun = self.job, self.encoder, [receipt for receipt in receipts if receipt]
        is_complete = all(
            (receipt and receipt.finished) or not part.size
            for part, receipt in zip(self.parts, receipts, strict=True)
        )
        empty, broken = sum(receipt.empty for receipt in begun), sum(receipt.broken for receipt in begun)
        if not any(receipt.shards for receipt in begun):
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
        manifests = []
        for side in reversed(range(len(job.folders))):  # the training side's says that the job is done
            written = {
                shard["name"]: shard
                for receipt in begun
                for shard in receipt.shards
                if shard["folder"] == side
            }
            manifest = Manifest(
                tokenizer=tokenizer,
                job=self._digest,
                tokens=sum(shard["tokens"] for shard in written.values()),
                documents=sum(shard["documents"] for shard in written.values()),
                empty_documents=0 if side else empty,
                broken_records=0 if side else broken,
                shards={name: shard["tokens"] for name, shard in written.items()},
                max_tokens=None if is_complete else max(job.max_tokens or 0, sum(r.tokens for r in begun)),
                validation_fraction=job.validation_fraction,
                held_out=bool(side),
                inputs=[value for file, value in self.digests.items() if file.size],
                revisions=self.pins.revisions,
            )
            manifests.append(self._publish(job.folders[side], manifest))
        self.end_extension(manifests[::-1])
        return manifests[::-1]

    def _publish(self, folder: Path, manifest: Manifest) -> Manifest:
        """Write a manifest, with its new shards after those that runs may already be reading."""
        earlier, vocab_size = read_manifest(folder), self.encoder.vocab_size
        if earlier and (earlier.shards, earlier.max_tokens) == (manifest.shards, manifest.max_tokens):
            return earlier
        if earlier and not earlier.shards.items() <= manifest.shards.items():
            earlier = (
                None  # the held-out side was finished, the training side was not, and an input then changed
            )
        shards = {**(earlier.shards if earlier else {}), **manifest.shards}
        for path in folder.glob("part-*-*.bin"):
            if path.name in shards or not (number := path.name.split("-")[1]).isdecimal():
                continue
            if receipt_path(
                self.job.folders[0], int(number)
            ).exists():  # made from a file that has since changed
                path.unlink(missing_ok=True)
                path.with_suffix(".idx").unlink(missing_ok=True)
        files = [
            formats.Shard(folder / name, token_type(vocab_size), tokens) for name, tokens in shards.items()
        ]
        fingerprints = dict(earlier.fingerprints if earlier else ())
        if files:
            fingerprints[len(files)] = fingerprint(files, vocab_size)
        manifest = replace(manifest, shards=shards, fingerprints=[*fingerprints.items()])
        copy_tokenizer(self.job.tokenizer, folder / "tokenizer")
        manifest.write(folder)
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


def _unlisted(folder: Path, manifest: Manifest) -> list[Path]:
    return [path for path in folder.glob("part-*.bin") if path.name not in manifest.shards]


def _has_shards(folder: Path) -> bool:
    return any(path.suffix in formats.SUFFIXES for path in folder.glob("*"))
