"""The config that a dump folder keeps, with which its run can be launched from anywhere."""

from pathlib import Path
from typing import Any

import tomlkit

from torchtitan_tst.hosts.titan_toml.config import HERE, Config, flat_settings
from torchtitan_tst.runs.description import from_anywhere

LEFT_OUT = (
    "job.config_file",
    "checkpoint.load_step",
    "model.tokenizer_path",
)
# The two entry points have different defaults for these, or take a missing one to mean something.
ALWAYS = ("checkpoint.enable", "checkpoint.last_save_model_only", "validation.enable")
PATHS = (
    *(
        "data.train",
        "data.validation",
        "training.dataset_path",
        "validation.dataset_path",
        "evaluation.data_dir",
    ),
    *("model.from_hf", "checkpoint.initial_load_path", "parallelism.pipeline_parallel_schedule_csv"),
)


def launch_config(config: Config) -> str:
    """As TOML: the settings that are not defaults, with absolute paths, and without a rollback."""
    defaults, settings = flat_settings(type(config)()), flat_settings(config)
    kept = {key: value for key, value in settings.items() if value != defaults.get(key) or key in ALWAYS}
    if config.training.tokens is not None:
        kept.pop("training.steps", None)
    kept |= {"job.dump_folder": HERE, "model.hf_assets_path": f"{HERE}/tokenizer"}
    if config.checkpoint.initial_load_in_hf and not config.checkpoint.initial_load_path:
        kept["checkpoint.initial_load_path"] = config.model.hf_assets_path  # TorchTitan's default for it
    sections: dict[str, Any] = {}
    for key, value in kept.items():
        if key in LEFT_OUT or value is None:
            continue
        if key in PATHS:
            value = (
                [from_anywhere(v, Path()) for v in value]
                if isinstance(value, list)
                else from_anywhere(value, Path())
            )
        *names, name = key.split(".")
        table = sections
        for section in names:
            table = table.setdefault(section, {})
        table[name] = value
    return tomlkit.dumps(sections)
