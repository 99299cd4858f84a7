"""Refuse Hugging Face weights from which a run would not start as the model that transformers loads."""

from pathlib import Path
from typing import Any

import torch
from torchtitan.tools.logging import logger

from torchtitan_tst.data.text.tokenizer_folder import misnumbered_tokens
from torchtitan_tst.errors import UsageError
from torchtitan_tst.hosts.titan_toml.model.architecture import has_experts
from torchtitan_tst.runs.families import FAMILY_OF_HF_TYPE, QWEN3
from torchtitan_tst.runs.hf_weights import (
    EMBEDDING,
    ENTRY_FILES,
    HEAD,
    stored_weights,
    under_usual_names,
    weight_files,
)

UNQUANTIZED = (torch.float64, torch.float32, torch.bfloat16, torch.float16)


def check_pretrained(folder: Path, config: Any, *, tied: bool) -> None:
    """`config` is the folder's, as transformers reads it, and `tied` is whether the run's model ties its head."""
    if (folder / "adapter_config.json").is_file():
        raise UsageError(
            f"{folder} has an adapter_config.json, and its adapter would be left out. Merge it into the weights with "
            "PEFT's merge_and_unload(), or remove that file to start from the base model."
        )
    if not weight_files(folder):
        raise UsageError(
            f"{folder} has none of {', '.join(ENTRY_FILES)}. Give the weights one of these names: a variant such "
            "as model.fp16.safetensors is never chosen by itself."
        )
    weights, shapes = under_usual_names(stored_weights(folder), folder), _shapes(config)
    for name, shape in shapes.items():
        if name not in weights:
            raise UsageError(f"The weights in {folder} lack {name}, which transformers would leave random.")
        if weights[name].shape != shape:
            raise UsageError(
                f"{name} in {folder} is {tuple(weights[name].shape)}, but its config.json says {shape}."
            )
        if weights[name].dtype not in UNQUANTIZED:
            raise UsageError(f"{name} in {folder} is {weights[name].dtype}. Start from unquantized weights.")
    head, embedding = weights[HEAD], weights[EMBEDDING]
    if tied and head is not embedding and not torch.equal(head, embedding):
        raise UsageError(
            f"{folder} holds an {HEAD} that differs from its embedding, although its config.json says that they are "
            "tied. Set model.tie_embeddings = false to keep that head, as transformers does."
        )
    if wrong := misnumbered_tokens(folder):
        raise UsageError(
            f"TorchTitan would give {wrong[0]!r} another id than the files in {folder} do. "
            "AutoTokenizer.from_pretrained(...).save_pretrained(...) writes a tokenizer.json that settles it."
        )
    if unused := sorted(name for name in weights.keys() - shapes.keys() if not name.endswith(".inv_freq")):
        logger.warning(
            f"As in transformers, {len(unused)} weight(s) in {folder} are not used, such as {unused[0]}."
        )
    if config.attention_dropout:
        logger.warning(
            f"TorchTitan trains without the attention_dropout = {config.attention_dropout} of {folder}."
        )


def _shapes(config: Any) -> dict[str, tuple[int, ...]]:
    """Every weight of the config's model. Building that model to ask it would cost each rank seconds of imports."""
    dim = config.hidden_size
    head_dim = getattr(config, "head_dim", None) or dim // config.num_attention_heads
    queries, keys = config.num_attention_heads * head_dim, config.num_key_value_heads * head_dim
    block: dict[str, tuple[int, ...]] = {
        "input_layernorm": (dim,),
        "self_attn.q_proj": (queries, dim),
        "self_attn.k_proj": (keys, dim),
        "self_attn.v_proj": (keys, dim),
        "self_attn.o_proj": (dim, queries),
        "post_attention_layernorm": (dim,),
    }
    if FAMILY_OF_HF_TYPE[config.model_type] is QWEN3:
        block |= {"self_attn.q_norm": (head_dim,), "self_attn.k_norm": (head_dim,)}
    widths = {"mlp": config.intermediate_size}
    if has_experts(config):
        block["mlp.gate"] = (config.num_experts, dim)
        widths = {
            f"mlp.experts.{expert}": config.moe_intermediate_size for expert in range(config.num_experts)
        }
    for mlp, width in widths.items():
        block |= {
            f"{mlp}.gate_proj": (width, dim),
            f"{mlp}.up_proj": (width, dim),
            f"{mlp}.down_proj": (dim, width),
        }
    shapes = {
        f"model.layers.{layer}.{name}.weight": shape
        for layer in range(config.num_hidden_layers)
        for name, shape in block.items()
    }
    return {
        EMBEDDING: (config.vocab_size, dim),
        **shapes,
        "model.norm.weight": (dim,),
        HEAD: (config.vocab_size, dim),
    }
