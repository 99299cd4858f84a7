"""The papers' models, and the `[model]` keys that reshape any flavor."""

import copy
from collections.abc import Mapping
from dataclasses import fields
from functools import reduce
from typing import Any

from torchtitan.models.llama3.model.args import RoPEScalingArgs, TransformerModelArgs
from torchtitan.models.moe import MoEArgs
from torchtitan.models.qwen3.model.args import Qwen3ModelArgs

from torchtitan_tst.errors import UsageError
from torchtitan_tst.hosts.titan_toml.config import Config
from torchtitan_tst.hosts.titan_toml.fixes import cpu
from torchtitan_tst.hosts.titan_toml.model import pretrained
from torchtitan_tst.hosts.titan_toml.model.architecture import set_llama_ffn
from torchtitan_tst.hosts.titan_toml.model.hash_moe import HashMoEArgs
from torchtitan_tst.runs.families import LLAMA3, QWEN3, Family, family_of_args
from torchtitan_tst.runs.sections import Shape

# Where each key lives in TorchTitan's model arguments. The first that a family has is the one set.
HOMES = {
    "ffn_dim": ["hidden_dim", "inter_dim"],
    "rope_scaling_factor": ["rope_scaling_args.scaling_factor"],
    "expert_dim": ["moe_inter_dim"],
    "num_experts": ["moe_args.num_experts"],
    "top_k": ["moe_args.top_k"],
    "load_balance_coeff": ["moe_args.load_balance_coeff"],
}


def _llama(dim: int, layers: int, heads: int, kv_heads: int, ffn: int, **more: Any) -> TransformerModelArgs:
    more = {"rope_scaling_args": RoPEScalingArgs(scaling_factor=1.0), **more}
    args = TransformerModelArgs(dim=dim, n_layers=layers, n_heads=heads, n_kv_heads=kv_heads, **more)
    set_llama_ffn(args, ffn)
    return args


FLAVORS: dict[Family, dict[str, Any]] = {
    LLAMA3: {
        "tiny": _llama(128, 4, 4, 4, 384, vocab_size=2048, rope_theta=10_000),  # for a laptop
        "tst-270m": _llama(576, 30, 9, 9, 1536, rope_theta=100_000),
        "tst-600m": _llama(960, 32, 15, 15, 2560, rope_theta=100_000),
        "tst-3b": _llama(2048, 36, 16, 4, 11008, rope_theta=500_000),
        "stem-350m": _llama(960, 32, 15, 5, 2560, vocab_size=32_000),
        "stem-1b": _llama(2048, 16, 32, 8, 8192, rope_theta=500_000),
    },
    QWEN3: {
        "hash-moe-350m": HashMoEArgs(
            dim=960, n_layers=32, n_heads=15, n_kv_heads=5, head_dim=64, vocab_size=32_000, hidden_dim=2560
        ),
        "tst-10b-a1b": Qwen3ModelArgs(
            dim=1536,
            n_layers=32,
            n_heads=24,
            n_kv_heads=4,
            moe_enabled=True,
            moe_inter_dim=512,
            moe_args=MoEArgs(
                num_experts=128,
                num_shared_experts=0,
                top_k=8,
                score_func="softmax",
                route_norm=True,
                score_before_experts=False,
            ),
        ),
    },
}


def model_args_for(config: Config, flavors: Mapping[str, Any]) -> Any:
    """A copy of the flavor's arguments, or those of `model.from_hf`, with the config's shape."""
    model = config.model
    if model.from_hf:
        args = pretrained.start_from_hf(config, family_of_args(next(iter(flavors.values()), None)))
    elif model.flavor in flavors:
        args = copy.deepcopy(flavors[model.flavor])
    else:
        raise UsageError(
            f"model.flavor = {model.flavor!r} is not a flavor of {model.name}. "
            f"Choose from {', '.join(flavors)}."
        )
    is_llama = hasattr(args, "ffn_dim_multiplier")
    # The papers' flavors and Hugging Face's models state their feed-forward's width, whatever model.dim is.
    has_stated_ffn = is_llama and args.ffn_dim_multiplier == 1 / args.dim
    for key in fields(Shape):
        value = getattr(model, key.name)
        if value is None:
            continue
        if key.name == "load_balance_coeff" and value == 0:
            value = None
        elif type(value) in (int, float) and not value > 0:
            raise UsageError(f"model.{key.name} = {value} must be above 0.")
        if key.name in ("from_hf", "context_length"):
            continue
        if key.name == "tie_embeddings":
            args.enable_weight_tying = value
        elif key.name == "ffn_dim" and is_llama:
            set_llama_ffn(args, value)
        elif not any(_set(args, home, value) for home in HOMES.get(key.name, [key.name])):
            raise UsageError(f"model.{key.name} does not apply to {model.name} {model.flavor}. Remove it.")
    if has_stated_ffn:
        set_llama_ffn(args, args.multiple_of)
    pretrained.check_fit(config, args)
    try:
        args.update_from_config(config)
    except NotImplementedError as error:
        raise UsageError(f"{model.name} {model.flavor} does not work with this layout: {error}") from error
    cpu.adapt_model_args(args)
    return args


def _set(args: Any, path: str, value: Any) -> bool:
    *parents, name = path.split(".")
    owner = reduce(lambda owner, parent: getattr(owner, parent, None), parents, args)
    if hasattr(owner, name):
        setattr(owner, name, value)
    return hasattr(owner, name)
