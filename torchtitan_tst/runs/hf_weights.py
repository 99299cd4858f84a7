"""The weights in a Hugging Face folder, found and named as `from_pretrained` finds and names them."""

from collections.abc import Iterator
from pathlib import Path
from pickle import UnpicklingError
from zipfile import is_zipfile

import torch
from safetensors.torch import load_file
from torch import Tensor

from torchtitan_tst.data.text.tokenizer_folder import read_settings
from torchtitan_tst.errors import UsageError

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
# transformers takes the first of these that exists, and no other file.
ENTRY_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_IN_BASE_MODEL = ("embed_tokens.", "layers.", "norm.")  # saved without "model." by a class that has no head


def weight_files(folder: Path) -> list[Path]:
    """The files that transformers would read, in its order. Empty if it would find none."""
    config = read_settings(folder, "config.json")
    names = [named] if (named := config.get("transformers_weights")) else ENTRY_FILES
    entry = next((folder / name for name in names if named or (folder / name).is_file()), None)
    if entry is None:
        return []
    if entry.suffix != ".json":
        return [entry]
    if not isinstance(weight_map := read_settings(entry.parent, entry.name).get("weight_map"), dict):
        raise UsageError(f"{entry} is missing, or has no weight_map.")
    return [folder / name for name in sorted(set(weight_map.values()))]


def stored_weights(folder: Path) -> dict[str, Tensor]:
    """Every weight in those files. They are mapped, so only what is then read takes memory."""
    return {name: weight for path in weight_files(folder) for name, weight in _read_file(path).items()}


def under_usual_names(stored: dict[str, Tensor], folder: Path) -> dict[str, Tensor]:
    """The weights of `folder` as `save_pretrained` names them by default.

    Of a tied embedding and head, a folder may hold either or both. The result has both.
    """
    weights: dict[str, Tensor] = {}
    for name, weight in stored.items():
        weights.update(_as_usually_saved(name, weight))
    if HEAD in weights and EMBEDDING not in weights and _says_tied(folder):
        weights[EMBEDDING] = weights[HEAD]
    elif EMBEDDING in weights and HEAD not in weights and _says_tied(folder):
        weights[HEAD] = weights[EMBEDDING]
    return weights


def _says_tied(folder: Path) -> bool:
    return bool(read_settings(folder, "config.json").get("tie_word_embeddings"))


def _as_usually_saved(name: str, weight: Tensor) -> Iterator[tuple[str, Tensor]]:
    """transformers 5 stacks a layer's experts, and saves them so with `save_original_format=False`."""
    name = f"model.{name}" if name.startswith(_IN_BASE_MODEL) else name
    experts, _, projection = name.rpartition(".")
    if not experts.endswith(".mlp.experts") or projection not in ("gate_up_proj", "down_proj"):
        yield name, weight
        return
    parts = ["gate_proj", "up_proj"] if projection == "gate_up_proj" else [projection]
    for expert, matrices in enumerate(weight):
        for part, matrix in zip(parts, matrices.chunk(len(parts)), strict=True):
            yield f"{experts}.{expert}.{part}.weight", matrix


def _read_file(path: Path) -> dict[str, Tensor]:
    try:
        if path.suffix == ".safetensors":
            return load_file(path)
        # A file in the format from before torch 1.6 cannot be mapped.
        return torch.load(path, map_location="cpu", weights_only=True, mmap=is_zipfile(path))
    except UnpicklingError as error:  # torch's own message advises running the file's code
        why = "holds more than tensors"
        if not is_zipfile(path):
            why = "in the format from before torch 1.6, which cannot be read safely. Save it as model.safetensors"
        raise UsageError(f"Cannot read {path}: it is damaged, or {why}.") from error
    except Exception as error:  # a damaged file can raise anything
        raise UsageError(f"Cannot read {path}: {error}") from error
