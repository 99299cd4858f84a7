"""What decides a run's result, taken from its config.json, as one flat dict that compares with others."""

import json
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from hashlib import sha256
from typing import Any

from torchtitan_tst.runs.description import Description, flatten
from torchtitan_tst.runs.hf_config import llama_ffn_dim
from torchtitan_tst.runs.identity import decides_result, model_definition

type Recipe = dict[str, Any]

SEEDS = ("debug.seed", "data.seed")
STEPS, SWITCH, BAG = "training.steps", "superposition.steps", "superposition.bag_size"
METHODS = ("superposition.", "stem.", "data.superposition_weights")
LENGTH = (STEPS, "lr_scheduler.total_steps")

# Settings that `recipe_of` replaces with what they resolve to.
_RESOLVED = (
    "model.hf_assets_path",
    "model.tokenizer_path",
    "superposition.ratio",
    "training.tokens",
    "checkpoint.",
)
# A digest of the model's arguments, which tells an edited flavor from the original.
DEFINITION = "model.definition"


def without(values: Mapping[str, Any], prefixes: tuple[str, ...]) -> dict[str, Any]:
    """The entries whose keys start with none of the prefixes."""
    return {key: value for key, value in values.items() if not key.startswith(prefixes)}


def recipe_of(config: Mapping[str, Any]) -> Recipe:
    """The settings of a method that is off are None, whatever the config says of them."""
    description = Description(dict(config))
    recipe = without(
        {key: value for key, value in description.settings.items() if decides_result(key)}, _RESOLVED
    )
    prints, checkpoint, tables = config["fingerprints"], config["checkpoint"], config["tables"]
    recipe |= flatten(config["schedule"], "superposition.")
    del recipe["superposition.switch_step"]
    recipe[SWITCH] = description.switch_step
    recipe["training.global_batch_size"] = config["rows_per_step"]
    module = recipe["job.custom_config_module"]
    recipe |= {
        "ranks": config["ranks"],
        "job.custom_config_module": None if module in ("", "torchtitan_tst.plugin") else module,
        DEFINITION: _definition(description),
        "earlier": "; ".join(description.earlier_settings) or None,
        "stem.layers": tables and tables["layers"],
        "data.train": prints["train"],
        "tokenizer": prints["tokenizer"],
        "data.validation": prints["validation"][-1][1] if prints["validation"] else None,
        "checkpoint.initial_load_path": None if is_branch(config) else checkpoint["initial_load_path"],
    }
    if "train_text" in prints:  # which earlier releases did not record
        recipe["data.train_text"] = prints["train_text"]
    # The first release knew initial weights only by their path, so such a run's recipe has no fingerprint of them.
    loads_weights = recipe["checkpoint.initial_load_path"] or checkpoint["initial_load_in_hf"]
    if "initial_weights" in prints or not loads_weights:
        recipe["initial_weights"] = prints.get("initial_weights")
    return dict.fromkeys(recipe) | in_force(recipe)


def _definition(description: Description) -> str:
    args = model_definition(description.model_args)
    if "ffn_dim_multiplier" in description.model_args:
        args["ffn_dim"] = llama_ffn_dim(description.model_args)
    return sha256(json.dumps(args, sort_keys=True).encode()).hexdigest()[:8]


def in_force(recipe: Recipe) -> Recipe:
    """Without the settings of a method that is off."""
    if not recipe["stem.layers"]:
        recipe = without(recipe, ("stem.",))
    return recipe if recipe[SWITCH] else without(recipe, ("superposition.", "data.superposition_"))


def is_branch(config: Mapping[str, Any]) -> bool:
    """Whether a run continues from another's full checkpoint, as opposed to only its weights or from scratch."""
    checkpoint = config["checkpoint"]
    return bool(checkpoint["initial_load_path"]) and not checkpoint["initial_load_model_only"]


def is_baseline(recipe: Recipe) -> bool:
    """Whether a run uses neither superposition nor STEM."""
    return not recipe[SWITCH] and not recipe["stem.layers"]


def differences(one: Recipe, other: Recipe, apart_from: tuple[str, ...] = ()) -> list[str]:
    """A setting that one of them lacks came with a later release, and does not count."""
    return [
        key for key, value in one.items() if other.get(key, value) != value and not key.startswith(apart_from)
    ]


def as_key(recipe: Recipe) -> frozenset[Any]:
    """Equal for equal recipes, and hashable."""
    return frozenset((key, _hashable(value)) for key, value in recipe.items())


def _hashable(value: Any) -> Any:
    if isinstance(value, dict):
        return as_key(value)
    return tuple(map(_hashable, value)) if isinstance(value, list) else value


class RecipeIndex:
    """Finds among named recipes one without `differences`, in a time that does not grow with their number."""

    def __init__(self, named: Mapping[str, Recipe], wanted: Sequence[Recipe]) -> None:
        """`wanted` are all that will be looked up."""
        recipes = [*named.values(), *wanted]
        self._common = set(recipes[0]).intersection(*recipes[1:])
        self._similar = defaultdict(list)
        for name, recipe in named.items():
            self._similar[self._key(recipe)].append((name, recipe))

    def find(self, recipe: Recipe) -> str | None:
        """The name of the first that matches."""
        similar = self._similar.get(self._key(recipe), ())
        return next((name for name, other in similar if not differences(recipe, other)), None)

    def _key(self, recipe: Recipe) -> frozenset[Any]:
        return as_key({key: recipe[key] for key in self._common})


def ratio(recipe: Recipe) -> float:
    """The share of a run's steps that is spent in superposition, to three decimal places."""
    return round((recipe[SWITCH] or 0) / recipe[STEPS], 3)


def short_name(key: str, keys: Iterable[str]) -> str:
    """`lr` for `optimizer.lr`, unless another of the keys ends so."""
    name = key.rpartition(".")[2]
    return name if sum(other.rpartition(".")[2] == name for other in keys) == 1 else key


def as_text(value: Any) -> str:
    """A setting's value for display: a string as it is, and anything else as compact JSON."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, separators=(",", ":"))
