"""Find the Hugging Face model that a run starts from, and refuse one that does not fit the run."""

from functools import partial
from pathlib import Path
from typing import Any

from torchtitan.config import job_config as stock

from torchtitan_tst.data.downloads import download
from torchtitan_tst.data.text.tokenizer_folder import (
    TOKENIZER_FILES,
    has_vocabulary,
    load_encoder,
    read_settings,
    resolve_tokenizer,
)
from torchtitan_tst.errors import UsageError
from torchtitan_tst.hosts.titan_toml.config import Config, run_folder
from torchtitan_tst.hosts.titan_toml.model.architecture import as_dict, from_hf_config, is_tied
from torchtitan_tst.hosts.titan_toml.model.pretrained_checks import check_pretrained
from torchtitan_tst.runs.families import FAMILY_OF_HF_TYPE, Family, family_of_args
from torchtitan_tst.runs.hf_config import to_hf_config
from torchtitan_tst.runs.hf_weights import weight_files


def start_from_hf(config: Config, family: Family | None) -> Any:
    """Point the run at the weights and tokenizer of `model.from_hf`. Returns its model arguments."""
    model, checkpoint = config.model, config.checkpoint
    assert model.from_hf is not None
    if model.flavor != stock.Model.flavor:
        raise UsageError(f"model.from_hf gives the model's shape. Remove model.flavor = {model.flavor!r}.")
    if not checkpoint.enable:
        raise UsageError("model.from_hf needs checkpoint.enable = true, or its weights would not be loaded.")
    folder = model_folder(model.from_hf)
    _, args = read_config(folder / "config.json", family)
    model.context_length = model.context_length or args.max_seq_len
    if model.hf_assets_path == stock.Model.hf_assets_path:
        model.hf_assets_path = str(folder)
    elif has_vocabulary(folder):
        theirs, ours = (load_encoder(path) for path in (folder, resolve_tokenizer(model.hf_assets_path)))
        if theirs.fingerprint != ours.fingerprint:
            raise UsageError(
                f"model.hf_assets_path is not the tokenizer of {model.from_hf}. Remove the setting."
            )
    _check_index(Path(model.hf_assets_path))
    if not checkpoint.initial_load_path:  # otherwise this is a branch of a run that started there
        checkpoint.initial_load_path = str(folder)
        checkpoint.initial_load_in_hf = checkpoint.initial_load_model_only = True
    return args


def check_fit(config: Config, args: Any) -> None:
    """Weights of the right size load without complaint, even if the heads, norms or RoPE are another's."""
    model, checkpoint = config.model, config.checkpoint
    family = family_of_args(args)
    if not (checkpoint.initial_load_in_hf and family and family.hf_types):
        return
    folder = Path(checkpoint.initial_load_path or model.hf_assets_path)
    if not (folder / "config.json").is_file():
        return
    hf_config, stated = read_config(folder / "config.json", family)
    theirs, ours = (
        to_hf_config(family, f"{model.name} {model.flavor}", as_dict(each)) for each in (stated, args)
    )
    # A RoPE setting that the config spells out is how a context is extended. A tied head can be given its own copy.
    chosen = {"rope_theta": model.rope_theta, "rope_scaling": model.rope_scaling_factor}
    if model.tie_embeddings is False:
        chosen["tie_word_embeddings"] = False
    for key, value in theirs.items():
        if ours.get(key) != value and chosen.get(key) is None:
            raise UsageError(
                f"{model.from_hf or folder} has {key} = {value}, but this run's model has {ours.get(key)}. "
                "Name it in model.from_hf, and remove model.flavor and the keys that reshape the model."
            )
    # A restart reads its own checkpoint. TorchTitan's own way in also takes files under names of the user's choosing.
    if not run_folder(config).saved_steps() and (model.from_hf or weight_files(folder)):
        check_pretrained(folder, hf_config, tied=is_tied(args))


def generation_settings(folder: Path) -> dict[str, Any]:
    """A model's generation_config.json, or without one, what transformers takes from its config.json."""
    if (folder / "generation_config.json").is_file():
        return read_settings(folder, "generation_config.json")
    from transformers import GenerationConfig

    known = GenerationConfig().to_dict()
    return {key: value for key, value in read_settings(folder, "config.json").items() if key in known}


def _check_index(assets: Path) -> None:
    """TorchTitan reads a number out of each file name in an index beside the tokenizer, and crashes without one."""
    index = "model.safetensors.index.json"
    for name in read_settings(assets, index).get("weight_map", {}).values():
        if not any(map(str.isdigit, name)):
            raise UsageError(
                f"TorchTitan cannot read {assets / index}, since {name} has no number. Copy the tokenizer's files to "
                "another folder, and name that in model.hf_assets_path."
            )


def model_folder(name: str) -> Path:
    """A local folder as it is, or a hub model's config, weights and tokenizer, downloaded."""
    if (path := Path(name).expanduser()).is_dir():
        return path
    fetch = partial(download, name, what=f"model.from_hf = {name!r}")
    folder = fetch(["config.json", "adapter_config.json", "model*.safetensors*", *TOKENIZER_FILES])
    if not weight_files(folder):
        fetch(["pytorch_model*.bin*"])
    if absent := [str(path.relative_to(folder)) for path in weight_files(folder) if not path.is_file()]:
        fetch(absent)
    return folder


def read_config(file: Path, family: Family | None) -> tuple[Any, Any]:
    """A config.json as transformers reads it, and as model arguments."""
    from huggingface_hub.errors import StrictDataclassError
    from transformers import AutoConfig

    try:
        values = read_settings(file.parent, file.name)
        kind = values.pop("model_type", None)
        if kind not in FAMILY_OF_HF_TYPE:
            raise UsageError(
                f"The model_type in its config.json is {kind}, not one of {', '.join(FAMILY_OF_HF_TYPE)}."
            )
        if FAMILY_OF_HF_TYPE[kind] is not family:
            raise UsageError(f'Set model.name = "{FAMILY_OF_HF_TYPE[kind].name}".')
        config = AutoConfig.for_model(kind, **values)
        return config, from_hf_config(config)
    except (OSError, ValueError, KeyError, StrictDataclassError) as error:
        raise UsageError(f"Cannot start from {file}. {error}") from error
