"""TorchTitan's model families, and what each supports. This file imports no torch.

A model belongs to a family by its classes. The name under which its train spec is registered says nothing: a user's
spec may be a stock Llama with another optimizer, or a model of their own under the name `llama3`.
"""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Family:
    """One of the packages in `torchtitan.models`."""

    name: str
    model_class: str
    args_class: str
    hf_types: tuple[str, ...] = ()
    """The values of Hugging Face's `model_type` that it is imported from and exported as."""
    varlen_attention: bool = False
    only_causal_flex: bool = False
    """It has no other attention, and TorchTitan's document mask for it lets positions see the future."""
    interleaved_rope: bool = False
    """RoPE turns neighbouring features of a head, where Hugging Face's pairs the first half with the second."""
    stock_spec_lacks_balancing: bool = False
    """TorchTitan builds its MoE models without the hook that updates their load-balancing biases."""
    adapter_keeps_expert_bias: bool = False
    """TorchTitan's own conversion to Hugging Face's names carries those biases."""


LLAMA3 = Family(
    "llama3", "Transformer", "TransformerModelArgs", ("llama",), varlen_attention=True, interleaved_rope=True
)
QWEN3 = Family(
    "qwen3",
    "Qwen3Model",
    "Qwen3ModelArgs",
    ("qwen3", "qwen3_moe"),
    varlen_attention=True,
    stock_spec_lacks_balancing=True,
)
FAMILIES = {
    family.name: family
    for family in (
        LLAMA3,
        QWEN3,
        Family("llama4", "Transformer", "TransformerModelArgs"),
        Family("deepseek_v3", "DeepSeekV3Model", "DeepSeekV3ModelArgs", adapter_keeps_expert_bias=True),
        Family("gpt_oss", "GptOssModel", "GptOssModelArgs", only_causal_flex=True),
    )
}
FAMILY_OF_HF_TYPE = {kind: family for family in FAMILIES.values() for kind in family.hf_types}

# A subclass may replace these, and still compute from its weights what the stock class does.
_ONLY_INITIALIZE = {"init_weights"}


def family_of_args(model_args: Any) -> Family | None:
    """The family whose model arguments these are, or are derived from."""
    for cls in type(model_args).__mro__:
        for family in FAMILIES.values():
            if _is_stock(cls, family, family.args_class):
                return family
    return None


def family_of_model(model_class: Any) -> Family | None:
    """The family whose function this class computes. None for a subclass that replaces a method such as `forward`."""
    for cls in getattr(model_class, "__mro__", ()):
        for family in FAMILIES.values():
            if _is_stock(cls, family, family.model_class):
                methods = {name for name, value in vars(cls).items() if callable(value)} - _ONLY_INITIALIZE
                is_same = all(getattr(model_class, name) is getattr(cls, name) for name in methods)
                return family if is_same else None
    return None


def _is_stock(cls: type, family: Family, class_name: str) -> bool:
    return cls.__module__.startswith(f"torchtitan.models.{family.name}.") and cls.__name__ == class_name
