"""A dump folder's steering.json: settings that `tst rollback` and `tst switch` have changed for one run.

Every launch applies them on top of its config. So the user's own command, or a job that SLURM requeues, goes on as
if the config had been edited. This file imports no torch.
"""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from torchtitan_tst.errors import UsageError, refuse_newer_format
from torchtitan_tst.files import write_json
from torchtitan_tst.runs.folder import RunFolder

VERSION = 1


def count_launches(folder: RunFolder) -> int:
    """Without the changes that a running launch has made."""
    return sum(not launch.live for launch in folder.launches())


@dataclass(frozen=True)
class Action:
    """Where a config has the settings in `was`, it gets those in `now`."""

    was: dict[str, Any]
    now: dict[str, Any]
    roll_back_to: int | None = None
    launches: int = 0
    """How many the run had had. Until there is another, the rollback is still to be done."""


@dataclass(frozen=True)
class Steering:
    """A run's actions, oldest first."""

    folder: RunFolder
    actions: list[Action] = field(default_factory=list)

    @classmethod
    def read(cls, folder: RunFolder) -> "Steering":
        """Without the file, there are no actions."""
        path = folder.steering_file
        if not path.is_file():
            return cls(folder)
        try:
            stored = json.loads(path.read_bytes())
            refuse_newer_format(path, stored["version"], VERSION)
            return cls(folder, [Action(**action) for action in stored["actions"]])
        except UsageError:
            raise
        except (ValueError, TypeError, KeyError) as error:
            raise UsageError(
                f"{path} is damaged: {error!r}. Delete it, and launch the run with its own launch.toml."
            ) from error

    @property
    def pending_rollback(self) -> Action | None:
        """The one that the next launch will do."""
        rollbacks = [action for action in self.actions if action.roll_back_to is not None]
        return rollbacks[-1] if rollbacks and rollbacks[-1].launches == count_launches(self.folder) else None

    def add(self, *actions: Action, replacing: Action | None = None) -> None:
        """Store further actions."""
        kept = [each for each in self.actions if each is not replacing]
        stored = [asdict(each) for each in (*kept, *actions)]
        write_json(self.folder.steering_file, {"version": VERSION, "actions": stored})

    def changes_to(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        """What to change in a flat config. A setting that the user has edited since then is left as it is."""
        steered = dict(settings)
        lists: dict[str, list[str]] = {}
        for action in self.actions:
            if action.roll_back_to is None:
                if all(steered[key] == value for key, value in action.was.items()):
                    steered |= action.now
            else:  # each of its lists by itself, since the user may have copied one into the config
                steered |= {
                    key: action.now[key] for key, value in action.was.items() if steered[key] == value
                }
                lists |= action.now
        for key, entries in lists.items():
            if steered[key][: len(entries)] != entries:
                raise UsageError(
                    f"{key} is {settings[key]}, which would undo `tst rollback`. Begin it with {json.dumps(entries)}, "
                    f"and add your own entries after those. Or delete {self.folder.steering_file} to undo it."
                )
        if pending := self.pending_rollback:
            steered["checkpoint.load_step"] = pending.roll_back_to
        return {key: value for key, value in steered.items() if value != settings[key]}
