"""Each command from a shell, start-up included, on the demo's model and text."""

import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks.measure import Table, seconds, show_time
from torchtitan_tst.runs.metrics_file import read_metrics

RUN = "tst-demo/methods-200"
COMMANDS = [
    "--help",
    "demo --steps 200",
    "tokenize tst-demo/train.jsonl --tokenizer tst-demo/tokenizer --out tokens",
    "init run.toml --data tst-demo/train",
    "plan demo.toml --gpus 64",
    "plan demo.toml --gpus 64 --model.n_layers 126 --model.dim 16384 --model.n_heads 128",
    "train demo.toml --training.steps 5",
    f"status {RUN}",
    f"batch {RUN} --step 100",
    f"export {RUN} --out exported",
    "generate exported import",
    f"inspect {RUN} --text tst-demo/train",
    f"report {RUN} --out report.html",
]


def suite(tokens: object) -> Iterator[Table]:
    tst = Path(sys.executable).with_name("tst")
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        for command in COMMANDS:
            where = Path(folder, "tst-demo" if "demo.toml" in command else "")
            run = partial(subprocess.run, [tst, *command.split()], cwd=where, check=True, capture_output=True)
            rows.append([f"`tst {command}`", show_time(seconds(run))])
        lines = list(read_metrics(Path(folder, RUN)))
    for phase in ("superposition", "next_token"):
        first, *_, last = (line for line in lines if line["phase"] == phase)
        time = (last["seconds"] - first["seconds"]) / (last["step"] - first["step"])
        rows.append(
            [f"A {phase.replace('_', '-')} step of that demo, validation and saves included", show_time(time)]
        )
    yield Table("One run of each.", ["Command", "Time"], rows)
