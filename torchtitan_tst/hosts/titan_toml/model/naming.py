"""The `[model]` keys for a model that a user names: a flavor of ours, or a Hugging Face folder, config or hub name."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torchtitan.models.llama3.model.args import RoPEScalingArgs

from torchtitan_tst.data.downloads import download
from torchtitan_tst.data.text.tokenizer_folder import read_settings
from torchtitan_tst.errors import UsageError
from torchtitan_tst.hosts.titan_toml.model.architecture import as_dict
from torchtitan_tst.hosts.titan_toml.model.flavors import FLAVORS
from torchtitan_tst.hosts.titan_toml.model.pretrained import model_folder, read_config
from torchtitan_tst.runs.families import FAMILY_OF_HF_TYPE, LLAMA3, Family
from torchtitan_tst.runs.hf_config import NAMES, llama_ffn_dim
from torchtitan_tst.runs.hf_weights import weight_files

VOCAB_MULTIPLE = (
    128  # at which the head's matrix products are fast, and any tensor-parallel degree divides it
)
ANY_CONTEXT = 2**20


@dataclass(frozen=True)
class NamedModel:
    """`keys` go in `[model]`. `context` is the longest sequence that the model is meant for."""

    keys: dict[str, Any]
    width: int
    context: int = ANY_CONTEXT
    pretrained: bool = False


def name_model(model: str, vocab: int, *, weights: bool) -> NamedModel:
    """From random weights, the vocabulary is the tokenizer's `vocab`. `weights` takes a model's own, if it has any."""
    vocab_size = -(-vocab // VOCAB_MULTIPLE) * VOCAB_MULTIPLE
    for family, flavors in FLAVORS.items():
        if model in flavors:
            return NamedModel(
                {"name": family.name, "flavor": model, "vocab_size": vocab_size}, flavors[model].dim
            )
    path = Path(model).expanduser()
    if "/" not in model and not path.exists():
        choices = ", ".join(name for flavors in FLAVORS.values() for name in flavors)
        raise UsageError(
            f"--model {model} is not a file, a folder or a hub name (OWNER/NAME), nor one of {choices}."
        )
    if not path.exists():
        path = model_folder(model) if weights else download(model, ["config.json"], f"--model {model}")
    file = path if path.is_file() else path / "config.json"
    family = FAMILY_OF_HF_TYPE.get(read_settings(file.parent, file.name).get("model_type", ""), LLAMA3)
    _, args = read_config(file, family)
    if weights and path.is_dir() and weight_files(path):
        return NamedModel(
            {"name": family.name, "from_hf": model}, args.dim, args.max_seq_len, pretrained=True
        )
    return NamedModel(_shape_keys(family, args) | {"vocab_size": vocab_size}, args.dim, args.max_seq_len)


def _shape_keys(family: Family, args: Any) -> dict[str, Any]:
    """A flavor of the same kind, with every size replaced."""
    values = as_dict(args)
    keys = {key: values[key] for key in (*NAMES, "rope_theta")} | {
        "tie_embeddings": values["enable_weight_tying"]
    }
    if family is LLAMA3:
        factor = args.rope_scaling_args.scaling_factor
        if args.rope_scaling_args != RoPEScalingArgs(scaling_factor=factor):
            raise UsageError(
                "Without its weights, a model's RoPE scaling may differ from Llama 3.1's only in its factor."
            )
        flavor, more = "tst-270m", {"ffn_dim": llama_ffn_dim(values), "rope_scaling_factor": factor}
    elif args.moe_enabled:
        experts = {"num_experts": args.moe_args.num_experts, "top_k": args.moe_args.top_k}
        flavor, more = "tst-10b-a1b", {"head_dim": args.head_dim, "expert_dim": args.moe_inter_dim, **experts}
    else:
        flavor, more = "0.6B", {"head_dim": args.head_dim, "ffn_dim": args.hidden_dim}
    return {"name": family.name, "flavor": flavor, **keys, **more}
