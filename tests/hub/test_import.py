"""Runs that start from a Hugging Face model."""

import json
import shutil

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tests.hub.support import assert_close, logits_of
from torchtitan_tst.errors import UsageError
from torchtitan_tst.hosts.titan_toml.config import load_config
from torchtitan_tst.hosts.titan_toml.model.flavors import model_args_for
from torchtitan_tst.hub.export import export
from torchtitan_tst.hub.load import load

SMOL = "HuggingFaceTB/SmolLM2-135M"
STILL = {"optimizer.lr": 0, "training.steps": 1}
SHAPE = {
    "hidden_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 3,  # which two ranks do not divide
    "num_key_value_heads": 1,
    "intermediate_size": 40,
    "vocab_size": 304,
    "rms_norm_eps": 1e-3,
    "initializer_range": 0.3,
    "max_position_embeddings": 512,
    "rope_theta": 50.0,
}
SCALED = {
    "rope_type": "llama3",
    "factor": 4.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 2.0,
    "original_max_position_embeddings": 16,
}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8, "norm_topk_prob": True}
NO_BALANCING = {"model.name": "qwen3", "model.load_balance_coeff": 0}


@pytest.fixture
def save(assets, tmp_path):
    def save(kind="llama", **more):
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **SHAPE | more)).eval()
        model.save_pretrained(shutil.copytree(assets / "tokenizer", tmp_path / "hf"), max_shard_size="40KB")
        return model

    return save


@pytest.fixture
def start(train, assets, tmp_path):
    (config := tmp_path / "run.toml").write_text(f"""
        model.from_hf = "{tmp_path}/hf"
        training = {{seq_len = 16, local_batch_size = 2, mixed_precision_param = "float32"}}
        lr_scheduler = {{warmup_steps = 1, decay_ratio = 0}}
        metrics.log_freq = 1
        data.train = ["{assets}/train-text"]
    """)
    return {"config": config}


@pytest.mark.parametrize(
    ("kind", "shape", "settings", "nproc"),
    [
        ("llama", {"tie_word_embeddings": True}, {}, 2),
        ("llama", {"rope_scaling": SCALED}, {"stem.layers": "all", "stem.mode": "add"}, 2),
        ("qwen3", {"head_dim": 16, "tie_word_embeddings": True}, {"model.name": "qwen3"}, 1),
        ("qwen3", {"head_dim": 16}, {"model.name": "qwen3", "stem.layers": "1", "stem.mode": "add"}, 1),
        ("qwen3_moe", {"head_dim": 16, **EXPERTS}, NO_BALANCING, 2),
        pytest.param(
            "llama",
            {"num_attention_heads": 6, "num_key_value_heads": 2},
            {"parallelism.tensor_parallel_degree": 2},
            4,
            marks=pytest.mark.slow,
        ),
    ],
)
def test_a_model_trains_as_itself_and_comes_back_unchanged(
    train, save, start, assets, tmp_path, kind, shape, settings, nproc
):
    original = save(kind, **shape)
    run = train({**STILL, **settings, "data.validation": assets / "held-out"}, nproc=nproc, **start)
    (stage,) = export(run.folder, tmp_path / "out", held_out=[str(assets / "held-out")]).stages
    model = load(tmp_path / "out").model
    assert_close(logits_of(model), logits_of(original))
    assert run.column("val_loss") == [pytest.approx(stage.loss, abs=1e-4)]
    assert model.config.max_position_embeddings == 512


def test_a_restart_resumes_from_its_own_checkpoint(train, save, start):
    save(tie_word_embeddings=True)
    settings = {"optimizer.lr": 0.01, "stem.layers": "1", "stem.mode": "add"}
    whole, half = (train({**settings, "training.steps": steps}, **start) for steps in (4, 2))
    resumed = train({**settings, "training.steps": 4}, folder=half.folder, **start)
    assert resumed.column("loss") == whole.column("loss") and len(whole.column("loss")) == 4


@pytest.mark.parametrize(
    ("kind", "shape", "settings", "message"),
    [
        ("llama", {}, {"model.n_heads": 6, "model.n_kv_heads": 2}, "num_attention_heads = 3, but"),
        ("llama", {}, {"model.tie_embeddings": "True"}, "tie_word_embeddings = False, but"),
        ("llama", {}, {"model.flavor": "8B"}, "Remove model.flavor"),
        ("llama", {"attention_bias": True}, {}, "attention_bias = True"),
        ("llama", {"rope_scaling": {"rope_type": "linear", "factor": 2.0}}, {}, "rope_type = 'linear'"),
        ("qwen3", {}, {}, 'Set model.name = "qwen3"'),
        ("mistral", {}, {}, "is mistral, not one of"),
    ],
)
def test_a_mismatch_is_refused(train, save, start, kind, shape, settings, message):
    save(kind, **shape)
    with pytest.raises(UsageError, match=message):
        model_args_for(load_config(train.args("unused", settings, **start)), {"debugmodel": None, "8B": None})


def test_torchtitans_own_way_in_is_checked_too(train, save, tmp_path):
    save(hidden_size=32, num_hidden_layers=4, num_attention_heads=4, num_key_value_heads=4, vocab_size=333)
    stock_way = {"checkpoint.initial_load_in_hf": True, "checkpoint.initial_load_path": tmp_path / "hf"}
    assert "rms_norm_eps = 0.001, but" in train.error({**stock_way, "model.ffn_dim": 40})


def test_another_tokenizer_is_refused(train, save, start, assets, tmp_path):
    save()
    (tmp_path / "hf/tokenizer_config.json").write_text(json.dumps({}))
    assert "is not the tokenizer of" in train.error({"model.hf_assets_path": assets / "tokenizer"}, **start)


@pytest.mark.slow
def test_smollm2_comes_back_with_its_logits(train, start, tmp_path):
    run = train({**STILL, "model.from_hf": SMOL, "checkpoint.last_save_model_only": True}, nproc=2, **start)
    original, ours = AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32), load(run.folder)
    ids = ours.tokenizer("The capital of Spain is Madrid, and its", return_tensors="pt").input_ids
    assert torch.equal(logits_of(ours.model.cpu(), ids), logits_of(original, ids))
