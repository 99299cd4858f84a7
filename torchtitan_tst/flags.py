"""One form for every boolean flag: `--x` and `--no-x`, or with a value, `--x true` and `--x false`.

tyro, which parses all our flags, takes only the first for a `bool`, and only `--x True` for one that may be unset.
"""

from collections.abc import Mapping, Sequence
from dataclasses import is_dataclass
from typing import Any, get_type_hints

WORDS = {"true": True, "false": False}


def boolean_flags(options: Any, prefix: str = "") -> dict[str, bool]:
    """The boolean flags of a dataclass or a function, such as `checkpoint.enable`, with whether each may be unset."""
    flags = {}
    for name, kind in get_type_hints(options).items():
        flag = prefix + name.replace("_", "-")
        if kind in (bool, bool | None):
            flags[flag] = kind is not bool
        elif is_dataclass(
            kind
        ):  # a config's section has its name in its flags, and a command's options do not
            flags |= boolean_flags(kind, f"{flag}." if is_dataclass(options) else "")
    return flags


def with_usual_booleans(args: Sequence[str], flags: Mapping[str, bool]) -> list[str]:
    """`args`, with each of these flags in the form that tyro takes."""
    rest, result = list(args), []
    while rest:
        name, equals, word = (arg := rest.pop(0)).partition("=")
        section, dot, last = name.removeprefix("--").replace("_", "-").rpartition(".")
        negated = section + dot + last not in flags and last.startswith("no-")
        last = last.removeprefix("no-") if negated else last
        flag = section + dot + last
        if name.startswith("--") and flag in flags:
            if not (equals or negated) and rest and rest[0].lower() in (*WORDS, "none"):
                word = rest.pop(0)
                arg = f"{name}={word}"
            if (value := WORDS.get(word.lower() or "true")) is not None:
                value ^= negated
                arg = (
                    f"--{flag}={value}" if flags[flag] else f"--{section}{dot}{'' if value else 'no-'}{last}"
                )
        result.append(arg)
    return result
