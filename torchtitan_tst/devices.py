"""Small device choices that the fused head and the tables share."""

import os
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor

MIN_SPARE_BYTES, MAX_SPARE_BYTES = 2**20, 2**30  # of one buffer
SPARE_BLOCKS: dict[int, np.ndarray] = {}  # freed buffers, oldest first, up to twice the largest size in all
_SPARE_LOCK = threading.RLock()


def uses_triton(tensor: Tensor) -> bool:
    """Whether work on this tensor goes to the Triton kernels, which can also be interpreted on a CPU."""
    interpreted = os.environ.get("TRITON_INTERPRET") == "1"
    return (tensor.is_cuda or interpreted) and tensor.dtype != torch.float64


def worker_thread(name: str, device: torch.device) -> ThreadPoolExecutor:
    """One background thread, which runs its jobs in order, on the CUDA stream that is current now."""
    if device.type != "cuda":
        return ThreadPoolExecutor(1, name)

    def join(stream: torch.cuda.Stream) -> None:
        torch.cuda.set_device(stream.device)  # a new thread starts on GPU 0, and would take memory there
        torch.cuda.set_stream(stream)

    return ThreadPoolExecutor(1, name, join, (torch.cuda.current_stream(device),))


def to_device(values: np.ndarray | Tensor, device: torch.device) -> Tensor:
    """Copy values from the CPU to `device`, without waiting for it."""
    tensor = torch.as_tensor(values)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def large_empty(rows: int, columns: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """`torch.empty` for big buffers that are made at every step, at about the same size.

    PyTorch caches no memory on a CPU. Touching fresh pages would cost the head a tenth of its time, and a table's
    update half of it.
    """
    size = rows * columns * dtype.itemsize
    if device.type != "cpu" or not MIN_SPARE_BYTES <= size <= MAX_SPARE_BYTES:
        return torch.empty(rows, columns, dtype=dtype, device=device)
    with _SPARE_LOCK:
        key = next((key for key, spare in list(SPARE_BLOCKS.items()) if size <= spare.size <= 1.5 * size), 0)
        block = SPARE_BLOCKS.pop(key, None)
    if block is None:
        # With room for the next step's, which costs nothing until it is touched. NumPy asks Linux for huge pages.
        block = np.empty(size + size // 8, np.uint8)
    view = block[:size]
    weakref.finalize(view, _keep, block)
    storage = torch.from_numpy(view).untyped_storage()
    return torch.empty(0, dtype=dtype, device=device).set_(storage, 0, (rows, columns), (columns, 1))


def _keep(block: np.ndarray) -> None:
    with _SPARE_LOCK:
        SPARE_BLOCKS[id(block)] = block
        while sum(spare.size for spare in list(SPARE_BLOCKS.values())) > 2 * MAX_SPARE_BYTES:
            del SPARE_BLOCKS[next(iter(SPARE_BLOCKS))]
