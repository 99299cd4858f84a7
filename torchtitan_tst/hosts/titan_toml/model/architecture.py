"""A Hugging Face model's shape as TorchTitan's model arguments."""

from dataclasses import asdict
from typing import Any

from torchtitan.models.llama3.model.args import RoPEScalingArgs, TransformerModelArgs
from torchtitan.models.moe import MoEArgs
from torchtitan.models.qwen3.model.args import Qwen3ModelArgs

from torchtitan_tst.errors import UsageError
from torchtitan_tst.runs.description import as_json_values
from torchtitan_tst.runs.families import FAMILY_OF_HF_TYPE, LLAMA3
from torchtitan_tst.runs.hf_config import NAMES, QWEN3_ROUTING, SCALING_NAMES

# What TorchTitan takes for granted, and transformers can vary.
TITAN_ASSUMES = {
    "hidden_act": "silu",
    "attention_bias": False,
    "mlp_bias": False,
    "use_sliding_window": False,
    "decoder_sparse_step": 1,
    "mlp_only_layers": [],
    "norm_topk_prob": True,
    "quantization_config": None,
    "is_causal": True,
}


def is_tied(model_args: Any) -> bool:
    """Whether the model's head shares its weight with the embedding."""
    return getattr(model_args, "enable_weight_tying", False)


def as_dict(model_args: Any) -> dict[str, Any]:
    """As a description stores them. Any family can be tied, though only some have the field."""
    return as_json_values({**asdict(model_args), "enable_weight_tying": is_tied(model_args)})


def set_llama_ffn(args: Any, ffn_dim: int) -> None:
    """Set Llama's model arguments so that its feed-forward is exactly `ffn_dim` wide."""
    # Llama rounds its width up to a multiple. Starting from nothing, that is the multiple itself.
    args.multiple_of, args.ffn_dim_multiplier = ffn_dim, 1 / args.dim


def has_experts(config: Any) -> bool:
    """Whether a transformers config is that of an MoE."""
    return hasattr(type(config), "num_experts_per_tok")


def from_hf_config(config: Any) -> Any:
    """TorchTitan's arguments for a transformers config. Refuses what its models would compute differently."""
    family = FAMILY_OF_HF_TYPE[config.model_type]
    rope, is_llama = config.rope_parameters, family is LLAMA3
    unlike = {
        key: found for key, usual in TITAN_ASSUMES.items() if (found := getattr(config, key, usual)) != usual
    }
    if rope["rope_type"] not in (("default", "llama3") if is_llama else ("default",)):
        unlike["rope_type"] = rope["rope_type"]
    if rope["rope_type"] != "default" and rope.get("partial_rotary_factor", 1) != 1:
        unlike["partial_rotary_factor"] = rope["partial_rotary_factor"]
    if windowed := set(getattr(config, "layer_types", None) or ()) - {"full_attention"}:
        unlike["layer_types"] = sorted(windowed)
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    if is_llama and head_dim * config.num_attention_heads != config.hidden_size:
        unlike["head_dim"] = head_dim
    if unlike:
        listed = ", ".join(f"{key} = {value!r}" for key, value in unlike.items())
        raise UsageError(f"TorchTitan's {family.name} cannot express its {listed}.")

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
    if has_experts(config):
        args.moe_enabled, args.moe_inter_dim = True, config.moe_intermediate_size
        args.moe_args = MoEArgs(config.num_experts, top_k=config.num_experts_per_tok, **QWEN3_ROUTING)
    args.enable_weight_tying = config.tie_word_embeddings
    return args
