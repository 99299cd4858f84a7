"""Runs that start from a Hugging Face model."""

import json
import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file, save_file
from torchtitan.protocols import StateDictAdapter
from transformers import AutoConfig, AutoModelForCausalLM

from tests.hub.support import assert_close, logits_of
from tests.titan.test_config import plan
from torchtitan_tst.errors import UsageError
from torchtitan_tst.hosts.titan_toml.fixes.hugging_face import adapt
from torchtitan_tst.hosts.titan_toml.model.pretrained import generation_settings
from torchtitan_tst.hub.export import export
from torchtitan_tst.hub.load import load
from torchtitan_tst.runs.hf_weights import stored_weights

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
        pytest.param(
            "qwen3",
            {"head_dim": 16, "tie_word_embeddings": True},
            {"model.name": "qwen3"},
            1,
            marks=pytest.mark.slow,
        ),
        pytest.param(
            "qwen3",
            {"head_dim": 16},
            {"model.name": "qwen3", "stem.layers": "1", "stem.mode": "add"},
            1,
            marks=pytest.mark.slow,
        ),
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


def test_a_restart_resumes_from_its_own_checkpoint(train, save, start, tmp_path):
    save(tie_word_embeddings=True)
    settings = {"optimizer.lr": 0.01, "stem.layers": "1", "stem.mode": "add"}
    whole, half = (train({**settings, "training.steps": steps}, **start) for steps in (4, 2))
    change_weights(tmp_path / "hf", dict.clear)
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
        ("llama", {"mlp_bias": True}, {}, "mlp_bias = True"),
        ("llama", {"is_causal": False}, {}, "is_causal = False"),
        (
            "llama",
            {"rope_scaling": SCALED | {"partial_rotary_factor": 0.5}},
            {},
            "partial_rotary_factor = 0.5",
        ),
        (
            "qwen3",
            {"use_sliding_window": True, "max_window_layers": 1},
            {"model.name": "qwen3"},
            "sliding_window",
        ),
        ("qwen3", {}, {}, 'Set model.name = "qwen3"'),
        ("mistral", {}, {}, "is mistral, not one of"),
    ],
)
def test_a_mismatch_is_refused(train, save, start, kind, shape, settings, message):
    save(kind, **shape)
    with pytest.raises(UsageError, match=message):
        plan(start["config"], settings)


def change_weights(folder, change):
    weights = {}
    for path in folder.glob("model*.safetensors*"):
        weights |= load_file(path) if path.suffix == ".safetensors" else {}
        path.unlink()
    change(weights)
    save_file(weights, folder / "model.safetensors")


def change_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


NORM = "model.norm.weight"
FAULTS = {
    f"lack {NORM}": lambda hf: change_weights(hf, lambda w: w.pop(NORM)),
    "lack lm_head.weight": lambda hf: change_weights(hf, lambda w: w.pop("lm_head.weight")),
    r"is \(25,\), but its config": lambda hf: change_weights(hf, lambda w: w.update({NORM: torch.ones(25)})),
    "is torch.int8": lambda hf: change_weights(hf, lambda w: w.update({NORM: w[NORM].char()})),
    "quantization_config": lambda hf: change_json(
        hf / "config.json", quantization_config={"quant_method": "fp8"}
    ),
    "hidden_size": lambda hf: change_json(hf / "config.json", hidden_size="24"),
    "adapter_config.json": lambda hf: (hf / "adapter_config.json").write_text("{}"),
    "Cannot read .*model-00001": lambda hf: next(hf.glob("model-00001*")).write_text(
        "version https://git-lfs"
    ),
    "Cannot read .*model-00002": lambda hf: next(hf.glob("model-00002*")).unlink(),
    "none of model.safetensors": lambda hf: (hf / "model.safetensors.index.json").unlink(),
    "would give '<b>' another id": lambda hf: change_json(
        hf / "tokenizer_config.json",
        pad_token="<b>",
        added_tokens_decoder={"301": {"content": "<b>"}, "300": {"content": "<a>"}},
    ),
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_folder_that_would_give_another_model_is_refused_by_name(save, start, tmp_path, message):
    save()
    FAULTS[message](tmp_path / "hf")
    with pytest.raises(UsageError, match=message):
        plan(start["config"])


def test_the_head_of_a_config_that_says_it_is_tied_is_never_dropped(save, start, tmp_path):
    save()
    change_json(tmp_path / "hf/config.json", tie_word_embeddings=True)
    with pytest.raises(UsageError, match=r"lm_head\.weight.*model\.tie_embeddings = false"):
        plan(start["config"])
    assert not plan(start["config"], {"model.tie_embeddings": "False"}).run.model_args.enable_weight_tying


def test_an_index_that_torchtitan_cannot_read_is_refused_with_a_way_round(save, start, assets, tmp_path):
    save()
    change_weights(tmp_path / "hf", lambda weights: None)
    index = {"metadata": {}, "weight_map": {NORM: "model.safetensors"}}
    (tmp_path / "hf/model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(UsageError, match=r"has no number.*model\.hf_assets_path"):
        plan(start["config"])
    run = plan(start["config"], {"model.hf_assets_path": assets / "tokenizer"}).run
    assert run.spec.state_dict_adapter(run.model_args, run.config.model.hf_assets_path)


def test_a_pickle_is_read_only_for_its_tensors(tmp_path):
    path = tmp_path / "pytorch_model.bin"
    torch.save({NORM: torch.ones(2)}, path, _use_new_zipfile_serialization=False)
    with pytest.raises(UsageError, match=r"before torch 1\.6.*Save it as model\.safetensors"):
        stored_weights(tmp_path)
    save_file({NORM: torch.ones(2)}, tmp_path / "model.safetensors")
    assert stored_weights(tmp_path)[NORM].tolist() == [1, 1]
    (tmp_path / "model.safetensors").unlink()
    torch.save({NORM: torch.ones(2), "folder": tmp_path}, path)
    with pytest.raises(UsageError, match="holds more than tensors"):
        stored_weights(tmp_path)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_users_own_adapter_keeps_its_names_and_its_reader(tmp_path):
    class OwnNames(StateDictAdapter):
        to_hf = from_hf = staticmethod(dict)

    class OwnReader(OwnNames):
        def get_hf_storage_reader(self, path, from_quantized=False):
            return dcp.FileSystemReader("elsewhere")

    stored = {"norm.weight": torch.rand(3), "model.layers.0.mlp.experts.down_proj": torch.rand(2, 3, 4)}
    save_file(stored, tmp_path / "model.safetensors")
    names, reader = (
        adapt(cls(None, None), None).get_hf_storage_reader(str(tmp_path)) for cls in (OwnNames, OwnReader)
    )
    state = {name: torch.zeros_like(weight) for name, weight in stored.items()}
    dcp.load(state, storage_reader=names, no_dist=True)
    torch.testing.assert_close(state, stored)
    assert str(reader.path) == "elsewhere"


def test_generation_settings_may_stand_in_the_models_config(save, tmp_path):
    save()
    (tmp_path / "hf/generation_config.json").unlink()
    change_json(tmp_path / "hf/config.json", eos_token_id=[1, 7], do_sample=True, top_k=3)
    theirs = AutoModelForCausalLM.from_pretrained(tmp_path / "hf").generation_config.to_diff_dict()
    ours = generation_settings(tmp_path / "hf")
    assert all(ours[key] == theirs[key] for key in ("bos_token_id", "eos_token_id", "do_sample", "top_k"))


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
