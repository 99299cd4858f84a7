"""Name runs by their methods, and by the settings that tell them apart."""

from collections import Counter, defaultdict
from collections.abc import Iterable

from torchtitan_tst.studies.recipe import (
    BAG,
    DEFINITION,
    SEEDS,
    STEPS,
    SWITCH,
    Recipe,
    as_text,
    in_force,
    ratio,
    short_name,
)


class Labels:
    """A value that most of the runs have is stated once, in `usual`, and not in each label."""

    def __init__(self, recipes: Iterable[Recipe]) -> None:
        counts: dict[str, Counter[str]] = defaultdict(Counter)
        for recipe in recipes:
            for key, value in _settings(recipe).items():
                counts[key][as_text(value)] += 1
        self.keys = [key for key, seen in counts.items() if len(seen) > 1]
        for digest, causes in {
            DEFINITION: ("model.",),
            "initial_weights": ("model.from_hf", "checkpoint."),
        }.items():
            if any(key.startswith(causes) and key != digest for key in self.keys):  # then those say it better
                self.keys = [key for key in self.keys if key != digest]
        commonest = {key: counts[key].most_common(1)[0] for key in self.keys if key != STEPS}
        self.usual = {key: text for key, (text, n) in commonest.items() if 2 * n > counts[key].total()}

    def __call__(self, recipe: Recipe, *, steps: bool = True) -> str:
        """Such as `TST s=4 r=0.2 + STEM, lr=0.004`."""
        tst = recipe[SWITCH] and f"TST s={recipe[BAG]} r={ratio(recipe):g}"
        methods = " + ".join(filter(None, [tst, recipe["stem.layers"] and "STEM"])) or "Baseline"
        return ", ".join([methods, *self.details(recipe, steps=steps)])

    def details(self, recipe: Recipe, *, steps: bool = True) -> list[str]:
        """`name=value` for each setting that tells this run apart. `steps=False` leaves out the run's length."""
        return [
            f"{short_name(key, self.keys)}={as_text(value)}"
            for key, value in _settings(recipe).items()
            if key in self.keys and as_text(value) != self.usual.get(key) and (steps or key != STEPS)
        ]


def _settings(recipe: Recipe) -> Recipe:
    settings = {key: value for key, value in in_force(recipe).items() if key not in (*SEEDS, SWITCH, BAG)}
    if recipe["lr_scheduler.total_steps"] == recipe[STEPS]:
        settings["lr_scheduler.total_steps"] = None
    return settings
