"""Every layout gives one rank's losses and gradient norms, across the switch."""

import pytest
import torch

PLAIN_ATTENTION = {"job.custom_config_module": "tests.titan.plain_attention"}
LLAMA = {"model.ffn_dim": 46}  # no multiple of 4, so that table shards are uneven
QWEN = {"model.name": "qwen3", "model.n_kv_heads": 2, "model.head_dim": 8, "model.ffn_dim": 48}
EXPERTS = {"model.num_experts": 4, "model.top_k": 2, "model.n_layers": 2}
MODELS = {
    "llama": LLAMA,
    "tied-qwen": QWEN,
    "stem": {**LLAMA, "stem.layers": "1/2", "training.max_norm": 0.001},
    "stem-next-token": {**LLAMA, "stem.layers": "1/2", "superposition.bag_size": 1},
    "stem-gate": {**LLAMA, "stem.layers": "0,2", "stem.mode": "gate", "superposition.sides": "input"},
    "stem-add-tied": {**QWEN, "stem.layers": "all", "stem.mode": "add", "superposition.sides": "output"},
    "qwen-moe": {**QWEN, **EXPERTS, "model.flavor": "debugmodel_moe", "model.expert_dim": 16},
    "hash-moe": {**QWEN, "model.flavor": "hash-moe-350m", "model.num_experts": 4},
    "llama4": {**EXPERTS, "model.name": "llama4", "model.ffn_dim": 32, "model.top_k": 1},
    "deepseek": {
        **EXPERTS,
        "model.name": "deepseek_v3",
        "model.ffn_dim": 32,
        "optimizer.lr": 0.002,
        "model.expert_dim": 16,
    },
    "gpt-oss": {
        **PLAIN_ATTENTION,
        **EXPERTS,
        "model.name": "gpt_oss",
        "model.n_kv_heads": 2,
        "model.expert_dim": 16,
    },
    "flex": {**PLAIN_ATTENTION, **LLAMA, "model.attn_type": "flex", "model.attn_mask_type": "block_causal"},
}
MUON = {"optimizer.name": "Muon", "optimizer.no_weight_decay": "*norm", "loss.z_loss": 0.01}
MODELS |= {f"muon-{name}": {**MODELS[name], **MUON} for name in ("llama", "qwen-moe", "deepseek", "gpt-oss")}
MODELS["fast"] = {**MODELS["stem"], **MUON, "stem.bigram_rows": 101, "stem.optimizer": "rowwise"}
REPLICATE = {"parallelism.data_parallel_replicate_degree": 2}
TP = {"parallelism.tensor_parallel_degree": 2}
PP = {"parallelism.pipeline_parallel_degree": 2}
CP = {**PLAIN_ATTENTION, "parallelism.context_parallel_degree": 2}
EP = {"parallelism.expert_parallel_degree": 2}
HOST = {"stem.placement": "host"}
ONCE = {"speed.reduce_once": True, "speed.head_chunk": 5}
COMPILED = {"compile.enable": True, "compile.backend": "aot_eager"}
INDUCTOR = {"compile.enable": True, "training.local_batch_size": 4}  # enough positions to join Q, K and V
LAYOUTS = {
    "no-accumulation": (1, {"training.local_batch_size": 8, "activation_checkpoint.mode": "none"}),
    "op-checkpointing": (1, {"activation_checkpoint.selective_ac_option": "op"}),
    "fsdp": (2, {}),
    "fsdp-resharding": (2, {"parallelism.fsdp_reshard_after_forward": "always"}),
    "fsdp-compiled": (2, COMPILED),
    "inductor": (2, INDUCTOR),
    "inductor-tp": (2, {**INDUCTOR, **TP}),
    "tp-compiled": (2, {**TP, **COMPILED, "activation_checkpoint.mode": "none"}),
    "fsdp4": (4, {}),
    "reduce-once": (2, ONCE),
    "reduce-once-whole": (2, {**ONCE, "parallelism.fsdp_reshard_after_forward": "never"}),
    "reduce-once-hsdp": (4, {**ONCE, **REPLICATE, "training.local_batch_size": 1}),
    "reduce-once-tp": (4, {**ONCE, **TP}),
    "reduce-once-ep": (2, {**ONCE, **EP}),
    "ddp": (2, REPLICATE),
    "hsdp": (4, REPLICATE),
    "tp": (2, TP),
    "tp-fsdp": (4, TP),
    "cp": (2, CP),
    "cp-fsdp": (4, CP),
    "pp": (2, PP),
    "pp-interleaved": (2, {**PP, "parallelism.pipeline_parallel_schedule": "Interleaved1F1B"}),
    "pp-fsdp": (4, PP),
    "pp-tp": (4, {**PP, **TP}),
    "ep": (2, EP),
    "ep-tp": (4, {**EP, **TP}),
    "etp": (4, {**EP, **TP, "parallelism.expert_tensor_parallel_degree": 2}),
    "ep-pp": (4, {**EP, **PP}),
    "host": (1, HOST),
    "host-hsdp": (4, {**HOST, **REPLICATE}),
}
QUICK = {
    "llama": "no-accumulation fsdp fsdp-resharding ddp tp-fsdp cp pp",
    "tied-qwen": "fsdp reduce-once-whole",
    "stem": "op-checkpointing fsdp fsdp-compiled ddp hsdp tp-fsdp cp host",
    "stem-next-token": "fsdp host-hsdp",
    "stem-gate": "fsdp",
    "stem-add-tied": "fsdp",
    "qwen-moe": "ep",
    "hash-moe": "fsdp",
    "llama4": "fsdp",
    "deepseek": "pp",
    "gpt-oss": "fsdp",
    "muon-qwen-moe": "ep-tp",
    "fast": "hsdp",
}
SLOW = {
    "llama": "op-checkpointing fsdp-compiled hsdp tp cp-fsdp pp-interleaved pp-fsdp pp-tp inductor-tp",
    "tied-qwen": "fsdp-resharding fsdp-compiled ddp hsdp tp tp-fsdp cp",
    "stem": "no-accumulation fsdp4 tp cp-fsdp host-hsdp reduce-once reduce-once-hsdp reduce-once-tp inductor",
    "stem-next-token": "hsdp host",
    "stem-gate": "tp tp-compiled",
    "stem-add-tied": "tp-fsdp",
    "qwen-moe": "fsdp fsdp-compiled ddp tp ep-tp reduce-once-ep",
    "hash-moe": "no-accumulation op-checkpointing fsdp-compiled",
    "llama4": "ep pp tp ep-tp",
    "deepseek": "fsdp ep tp etp ep-pp ep-tp",
    "gpt-oss": "ep tp",
    "flex": "fsdp pp",
    "muon-llama": "fsdp4 ddp tp pp pp-fsdp pp-interleaved pp-tp",
    "muon-qwen-moe": "fsdp fsdp4 ep tp",
    "muon-deepseek": "etp ep-pp",
    "muon-gpt-oss": "ep tp",
    "fast": "fsdp fsdp-compiled ddp tp tp-fsdp cp cp-fsdp host host-hsdp reduce-once",
}
CASES = [
    pytest.param(model, layout, marks=marks)
    for table, marks in ((QUICK, []), (SLOW, [pytest.mark.slow]))
    for model, layouts in table.items()
    for layout in layouts.split()
]


@pytest.mark.parametrize(("model", "layout"), CASES)
def test_matches_one_rank(train, model, layout):
    settings, (nproc, changes) = MODELS[model], LAYOUTS[layout]
    if layout == "inductor-tp" and torch.__version__.startswith("2.13."):
        assert "activation_checkpoint.mode = 'none'" in train.error({**settings, **changes}, nproc=nproc)
        changes = {**changes, "activation_checkpoint.mode": "none"}
    if "pp" in layout:  # each stage draws its weights from a seed of its own
        seed = train.once({**settings, "checkpoint.create_seed_checkpoint": True})
        changes = {**changes, "checkpoint.initial_load_path": seed.checkpoint(0)}
    run, reference = train({**settings, **changes}, nproc=nproc), train.once(settings)
    run.assert_close_to(reference)
    # A norm would hide a wrong gradient in a small part. Adam's first moments show each weight's.
    state = run.state(6)
    for name, expected in reference.state(6).items():
        if name.endswith(("exp_avg", "momentum_buffer", "row_exp_avg_sq")):
            assert (state[name] - expected).norm() <= 1e-3 * expected.norm() + 1e-9, name


def test_varlen_and_flex_mask_the_same_documents(train):
    flex = train.once(MODELS["flex"])
    train({**MODELS["flex"], "model.attn_type": "varlen"}).assert_close_to(flex)
    assert flex.column("loss")[0] != train.once(LLAMA).column("loss")[0]


def test_qwen_experts_are_balanced_and_their_load_is_logged(train):
    run = train.once(MODELS["qwen-moe"])
    assert run.state(6)["layers.0.moe.expert_bias"].abs().max() > 0
    assert all(0 <= line["expert_load_min"] < 1 < line["expert_load_max"] <= 2 for line in run.lines)


@pytest.mark.parametrize("nproc", [1, 2])
def test_bf16_stays_near_fp32(train, nproc):
    settings = MODELS["stem"]
    run = train({**settings, "training.mixed_precision_param": "bfloat16"}, nproc=nproc)
    run.assert_close_to(train.once(settings), rel=0.05)
    assert run.column("loss") != train.once(settings).column("loss")


@pytest.mark.slow
def test_tables_follow_the_configs_settings_and_not_a_parameter_groups(train):
    own = {"job.custom_config_module": "tests.titan.own_groups", "model.name": "own_groups"}
    run = train({**MODELS["stem"], **own, "checkpoint.enable": False})
    assert run.column("loss") == train.once(MODELS["stem"]).column("loss")
