"""The two ends of a language model, changed to take bags in and to leave the logits to the fused loss."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Partial, Shard

from torchtitan_tst.superposition.bags import bag_embedding, shard_of_bag_embedding
from torchtitan_tst.torch_internals import not_a_view


class BagEmbedding(nn.Embedding):
    """An embedding that also takes a bag of tokens for each position, and returns the mean of their rows."""

    def forward(self, ids: Tensor) -> Tensor:
        """`ids: (batch, positions)` or `(batch, positions, bag)`."""
        if ids.ndim == 2:
            return super().forward(ids)
        if not isinstance(self.weight, DTensor):
            return not_a_view(bag_embedding(ids, self.weight))
        assert isinstance(ids, DTensor)
        mesh = self.weight.device_mesh
        first_id = mesh.get_local_rank() * -(-self.num_embeddings // mesh.size())
        part = shard_of_bag_embedding(ids.to_local(), self.weight.to_local(), first_id)
        return (
            DTensor.from_local(part, mesh, [Partial()]).redistribute(mesh, [Shard(1)]).to(self.weight.dtype)
        )


class Head(nn.Linear):
    """Returns the two factors of the logits, `hidden` and `weight`, for `BagLoss` to multiply in chunks."""

    tied_to: tuple[nn.Embedding, ...] = ()  # in a tuple, so that it does not become a submodule

    def tie(self, embedding: nn.Embedding) -> None:
        """Use the embedding's weight. FSDP cannot hold one parameter in two groups, so keep none here."""
        self.tied_to = (embedding,)
        self.register_parameter("weight", None)
        self.__dict__["weight"] = torch.empty(
            embedding.weight.shape, device="meta"
        )  # converters read its shape

    def forward(self, hidden: Tensor) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        """Return `hidden` and the weight without multiplying them. Under tensor parallelism both are local tensors."""
        weight = self.tied_to[0].weight if self.tied_to else self.weight
        if isinstance(weight, DTensor):
            assert isinstance(hidden, DTensor)
            hidden, weight = not_a_view(hidden.to_local(grad_placements=[Partial()])), weight.to_local()
        # FSDP hooks every output. On the parameter itself, those hooks would pile up from step to step.
        return hidden, not_a_view(weight)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self.tied_to:  # stock TorchTitan looks for a tied weight under both names
            destination[f"{prefix}weight"] = self.tied_to[0].weight.detach()
