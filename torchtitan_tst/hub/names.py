"""TorchTitan's weights of a Llama 3 or Qwen3 model, under Hugging Face's names and in its layout."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor

from torchtitan_tst.runs.families import Family

ENDS = {"tok_embeddings": "model.embed_tokens", "norm": "model.norm", "output": "lm_head"}
FEED_FORWARD = {"w1": "gate_proj", "w2": "down_proj", "w3": "up_proj"}
IN_A_BLOCK = {
    "attention_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "moe.router.gate": "mlp.gate",
    **{f"attention.w{part}": f"self_attn.{part}_proj" for part in "qkvo"},
    **{f"attention.{part}_norm": f"self_attn.{part}_norm" for part in "qk"},
    **{f"feed_forward.{ours}": f"mlp.{theirs}" for ours, theirs in FEED_FORWARD.items()},
}


def as_hugging_face(
    key: str, weight: Tensor, family: Family, args: Mapping[str, Any]
) -> Iterator[tuple[str, Tensor]]:
    """One of TorchTitan's weights as one of theirs, or as several if it stacks the experts."""
    name = key.removesuffix(".weight")
    if name in ENDS:
        yield f"{ENDS[name]}.weight", weight
        return
    _, layer, name = name.split(".", 2)
    if name.startswith("moe.experts."):
        projection = FEED_FORWARD[name.rpartition(".")[2]]
        for expert, matrix in enumerate(weight):
            yield f"model.layers.{layer}.mlp.experts.{expert}.{projection}.weight", matrix.clone()
        return
    if family.interleaved_rope and name in ("attention.wq", "attention.wk"):
        head_dim = args["dim"] // args["n_heads"]
        weight = weight.unflatten(0, (-1, head_dim // 2, 2)).transpose(1, 2).reshape(weight.shape)
    yield f"model.layers.{layer}.{IN_A_BLOCK[name]}.weight", weight
