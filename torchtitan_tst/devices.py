"""Small device choices that the fused head and the tables share."""

import os

import numpy as np
import torch
from torch import Tensor


def uses_triton(tensor: Tensor) -> bool:
    """Whether work on this tensor goes to the Triton kernels, which can also be interpreted on a CPU."""
    interpreted = os.environ.get("TRITON_INTERPRET") == "1"
    return (tensor.is_cuda or interpreted) and tensor.dtype != torch.float64


def large_empty(rows: int, columns: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """`torch.empty`, but on huge pages on a CPU, where touching fresh memory is then 7 times faster."""
    if device.type != "cpu" or rows * columns == 0:
        return torch.empty(rows, columns, dtype=dtype, device=device)
    # NumPy asks Linux for huge pages; PyTorch's allocator does not.
    storage = torch.from_numpy(np.empty(rows * columns * dtype.itemsize, np.uint8)).untyped_storage()
    return torch.empty(0, dtype=dtype, device=device).set_(storage, 0, (rows, columns), (columns, 1))
