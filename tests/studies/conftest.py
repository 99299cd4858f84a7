import json
from copy import deepcopy

import pytest

from tests.studies.laws import FLOPS, POSITIONS, law


@pytest.fixture
def sweep_file(tiny_config, tmp_path):
    def write(text):
        (tmp_path / "sweep.toml").write_text(f"config = {json.dumps(str(tiny_config))}\n{text}", "utf-8")
        return tmp_path / "sweep.toml"

    return write


@pytest.fixture
def plan(sweep_file, tmp_path):
    """A sweep's jobs, as `tst sweep` would plan them now."""
    from torchtitan_tst.studies.sweep.branches import plan_jobs
    from torchtitan_tst.studies.sweep.file import read_sweep
    from torchtitan_tst.studies.sweep.resolve import resolve

    out = tmp_path / "runs"
    return lambda text, *flags: plan_jobs(resolve(read_sweep(sweep_file(text)), list(flags), 1, out), out)


@pytest.fixture
def synthetic(train, tmp_path):
    """Writes a dump folder whose run is worth `worth` baseline steps a step, under a known scaling law."""
    template = json.loads((train.once().folder / "config.json").read_text())

    def write(steps, seed=0, *, bag=1, ratio=0.25, worth=1.0, flops=FLOPS, until=None, name=None, **sections):
        config, switch = deepcopy(template), round(ratio * steps) * (bag > 1)
        config["training"]["steps"] = config["lr_phases"]["total"] = steps
        config["debug"]["seed"] = config["data"]["seed"] = seed
        config["schedule"] |= {"switch_step": switch, "bag_size": bag}
        config["sizes"]["flops_per_position"], config["train_tokens"] = flops, None
        for section, values in sections.items():
            config[section] = (config[section] or {}) | values if isinstance(values, dict) else values
        folder = tmp_path / "runs" / (name or str(len(list(tmp_path.glob("runs/*")))))
        folder.mkdir(parents=True)
        (folder / "config.json").write_text(json.dumps(config))
        lines = [
            {
                "step": step,
                "tokens": POSITIONS * (step + min(step, switch) * (bag - 1)),
                "positions": POSITIONS * step,
                "seconds": step * (0.11 if switch else 0.1),
                "val_loss": law(step * worth) + 0.02 * seed + 3 * (step <= switch) + 0.1 * (step < steps),
            }
            for step in sorted({switch, *range(0, steps + 1, steps // 20), steps} - {0})
            if step <= (until or steps)
        ]
        (folder / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
        return folder

    return write
