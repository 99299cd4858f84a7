"""Every private name of torch that we use, and every swap of an object's class.

A new torch can break these without notice, so each has a small test in `tests/test_torch_internals.py`. Heavy
parts of torch are imported where they are used.
"""

import io
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch._subclasses import FakeTensor
from torch.distributed.distributed_c10d import _resolve_process_group
from torch.utils._python_dispatch import TorchDispatchMode

DispatchMode = TorchDispatchMode
assert_on_device = torch._assert_async  # fails without making the host wait
fused_adamw_ = torch._fused_adamw_
# Each of these works on a list of tensors, with few launches.
zero_all_, scale_all_, add_all_ = torch._foreach_zero_, torch._foreach_mul_, torch._foreach_add_
lerp_all, lerp_all_ = torch._foreach_lerp, torch._foreach_lerp_


def copy_all_(targets: list[Tensor], sources: list[Tensor]) -> None:
    """Copy each source into its target. The lists may be empty."""
    if targets:
        torch._foreach_copy_(targets, sources)


def become(instance: object, cls: type) -> None:
    """Change an object's class, and keep its state and every reference to it."""
    instance.__class__ = cls


def mix_in[T](instance: T, mixin: type) -> T:
    """Give one object a mixin's methods, ahead of its own. Its class keeps its name."""
    become(instance, _mixed(mixin, type(instance)))  # type: ignore[arg-type]
    return instance


@cache  # torch.compile compiles once for each class
def _mixed(mixin: type, base: type) -> type:
    return type(base.__name__, (mixin, base), {})


def accelerator_type() -> str | None:
    """Such as `cuda`, as TorchTitan finds it."""
    return torch._utils._get_available_device_type()


def group_named(name: str) -> dist.ProcessGroup:
    """A custom op can take only a group's name."""
    return _resolve_process_group(name)  # type: ignore[arg-type]


def graph_is_retained() -> bool:
    """Inside a backward pass, whether it was started with `retain_graph`."""
    return torch._C._autograd._get_current_graph_task_keep_graph()


def not_a_view(tensor: Tensor) -> Tensor:
    """A new tensor on the same memory. FSDP's hook on a view would be lost if the model changed it in place."""
    return torch.ops.aten._unsafe_view(tensor, tensor.shape)


def remove_forward_hooks(module: nn.Module, package: str) -> None:
    """Remove the forward hooks whose functions come from `package`."""
    for key, hook in list(module._forward_hooks.items()):
        if hook.__module__.startswith(package):
            del module._forward_hooks[key]


def before_other_hooks(optimizer: Any, hook: Callable[[], None]) -> None:
    """Run `hook` before each step, ahead of the hooks that are there already."""
    handle = optimizer.register_step_pre_hook(lambda *args: hook())
    optimizer._optimizer_step_pre_hooks.move_to_end(handle.id, last=False)


def set_last_lr(scheduler: Any, rates: list[float]) -> None:
    """What `get_last_lr` gives."""
    scheduler._last_lr = rates


def with_local_tensor(like: Any, local: Tensor) -> Tensor:
    """A DTensor with the shape and placement of `like`, on `local` itself, even if that is on another device."""
    return type(like)(local, like._spec, requires_grad=False)


def local_tensor(tensor: Any) -> Tensor:
    """A DTensor's shard itself, without the cost of `to_local`, which a dispatch mode cannot call either."""
    return tensor._local_tensor


def shard_bounds(tensor: Any) -> list[tuple[int, int]]:
    """Where this rank's part of a DTensor starts and stops in each dimension. A plain tensor is whole."""
    if not hasattr(tensor, "__create_chunk_list__"):
        return [(0, size) for size in tensor.shape]
    [chunk] = tensor.__create_chunk_list__()  # what a checkpoint records of it
    return [(start, start + size) for start, size in zip(chunk.offsets, chunk.sizes, strict=True)]


def plain_name(name: str) -> str:
    """A parameter's name as checkpoints have it, without the wrappers of recomputation and compilation."""
    return name.replace("_checkpoint_wrapped_module.", "").replace("_orig_mod.", "")


def vary_first_size(tensor: Tensor) -> None:
    """Tell torch.compile that the next call will have another number of rows."""
    torch._dynamo.maybe_mark_dynamic(tensor, 0)


def allow_recompiles(count: int) -> None:
    """Raise torch.compile's limit on the versions of one function."""
    torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, count)


@dataclass(frozen=True)
class _InductorPass:
    """The key of the compiler's caches holds its `uuid`, or in torch 2.11 its pickle."""

    change: Callable[[torch.fx.Graph], None]
    source_hash: bytes

    def __call__(self, graph: torch.fx.Graph) -> None:
        self.change(graph)

    def uuid(self) -> bytes:
        return self.source_hash


def set_inductor_pass(change: Callable[[torch.fx.Graph], None], source: str) -> None:
    """Have Inductor run `change`, from the file `source`, on Dynamo's graph. A pass of the user's stays."""
    from torch._inductor import config
    from torch._inductor.custom_graph_pass import CustomGraphPass, get_hash_for_files

    CustomGraphPass.register(_InductorPass)
    if config.pre_grad_custom_pass is None:
        config.pre_grad_custom_pass = _InductorPass(change, get_hash_for_files((source,)))


def is_plain_example(value: Any) -> bool:
    """Whether a graph node's example value is an ordinary tensor, and not a DTensor or another subclass."""
    return type(value) is FakeTensor


def was_changed_in_place(tensor: Tensor) -> bool:
    """Whether any in-place operation has written to it."""
    return tensor._version > 0


def is_operator(target: Any) -> bool:
    """Whether a graph node calls a registered op, such as a custom op or flex attention."""
    return isinstance(target, torch._ops.OperatorBase)


def check_items(reader: Any, check: Callable[[bytes, str], None]) -> None:
    """Have a `FileSystemReader` show each item's bytes and file name to `check`, before torch loads the item."""

    def slice_file(file: Any, place: Any) -> io.BytesIO:
        file.seek(place.offset)
        content = file.read(place.length)
        check(content, place.relative_path)
        return io.BytesIO(content)

    reader._slice_file = slice_file
