"""Find the Hugging Face model that a run starts from, and refuse one that does not fit the run."""

from pathlib import Path
from typing import Any

from torchtitan.config import job_config as stock

from torchtitan_tst.data.text.tokenizer_folder import TOKENIZER_FILES, load_encoder, resolve_tokenizer
from torchtitan_tst.errors import UsageError
from torchtitan_tst.hosts.titan_toml.config import Config
from torchtitan_tst.hosts.titan_toml.model.architecture import as_dict, from_hf_config
from torchtitan_tst.runs.hf_config import FAMILY_OF, to_hf_config


def start_from_hf(config: Config) -> Any:
    """Point the run at the weights and tokenizer of `model.from_hf`. Returns its model arguments."""
    model, checkpoint = config.model, config.checkpoint
    assert model.from_hf is not None
    if model.flavor != stock.Model.flavor:
        raise UsageError(f"model.from_hf gives the model's shape. Remove model.flavor = {model.flavor!r}.")
    if not checkpoint.enable:
        raise UsageError("model.from_hf needs checkpoint.enable = true, or its weights would not be loaded.")
    folder = _folder(model.from_hf)
    args = _model_args(folder, model.name)
    model.context_length = model.context_length or args.max_seq_len
    if model.hf_assets_path == stock.Model.hf_assets_path:
        model.hf_assets_path = str(folder)
    elif any((folder / name).is_file() for name in TOKENIZER_FILES):
        theirs, ours = (load_encoder(path) for path in (folder, resolve_tokenizer(model.hf_assets_path)))
        if theirs.fingerprint != ours.fingerprint:
            raise UsageError(
                f"model.hf_assets_path is not the tokenizer of {model.from_hf}. Remove the setting."
            )
    if not checkpoint.initial_load_path:  # otherwise this is a branch of a run that started there
        checkpoint.initial_load_path = str(folder)
        checkpoint.initial_load_in_hf = checkpoint.initial_load_model_only = True
    return args


def check_fit(config: Config, args: Any) -> None:
    """Weights of the right size load without complaint, even if the heads, norms or RoPE are another's."""
    model, checkpoint = config.model, config.checkpoint
    if not checkpoint.initial_load_in_hf or model.name not in FAMILY_OF.values():
        return
    folder = Path(checkpoint.initial_load_path or model.hf_assets_path)
    if not (folder / "config.json").is_file():
        return
    theirs, ours = (
        to_hf_config(model.name, model.flavor, as_dict(each))
        for each in (_model_args(folder, model.name), args)
    )
    # A RoPE setting that the config spells out is how a context is extended.
    chosen = {"rope_theta": model.rope_theta, "rope_scaling": model.rope_scaling_factor}
    for key, value in theirs.items():
        if ours.get(key) != value and chosen.get(key) is None:
            raise UsageError(
                f"{model.from_hf or folder} has {key} = {value}, but this run's model has {ours.get(key)}. "
                "Name it in model.from_hf, and remove model.flavor and the keys that reshape the model."
            )


def _folder(name: str) -> Path:
    if (path := Path(name).expanduser()).is_dir():
        return path
    from huggingface_hub import snapshot_download

    try:
        wanted = ["config.json", "model*.safetensors*", *TOKENIZER_FILES]
        return Path(snapshot_download(name, allow_patterns=wanted))
    except Exception as error:  # The hub client's errors have no common base.
        raise UsageError(
            f"model.from_hf = {name!r} is not a folder, and the hub did not give it: {error}"
        ) from error


def _model_args(folder: Path, family: str) -> Any:
    from transformers import AutoConfig, PretrainedConfig

    try:
        kind = PretrainedConfig.get_config_dict(folder)[0].get("model_type")
        if kind not in FAMILY_OF:
            raise UsageError(
                f"The model_type in its config.json is {kind}, not one of {', '.join(FAMILY_OF)}."
            )
        if FAMILY_OF[kind] != family:
            raise UsageError(f'Set model.name = "{FAMILY_OF[kind]}".')
        return from_hf_config(AutoConfig.from_pretrained(folder, trust_remote_code=False))
    except (OSError, ValueError) as error:
        raise UsageError(f"Cannot start from {folder}. {error}") from error
