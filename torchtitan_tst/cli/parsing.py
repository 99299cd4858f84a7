"""What the commands' parsers have in common."""

from typing import Annotated, Any

import tyro

from torchtitan_tst.flags import boolean_flags, with_usual_booleans
from torchtitan_tst.readable import parse_count

TokenCount = Annotated[
    int | None,
    tyro.constructors.PrimitiveConstructorSpec(
        nargs=1,
        metavar="COUNT",
        instance_from_str=lambda words: parse_count(words[0]),
        is_instance=lambda value: value is None or isinstance(value, int),
        str_from_instance=lambda value: [str(value)],
    ),
]


def parse(command: Any, *, args: list[str], prog: str, return_unknown_args: bool = False) -> Any:
    """`tyro.cli`, with our form of boolean flags."""
    args = with_usual_booleans(args, boolean_flags(command))
    return tyro.cli(command, args=args, prog=prog, return_unknown_args=return_unknown_args)  # type: ignore[call-overload]
