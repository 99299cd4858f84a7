"""A bad config stops before any weights exist, with one message that names the setting."""

import numpy as np
import pytest

from tests.runs import STOCK, flags
from torchtitan_tst import plugin  # noqa: F401
from torchtitan_tst.errors import UsageError
from torchtitan_tst.hosts.titan_toml.dry_run import dry_run
from torchtitan_tst.hosts.titan_toml.spec import build_model
from torchtitan_tst.stem.config import choose_layers

TP, PP = "parallelism.tensor_parallel_degree", "parallelism.pipeline_parallel_degree"


def plan(config, settings=None, gpus=1, gpu_bytes=2**36):
    rehearsal = dry_run(flags({"job.config_file": config, **(settings or {})}), gpus, gpu_bytes)
    if rehearsal.problems:
        raise UsageError("\n".join(rehearsal.problems))
    return rehearsal


@pytest.fixture
def edited(tiny_config, tmp_path):
    def edit(old, new, **how):
        assert old in tiny_config.read_text()
        (tmp_path / "run.toml").write_text(tiny_config.read_text().replace(old, new), **how)
        return tmp_path / "run.toml"

    return edit


@pytest.mark.parametrize(
    ("settings", "gpus", "message"),
    [
        ({"superposition.bag_size": 0}, 1, "superposition.bag_size = 0"),
        ({"superposition.ratio": 1.0}, 1, "superposition.ratio = 1.0.*recovery"),
        ({"superposition.ratio": 0.95}, 1, "superposition.ratio = 0.95 leaves none"),
        ({"superposition.ratio": "nan"}, 1, "superposition.ratio = nan"),
        ({"superposition.steps": 6}, 1, "superposition.steps = 6 leaves none"),
        ({"superposition.steps": 2, "superposition.ratio": 0.5}, 1, "both set"),
        ({"data.train": "no/such/folder"}, 1, "no/such/folder"),
        ({"model.hf_assets_path": "./no/such/tokenizer"}, 1, "model.hf_assets_path"),
        ({"model.vocab_size": 299}, 1, "300 tokens.*model.vocab_size"),
        ({"model.flavor": "9B"}, 1, "model.flavor.*tst-270m"),
        ({"model.name": "llama9"}, 1, "model.name"),
        ({"model.name": "llama3_ft"}, 1, "extend"),
        ({"model.n_heads": 5}, 1, "model.n_heads"),
        ({"model.num_experts": 4}, 1, "model.num_experts does not apply"),
        ({"model.attn_mask_type": "block_causal"}, 1, "ignored by sdpa"),
        ({"model.converters": "fp3"}, 1, "model.converters"),
        ({"training.steps": 0}, 1, "training.steps"),
        ({}, 3, "training.global_batch_size = 8 must be a multiple of 6"),
        ({TP: 3}, 4, r"\[parallelism\]"),
        ({TP: 2, "model.n_kv_heads": 1}, 2, "KV heads"),
        ({PP: 2, "model.name": "qwen3", "model.n_kv_heads": 2}, 2, "no pipeline for qwen3"),
        ({PP: 2, "model.tie_embeddings": "True"}, 2, "model.tie_embeddings"),
        ({PP: 2, "stem.layers": "all"}, 2, "stem.layers.*pipeline"),
        ({PP: 2, "parallelism.pipeline_parallel_layers_per_stage": 2}, 2, "layers_per_stage"),
        ({"parallelism.expert_parallel_degree": 2}, 2, "needs an MoE model"),
        ({"activation_checkpoint.selective_ac_option": "some"}, 1, "selective AC option"),
        ({"stem.layers": "4"}, 1, "stem.layers names layer 4"),
        ({"stem.layers": "half"}, 1, "stem.layers = 'half'"),
        ({"stem.layers": "1", "stem.lr_scale": -1}, 1, "stem.lr_scale"),
        ({"stem.layers": "1", "model.name": "llama4"}, 1, "dense llama3 or qwen3"),
        ({"stem.layers": "all", "model.ffn_dim": 10**7}, 1, r"tables do not fit.*GiB.*host"),
        ({"checkpoint.initial_load_path": "nowhere"}, 1, "checkpoint.initial_load_path"),
        ({"checkpoint.load_step": 5}, 1, "checkpoint.load_step"),
    ],
)
def test_bad_settings(tiny_config, settings, gpus, message):
    with pytest.raises(UsageError, match=message):
        plan(tiny_config, settings, gpus)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("bag_size = 3", "bagsize = 3", r"superposition.bagsize. Did you mean superposition.bag_size\?"),
        ("[superposition]", "[super_position]", "Did you mean superposition"),
        ("bag_size = 3", "bag_size = 3.5", "superposition.bag_size = 3.5 must be a whole number"),
        ("bag_size = 3", 'bag_size = "3"', "superposition.bag_size = '3' must be a whole number"),
        ("bag_size = 3", "", "no bag_size"),
        ("bag_size = 3", "bag_size = 3\nratio = 0.5", "both set"),
        ('"power_law"', '"linear"', 'superposition.weighting.*one of "auto"'),
        ("lr = 0.01", 'lr = "0.01"', "optimizer.lr.*without quotes"),
        ("warmup_steps = 2", 'decay_type = "slow"', "lr_scheduler.decay_type"),
        ("warmup_steps = 2", 'decay_ratio = "0.1"', "lr_scheduler.decay_ratio.*without quotes"),
        ("warmup_steps = 2", "decay_ratio = -1", "lr_scheduler.decay_ratio"),
        ("warmup_steps = 2", "total_steps = 3", "lr_scheduler.total_steps"),
        ("bag_size = 3", "bag_size = ", "not valid TOML.*line"),
    ],
)
def test_bad_files(edited, old, new, message):
    with pytest.raises(UsageError, match=message):
        plan(edited(old, new))


def test_a_file_saved_on_windows(edited):
    assert plan(edited("\n", "\r\n", encoding="utf-8-sig")).run.schedule.switch_step == 3


def test_a_flag_replaces_the_files_choice_of_ratio_or_steps(tiny_config, edited):
    assert plan(tiny_config, {"superposition.ratio": 0.7}).run.schedule.switch_step == 4
    with_ratio = edited("bag_size = 3\nsteps = 3", "bag_size = 3\nratio = 0.7")
    assert plan(with_ratio, {"superposition.steps": 1}).run.schedule.switch_step == 1


def test_layer_choices(edited):
    assert choose_layers("1/3", 16) == [1, 4, 7, 10, 13]
    assert choose_layers("1/2", 6) == [1, 3, 5]
    assert choose_layers("all", 4) == [1, 2, 3]
    assert choose_layers("4", 8) == [4]
    assert choose_layers("[7, 1]", 8) == choose_layers("1,7", 8) == [1, 7]
    assert plan(edited("[debug]", "[stem]\nlayers = [0, 2]\n[debug]")).run.start.stem["layers"] == [0, 2]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"superposition.bag_size": 0}, "superposition.bag_size"),
        ({"model.name": "llama3_ft"}, "would ignore the plugin's settings"),
        ({"model.attn_type": "flex"}, "on a CPU"),
        ({"stem.layers": "all", "model.ffn_dim": 10**9}, "tables do not fit"),
    ],
)
def test_torchtitans_entry_point_prints_one_message(train, settings, message):
    assert message in train.error(settings, nproc=2, entry=STOCK)


def test_a_token_id_past_the_vocabulary_stops_the_run(train, tmp_path):
    np.save(tmp_path / "tokens.npy", np.full(5000, 400, np.uint16))
    assert "400" in train.error({"data.train": tmp_path / "tokens.npy"})


@pytest.mark.parametrize("dim", [32, 4096])
def test_a_papers_flavor_keeps_its_feed_forward_at_another_width(tiny_config, dim):
    run = plan(tiny_config, {"model.flavor": "stem-1b", "model.dim": dim, "model.n_kv_heads": 4}).run
    assert build_model(run).layers["0"].feed_forward.w1.weight.shape == (8192, dim)
