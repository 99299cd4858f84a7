"""One test for each known fault of the STEM authors' code (Infini-AI-Lab/STEM, at dcc9b73)."""

import pytest
import torch

from tests.titan.test_config import plan

STEM = {"stem.layers": "1", "model.ffn_dim": 46, "training.max_norm": 1e-4}
HSDP = {**STEM, "parallelism.data_parallel_replicate_degree": 2}
MOMENT = "optimizer.stem_tables.1.exp_avg"


@pytest.fixture
def one_rank(train):
    return train.once(STEM)


@pytest.fixture
def split(train):
    return train.once(HSDP, nproc=4)


def distance(a, b):
    return (a - b).norm() / b.norm()


def test_gradients_are_summed_across_replicas(one_rank, split):
    assert split.column("table_grad_norm") == pytest.approx(one_rank.column("table_grad_norm"), rel=1e-4)


def test_adams_state_is_saved(split):
    assert all(split.state(6)[name].abs().sum(0).all() for name in (MOMENT, f"{MOMENT}_sq"))


def test_shards_merge_in_order(one_rank, split):
    assert distance(split.state(6)["stem_tables.1"], one_rank.state(6)["stem_tables.1"]) < 1e-4


def test_clipping_does_not_depend_on_the_shard_count(one_rank, split):
    assert min(one_rank.column("table_grad_norm")) > STEM["training.max_norm"]
    assert distance(split.state(6)[MOMENT], one_rank.state(6)[MOMENT]) < 1e-3


def test_loading_initial_weights_keeps_the_tables(train):
    seed = train({**STEM, "checkpoint.create_seed_checkpoint": True, "debug.seed": 7})
    loaded = train({**STEM, "checkpoint.initial_load_path": seed.checkpoint(0), "optimizer.lr": 0})
    assert torch.equal(loaded.state(6)["stem_tables.1"], seed.state(0)["stem_tables.1"])


def test_tied_weights_train(train):
    run = train({**STEM, "model.tie_embeddings": "True", "training.max_norm": 1}, nproc=2)
    assert torch.equal(run.state(6)["output.weight"], run.state(6)["tok_embeddings.weight"])
    assert run.column("val_loss")[-1] < run.column("val_loss")[0]


def test_tables_are_not_counted_as_matrix_products(tiny_config):
    dense, stem = (plan(tiny_config, {**STEM, "stem.layers": layers}).sizes for layers in ("", "1"))
    assert stem.flops_per_position == dense.flops_per_position - 6 * 32 * 46
