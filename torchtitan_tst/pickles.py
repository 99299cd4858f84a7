"""Read a checkpoint's pickles without running code from them. A dump folder may have come from anyone."""

import io
import pickle
import re
from contextlib import suppress
from typing import Any

import torch
from torch.serialization import StorageType

from torchtitan_tst import stock_guard
from torchtitan_tst.errors import UsageError

# What DCP's metadata and a data loader's state are made of. Building any of these has no side effect.
_PLAIN = re.compile(
    r"builtins\.(set|frozenset|bytearray|slice|range|complex)"
    r"|collections\.(OrderedDict|defaultdict|deque)"
    r"|_codecs\.encode"
    r"|pathlib(\._local)?\.(Pure)?PosixPath"
    r"|numpy\.(ndarray|dtype|_?core\.multiarray\.(_reconstruct|scalar)|_?core\.numeric\._frombuffer)"
    r"|torch\.(Size|serialization\._get_layout)"
    r"|torch\.distributed\.checkpoint\.filesystem\._StorageInfo"
    r"|torch\.distributed\.checkpoint\.metadata\.(Metadata|MetadataIndex|StorageMeta|TensorProperties"
    r"|_MEM_FORMAT_ENCODING|(Tensor|Bytes|Chunk)StorageMetadata)"
)


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        full = f"{module}.{name}"
        if _PLAIN.fullmatch(full) or (module == "torch" and isinstance(vars(torch).get(name), torch.dtype)):
            return super().find_class(module, name)
        if full == "torch.storage._load_from_bytes":  # which itself would unpickle anything
            return _flat_tensor
        if full == "torch._utils._rebuild_tensor_v2":
            return lambda flat, offset, size, stride, *rest: flat.as_strided(size, stride, offset)
        if full == f"{stock_guard.__name__}.{stock_guard.refuse_stock_reader.__name__}":
            return str
        for allowed in torch.serialization.get_safe_globals():
            if callable(allowed) and (allowed.__module__, allowed.__qualname__) == (module, name):
                return allowed
        raise _not_plain(full)


class _StorageUnpickler(pickle.Unpickler):
    """Gives a storage's description, with the dtype in place of the storage's class."""

    def find_class(self, module: str, name: str) -> torch.dtype:
        if module == "torch":
            with suppress(KeyError):
                return StorageType(name).dtype
        raise _not_plain(f"{module}.{name}")

    def persistent_load(self, description: Any) -> Any:
        return description


def _flat_tensor(content: bytes) -> torch.Tensor:
    """The elements of a tensor inside a plain pickle, such as a loader's random state.

    They are in torch's format from before 1.6, which torch no longer reads without trusting it: five pickles, of
    which the fourth describes the storage, then an 8-byte count, then the elements.
    """
    file = io.BytesIO(content)
    _, dtype, *_ = [_StorageUnpickler(file).load() for _ in range(5)][3]
    elements = bytearray(file.read()[8:])
    return torch.frombuffer(elements, dtype=dtype) if elements else torch.empty(0, dtype=dtype)


def loads(content: bytes) -> Any:
    """`pickle.loads`, for plain data only."""
    return _Unpickler(io.BytesIO(content)).load()


def load_saved_value(content: bytes) -> Any:
    """What `torch.save` wrote, if it is plain data."""
    try:
        return torch.load(io.BytesIO(content), weights_only=True)
    except pickle.UnpicklingError as error:
        named = re.search(r"GLOBAL (\S+)", str(error))
        raise _not_plain(named[1] if named else "an object") from error


def _not_plain(name: str) -> UsageError:
    return UsageError(
        f"The checkpoint holds {name}, which is not plain data, and loading it could run code. If it is a class of "
        "your own data loader's state, allow it with torch.serialization.add_safe_globals in your config module."
    )
