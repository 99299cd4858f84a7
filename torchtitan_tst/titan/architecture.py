"""One model's shape, as TorchTitan's model arguments and as a Hugging Face config.json."""

from collections.abc import Mapping
from typing import Any

import torch
from torchtitan.models.llama3.model.args import RoPEScalingArgs, TransformerModelArgs
from torchtitan.models.llama3.model.model import FeedForward
from torchtitan.models.moe import MoEArgs
from torchtitan.models.qwen3.model.args import Qwen3ModelArgs

from torchtitan_tst.errors import UsageError

FAMILY_OF = {"llama": "llama3", "qwen3": "qwen3", "qwen3_moe": "qwen3"}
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
TITAN_ASSUMES = {
    "hidden_act": "silu",
    "attention_bias": False,
    "mlp_bias": False,
    "use_sliding_window": False,
    "decoder_sparse_step": 1,
    "mlp_only_layers": [],
    "norm_topk_prob": True,
    "quantization_config": None,
}


def is_tied(model_args: Any) -> bool:
    return getattr(model_args, "enable_weight_tying", False)


def set_llama_ffn(args: Any, ffn_dim: int) -> None:
    # Llama rounds its width up to a multiple. Starting from nothing, that is the multiple itself.
    args.multiple_of, args.ffn_dim_multiplier = ffn_dim, 1 / args.dim


def to_hf_config(family: str, flavor: str, args: Mapping[str, Any]) -> dict[str, Any]:
    """RoPE is spelled as in transformers 4, which 5 reads too. 4 would silently ignore 5's spelling."""
    if family not in FAMILY_OF.values():
        raise UsageError(
            f"Only llama3 and qwen3 models have a Hugging Face form here, not {family} {flavor}."
        )
    config = {theirs: args[ours] for ours, theirs in NAMES.items()}
    config["num_key_value_heads"] = args["n_kv_heads"] or args["n_heads"]
    config |= {
        "hidden_act": "silu",
        "tie_word_embeddings": args.get("enable_weight_tying", False),
        "rope_theta": float(args["rope_theta"]),
        "rope_scaling": None,
    }
    config |= _llama_keys(args) if family == "llama3" else _qwen3_keys(flavor, args)
    return {"architectures": [CLASS_OF[config["model_type"]]], **config}


def _llama_keys(args: Mapping[str, Any]) -> dict[str, Any]:
    with torch.device("meta"):
        ffn = FeedForward(args["dim"], 4 * args["dim"], args["multiple_of"], args["ffn_dim_multiplier"])
    keys = {
        "model_type": "llama",
        "intermediate_size": ffn.w2.in_features,
        "head_dim": args["dim"] // args["n_heads"],
    }
    scaling = {theirs: args["rope_scaling_args"][ours] for ours, theirs in SCALING_NAMES.items()}
    if scaling["factor"] != 1:
        keys["rope_scaling"] = {"rope_type": "llama3", **scaling, "factor": float(scaling["factor"])}
    return keys


def _qwen3_keys(flavor: str, args: Mapping[str, Any]) -> dict[str, Any]:
    moe = args["moe_args"]
    unlike = [key for key, value in QWEN3_ROUTING.items() if args["moe_enabled"] and moe[key] != value]
    if unlike or not args["qk_norm"]:
        raise UsageError(
            f"qwen3 {flavor} has no Hugging Face form: Qwen3's classes cannot express its "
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


def from_hf_config(config: Any) -> Any:
    """TorchTitan's arguments for a transformers config. Refuses what its models would compute differently."""
    rope, is_llama = config.rope_parameters, config.model_type == "llama"
    unlike = {
        key: found for key, usual in TITAN_ASSUMES.items() if (found := getattr(config, key, usual)) != usual
    }
    if rope["rope_type"] not in (("default", "llama3") if is_llama else ("default",)):
        unlike["rope_type"] = rope["rope_type"]
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    if is_llama and head_dim * config.num_attention_heads != config.hidden_size:
        unlike["head_dim"] = head_dim
    if unlike:
        listed = ", ".join(f"{key} = {value!r}" for key, value in unlike.items())
        raise UsageError(f"TorchTitan's {FAMILY_OF[config.model_type]} cannot express its {listed}.")

    shape = {ours: getattr(config, theirs) for ours, theirs in NAMES.items()}
    shape |= {"rope_theta": rope["rope_theta"], "max_seq_len": config.max_position_embeddings}
    args: Any
    if is_llama:
        scaling = RoPEScalingArgs(scaling_factor=1.0)
        if rope["rope_type"] == "llama3":
            scaling = RoPEScalingArgs(**{ours: rope[theirs] for ours, theirs in SCALING_NAMES.items()})
        args = TransformerModelArgs(**shape, rope_scaling_args=scaling)
        set_llama_ffn(args, config.intermediate_size)
    else:
        args = Qwen3ModelArgs(**shape, head_dim=head_dim, hidden_dim=config.intermediate_size)
    if config.model_type == "qwen3_moe":
        args.moe_enabled, args.moe_inter_dim = True, config.moe_intermediate_size
        args.moe_args = MoEArgs(config.num_experts, top_k=config.num_experts_per_tok, **QWEN3_ROUTING)
    args.enable_weight_tying = config.tie_word_embeddings
    return args
