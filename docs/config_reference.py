"""Write the reference of the plugin's settings from their dataclasses: `python docs/config_reference.py`."""

import ast
import inspect
import json
import re
from collections.abc import Iterator
from dataclasses import fields
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from torchtitan_tst.runs.identity import EFFECTS, Effect
from torchtitan_tst.runs.sections import JobConfig

PAGE = Path(__file__).with_name("settings.md")
ON_A_RESUME = {Effect.APPLIED: "Applied", Effect.REFUSED: "Refused", Effect.NONE: "No effect"}
INTRODUCTION = """\
<!-- Written by config_reference.py. Edit the dataclasses, and run that. -->
# Settings

These are the keys that the plugin adds to a TorchTitan config. `python -m torchtitan_tst.train --help` lists them
together with TorchTitan's own, and [Configuration](configuration.md) says how to give them as flags.

The last column says what a new value does when a run is resumed.
[Clusters](clusters.md#change-a-setting-on-a-resume)
has the exceptions.
"""


def docstrings(section: type) -> dict[str, str]:
    """The text under each field, on one line."""
    body = ast.parse(inspect.getsource(section)).body[0].body
    return {
        field.target.id: " ".join(text.value.value.split())
        for field, text in pairwise(body)
        if isinstance(field, ast.AnnAssign) and isinstance(text, ast.Expr)
    }


def choices(kind: Any) -> list[str]:
    if get_origin(kind) is Literal:
        return list(get_args(kind))
    return [choice for part in get_args(kind) for choice in choices(part)]


def plain(text: str) -> str:
    """Outside code spans, Markdown would take these characters for its own."""
    parts = text.split("`")
    return "`".join(part if n % 2 else re.sub(r"([*<|])", r"\\\1", part) for n, part in enumerate(parts))


def lines() -> Iterator[str]:
    yield INTRODUCTION
    for section in fields(JobConfig):
        yield f"## `[{section.name}]`\n\n{plain(section.type.__doc__)}\n"
        yield "| Key | Default | Meaning | On a resume |\n| --- | --- | --- | --- |"
        texts, defaults = docstrings(section.type), vars(section.type())
        for key in fields(section.type):
            default = "unset" if defaults[key.name] is None else f"`{json.dumps(defaults[key.name])}`"
            allowed = ", ".join(f"`{choice}`" for choice in choices(key.type))
            meaning = plain(texts[key.name]) + (f" One of {allowed}." if allowed else "")
            effect = ON_A_RESUME[EFFECTS[f"{section.name}.{key.name}"]]
            yield f"| `{key.name}` | {default} | {meaning} | {effect} |"
        yield ""


if __name__ == "__main__":
    PAGE.write_text("\n".join(lines()))
