"""Decide where a launch starts, and refuse a dump folder in which it could lose or mislabel work.

TorchTitan restores a checkpoint last, once everything is built. Deciding first lets a run know its step, and
refuse a resume that would go wrong, before any weights are allocated. Nothing here writes.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from torchtitan_tst.data.text.tokenizer_folder import foreign_tokenizer
from torchtitan_tst.errors import UsageError
from torchtitan_tst.runs.checkpoint import SavedState
from torchtitan_tst.runs.description import Description
from torchtitan_tst.runs.folder import METADATA, OWN_DESCRIPTION, UNFINISHED, RunFolder, is_complete
from torchtitan_tst.runs.hf_weights import weight_files
from torchtitan_tst.runs.learning_rate import last_flat_step
from torchtitan_tst.timeline import Timeline

LATEST = -1  # the default of `checkpoint.load_step`


class CheckpointSettings(Protocol):
    """The part of a config's `[checkpoint]` that says where to start."""

    enable: bool
    load_only: bool
    load_step: int
    exclude_from_loading: list[str]
    initial_load_path: str | None
    initial_load_in_hf: bool
    initial_load_model_only: bool
    create_seed_checkpoint: bool


@dataclass(frozen=True)
class Origin:
    """The checkpoint that a launch is about to load."""

    saved: SavedState
    weights_only: bool
    foreign: bool  # it belongs to another run
    description: Description | None
    step: int = -1  # in this run's own folder
    rolls_back: bool = False
    not_loaded: tuple[str, ...] = ()  # parts of its state, such as "dataloader"
    extends: bool = False  # it rolls back to before the decay, because the run has been made longer


def check_folder(folder: RunFolder, settings: CheckpointSettings, tokenizer: Path) -> None:
    """Refuse a dump folder in which this launch would lose something. It will copy the folder `tokenizer` there."""
    if folder.path.exists() and not folder.path.is_dir():
        raise UsageError(f"job.dump_folder = {str(folder.path)!r} is a file. Name a folder.")
    if settings.load_only:
        return
    try:
        earlier = folder.description()
    except UsageError as error:
        raise UsageError(f"{error} Choose another job.dump_folder.") from error
    if earlier is None and foreign_tokenizer(folder.tokenizer, tokenizer):
        raise UsageError(
            f"{folder.tokenizer} is not this run's, and would be replaced. Choose another job.dump_folder."
        )
    saved = folder.saved_steps()
    if (
        earlier
        and not saved
        and (elsewhere := RunFolder(folder.path, earlier.checkpoint_folder)).saved_steps()
    ):
        raise UsageError(
            f"{folder.path} has its checkpoints in {elsewhere.checkpoints}. Set checkpoint.folder = "
            f"{earlier.checkpoint_folder!r} to go on from them, or use a new job.dump_folder."
        )
    if saved and (not settings.enable or (settings.create_seed_checkpoint and max(saved))):
        raise UsageError(
            f"{folder.path} holds a run with checkpoints, whose record this launch would replace. Use a new "
            "job.dump_folder, or to go on with that run set checkpoint.enable = true and no create_seed_checkpoint."
        )
    if _step_to_load(folder, settings) == LATEST:  # a user who names a step means to pass over the later ones
        _refuse_lost_metadata(folder, has_run=earlier is not None)


def _refuse_lost_metadata(folder: RunFolder, *, has_run: bool) -> None:
    """Refuse to pass over the run's latest checkpoint just because it lacks its hidden file."""
    latest = max(folder.saved_steps(), default=-1)
    for step, path in folder.step_folders().items():
        if step < latest or is_complete(path) or (path / UNFINISHED).exists():
            continue
        # It has a description and no mark of an unfinished save, so its save did finish.
        was_complete = (path / OWN_DESCRIPTION).exists()
        # The first release wrote neither, so its killed saves look the same as its damaged ones. Those are passed
        # over only if there is a complete checkpoint to go on from. Otherwise the run would start again at step 1.
        may_be_the_only_one = has_run and latest == -1 and any(path.glob("*.distcp"))
        if was_complete or may_be_the_only_one:
            raise UsageError(
                f"{path} has lost its {METADATA}, as happens when `cp step-N/*` leaves hidden files out. Copy that "
                "file too, or move the folder away to go on without it."
            )


def finished_step(folder: RunFolder, settings: CheckpointSettings, steps: int) -> int | None:
    """The run's last step if it has been saved, and no rollback is due."""
    if not settings.enable or _step_to_load(folder, settings) != LATEST:
        return None
    latest = max(folder.saved_steps(), default=0)
    return latest if latest >= steps > 0 else None


def find_origin(
    folder: RunFolder,
    settings: CheckpointSettings,
    phases: Mapping[str, int] | None,
    batch_sizes: Timeline[int] | None,
) -> Origin | None:
    """None for random weights, and for Hugging Face's.

    `phases` are those of this launch's LR schedule, if known. `batch_sizes` are its config's, if its
    length is in tokens.
    """
    if not settings.enable:
        return None
    wanted = _step_to_load(folder, settings)
    if own := folder.saved_steps():
        before_decay = (
            _extended_from(folder, phases, batch_sizes)
            if wanted == LATEST and not settings.load_only
            else None
        )
        step = before_decay or (max(own) if wanted == LATEST else wanted)
        if step not in own:
            raise UsageError(
                f"checkpoint.load_step = {step}, but {folder.checkpoints} has steps {sorted(own)}."
            )
        if not (own[step] / METADATA).is_file():
            raise UsageError(f"{own[step]} is the export of a finished run. Use a new job.dump_folder.")
        saved = SavedState(own[step])
        description = saved.description(folder.path)
        extends, not_loaded = before_decay is not None, _not_loaded(saved, settings, folder)
        rolls_back = extends or (wanted != LATEST and not settings.load_only)
        return Origin(saved, step == 0, False, description, step, rolls_back, not_loaded, extends)
    if wanted != LATEST:
        raise UsageError(f"checkpoint.load_step = {wanted}, but {folder.checkpoints} has no checkpoint.")
    if not settings.initial_load_path:
        return None
    path = Path(settings.initial_load_path)
    needed = "*.safetensors" if settings.initial_load_in_hf else METADATA
    if not (any(path.glob(needed)) or (settings.initial_load_in_hf and weight_files(path))):
        raise UsageError(
            f"checkpoint.initial_load_path = {str(path)!r} is not a complete checkpoint: it has no {needed}. "
            "Name a folder such as RUN/checkpoint/step-1000."
        )
    if settings.initial_load_in_hf:
        return None
    saved, not_loaded = SavedState(path), tuple(settings.exclude_from_loading)
    return Origin(saved, settings.initial_load_model_only, True, saved.description(), not_loaded=not_loaded)


def last_trained(folder: RunFolder, settings: CheckpointSettings) -> tuple[Description | None, int]:
    """The description and step of the latest checkpoint whose steps this launch counts as its own."""
    own, wanted = folder.saved_steps(), _step_to_load(folder, settings)
    if step := wanted if wanted in own else max(own, default=0):
        return SavedState(own[step]).description(folder.path), step
    branch = Path(settings.initial_load_path or "")
    if settings.initial_load_path and not settings.initial_load_model_only and (branch / METADATA).is_file():
        saved = SavedState(branch)
        if "train_state.step" in saved:
            return saved.description(), saved["train_state.step"]
    return None, 0


def _extended_from(
    folder: RunFolder, phases: Mapping[str, int] | None, batch_sizes: Timeline[int] | None
) -> int | None:
    """The checkpoint from before the decay, if the run has begun that decay and has now been made longer."""
    own = folder.saved_steps()
    earlier = SavedState(own[max(own)]).description(folder.path)
    if not (phases and earlier and (step := earlier.step_before_decay)):
        return None
    is_longer = phases["total"] > earlier.values["lr_phases"]["total"] and last_flat_step(phases) >= step
    # With other batches, the steps since then would not read the tokens that a length in tokens has counted for them.
    taken = earlier.batch_sizes
    if batch_sizes and taken.followed_by(batch_sizes, step) != taken.followed_by(batch_sizes, max(own)):
        return None
    return step if is_longer and step in own and step < max(own) else None


def _step_to_load(folder: RunFolder, settings: CheckpointSettings) -> int:
    """A `load_step` that has had its rollback is left over, and means `LATEST`."""
    is_left_over = not settings.load_only and folder.rollback_mark(settings.load_step)
    return LATEST if is_left_over else settings.load_step


def _not_loaded(saved: SavedState, settings: CheckpointSettings, folder: RunFolder) -> tuple[str, ...]:
    """A part is left out once: not again from a checkpoint whose own launch already had the setting."""
    description = saved.description(folder.path)
    done = description.settings["checkpoint.exclude_from_loading"] if description else []
    if not saved.describes_itself:
        # The folder's description may be of a later launch. Only the loader can tell whether it has started over.
        done = [part for part in done if part == "dataloader"]
    return tuple(part for part in settings.exclude_from_loading if part not in done)
