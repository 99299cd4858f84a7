"""The papers' recipes as their authors give them, on TorchTitan's own model, trainer and optimizer."""

import operator
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torchtitan.models import llama3
from torchtitan.protocols.train_spec import register_train_spec

from benchmarks.head import bag_loop
from torchtitan_tst import fold
from torchtitan_tst.hosts.titan_toml.data.sequences import open_sequences
from torchtitan_tst.hosts.titan_toml.run import Run


class MeanEmbedding(nn.Embedding):
    def forward(self, bags: Tensor) -> Tensor:
        return super().forward(bags).float().mean(2).to(self.weight.dtype)


class DenseTable(nn.Embedding):
    """Stands in for `w3`, with dense gradients, and reads the ids that the model last saw."""

    seen: list[Tensor]

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(self.seen[0][..., 0]).to(x.dtype)


class Loader:
    """Our rows, so that the rival's losses can be compared and its data costs it nothing."""

    def __init__(self, run: Run) -> None:
        self.bag_size = run.schedule.bag_size
        self.rows = open_sequences(run, operator.call, dp_rank=0, dp_world_size=1)

    def __iter__(self) -> Iterator[tuple[dict[str, Tensor], Tensor]]:
        for rows in self.rows:
            bags, targets = fold(rows, self.bag_size)
            yield {"input": bags}, targets


def summed_loss(logits: Tensor, targets: Tensor) -> Tensor:
    return bag_loop(logits.flatten(0, 1), targets.flatten(0, 1)) * targets.numel()


def register(run: Run) -> str:
    def model(args: Any) -> nn.Module:
        built, seen = llama3.Transformer(args), [torch.empty(0)]
        built.tok_embeddings.__class__ = MeanEmbedding
        built.register_forward_pre_hook(lambda module, inputs: seen.__setitem__(0, inputs[0]))
        for layer in run.start.stem["layers"] if run.start.stem else []:
            ffn = built.layers[str(layer)].feed_forward
            ffn.w3 = DenseTable(args.vocab_size, ffn.w2.in_features)
            ffn.w3.seen = seen
        return built

    spec = replace(
        llama3.get_train_spec(),
        model_cls=model,
        model_args={run.config.model.flavor: run.model_args},
        build_dataloader_fn=lambda **unused: Loader(run),
        build_loss_fn=lambda config, **unused: (
            torch.compile(summed_loss) if config.compile.enable else summed_loss
        ),
    )
    register_train_spec("papers_recipe", spec)
    return "papers_recipe"
