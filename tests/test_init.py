"""`tst init`, and what all commands share: their flags and their messages."""

import json
import subprocess
import tomllib
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.runs import ROOT
from tests.titan.test_config import plan
from torchtitan_tst.cli import init
from torchtitan_tst.cli import plan as plan_command
from torchtitan_tst.cli.parsing import parse
from torchtitan_tst.data.text.tokenizer_folder import resolve_tokenizer
from torchtitan_tst.errors import UsageError
from torchtitan_tst.hosts.titan_toml.config import load_config
from torchtitan_tst.hosts.titan_toml.model.architecture import as_dict
from torchtitan_tst.hosts.titan_toml.model.memory import on_device
from torchtitan_tst.hub.load import load
from torchtitan_tst.new_run.proposal import propose
from torchtitan_tst.new_run.write import RECIPES
from torchtitan_tst.readable import parse_count, show_bytes, show_count, show_duration
from torchtitan_tst.runs.families import family_of_args
from torchtitan_tst.runs.hf_config import to_hf_config

ODD = "a \"b\" 'c' $(d) \\e #f"


@pytest.fixture
def write(assets, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, target in (("tokens", "train"), ("tokens-val", "held-out")):
        Path(name).symlink_to(assets / target)

    def write(flags="", name="run.toml"):
        init.main([name, "--data", "tokens/", *flags.split()])
        return tomllib.loads(Path(name).read_text())

    return write


def test_the_config_trains_as_it_is(write, train, tmp_path, capsys):
    config = write("--tokens 8k --gpus 0")
    assert (
        config["data"] == {"train": ["tokens"], "validation": ["tokens-val"]}
        and "superposition" not in config
    )
    assert "too short for TST" in capsys.readouterr().err
    for key in ("train", "validation"):  # the test's ranks have another working folder
        Path("run.toml").write_text(
            Path("run.toml").read_text().replace(f'{key} = ["', f'{key} = ["{tmp_path}/')
        )
    run = train({"model.hf_assets_path": tmp_path / "tokens/tokenizer"}, config=tmp_path / "run.toml")
    assert run.column("tokens")[-1] == 8192 and run.column("val_loss") and run.saved[-1] == 4


def test_by_default_the_data_is_read_once(write):
    write("--gpus 0")
    assert 0.95 < float(plan("run.toml").data[0].split()[1]) < 1


def test_the_papers_budget_gives_the_papers_recipe(write, capsys):
    ours = write("--model tst-270m --tokens 104.8576B --gpus 8 --gpu-memory 40 --validation tokens")
    paper = tomllib.loads((ROOT / "train_configs/tst-270m.toml").read_text())
    planned = plan("run.toml", gpus=8)
    assert planned.run.config.training.steps == paper["training"]["steps"]
    assert ours["training"]["global_batch_size"] == paper["training"]["global_batch_size"]
    assert all(ours[section] == paper[section] for section in ("superposition", "optimizer", "lr_scheduler"))
    assert 18 < on_device(planned.memory) / 2**30 < 36
    assert "The data is too small" in capsys.readouterr().err


@given(
    st.integers(1, 10**13),
    st.sampled_from([0, 1, 3, 8, 64]),
    st.sampled_from([128, 576, 4096]),
    st.booleans(),
)
def test_any_proposal_fits_its_ranks_and_uses_tst_only_where_it_may_pay(tokens, gpus, width, pretrained):
    run = propose(
        tokens=tokens, data_tokens=10**9, gpus=gpus, width=width, seq_len=1024, pretrained=pretrained
    )
    assert (
        run.global_batch_size % max(gpus, 1) == 0
        and 0 < run.lr <= 4e-3
        and run.warmup_steps <= run.steps / 10
    )
    assert not run.uses_tst or (run.steps >= 3000 and not pretrained)
    assert any("too small" in warning for warning in run.warnings) == (tokens > 10**9)
    for advised in (w.split("--tokens ")[1].split()[0] for w in run.warnings if "too short" in w):
        shape = {"gpus": gpus, "width": width, "seq_len": 1024, "pretrained": False}
        assert propose(tokens=parse_count(advised), data_tokens=10**9, **shape).uses_tst


SHAPE = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
SHAPE |= {"intermediate_size": 80, "rope_theta": 777.0, "rms_norm_eps": 1e-4, "tie_word_embeddings": True}


@pytest.mark.parametrize(
    "kind",
    [
        {"model_type": "llama"},
        {"model_type": "qwen3", "head_dim": 32},
        {
            "model_type": "qwen3_moe",
            "head_dim": 32,
            "num_experts": 4,
            "num_experts_per_tok": 2,
            "norm_topk_prob": True,
        },
    ],
)
def test_a_config_without_weights_gives_its_shape(write, kind):
    Path("shape.json").write_text(json.dumps(SHAPE | kind | {"vocab_size": 99_999}), "utf-8-sig")
    assert "from_hf" not in write("--model shape.json --gpus 0")["model"]
    args = plan("run.toml").run.model_args
    built = to_hf_config(family_of_args(args), "", as_dict(args))
    expected = {
        key: value
        for key, value in (SHAPE | kind).items()
        if key != "intermediate_size" or "num_experts" not in kind
    }
    assert {key: built[key] for key in expected} == expected and built["vocab_size"] == 384


def test_a_model_with_weights_is_started_from(write):
    from transformers import LlamaConfig, LlamaForCausalLM

    LlamaForCausalLM(LlamaConfig(**SHAPE, vocab_size=300)).save_pretrained("model")
    assert write("--model model --gpus 0")["model"]["from_hf"] == "model"
    assert write("--model model --gpus 0 --no-weights", "shape.toml")["model"]["dim"] == 64


def test_the_shipped_configs_have_one_source(write):
    assert {path.resolve() for path in ROOT.glob("train_configs/*.toml")} == {
        p.resolve() for p in RECIPES.values()
    }
    ours, shipped = (
        write("--recipe stem-350m --validation tokens"),
        tomllib.loads(RECIPES["stem-350m"].read_text()),
    )
    assert {key for key in shipped if ours[key] != shipped[key]} == {"job", "model", "data"}


def test_a_shipped_config_gets_a_microbatch_that_fits_smaller_gpus(write):
    shipped = tomllib.loads(RECIPES["tst-270m"].read_text())["training"]
    flags = "--recipe tst-270m --validation tokens --gpus 8"
    assert write(flags)["training"] == shipped
    halved = {**shipped, "local_batch_size": shipped["local_batch_size"] // 2}
    assert write(f"{flags} --gpu-memory 100", "small.toml")["training"] == halved
    assert write(flags.replace("--gpus 8", "--gpus 16"), "more.toml")["training"] == halved


def test_the_batch_script_passes_any_name_on_as_text(write, tmp_path):
    config = write("--gpus 16 --model tiny --slurm --validation tokens", f"{ODD}.toml")
    assert config["job"]["dump_folder"] == f"outputs/{ODD}"
    script = Path(f"{ODD}.sbatch").read_text()
    assert "#SBATCH --nodes=2\n#SBATCH --gpus-per-node=8\n" in script
    Path("tst").write_text('#!/bin/sh\nprintf "%s\\n" "$@"')
    Path("tst").chmod(0o755)
    shown = subprocess.check_output(
        ["bash", f"{ODD}.sbatch", "--x"], env={"PATH": f"{tmp_path}:/bin:/usr/bin"}
    )
    assert shown.decode().splitlines() == ["slurm", f"{tmp_path}/{ODD}.toml", "--x"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--model tst-9b", "nor one of tiny, tst-270m"),
        ("--model ./no/such/folder", "there is no folder"),
        ("--recipe mine", "Choose from fast-1b"),
        ("--recipe tst-3b --tokens 1B", "Remove --model and --tokens"),
        ("--gpus 12 --slurm", "whole nodes"),
        ("--gpus 1 --gpu-memory 1 --model tst-600m --validation tokens", "does not fit"),
        ("--data nothing", "There is no folder nothing"),
        ("--data tokens/tokenizer", "add --tokenizer"),
    ],
)
def test_bad_input_writes_nothing(write, flags, message):
    with pytest.raises(UsageError, match=message):
        write(flags)
    assert not list(Path().glob("run.*"))


def test_an_existing_config_is_left_alone(write):
    Path("run.toml").write_text("mine")
    with pytest.raises(UsageError, match="exists already"):
        write()
    assert Path("run.toml").read_text() == "mine"


FORMS = [("{}", True), ("{no}", False), ("{} true", True), ("{} False", False), ("{}=false", False)]


@pytest.mark.parametrize(("form", "value"), FORMS)
def test_every_boolean_flag_takes_every_form(form, value):
    def words(flag):
        section, dot, name = flag.rpartition(".")
        return form.format(f"--{flag}", no=f"--{section}{dot}no-{name}").split()

    config = load_config(
        [*words("compile.enable"), *words("model.tie_embeddings"), "--data.text_field", "true"]
    )
    assert (config.compile.enable, config.model.tie_embeddings, config.data.text_field) == (
        value,
        value,
        "true",
    )

    def command(name: str, /, plain: bool = not value, may_be_unset: bool | None = None):
        return name, plain, may_be_unset

    assert parse(command, args=[*words("plain"), *words("may-be-unset"), "x"], prog="") == ("x", value, value)


@pytest.mark.parametrize("name", ["tokens/web/tokenizer", "./missing", "/no/such", "tokens/missing"])
def test_a_missing_folder_is_not_a_hub_error(write, monkeypatch, name):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    for open_it in (resolve_tokenizer, load):
        with pytest.raises(UsageError, match="there is no folder") as raised:
            open_it(name)
        assert "hub" not in str(raised.value).replace(str(Path.cwd()), "")


def test_plan_has_one_token_total_and_readable_sizes(tiny_config, capsys):
    plan_command.main([str(tiny_config)])
    shown = " ".join(capsys.readouterr().out.split())
    assert shown.count("The run reads 1,536 tokens") == shown.count("reads") == 1
    assert "k parameters" in shown and "1.6 MiB weights and their moments" in shown


def test_numbers_as_people_write_them():
    assert [parse_count(text) for text in ("450B", "4.5e11", "1.5 m", "1_000", str(1e17))] == [
        *(450 * 10**9, 450 * 10**9, 1_500_000, 1000, 10**17)
    ]
    assert [show_count(n) for n in (0, 999, 999_600, 1.414e9)] == ["0", "999", "1M", "1.41B"]
    assert [show_bytes(n) for n in (5, 4.5 * 2**20)] == ["5 B", "4.5 MiB"]
    assert [show_duration(n) for n in (0, 59.7, 187_300)] == ["0s", "1m 0s", "2d 4h"]
