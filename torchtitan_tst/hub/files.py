"""Write the parts of a Hugging Face folder: sharded weights and remote code."""

import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from torch import Tensor

from torchtitan_tst.files import write_json
from torchtitan_tst.hub import remote
from torchtitan_tst.stem import formula

INDEX = "model.safetensors.index.json"


def write_weights(folder: Path, tensors: Iterable[tuple[str, Tensor]], shard_bytes: int) -> None:
    """Holds one shard at a time. A tensor is never split, so a large one is a shard of its own."""
    shards: list[list[str]] = []
    held: dict[str, Tensor] = {}
    total = size = 0

    def flush() -> None:
        nonlocal size
        save_file(held, folder / str(len(shards)), {"format": "pt"})
        shards.append(list(held))
        held.clear()
        size = 0

    for name, tensor in tensors:
        if held and size + tensor.nbytes > shard_bytes:
            flush()
        # One expert is a view of its layer's tensor, and safetensors refuses shared memory.
        whole = tensor.nbytes == tensor.untyped_storage().nbytes()
        held[name] = tensor.contiguous() if whole else tensor.clone()
        size, total = size + tensor.nbytes, total + tensor.nbytes
        del tensor
        if size >= shard_bytes:
            flush()
    if held:
        flush()

    weight_map: dict[str, str] = {}
    for number, names in enumerate(shards):
        path = (folder / str(number)).rename(
            folder / f"model-{number + 1:05}-of-{len(shards):05}.safetensors"
        )
        weight_map |= dict.fromkeys(names, path.name)
    write_json(folder / INDEX, {"metadata": {"total_size": total}, "weight_map": weight_map})
    for name in set(weight_map.values()):
        shutil.copymode(folder / INDEX, folder / name)  # safetensors ignores the umask


def write_code(folder: Path, model_class: Any) -> dict[str, Any]:
    """Copy the source of one of our classes. Returns the config's keys that name it."""
    module = model_class.__module__.rpartition(".")[2]
    shutil.copyfile(Path(remote.__file__).with_name(f"{module}.py"), folder / f"{module}.py")
    if module == "modeling_stem":
        shutil.copyfile(formula.__file__, folder / "formula.py")
    classes = {"AutoConfig": model_class.config_class, "AutoModelForCausalLM": model_class}
    return {
        "model_type": model_class.config_class.model_type,
        "architectures": [model_class.__name__],
        "auto_map": {auto: f"{module}.{cls.__name__}" for auto, cls in classes.items()},
    }
