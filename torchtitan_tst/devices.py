"""Small device choices that the fused head and the tables share."""

import os
import weakref

import numpy as np
import torch
from torch import Tensor

MAX_SPARE_BYTES = 2**30
SPARE_BLOCKS: dict[int, np.ndarray] = {}  # the last two that were freed, by size


def uses_triton(tensor: Tensor) -> bool:
    """Whether work on this tensor goes to the Triton kernels, which can also be interpreted on a CPU."""
    interpreted = os.environ.get("TRITON_INTERPRET") == "1"
    return (tensor.is_cuda or interpreted) and tensor.dtype != torch.float64


def large_empty(rows: int, columns: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """`torch.empty` for big buffers that are made at every step.

    PyTorch caches no memory on a CPU, and touching fresh pages would cost the head a tenth of its time.
    """
    size = rows * columns * dtype.itemsize
    if device.type != "cpu" or not size:
        return torch.empty(rows, columns, dtype=dtype, device=device)
    # NumPy asks Linux for huge pages, which PyTorch does not.
    block = SPARE_BLOCKS.pop(size, None)
    view = (block := np.empty(size, np.uint8) if block is None else block)[:]
    if size <= MAX_SPARE_BYTES:
        weakref.finalize(view, _keep, block)
    storage = torch.from_numpy(view).untyped_storage()
    return torch.empty(0, dtype=dtype, device=device).set_(storage, 0, (rows, columns), (columns, 1))


def _keep(block: np.ndarray) -> None:
    SPARE_BLOCKS[block.size] = block
    for size in list(SPARE_BLOCKS)[:-2]:
        SPARE_BLOCKS.pop(size, None)
