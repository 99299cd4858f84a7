"""Every path in a dump folder, and what each of them means. This file imports no torch."""

import json
import re
import shutil
import time
from collections.abc import Collection, Sequence
from dataclasses import asdict, dataclass
from itertools import count
from pathlib import Path
from uuid import uuid4

from torchtitan_tst.data.pins import Pins
from torchtitan_tst.errors import UsageError, refuse_newer_format
from torchtitan_tst.files import write_json, write_whole
from torchtitan_tst.runs.description import Description, Launch

DESCRIPTION, TOKENIZER, METRICS, LAUNCHES = "config.json", "tokenizer", "metrics.jsonl", "launches.jsonl"
# In a checkpoint. Torch writes the metadata last. We write the mark first, and remove it once the metadata is there.
METADATA, HF_INDEX = ".metadata", "model.safetensors.index.json"
OWN_DESCRIPTION, UNFINISHED = "description.json", ".unfinished"
LAUNCH_HEADER = "# The settings of this run's latest launch. To go on with it: tst train THIS_FILE"


def is_complete(checkpoint: Path) -> bool:
    """Whether a save into this folder has ended."""
    return (checkpoint / METADATA).is_file() or (checkpoint / HF_INDEX).is_file()


def is_run(path: Path) -> bool:
    """Whether this is a dump folder, as opposed to an export or a folder of runs."""
    return (
        (path / DESCRIPTION).is_file() and not any(path.glob("*.safetensors")) and (path / TOKENIZER).is_dir()
    )


def find_runs(paths: Sequence[Path]) -> list[Path]:
    """Each path is a dump folder, or a folder of them such as a sweep's."""
    folders: list[Path] = []
    for path in paths:
        if not path.exists():
            raise UsageError(f"There is no folder {path}.")
        inside = [file.parent for file in sorted(path.glob(f"*/{METRICS}"))]
        if not inside and not (path / DESCRIPTION).is_file():
            raise UsageError(
                f"{path} is neither a run's dump folder nor a folder of runs that have started. "
                "Give the folder that the config has in job.dump_folder."
            )
        folders += [path] if (path / DESCRIPTION).is_file() else inside
    return folders


def refuse_url(setting: str, value: str | None) -> None:
    """Torch could write there, but no launch would find the checkpoints again."""
    if value and re.match(r"[A-Za-z][\w+.-]*://", value):
        raise UsageError(
            f"{setting} = {value!r} is a URL. Name a folder on a file system that all machines mount."
        )


@dataclass(frozen=True)
class WandbRun:
    """Where a run logs. Folders from the first release have only the id."""

    id: str
    project: str | None = None
    entity: str | None = None


@dataclass(frozen=True)
class RunFolder:
    """A run's dump folder, which need not exist yet."""

    path: Path
    checkpoint_folder: str = "checkpoint"

    @classmethod
    def open(cls, path: Path) -> "RunFolder":
        """The folder of a run that has started."""
        return cls(path, Description.read(path / DESCRIPTION).checkpoint_folder)

    def description(self) -> Description | None:
        """That of the latest launch, if there has been one."""
        return Description.read(self.path / DESCRIPTION) if (self.path / DESCRIPTION).exists() else None

    @property
    def tokenizer(self) -> Path:
        """A copy of the latest launch's."""
        return self.path / TOKENIZER

    @property
    def metrics(self) -> Path:
        """One line a logged step."""
        return self.path / METRICS

    @property
    def launch_config(self) -> Path:
        """A config that goes on with this run, wherever the folder is."""
        return self.path / "launch.toml"

    @property
    def lock_file(self) -> Path:
        """Locked by the job that is training."""
        return self.path / ".run-lock"

    @property
    def stop_file(self) -> Path:
        """The user makes it to stop the run."""
        return self.path / "STOP"

    @property
    def switch_file(self) -> Path:
        """`tst switch` makes it to end superposition."""
        return self.path / "SWITCH"

    @property
    def state_file(self) -> Path:
        """Says how the latest launch ended."""
        return self.path / "state.json"

    @property
    def steering_file(self) -> Path:
        """Holds the settings that commands have changed for this run."""
        return self.path / "steering.json"

    @property
    def checkpoints(self) -> Path:
        """Holds a folder for each saved step."""
        return self.path / self.checkpoint_folder

    def checkpoint(self, step: int) -> Path:
        """Where that step is, or would be, saved."""
        return self.checkpoints / f"step-{step}"

    def step_folders(self) -> dict[int, Path]:
        """Complete or not, oldest first."""
        found = {
            int(m[1]): p
            for p in self.checkpoints.glob("step-*")
            if (m := re.fullmatch(r"step-(\d+)", p.name))
        }
        return dict(sorted(found.items()))

    def saved_steps(self) -> dict[int, Path]:
        """The complete checkpoints, oldest first."""
        return {step: path for step, path in self.step_folders().items() if is_complete(path)}

    def rollback_mark(self, step: int) -> Path | None:
        """The file which says that the run has rolled back to `step`, if it has."""
        aside = self.checkpoints / "rolled-back"
        if (mark := self.checkpoints / f"rolled-back-to-{step}").exists():
            return mark
        first_release = aside / "last-config.sha256"
        return first_release if first_release.exists() and any(aside.glob(f"*-to-{step}")) else None

    def roll_back(self, step: int) -> list[Path]:
        """Move later checkpoints aside, and mark the rollback as done. Returns where they now are."""
        moved = self._set_checkpoints_aside(step)
        write_whole(
            self.checkpoints / f"rolled-back-to-{step}", b"Remove this file to roll back there again.\n"
        )
        return moved

    def extend_from(self, step: int) -> tuple[list[Path], Path | None]:
        """Move later checkpoints aside. Returns where they now are, and the dump folder that a finished run gets."""
        last, checkpoint = list(self.saved_steps().items())[-1]
        own = checkpoint / OWN_DESCRIPTION
        description = Description.read(own) if own.exists() else self.description()
        if description is None or last < description.steps:
            return self._set_checkpoints_aside(step), None
        names = (self.checkpoints / (f"finished-at-{last}" + (f"-{n}" if n > 1 else "")) for n in count(1))
        finished = next(folder for folder in map(RunFolder, names) if not folder.saved_steps())
        finished.checkpoints.mkdir(parents=True, exist_ok=True)
        description.changed({"checkpoint.folder": finished.checkpoint_folder}).write(
            finished.path / DESCRIPTION
        )
        for name in (TOKENIZER, "eval", METRICS, LAUNCHES):
            if (self.path / name).is_dir():
                shutil.copytree(self.path / name, finished.path / name, dirs_exist_ok=True)
            elif (self.path / name).exists():
                shutil.copy(self.path / name, finished.path)
        moved = self._set_checkpoints_aside(step, but=last)
        checkpoint.rename(
            finished.checkpoint(last)
        )  # last, so that a launch after a kill does all this again
        return moved, finished.path

    def _set_checkpoints_aside(self, after_step: int, but: int | None = None) -> list[Path]:
        later = [path for step, path in self.step_folders().items() if after_step < step != but]
        return set_aside(later, self.checkpoints / "rolled-back", f"to-{after_step}")

    def launches(self) -> list[Launch]:
        """Oldest first. Launches of the first release left none."""
        path = self.path / LAUNCHES
        return (
            [Launch(**json.loads(line)) for line in path.read_bytes().splitlines()] if path.exists() else []
        )

    def record_launch(self, launch: Launch, description: Description) -> None:
        """Add to the history, and make `description` the folder's."""
        description.write(self.path / DESCRIPTION)
        path = self.path / LAUNCHES
        write_whole(path, (path.read_bytes() if path.exists() else b"") + launch.to_line())

    def write_launch_config(self, toml: str) -> bool:
        """Returns False, and writes nothing, if the file is there and we did not write it."""
        if self.launch_config.exists() and not self.launch_config.read_bytes().startswith(
            LAUNCH_HEADER.encode()
        ):
            return False
        write_whole(self.launch_config, f"{LAUNCH_HEADER}\n\n{toml}".encode())
        return True

    def score_files(self, *, edited: bool = False) -> dict[int, list[Path]]:
        """The results of `tst eval` by step, oldest first. Those made with edits are another model's, kept apart."""
        name = "edited-" * edited + r"step-(\d+)(?:-(\d+))?\.json"
        matches = (re.fullmatch(name, p.name) for p in (self.path / "eval").glob("*.json"))
        found: dict[int, list[Path]] = {}
        for match in sorted(filter(None, matches), key=lambda match: int(match[2] or 1)):
            found.setdefault(int(match[1]), []).append(self.path / "eval" / match[0])
        return found

    def new_score_file(self, step: int, *, edited: bool = False) -> Path:
        """A name that no result has yet."""
        paths = (
            self.path / "eval" / f"{'edited-' if edited else ''}step-{step}{f'-{n}' * (n > 1)}.json"
            for n in count(1)
        )
        return next(path for path in paths if not path.exists())

    def set_scores_aside(self, after_step: int) -> None:
        """Those steps are about to be trained again, so their scores are another model's."""
        scores = [*self.score_files().items(), *self.score_files(edited=True).items()]
        stale = [path for step, paths in scores if step > after_step for path in paths]
        set_aside(stale, self.path / "eval" / "superseded", f"after-{after_step}")

    def wandb_run(self) -> WandbRun | None:
        """The one that a restart continues."""
        id_file, where = self.path / "wandb_run_id", self.path / "wandb_project.json"
        if not id_file.is_file():
            return None
        stored = json.loads(where.read_bytes()) if where.is_file() else {}
        return WandbRun(id_file.read_text().strip(), stored.get("project"), stored.get("entity"))

    def keep_wandb_run(self, run: WandbRun) -> None:
        """Remember where this run logs."""
        write_json(
            self.path / "wandb_project.json", {"version": 1, "project": run.project, "entity": run.entity}
        )
        write_whole(self.path / "wandb_run_id", run.id.encode())

    def data_pins(self) -> Pins | None:
        """The state of its data that a new run must start on, if a sweep has fixed that."""
        if not (path := self.path / "data_pins.json").is_file():
            return None
        stored = json.loads(path.read_bytes())
        refuse_newer_format(path, stored.pop("version"), 1)
        return Pins(**stored)

    def keep_data_pins(self, pins: Pins) -> None:
        """Fix the state of the data for a run that has yet to start."""
        self.path.mkdir(parents=True, exist_ok=True)
        write_json(self.path / "data_pins.json", {"version": 1, **asdict(pins)})

    def begin_save(self, checkpoint: Path, description: Description) -> None:
        """Mark a checkpoint as unfinished, and give it its own description."""
        if checkpoint.exists() and any(
            checkpoint.iterdir()
        ):  # nothing that we would overwrite is ours to lose
            set_aside([checkpoint], self.checkpoints / "set-aside", "replaced")
        checkpoint.mkdir(parents=True, exist_ok=True)
        (checkpoint / UNFINISHED).touch()
        description.write(checkpoint / OWN_DESCRIPTION)

    def end_saves(self) -> None:
        """Take the mark off each checkpoint that has become complete."""
        for path in self.saved_steps().values():
            (path / UNFINISHED).unlink(missing_ok=True)

    def remove_unfinished_saves(self) -> list[Path]:
        """Delete what a killed save or purge of ours left, and return it."""
        self.end_saves()
        ours = [path for path in self.step_folders().values() if (path / UNFINISHED).exists()]
        for path in ours:
            (path / OWN_DESCRIPTION).unlink(missing_ok=True)  # with it and no mark, a folder looks damaged
            shutil.rmtree(path)
        return ours

    def retire_old_checkpoints(self, keep: int, spared: Collection[int | None]) -> list[Path]:
        """Make all but the latest `keep` incomplete. The caller deletes what is returned.

        The steps in `spared` stay, and so does a checkpoint at which the run once finished.
        """
        self.end_saves()
        old = [path for step, path in list(self.saved_steps().items())[:-keep] if step not in spared]
        old = [path for path in old if not _ended_a_run(path)]
        for path in old:
            (path / UNFINISHED).touch()
            for name in (METADATA, HF_INDEX):
                (path / name).unlink(missing_ok=True)
        return old


def _ended_a_run(checkpoint: Path) -> bool:
    try:
        return checkpoint.name == f"step-{Description.read(checkpoint / OWN_DESCRIPTION).steps}"
    except UsageError:  # one of the first release has no description
        return False


def set_aside(paths: list[Path], parent: Path, why: str) -> list[Path]:
    """Move files or folders into a new folder under `parent`, named by the time. Returns their new places."""
    if not paths:
        return []
    target = parent / f"{time.strftime('%Y%m%d-%H%M%S')}-{uuid4().hex[:4]}-{why}"
    target.mkdir(parents=True)
    return [path.rename(target / path.name) for path in paths]
