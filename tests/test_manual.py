"""The tutorial and each how-to page, run as they are written, from an installed wheel in an empty folder.

Blocks marked `console` need a cluster or the internet, and are left out.
"""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.runs import ROOT
from tests.test_commands import run

pytestmark = pytest.mark.slow

# Something that each page's commands must print, to show that they did what it says.
HOW_TO = {
    "add-to-a-torchtitan-config": "Superposition ended with step 3",
    "average-checkpoints": "Exported the mean of steps",
    "change-the-mix": "/more, part-",
    "edit-what-a-model-knows": "reads the rows of [' return']",
    "end-superposition-early": "superposition.ratio = null, was 0.9",
    "extend-a-finished-run": "extended, from before the decay",
    "find-out-whether-a-method-pays": "Over 2 seeds",
    "ramp-the-batch-size": "2,048 then 4,096 then 8,192 positions",
    "recover-from-a-loss-spike": 'optimizer.lr_scale_from = ["201: 0.5"]',
    "start-a-run-on-gpus": "The data is too small",
    "watch-a-run": "bits_per_byte/held-out.jsonl",
}


@pytest.fixture(scope="module")
def follow(tmp_path_factory):
    """Runs a page's commands in a folder, with nothing of the package in sight but its wheel."""
    home, pip = tmp_path_factory.mktemp("installed"), [sys.executable, "-m", "pip"]
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, home)
    shutil.copytree(ROOT / "torchtitan_tst", home / "torchtitan_tst")
    run(*pip, "wheel", "--no-deps", "--wheel-dir", home, home)
    run(*pip, "install", "--no-deps", "--target", home / "site", *home.glob("*.whl"))
    path = f"{home}/site/bin:{Path(sys.executable).parent}:{os.environ['PATH']}"
    env = {**os.environ, "PATH": path, "PYTHONPATH": str(home / "site"), "CUDA_VISIBLE_DEVICES": ""}

    def follow(page, folder):
        script = "".join(re.findall(r"^```sh\n(.*?)^```", (ROOT / "docs" / page).read_text(), re.M | re.S))
        done = subprocess.run(
            ["bash", "-ec", script], cwd=folder, env=env, capture_output=True, text=True, timeout=900
        )
        assert done.returncode == 0, (done.stdout + done.stderr)[-6000:]
        return done.stdout + done.stderr

    where = subprocess.check_output(
        ["python", "-c", "import torchtitan_tst as t; print(t.__file__)"], cwd="/", env=env
    )
    assert where.decode().startswith(str(home / "site"))
    return follow


@pytest.fixture(scope="module")
def after_the_tutorial(follow, tmp_path_factory):
    folder = tmp_path_factory.mktemp("practice")
    follow("tutorial.md", folder)
    return folder


def test_the_tutorial_ends_with_a_model_that_beats_guessing(after_the_tutorial):
    [scores] = after_the_tutorial.glob("outputs/run/eval/step-*.json")
    assert json.loads(scores.read_text())["results"]["next_line"]["acc_norm,none"] > 0.25
    assert any(after_the_tutorial.glob("my-model/*.safetensors"))


@pytest.mark.parametrize("page", sorted(path.stem for path in ROOT.glob("docs/how-to/*.md")))
def test_a_how_to_page(follow, after_the_tutorial, tmp_path, page):
    shutil.copytree(after_the_tutorial, tmp_path, dirs_exist_ok=True)
    assert HOW_TO[page] in follow(f"how-to/{page}.md", tmp_path)
