"""Run TorchTitan on CPU ranks over gloo. Everything here is inactive when there is an accelerator."""

import os
import resource
import sys
import warnings
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor, distribute_tensor
from torchtitan.components import metrics
from torchtitan.distributed import parallel_dims
from torchtitan.distributed import utils as dist_utils
from torchtitan.models.attention import ScaledDotProductAttentionWrapper
from torchtitan.models.moe import kernels as moe_kernels
from torchtitan.models.moe import utils as moe_utils
from torchtitan.tools import utils

from torchtitan_tst import gpus
from torchtitan_tst.errors import UsageError, exit_with
from torchtitan_tst.torch_internals import DispatchMode, accelerator_type, local_tensor

ACTIVE = accelerator_type() in (None, "mps")


def host_memory() -> int:
    """This machine's physical memory, in bytes."""
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def _memory_stats(device: Any) -> dict[str, int]:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return {
        "active_bytes.all.peak": peak,
        "reserved_bytes.all.peak": peak,
        "num_alloc_retries": 0,
        "num_ooms": 0,
    }


def _nothing(*args: Any, **kwargs: Any) -> None:
    pass


def _start_training(device: torch.device) -> None:
    """Choosing its device is the first thing that either trainer does, before it meets the other ranks."""
    if reason := gpus.why_unusable():
        exit_with(UsageError(reason))
    torch.histc = _histc_of_integers  # type: ignore[assignment]


_DEVICE_MODULE = SimpleNamespace(
    set_device=_start_training,
    synchronize=_nothing,
    empty_cache=_nothing,
    reset_peak_memory_stats=_nothing,
    current_device=lambda: 0,
    get_device_name=lambda device: "CPU",
    get_device_properties=lambda device: SimpleNamespace(total_memory=host_memory()),
    memory_stats=_memory_stats,
)
_histc = torch.histc


def _histc_of_integers(values: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    if values.is_floating_point():
        return _histc(values, *args, **kwargs)
    return _histc(values.double(), *args, **kwargs).to(values.dtype)


def install() -> None:
    """TorchTitan assumes CUDA when it finds no accelerator, and copies that choice into these modules."""
    if not ACTIVE:
        return
    for module in (utils, dist_utils, metrics, parallel_dims):
        module.device_type, module.device_module = "cpu", _DEVICE_MODULE
    utils.get_peak_flops = lambda name: float("nan")  # no MFU is better than one against a GPU's peak
    dist_utils.set_pg_timeouts = _nothing
    moe_utils.generate_permute_indices = partial(moe_kernels.generate_permute_indices, use_cpu=True)
    warnings.filterwarnings("ignore", "In CPU autocast, but the target dtype is not supported")
    warnings.filterwarnings("ignore", "DTensor .* may not have complete support")


def check_attention(args: Any, dims: parallel_dims.ParallelDims) -> None:
    """On a CPU, refuse the kinds of attention that PyTorch can train only on a GPU."""
    if ACTIVE and (dims.cp_enabled or getattr(args, "attn_type", "sdpa") != "sdpa"):
        raise UsageError(
            "PyTorch cannot train flex, varlen or context-parallel attention on a CPU. Use a GPU, or set "
            "model.attn_type = 'sdpa' and parallelism.context_parallel_degree = 1."
        )


def adapt_model_args(args: Any) -> None:
    """On a CPU, turn off the grouped matrix product of an MoE model's experts."""
    if ACTIVE and hasattr(args, "moe_args"):
        args.moe_args.use_grouped_mm = False


def adapt_model(model: nn.Module, dims: parallel_dims.ParallelDims) -> None:
    """On a CPU, make FSDP reduce with a plain sum, and tensor-parallel attention run on each rank's local tensors."""
    for module in model.modules():
        if ACTIVE and isinstance(module, FSDPModule):
            module.set_force_sum_reduction_for_comms(True)  # gloo has no scaled sum
        if ACTIVE and dims.tp_enabled and isinstance(module, ScaledDotProductAttentionWrapper):
            module.forward = partial(_attend_locally, module.forward)


def _attend_locally(attend: Any, *qkv: Tensor, **options: Any) -> Tensor:
    """DTensor has no rule for the CPU's attention. Heads are independent, so each rank does its own."""
    if not isinstance(qkv[0], DTensor):
        return attend(*qkv, **options)
    heads = attend(*map(DTensor.to_local, qkv), **options)  # type: ignore[arg-type]
    return DTensor.from_local(heads, qkv[0].device_mesh, qkv[0].placements)


def distinct_shards() -> AbstractContextManager[Any]:
    """Without this, all ranks draw the same numbers, and a sharded weight is copies of one block."""
    return _DrawWhole() if ACTIVE else nullcontext()


class _DrawWhole(DispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_draw = func in (torch.ops.aten.normal_.default, torch.ops.aten.uniform_.default)
        if not (is_draw and isinstance(args[0], DTensor)):
            return func(*args, **(kwargs or {}))
        target, *rest = args
        whole = func(torch.empty(target.shape, dtype=target.dtype), *rest, **(kwargs or {}))
        shard = distribute_tensor(whole, target.device_mesh, target.placements, src_data_rank=None)
        local_tensor(target).copy_(local_tensor(shard))
        return target
