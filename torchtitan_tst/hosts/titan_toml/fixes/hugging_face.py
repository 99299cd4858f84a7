"""Make TorchTitan's Hugging Face adapters work for tied weights, and for any number of ranks."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor, distribute_tensor
from torchtitan.models.llama3.model.state_dict_adapter import Llama3StateDictAdapter
from torchtitan.protocols import BaseStateDictAdapter

from torchtitan_tst.hosts.titan_toml.model.architecture import is_tied
from torchtitan_tst.hosts.titan_toml.run import Run
from torchtitan_tst.torch_internals import mix_in


class _Tied(BaseStateDictAdapter):
    """A mixin. Hugging Face stores a tied weight once."""

    def to_hf(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        return super().to_hf({key: value for key, value in state_dict.items() if key != "output.weight"})


class _WholeHeads(Llama3StateDictAdapter):
    """A mixin. RoPE's permutation works within a head, and a rank's shard may end in the middle of one."""

    def _permute(self, weight: Tensor, *shape: int) -> Tensor:
        return _on_whole(super()._permute, weight, *shape)

    def _reverse_permute(self, weight: Tensor, *shape: int) -> Tensor:
        return _on_whole(super()._reverse_permute, weight, *shape)


def _on_whole(change: Callable[..., Tensor], weight: Tensor, *args: int) -> Tensor:
    if not isinstance(weight, DTensor):
        return change(weight, *args)
    changed = change(weight.full_tensor(), *args)
    return distribute_tensor(changed, weight.device_mesh, weight.placements, src_data_rank=None)


def adapt(adapter: BaseStateDictAdapter, model_args: Any) -> BaseStateDictAdapter:
    """Mix into a state dict adapter the fixes that its model needs: whole heads for Llama, and tied weights."""
    if isinstance(adapter, Llama3StateDictAdapter):
        mix_in(adapter, _WholeHeads)
    return mix_in(adapter, _Tied) if is_tied(model_args) else adapter


def lost_in_stock(run: Run) -> str | None:
    """The part of this run's model that TorchTitan's adapters would leave out without an error, if there is one.

    Tables in the other modes take the place of a weight, whose absence is an error already.
    """
    if run.start.stem and run.start.stem["mode"] == "add":
        return "STEM tables"
    args = run.model_args
    is_balanced = getattr(args, "moe_enabled", True) and getattr(
        getattr(args, "moe_args", None), "load_balance_coeff", None
    )
    return "load-balancing biases" if is_balanced and run.config.model.name != "deepseek_v3" else None
