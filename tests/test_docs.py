"""The manual's examples run, its commands exist, and its links lead somewhere."""

import functools
import inspect
import re
import runpy
import shlex
import subprocess
import sys
import tomllib
from importlib import import_module

import pytest
import tyro

from tests.runs import ROOT
from torchtitan_tst.cli import COMMANDS
from torchtitan_tst.hosts.titan_toml.config import load_config

PAGES = {path: path.read_text() for path in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])}


def blocks(language):
    return [
        pytest.param(block, id=f"{path.stem}-{number}")
        for path, text in PAGES.items()
        for number, block in enumerate(re.findall(rf"^```{language}\n(.*?)^```", text, re.M | re.S))
    ]


@pytest.mark.parametrize("block", blocks("toml"))
def test_toml_examples_load(block, tmp_path):
    if "config" in tomllib.loads(block):  # a sweep file
        from torchtitan_tst.studies.sweep.file import read_sweep

        (tmp_path / "run.toml").touch()
        (tmp_path / "sweep.toml").write_text(block)
        assert read_sweep(tmp_path / "sweep.toml")
    else:
        (tmp_path / "run.toml").write_text(block)
        assert load_config([f"--job.config_file={tmp_path}/run.toml"])


def test_python_examples_run():
    examples = [
        block
        for name in ("library", "superposition", "configuration")
        for block in re.findall(r"^```python\n(.*?)^```", PAGES[ROOT / f"docs/{name}.md"], re.M | re.S)
    ]
    assert len(examples) == 4
    subprocess.run([sys.executable, "-c", "\n".join(examples)], check=True)


class Parsed(Exception):
    pass


@pytest.mark.parametrize("block", [block for block in blocks("sh") if "tst " in block.values[0]])
def test_commands_parse(block, monkeypatch):
    def stop_after_parsing(command, **kwargs):
        if inspect.isfunction(command):  # tyro would call it
            command = functools.wraps(command)(lambda *args, **kwargs: None)
        result = parse(command, **kwargs)
        raise Parsed(result[1] if kwargs.get("return_unknown_args") else [])

    parse = tyro.cli
    for line in re.findall(r"^(?:\.venv/bin/)?tst ([^>\n]*)", block.replace("\\\n", ""), re.M):
        name, *args = shlex.split(line, comments=True)
        assert name in COMMANDS
        with monkeypatch.context() as patch, pytest.raises(Parsed) as parsed:
            patch.setattr(tyro, "cli", stop_after_parsing)
            import_module(f"torchtitan_tst.cli.{name}").main(args)
        if overrides := parsed.value.args[0]:
            assert load_config(["--training.global_batch_size=16", *overrides])


def test_the_settings_page_is_what_the_dataclasses_give():
    lines = runpy.run_path(str(ROOT / "docs/config_reference.py"))["lines"]
    assert PAGES[ROOT / "docs/settings.md"] == "\n".join(lines()), "Run python docs/config_reference.py"


def test_the_readme_leads_to_every_page():
    assert all(
        f"({path.relative_to(ROOT)})" in PAGES[ROOT / "README.md"] for path in ROOT.glob("docs/**/*.md")
    )


def test_links():
    for path, text in PAGES.items():
        for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
            page = (path.parent / target).resolve() if target else path
            assert page.exists(), f"{path.name} links to {target}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
                assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings], (
                    anchor
                )


@pytest.mark.slow
def test_the_readme_goes_from_text_to_a_scored_model(assets, shared_data, tmp_path):
    """Its own commands, with flags added that make the run tiny and keep it off the network."""
    added = {
        "tokenize": f"--tokenizer {assets}/tokenizer --validation-fraction 0.1",
        "init": "--model tiny --tokens 8k --gpus 0",
        "train": "",
        "eval": f"--tasks piqa --limit 2 --max-length 512 --data-dir {shared_data.resolve()}/evals",
        "export": "",
    }
    (tmp_path / "corpus").symlink_to(assets / "train-text")
    for name, args in re.findall(r"^tst (\w+) (.*)", PAGES[ROOT / "README.md"], re.M):
        command = [sys.executable, "-m", "torchtitan_tst", name, *shlex.split(f"{args} {added.pop(name)}")]
        subprocess.run(command, cwd=tmp_path, check=True)
    assert not added and (tmp_path / "outputs/run/eval/step-4.json").is_file()
    assert any(tmp_path.glob("my-model/*.safetensors"))
