"""Carry a value that is made from the token ids, such as a table's rows, to the module that needs it.

TorchTitan's blocks never see the ids. So the model makes the value, a hook adds it to the block's call as the
argument `by_token`, and `pass_on` takes it from there to the feed-forward or the router. It is an argument all the
way, and never a module's state, so a recomputed or compiled block sees the value of its own forward pass.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import Tensor, nn

from torchtitan_tst.torch_internals import mix_in


@dataclass
class ByToken:
    """Makes the value for each of `layers`, and adds it to the call of that layer's block."""

    make: Callable[[Tensor, int | None], Mapping[int, Callable[[], Any]]]
    layers: list[int]
    pending: dict[int, Any] = field(default_factory=dict)

    def start(self, ids: Tensor, microbatch: int | None) -> None:
        """Prepare the arguments of one forward pass."""
        self.pending = dict(self.make(ids if ids.ndim == 3 else ids[..., None], microbatch))

    def hook_into(self, blocks: nn.ModuleDict) -> None:
        """Call it last, so that the hooks lie outside recomputation and compilation."""
        for layer in self.layers:
            blocks[str(layer)].register_forward_pre_hook(partial(self._add_argument, layer), with_kwargs=True)

    def _add_argument(self, layer: int, block: nn.Module, args: Any, kwargs: Any) -> tuple[Any, Any]:
        return args, {**kwargs, "by_token": self.pending.pop(layer)()}


def pass_on(module: nn.Module, child: str) -> None:
    """Have `module` take the keyword argument `by_token`, and add it wherever its `forward` calls `child`."""
    mixed: Any = mix_in(module, _PassesOn)
    mixed.by_token_child, mixed.attribute_names = child, tuple(vars(module))


class _PassesOn(nn.Module):
    """A mixin. It runs the module's own `forward` on a shallow copy, in which one child has its argument bound.

    Swapping the child in the module itself would be a side effect, which torch.compile refuses under recomputation.
    """

    by_token_child: str
    attribute_names: tuple[str, ...]

    def forward(self, *args: Any, by_token: Any, **kwargs: Any) -> Any:
        # By hand, since torch.compile cannot trace copy.copy, nor `__dict__` in torch 2.11.
        shallow = object.__new__(type(self))
        for name in self.attribute_names:
            object.__setattr__(shallow, name, getattr(self, name))
        object.__setattr__(shallow, self.by_token_child, _Bound(getattr(self, self.by_token_child), by_token))
        return super(_PassesOn, shallow).forward(*args, **kwargs)


class _Bound:
    """Like `partial(module, by_token=...)`, but with the module's attributes too: the MoE reads `router.top_k`."""

    def __init__(self, module: nn.Module, by_token: Any) -> None:
        self.module, self.by_token = module, by_token

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, by_token=self.by_token, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.module, name)
