"""Choose parameters by name, and give them optimizer settings of their own."""

from collections.abc import Collection, Iterable, Sequence
from fnmatch import fnmatchcase
from typing import Any

from torch import Tensor

Group = dict[str, Any]


def matching(names: Iterable[str], patterns: Sequence[str]) -> list[str]:
    """The names that a pattern matches, where `*` stands for any text. A pattern also matches all below a module."""
    return [
        name
        for name in names
        if any(fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*") for pattern in patterns)
    ]


def with_settings(groups: Sequence[Group], chosen: Collection[Tensor], **settings: Any) -> list[Group]:
    """The same parameter groups, but with the chosen parameters of each split off, and given `settings`."""
    ids = {id(param) for param in chosen}
    split: list[Group] = []
    for group in groups:
        for is_chosen in (False, True):
            places = [n for n, param in enumerate(group["params"]) if (id(param) in ids) == is_chosen]
            members = {
                key: [group[key][n] for n in places] for key in ("params", "param_names") if key in group
            }
            if places:
                split.append(group | (settings if is_chosen else {}) | members)
    return split
