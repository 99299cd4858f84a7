"""Make TorchTitan's Hugging Face adapters read what transformers reads, with tied weights and on any ranks."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.metadata import TensorProperties
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.futures import Future
from torchtitan.models.llama3.model.state_dict_adapter import Llama3StateDictAdapter
from torchtitan.protocols import BaseStateDictAdapter

from torchtitan_tst.hosts.titan_toml.model.architecture import is_tied
from torchtitan_tst.hosts.titan_toml.run import Run
from torchtitan_tst.runs.families import family_of_args
from torchtitan_tst.runs.hf_weights import stored_weights, under_usual_names, weight_files
from torchtitan_tst.torch_internals import mix_in


class _Reader(dcp.FileSystemReader):
    """Gives each rank its part of the weights in the files that transformers would read."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        # A train spec's own adapter may ask for a weight by the name under which it is stored.
        stored = stored_weights(folder)
        self.weights = stored | under_usual_names(stored, folder)

    def read_metadata(self, *args: Any, **kwargs: Any) -> dcp.Metadata:
        entries: dict[str, Any] = {}
        for name, weight in self.weights.items():
            whole = dcp.ChunkStorageMetadata(torch.Size([0] * weight.ndim), weight.shape)
            entries[name] = dcp.TensorStorageMetadata(TensorProperties(weight.dtype), weight.shape, [whole])
        return dcp.Metadata(entries, storage_data={})

    def read_data(self, plan: dcp.LoadPlan, planner: dcp.LoadPlanner) -> Future[None]:
        for item in plan.items:
            part = tuple(
                slice(at, at + size) for at, size in zip(item.storage_offsets, item.lengths, strict=True)
            )
            target = planner.resolve_tensor(item).detach()
            planner.commit_tensor(item, target.copy_(self.weights[item.storage_index.fqn][part]))
        done: Future[None] = Future()
        done.set_result(None)
        return done


class _SameFiles(BaseStateDictAdapter):
    """A mixin. torch's reader takes every safetensors file in a folder, in any order, whatever the index says."""

    def get_hf_storage_reader(self, path: str, from_quantized: bool = False) -> Any:
        reader = super().get_hf_storage_reader(path, from_quantized)
        # Any other reader is the adapter's own choice, such as one that dequantizes.
        if type(reader) is not dcp.HuggingFaceStorageReader or not weight_files(Path(path)):
            return reader
        return _Reader(Path(path))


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
    """Mix into a state dict adapter the fixes that its model needs."""
    mix_in(adapter, _SameFiles)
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
    family = family_of_args(args)
    is_kept = family and family.adapter_keeps_expert_bias
    return "load-balancing biases" if is_balanced and not is_kept else None
