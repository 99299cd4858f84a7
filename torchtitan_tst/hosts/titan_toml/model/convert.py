"""Convert a TorchTitan model in place, so that it trains on bags through the fused head."""

import copy
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from torchtitan_tst.errors import UsageError
from torchtitan_tst.hosts.titan_toml.fixes import cpu
from torchtitan_tst.hosts.titan_toml.model.by_token import ByToken
from torchtitan_tst.superposition.modules import BagEmbedding, Head
from torchtitan_tst.torch_internals import allow_recompiles, become, mix_in, not_a_view, remove_forward_hooks


class BagModel(nn.Module):
    """A mixin for a model with `tok_embeddings`, `layers` and `output`. A pipeline stage lacks some."""

    tok_embeddings: Any
    layers: Any
    output: Any
    separator: int | None = None
    by_token: ByToken | None = None
    table_inputs: Callable[[Tensor], dict[str, Tensor]] | None = None  # `Run.table_inputs`, with STEM

    def forward(
        self,
        tokens: Tensor,
        *args: Any,
        bags: Tensor | None = None,
        table_ids: Tensor | None = None,
        microbatch: int | None = None,
        **kwargs: Any,
    ) -> Any:
        """`tokens: (batch, positions)` stand in for `bags: (batch, positions, bag)`, if there are any.

        `table_ids` are the rows that each position reads of STEM's tables, if those are not just its tokens'.
        `microbatch` is the number of this one in its step. Validation and pipelines give none.
        """
        if table_ids is None and self.table_inputs:  # a user's own code is calling, with whole sequences
            table_ids = self.table_inputs(tokens if bags is None else bags).get("table_ids")
        if table_ids is not None:
            table_ids = local_bags(table_ids, tokens, kwargs.get("positions"))
        if bags is not None and self.tok_embeddings is not None:
            tokens = local_bags(bags, tokens, kwargs.get("positions"))
        if self.by_token:
            self.by_token.start(tokens if table_ids is None else table_ids, microbatch)
        return super().forward(tokens, *args, **kwargs)

    def init_weights(self, buffer_device: torch.device | None = None) -> None:
        """Zero every parameter, then run the model's own initialization. A tied head stays tied."""
        tied = self.output is not None and self.output.tied_to
        if tied:
            self.output.weight = self.tok_embeddings.weight
        for parameter in self.parameters():
            parameter.zero_()  # gpt_oss leaves its routers' biases as they were allocated
        with cpu.distinct_shards():
            super().init_weights(buffer_device=buffer_device)  # type: ignore[misc]
        if tied:
            self.output.tie(self.tok_embeddings)

    def get_attention_masks(self, input_batch: Tensor, tokenizer: Any, extra_inputs: Any = None) -> Any:
        """The model's own attention masks, with documents split at `separator` in place of the tokenizer's EOS."""
        tokenizer = copy.copy(tokenizer)
        tokenizer.eos_id = self.separator
        return super().get_attention_masks(input_batch, tokenizer, extra_inputs)  # type: ignore[misc]


def local_bags(bags: Tensor, tokens: Tensor, positions: Tensor | None) -> Tensor:
    """Context parallelism gives a rank some positions of `tokens`, and leaves extra inputs whole."""
    if positions is None or bags.shape[1] == tokens.shape[1]:
        return bags
    return bags.take_along_dim(positions.long()[..., None], dim=1)


def convert(model: Any, *, tied: bool) -> Any:
    """Give the model a bag embedding and a head for the fused loss, tied if `tied` or if they share a weight."""
    embedding, output = getattr(model, "tok_embeddings", None), getattr(model, "output", None)
    if type(embedding) is not nn.Embedding or type(output) is not nn.Linear or output.bias is not None:
        raise UsageError(
            f"{type(model).__name__} cannot be extended: it needs an nn.Embedding named tok_embeddings, and an "
            "nn.Linear without bias named output, as TorchTitan's language models have."
        )
    become(embedding, BagEmbedding)
    become(output, Head)
    if tied or output.weight is embedding.weight:
        model.output.tie(embedding)
    return mix_in(model, BagModel)


@contextmanager
def missing_projections_allowed() -> Iterator[None]:
    """TorchTitan's tensor-parallel plan names the projection that a table has replaced."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Parallelize plan key '.*w[13]' could not be resolved")
        yield


def adapt_to_layout(model: Any) -> None:
    """Undo what TorchTitan's parallelism assumes of a head that returns logits, and add the hooks that come last."""
    if model.tok_embeddings is not None:
        # Under tensor parallelism the embedding returns a collective that is still in flight. From torch 2.13, a
        # compiled block's backward pass fails on such an input. A new tensor on its memory waits for it.
        model.tok_embeddings.register_forward_hook(lambda module, ids, output: not_a_view(output))
    if (head := model.output) is not None:
        # The loss reads the weight after the forward pass has ended.
        for owner in (head, *head.tied_to):
            if isinstance(owner, FSDPModule):
                owner.set_reshard_after_forward(False)
        remove_forward_hooks(head, "torch.distributed.tensor")  # they redistribute the logits
    if model.by_token:
        model.by_token.hook_into(model.layers)
        # Two kinds of block, with and without recomputation, in two phases and in validation.
        allow_recompiles(32)


def reshard(model: nn.Module) -> None:
    """After a forward pass with no backward pass, some of FSDP's parameters are still gathered."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()
