import platform
import re
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Literal

import torch
import tyro

from benchmarks import commands, head, steps, tables
from benchmarks.measure import DEVICE, GPU, Table, read_tokens

Suite = Literal["head", "tables", "step", "levers", "study", "memory", "stem-step", "commands"]
SUITES: dict[str, Callable[[Any], Iterator[Table]]] = {
    "head": head.suite,
    "tables": tables.suite,
    "step": steps.superposition,
    "levers": steps.levers,
    "study": steps.study,
    "memory": steps.memory,
    "stem-step": steps.stem,
    "commands": commands.suite,
}
PAGE = Path(__file__).parent.parent / "docs/performance.md"


def hardware() -> str:
    if GPU:
        return f"{torch.cuda.get_device_name()}, bf16, torch {torch.__version__}"
    names = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()) or [platform.machine()]
    cores = "1 core" if torch.get_num_threads() == 1 else f"{torch.get_num_threads()} cores"
    return f"{cores} of an {names[0]}, fp32, torch {torch.__version__}"


def main(
    suites: tuple[Suite, ...] = (),
    /,
    tokens: Path | None = None,
    write: Path | None = None,
    minutes: float | None = 7 if GPU else None,
) -> None:
    """Check that the rivals agree with us, and time them in turns. Uses the GPU if there is one.

    Args:
        suites: Which to run. Unset: all.
        tokens: Shards of real text, from `tst tokenize`. All suites but head and commands need them.
        write: A copy of docs/performance.md, or that page itself, to update after every table.
        minutes: Start no suite after this long.
    """
    chosen = suites or tuple(SUITES)
    if tokens is None and set(chosen) - {"head", "commands"}:
        raise SystemExit("These suites need --tokens.")
    ids, start = tokens and read_tokens(tokens), time.monotonic()
    for name in chosen:
        if minutes and time.monotonic() - start > 60 * minutes:
            print(f"Out of time before {name}.")
            continue
        text = f"On {hardware()}.\n"
        for table in SUITES[name](ids):
            print(table, flush=True)
            text += f"\n{table}"
            if write:
                marker = f"<!-- {name} on {DEVICE.type} -->\n"
                before, _, rest = (write if write.exists() else PAGE).read_text().partition(marker)
                write.write_text(before + marker + text + rest[rest.index("<!-- end -->") :])


if __name__ == "__main__":
    tyro.cli(main, prog="python -m benchmarks")
