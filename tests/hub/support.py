"""Tiny runs of every kind, and TorchTitan's own model as the reference for their exports."""

import gzip
import json
from functools import cache
from pathlib import Path
from unittest.mock import patch

import torch
from torch import nn
from torch.nn.functional import silu

from torchtitan_tst.hub.export import export

HISTC = torch.histc  # The router counts integers with it, which torch does only on a GPU.
FIXTURES = Path(__file__).with_name("fixtures")
STEPS, VOCAB, BOS, EOS = 8, 333, 0, 1
BASE = {"training.steps": STEPS, "optimizer.lr": 0.01, "validation.freq": STEPS, "model.context_length": 128}
QWEN3 = {"model.name": "qwen3", "model.n_kv_heads": 2, "model.head_dim": 16, "model.ffn_dim": 48}
MOE = {
    **QWEN3,
    "model.flavor": "debugmodel_moe",
    "model.num_experts": 4,
    "model.top_k": 2,
    "model.expert_dim": 16,
}
KINDS = {
    "dense": {},  # with Llama 3.1's RoPE scaling
    "gqa-tied": {"model.n_kv_heads": 2, "model.tie_embeddings": "True", "model.rope_scaling_factor": 1},
    "qwen3": {**QWEN3, "model.tie_embeddings": "True"},
    "moe": {**MOE, "model.load_balance_coeff": 0},
    "balanced-moe": {**MOE, "model.load_balance_coeff": 0.05},
    "stem-up": {"stem.layers": "1/2", "model.ffn_dim": 48},
    "stem-gate": {"stem.layers": "0,2", "stem.mode": "gate", "model.tie_embeddings": "True"},
    "stem-add": {**QWEN3, "stem.layers": "all", "stem.mode": "add"},
    "stem-bigram": {"stem.layers": "1/2", "stem.bigram_rows": 97, "stem.optimizer": "rowwise"},
}
WEIGHTS_ONLY = {"checkpoint.last_save_model_only": True}
IDS = torch.randint(300, (3, 16), generator=torch.Generator().manual_seed(0))


def run_of(train, kind, more=None, **how):
    return train.once({**BASE, **KINDS[kind], **(more or {})}, **how)


@cache
def export_of(train, kind):
    out = train.new_folder()
    export(run_of(train, kind).folder, out, shard_bytes=50_000)
    return out


def bigram_rows(ids, count):
    """The documented hash, in Python's own integers."""

    def row(previous, token):
        previous = EOS if token in (BOS, EOS) else previous
        return VOCAB + (1_327_217_885 * previous + 889_516_852 * token) % (2**31 - 1) % count

    return torch.tensor([list(map(row, [EOS, *text], text)) for text in ids.tolist()])


class PaperFeedForward(nn.Module):
    def __init__(self, dense, table, mode, ids):
        super().__init__()
        self.dense, self.rows, self.mode = dense, table[ids], mode
        if len(table) > VOCAB:
            self.rows += table[bigram_rows(ids, len(table) - VOCAB)]

    def forward(self, x):
        gate, up = self.dense.w1(x), self.dense.w3(x)
        inner = {
            "up": silu(gate) * self.rows,
            "gate": silu(self.rows) * up,
            "add": silu(gate) * (up + self.rows),
        }
        return self.dense.w2(inner[self.mode])


@cache
def training_model(train, kind):
    """From ids to logits: stock TorchTitan, with the weights and tables that the trainer itself settled."""
    from torchtitan_tst import plugin  # noqa: F401
    from torchtitan_tst.hosts.titan_toml.config import load_config
    from torchtitan_tst.hosts.titan_toml.model.flavors import model_args_for
    from torchtitan_tst.hosts.titan_toml.registry import extended_spec

    run = run_of(train, kind, WEIGHTS_ONLY if "stem" in kind else None)
    config = load_config(train.args(run.folder, {**BASE, **KINDS[kind], "training.seq_len": 32}))
    stock, state = extended_spec(config).builder.stock, run.state(STEPS)
    model = stock.model_cls(model_args_for(config, stock.model_args)).eval()
    missing = model.load_state_dict(state, strict=False).missing_keys
    tables = {key.split(".")[1]: value for key, value in state.items() if key.startswith("stem_tables.")}
    assert len(missing) == (0 if config.stem.mode == "add" else len(tables))
    dense = {layer: model.layers[layer].feed_forward for layer in tables}

    @torch.no_grad()
    def logits(ids):
        for layer, table in tables.items():
            model.layers[layer].feed_forward = PaperFeedForward(dense[layer], table, config.stem.mode, ids)
        with patch("torch.histc", lambda values, **bins: HISTC(values.double(), **bins).long()):
            return model(ids)

    return logits


@torch.no_grad()
def logits_of(model, ids=IDS):
    return model(ids.to(model.device)).logits.cpu()


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


def write_split(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(gzip.compress("".join(json.dumps(row) + "\n" for row in rows).encode()))
