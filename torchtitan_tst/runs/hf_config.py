"""A run's model arguments as a Hugging Face config.json."""

from collections.abc import Mapping
from typing import Any

from torchtitan_tst.errors import UsageError
from torchtitan_tst.runs.families import LLAMA3, QWEN3, Family

CLASS_OF = {"llama": "LlamaForCausalLM", "qwen3": "Qwen3ForCausalLM", "qwen3_moe": "Qwen3MoeForCausalLM"}
NAMES = {
    "dim": "hidden_size",
    "n_layers": "num_hidden_layers",
    "n_heads": "num_attention_heads",
    "n_kv_heads": "num_key_value_heads",
    "vocab_size": "vocab_size",
    "norm_eps": "rms_norm_eps",
}
SCALING_NAMES = {
    "scaling_factor": "factor",
    "low_freq_factor": "low_freq_factor",
    "high_freq_factor": "high_freq_factor",
    "original_max_position_embeddings": "original_max_position_embeddings",
}
# What each library takes for granted, and the other can vary.
QWEN3_ROUTING = {
    "num_shared_experts": 0,
    "score_func": "softmax",
    "route_norm": True,
    "route_scale": 1.0,
    "gate_bias": False,
    "score_before_experts": False,
    "num_expert_groups": None,
}


def to_hf_config(family: Family | None, model: str, args: Mapping[str, Any]) -> dict[str, Any]:
    """The config of the stock class, or a refusal that calls the model `model`.

    RoPE is spelled as in transformers 4, which 5 reads too. 4 would silently ignore 5's spelling.
    """
    if family not in (LLAMA3, QWEN3):
        raise UsageError(
            f"{model} has no Hugging Face form here. Only TorchTitan's llama3 and qwen3 models have one, and "
            "subclasses of them that replace no method but init_weights."
        )
    config = {theirs: args[ours] for ours, theirs in NAMES.items()}
    config["num_key_value_heads"] = args["n_kv_heads"] or args["n_heads"]
    config |= {
        "hidden_act": "silu",
        "tie_word_embeddings": args.get("enable_weight_tying", False),
        "rope_theta": float(args["rope_theta"]),
        "rope_scaling": None,
    }
    config |= _llama_keys(args) if family is LLAMA3 else _qwen3_keys(model, args)
    return {"architectures": [CLASS_OF[config["model_type"]]], **config}


def llama_ffn_dim(args: Mapping[str, Any]) -> int:
    """Llama's inner width: two thirds of four times `dim`, scaled, and rounded up to a multiple."""
    width = int(2 * 4 * args["dim"] / 3)
    if args["ffn_dim_multiplier"] is not None:
        width = int(args["ffn_dim_multiplier"] * width)
    return -(-width // args["multiple_of"]) * args["multiple_of"]


def _llama_keys(args: Mapping[str, Any]) -> dict[str, Any]:
    keys = {
        "model_type": "llama",
        "intermediate_size": llama_ffn_dim(args),
        "head_dim": args["dim"] // args["n_heads"],
    }
    scaling = {theirs: args["rope_scaling_args"][ours] for ours, theirs in SCALING_NAMES.items()}
    if scaling["factor"] != 1:
        keys["rope_scaling"] = {"rope_type": "llama3", **scaling, "factor": float(scaling["factor"])}
    return keys


def _qwen3_keys(model: str, args: Mapping[str, Any]) -> dict[str, Any]:
    moe = args["moe_args"]
    unlike = [key for key, value in QWEN3_ROUTING.items() if args["moe_enabled"] and moe[key] != value]
    if unlike or not args["qk_norm"]:
        raise UsageError(
            f"{model} has no Hugging Face form: Qwen3's classes cannot express its "
            f"{', '.join(unlike) or 'attention without query and key norms'}."
        )
    keys = {"model_type": "qwen3", "intermediate_size": args["hidden_dim"], "head_dim": args["head_dim"]}
    if args["moe_enabled"]:
        keys |= {
            "model_type": "qwen3_moe",
            "moe_intermediate_size": args["moe_inter_dim"],
            "num_experts": moe["num_experts"],
            "num_experts_per_tok": moe["top_k"],
            "norm_topk_prob": True,
        }
    return keys
