"""What decides a run's result, taken from its config.json, as one flat dict that compares with others."""

import json
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

Recipe: TypeAlias = dict[str, Any]

SEEDS = ("debug.seed", "data.seed")
STEPS, SWITCH, BAG = "training.steps", "superposition.steps", "superposition.bag_size"
METHODS = ("superposition.", "stem.", "data.superposition_weights")
LENGTH = (STEPS, "lr_scheduler.total_steps")

# Bookkeeping, and settings that `recipe_of` replaces with what they resolve to.
_LEFT_OUT = (
    *("job.", "metrics.", "profiling.", "comm.", "checkpoint.", "evaluation.", "validation."),
    *("model_args.", "schedule.", "tables", "sizes.", "lr_phases", "fingerprints.", "version", "device"),
    *("model.hf_assets_path", "model.tokenizer_path", "data.validation", "superposition.ratio"),
    *("branched_from", "train_tokens"),
)


def flatten(table: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """`{"a": {"b": 1}}` as `{"a.b": 1}`."""
    flat: dict[str, Any] = {}
    for key, value in table.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
    return flat


def without(values: Mapping[str, Any], prefixes: tuple[str, ...]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if not key.startswith(prefixes)}


def recipe_of(config: Mapping[str, Any]) -> Recipe:
    """The settings of a method that is off are None, whatever the config says of them."""
    recipe = without(flatten(config), _LEFT_OUT)
    prints, checkpoint, tables = config["fingerprints"], config["checkpoint"], config["tables"]
    recipe |= flatten(config["schedule"], "superposition.")
    recipe[SWITCH] = recipe.pop("superposition.switch_step")
    recipe["training.global_batch_size"] = recipe.pop("rows_per_step")
    recipe |= {
        "stem.layers": tables and tables["layers"],
        "data.train": prints["train"],
        "tokenizer": prints["tokenizer"],
        "data.validation": prints["validation"][-1][1] if prints["validation"] else None,
        "checkpoint.initial_load_path": None if is_branch(config) else checkpoint["initial_load_path"],
    }
    return dict.fromkeys(recipe) | in_force(recipe)


def in_force(recipe: Recipe) -> Recipe:
    """Without the settings of a method that is off."""
    off = ("stem.",) * (not recipe["stem.layers"])
    return without(recipe, off + ("superposition.", "data.superposition_") * (not recipe[SWITCH]))


def is_branch(config: Mapping[str, Any]) -> bool:
    checkpoint = config["checkpoint"]
    return bool(checkpoint["initial_load_path"]) and not checkpoint["initial_load_model_only"]


def is_baseline(recipe: Recipe) -> bool:
    return not recipe[SWITCH] and not recipe["stem.layers"]


def differences(one: Recipe, other: Recipe, apart_from: tuple[str, ...] = ()) -> list[str]:
    """A setting that one of them lacks came with a later release, and does not count."""
    return [
        key for key, value in one.items() if other.get(key, value) != value and not key.startswith(apart_from)
    ]


def ratio(recipe: Recipe) -> float:
    return round((recipe[SWITCH] or 0) / recipe[STEPS], 3)


def short_name(key: str, keys: Iterable[str]) -> str:
    """`lr` for `optimizer.lr`, unless another of the keys ends so."""
    name = key.rpartition(".")[2]
    return name if sum(other.rpartition(".")[2] == name for other in keys) == 1 else key


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, separators=(",", ":"))
