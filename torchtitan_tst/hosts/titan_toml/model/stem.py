"""Give a TorchTitan model STEM layers. The tables stay outside FSDP, as neither parameters nor buffers."""

import os
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torchtitan.models.utils import trunc_normal_
from torchtitan.tools import utils

from torchtitan_tst.collectives import group_like
from torchtitan_tst.hosts.titan_toml.checks import is_ddp
from torchtitan_tst.hosts.titan_toml.model.by_token import ByToken, pass_on
from torchtitan_tst.hosts.titan_toml.run import Run
from torchtitan_tst.runs.launch import cores_per_rank
from torchtitan_tst.stem.exchange import Layout
from torchtitan_tst.stem.feed_forward import Lookup, StemFeedForward
from torchtitan_tst.stem.store import Store
from torchtitan_tst.stem.tables import Tables
from torchtitan_tst.torch_internals import with_local_tensor

EXCHANGE_LEAD = 2  # blocks


class FeedForward(StemFeedForward):
    """The STEM feed-forward, as TorchTitan's blocks call it."""

    def forward(self, x: Tensor, *, by_token: Lookup) -> Tensor:  # type: ignore[override]
        """`by_token` holds the table's rows for the positions of `x`."""
        return super().forward(x, lookup=by_token)

    def init_weights(self, init_std: float) -> None:
        """Initialize the projections that the table has not replaced, as TorchTitan's dense feed-forward does."""
        for linear, std in ((self.w1, 0.02), (self.w2, init_std), (self.w3, init_std)):
            if linear is not None:
                trunc_normal_(linear.weight, std=std)


class _RowsByToken(ByToken):
    """Starts each table's exchange shortly before its block, so that no one collective queues behind them all."""

    def hook_into(self, blocks: nn.ModuleDict) -> None:
        for layer in self.layers:
            early = blocks[str(max(layer - EXCHANGE_LEAD, 0))]
            early.register_forward_pre_hook(lambda *args, layer=layer: self.pending[layer].start())
        super().hook_into(blocks)


def plan_step(tables: Tables, microbatches: list[Tensor]) -> None:
    """Announce a step's ids, and have it planned in the background."""
    for ids in microbatches:
        tables.expect(ids)
    tables.plan()


def convert(model: Any, run: Run) -> None:
    """Give the run's STEM layers their feed-forward, and the model its tables, which are not yet allocated."""
    assert run.start.stem is not None
    for layer in run.start.stem["layers"]:
        block = model.layers[str(layer)]
        dense = block.feed_forward
        block.feed_forward = FeedForward(dense.w1, dense.w2, dense.w3, run.start.stem["mode"])
        pass_on(block, "feed_forward")
    model.stem_tables = TableModule(run.start.stem["layers"], run.table_rows, dense.w2.in_features)
    model.by_token = _RowsByToken(model.stem_tables, run.start.stem["layers"])
    model.table_inputs = run.table_inputs


class TableModule(nn.Module):
    """Puts the tables in the model's state dict, as `stem_tables.<layer>`, split by columns."""

    tables: Tables
    mesh: DeviceMesh | None
    columns: range  # this rank's

    def __init__(self, layers: list[int], rows: int, width: int) -> None:
        super().__init__()
        self.layer_ids, self.rows, self.width = layers, rows, width
        for layer in layers:
            setattr(self, str(layer), torch.empty(rows, width, device="meta"))
        self.await_dense_weights = False  # then the tables are left out of the state dict until those load
        self.after_load: Callable[[], None] | None = None

    def allocate(self, run: Run, device: torch.device) -> Tables:
        """Allocate this rank's columns of the tables and their moments. Initialize them unless they will be loaded."""
        config, dims, section = run.config, run.dims, run.config.stem
        self.mesh, layout = None, Layout()
        if dims.world_size > 1:
            # Tensor parallelism splits first, so that its ranks' columns match their feed-forward's.
            ranks = torch.arange(dims.world_size).view(dims.dp_replicate, -1, dims.tp).transpose(1, 2)
            self.mesh = DeviceMesh(utils.device_type, ranks, mesh_dim_names=("replicas", "tensor", "shards"))
            groups = {name: self.mesh.get_group(name) for name in ("replicas", "tensor", "shards")}
            # Ranks compile and load at their own pace, so these groups keep the longer of TorchTitan's limits.
            timeout = timedelta(
                seconds=max(config.comm.init_timeout_seconds, config.comm.train_timeout_seconds)
            )
            # The mesh may hand out the group that FSDP uses, and the two would then wait for each other.
            own = {name: group_like(group, timeout) for name, group in groups.items() if group.size() > 1}
            layout = Layout(**own, timeout=timeout)
        self.columns, host = layout.columns(self.width), section.placement == "host"
        if host and torch.get_num_threads() == 1:  # torchrun's default, on which the update takes seconds
            torch.set_num_threads(cores_per_rank(int(os.environ.get("LOCAL_WORLD_SIZE", 1))))
        betas = (config.optimizer.beta1, config.optimizer.beta2)
        home = torch.device("cpu") if host else device
        store = Store.zeros(
            self.layer_ids, self.rows, len(self.columns), home, betas, config.optimizer.eps, section.optimizer
        )
        if run.origin is None or self.await_dense_weights:
            store.draw(
                self.width,
                self.columns,
                section.start_scale,
                torch.initial_seed(),
                device,
                section.bigram_rows,
            )
        self.tables = Tables(
            store, self.width, layout, device, run.compute_dtype, host=host, bigrams=section.bigram_rows > 0
        )
        if is_ddp(dims):  # the loss is scaled up for DDP's average, which the tables take no part in
            self.tables.grad_scale = 1 / dims.dp_replicate
        for layer, table in store.tables.items():
            setattr(self, str(layer), self.whole(table.weight))
        return self.tables

    def whole(self, columns: Tensor) -> Tensor:
        """A view of this rank's columns as part of the whole table, which is how checkpoints store it."""
        if self.mesh is None:
            return columns
        # from_local would copy a host table to the mesh's device.
        shape = torch.Size((self.rows, self.width))
        placements = [Replicate(), Shard(1), Shard(1)]
        like = DTensor.from_local(
            columns.to("meta"), self.mesh, placements, shape=shape, stride=(self.width, 1)
        )
        return with_local_tensor(like, columns)

    def forward(self, ids: Tensor, microbatch: int | None) -> Any:
        """Fetch the rows that a microbatch's token ids read from each layer's table."""
        return self.tables.fetch(ids, microbatch)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        if hasattr(self, "tables"):  # a model that is only being planned has none
            self.tables.store.apply_updates()
        if not self.await_dense_weights:
            destination.update({f"{prefix}{layer}": getattr(self, str(layer)) for layer in self.layer_ids})

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        self.await_dense_weights = False
        for layer in self.layer_ids:
            table = getattr(self, str(layer))
            if (loaded := state_dict.get(f"{prefix}{layer}", table)) is not table:
                table.copy_(loaded)
        after_load, self.after_load = self.after_load, None
        if after_load:
            after_load()
