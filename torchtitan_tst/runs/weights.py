"""Refuse a checkpoint whose weights would load without an error into a model that is not theirs."""

from collections.abc import Mapping
from typing import Any

import torch

from torchtitan_tst.errors import UsageError
from torchtitan_tst.runs.checkpoint import SavedState
from torchtitan_tst.runs.description import changes_between
from torchtitan_tst.runs.identity import model_definition, refuse_changes
from torchtitan_tst.runs.origin import Origin
from torchtitan_tst.runs.record import KEY, Record

EMBEDDING, HEAD = "tok_embeddings.weight", "output.weight"
ROWS_COMPARED = 8


def check_weights(
    origin: Origin, shapes: Mapping[str, tuple[int, ...]], model_args: Mapping[str, Any]
) -> None:
    """`shapes` and `model_args` are those of the model that is about to load it."""
    saved = origin.saved
    was = model_definition(origin.description.model_args) if origin.description else {}
    if (
        not saved.describes_itself and f"dataloader.{KEY}" in saved
    ):  # the folder's may have been rewritten since
        was["n_heads"] = Record.read(saved).model["n_heads"]
    now = model_definition(model_args)
    _check_shapes(saved, shapes, changes_between(was, now))
    # A new stage may change RoPE or the masks. With other heads, the same weights mean something else.
    refuse_changes(saved.path, was, {"n_heads": now.get("n_heads")} if origin.foreign else now, "model.")
    if now["enable_weight_tying"] and _has_its_own_head(saved):
        raise UsageError(
            f"{saved.path} has a head of its own, which a model with tied weights would lose. Set "
            "model.tie_embeddings = false."
        )


def _check_shapes(
    saved: SavedState, wanted: Mapping[str, tuple[int, ...]], changed: dict[str, list[Any]]
) -> None:
    """TorchTitan would load a part of a deeper model without a word, and fail late on any other mismatch."""
    found = {name: tuple(entry.size) for name, entry in saved.entries.items() if hasattr(entry, "size")}
    depth = 1 + max((int(name.split(".")[1]) for name in wanted if name.startswith("layers.")), default=0)
    for name in (*wanted, *(name for name in found if name.startswith(f"layers.{depth}."))):
        if found.get(name) != wanted.get(name):
            causes = "".join(f" It had model.{key} = {old!r}." for key, (old, _) in changed.items())
            raise UsageError(
                f"{saved.path} holds another model: {name} is {found.get(name, 'absent')} there, and "
                f"{wanted.get(name, 'absent')} here.{causes} Set [model] as it was, or use a new job.dump_folder."
            )


def _has_its_own_head(saved: SavedState) -> bool:
    """A tied checkpoint stores one matrix under both names, so its own weights tell, whoever saved it."""
    if HEAD not in saved or EMBEDDING not in saved:
        return False
    entry: Any = saved.entries[HEAD]
    rows = slice(0, min(ROWS_COMPARED, entry.size[0]))
    return not torch.equal(saved.tensor(HEAD, rows), saved.tensor(EMBEDDING, rows))
