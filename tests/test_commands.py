import graphlib
import subprocess
import sys
from importlib.metadata import version

import pytest

from tests.runs import ROOT, Result


def run(*command, cwd=None, code=0):
    result = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True)
    assert result.returncode == code, result.stdout + result.stderr
    return result.stdout + result.stderr


def tst(*args, **how):
    return run(sys.executable, "-m", "torchtitan_tst", *args, **how)


@pytest.mark.parametrize(
    ("code", "absent"),
    [
        ("import sys, torchtitan_tst.cli as cli; sys.argv[1:] = ['--help']; cli.main()", "torch"),
        ("import sys, torchtitan_tst.cli.slurm, torchtitan_tst.cli.train", "torch"),
        (
            "import sys, torchtitan_tst.cli.status, torchtitan_tst.cli.switch, torchtitan_tst.cli.rollback",
            "torch",
        ),
        ("import sys; from torchtitan_tst import bag_cross_entropy, bag_embedding, fold", "torchtitan"),
    ],
)
def test_imports_stay_light(code, absent):
    loaded = run(sys.executable, "-c", f"{code}; print(*sys.modules)").split()
    assert not {absent, "transformers", "lm_eval"} & set(loaded)


def test_plan_shows_the_run_and_then_what_is_missing(assets):
    config, tokenizer = ROOT / "train_configs/stem-1b.toml", assets / "tokenizer"
    shown = " ".join(tst("plan", config, "--gpus", "64", "--model.hf_assets_path", tokenizer, code=1).split())
    assert (
        "6.67B parameters, 1.41B active" in shown
        and "tst plan: data.train" in shown
        and "Traceback" not in shown
    )


def test_the_version_is_the_installed_one():
    assert tst("--version") == f"torchtitan-tst {version('torchtitan-tst')}\n"


def check_demo(output, folder):
    ours, baseline = Result(folder / "methods-20"), Result(folder / "baseline-20")
    assert set(ours.column("phase")) == {"superposition", "next_token"} and ours.column("table_grad_norm")
    assert set(baseline.column("phase")) == {"next_token"}
    assert all(f"{run.column('val_loss')[-1]:.3f}" in output for run in (ours, baseline))
    assert (folder / "loss.png").read_bytes().startswith(b"\x89PNG")
    assert output.splitlines()[-1].startswith("  tst init run.toml --data ")
    assert "def read_file(path):" in output


@pytest.mark.slow
def test_demo(tmp_path):
    check_demo(tst("demo", "--stem", "--steps", "20", "--out", tmp_path), tmp_path)


def test_demo_leaves_other_folders_alone(tmp_path):
    (tmp_path / "train.jsonl").write_text("mine")
    assert "holds other files" in tst("demo", "--out", tmp_path, code=1)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_demo_when_installed_outside_the_checkout(tmp_path, source):
    pip = [sys.executable, "-m", "pip"]
    package = f"git+{ROOT.resolve().as_uri()}"
    if source == "wheel":
        run("git", "clone", ROOT, tmp_path / "clone")
        run(*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, tmp_path / "clone")
        [package] = tmp_path.glob("*.whl")
    run(*pip, "install", "--no-deps", "--target", tmp_path / "site", package)
    python = ["env", f"PYTHONPATH={tmp_path / 'site'}", sys.executable]
    assert str(tmp_path) in run(*python, "-c", "import torchtitan_tst as t; print(t.__file__)", cwd=tmp_path)
    assert (tmp_path / "site/torchtitan_tst/studies/report/page.html.jinja").is_file()
    script = run(*python, tmp_path / "site/bin/tst", "slurm", "--script", cwd=tmp_path)
    assert script == (ROOT / "launch/slurm.sbatch").read_text()
    check_demo(
        run(*python, tmp_path / "site/bin/tst", "demo", "--steps", "20", cwd=tmp_path), tmp_path / "tst-demo"
    )


def test_no_two_files_import_each_other_even_indirectly():
    import grimp  # It comes with the linters, which a machine that runs only the GPU tests lacks.

    graph = grimp.build_graph("torchtitan_tst", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) == len(imports)  # a cycle raises
