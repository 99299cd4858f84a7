import json
import os
import shutil
import subprocess
import sys
import weakref
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from tests.hub.support import (
    BASE,
    FIXTURES,
    IDS,
    KINDS,
    STEPS,
    WEIGHTS_ONLY,
    assert_close,
    export_of,
    logits_of,
    run_of,
    training_model,
)
from torchtitan_tst.cli import export as command
from torchtitan_tst.data.text.tokenizer_folder import load_encoder
from torchtitan_tst.errors import UsageError
from torchtitan_tst.hub import saved_model
from torchtitan_tst.hub.export import export
from torchtitan_tst.hub.files import write_weights
from torchtitan_tst.hub.load import load
from torchtitan_tst.hub.names import as_hugging_face
from torchtitan_tst.hub.options import Loading
from torchtitan_tst.runs.families import QWEN3
from torchtitan_tst.stem import formula


def weights(folder):
    return {key: value for path in folder.glob("*.safetensors") for key, value in load_file(path).items()}


@pytest.mark.parametrize("kind", KINDS)
def test_logits_match_the_training_model_in_cached_left_padded_generation(train, kind):
    model, reference = load(export_of(train, kind), Loading(device="cpu")).model, training_model(train, kind)
    assert_close(logits_of(model), reference(IDS))

    pads = [0, 5, 11]
    mask = torch.arange(16) >= torch.tensor(pads)[:, None]
    done = model.generate(
        IDS * mask,
        attention_mask=mask.long(),
        max_new_tokens=6,
        eos_token_id=None,
        output_logits=True,
        return_dict_in_generate=True,
    )
    for tokens, logits, pad in zip(done.sequences, torch.stack(done.logits, 1), pads, strict=True):
        assert_close(logits, reference(tokens[None, pad:-1])[0, -6:])


def unpermuted(key, weight, family, args):
    return as_hugging_face(key, weight, QWEN3, args)


def test_the_comparison_sees_a_missing_rope_permutation(train, monkeypatch):
    monkeypatch.setattr(saved_model, "as_hugging_face", unpermuted)
    logits = logits_of(load(run_of(train, "dense").folder).model)
    assert (logits - training_model(train, "dense")(IDS)).abs().max() > 1e-3


@pytest.mark.parametrize(
    ("kind", "name"), [("dense", "Llama"), ("gqa-tied", "Llama"), ("qwen3", "Qwen3"), ("moe", "Qwen3Moe")]
)
def test_a_tst_model_is_a_stock_one(train, kind, name):
    folder = export_of(train, kind)
    model, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert type(model).__name__ == f"{name}ForCausalLM" and not any(report.values())
    assert not list(folder.glob("*.py")) and "auto_map" not in (folder / "config.json").read_text()
    assert len(list(folder.glob("*.safetensors"))) > 1


WITHOUT_US = """
import sys, torch
sys.modules["torchtitan_tst"] = sys.modules["torchtitan"] = None
from transformers import AutoModelForCausalLM, AutoTokenizer
ids, found = torch.load(sys.argv[1]), {}
for folder in sys.argv[2:]:
    model = AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True)
    tokens = AutoTokenizer.from_pretrained(folder, trust_remote_code=True)("def f(x): 12").input_ids
    done = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=3, eos_token_id=None)
    found[folder] = model(ids).logits.detach(), tokens, done
torch.save(found, sys.argv[1])
"""


@pytest.mark.parametrize("version", ["installed", "4"])
def test_exports_load_without_this_package(train, assets, tmp_path, version):
    environment = {**os.environ, "HF_MODULES_CACHE": str(tmp_path)}
    if version == "4":
        environment["PYTHONPATH"] = os.environ.get("TRANSFORMERS_4") or pytest.skip("needs TRANSFORMERS_4")
    folders = {kind: export_of(train, kind) for kind in KINDS}
    export(run_of(train, "stem-up").folder, tmp_path / "small", table_bits=8, table_rows=100)
    torch.save(IDS, exchange := tmp_path / "exchange.pt")
    arguments = [sys.executable, "-c", WITHOUT_US, exchange, *folders.values(), tmp_path / "small"]
    subprocess.run(arguments, env=environment, cwd=tmp_path, check=True)
    found = torch.load(exchange)
    for kind, folder in folders.items():
        logits, tokens, done = found[str(folder)]
        assert_close(logits, training_model(train, kind)(IDS))
        assert torch.equal(done[:, -3:], training_model(train, kind)(done[:, :-1])[:, -3:].argmax(-1))
        assert tokens == load_encoder(assets / "tokenizer").encode(["def f(x): 12"])[0][:-1].tolist()
    assert_close(found[str(tmp_path / "small")][0], logits_of(load(tmp_path / "small").model))
    assert (folders["stem-up"] / "formula.py").read_bytes() == Path(formula.__file__).read_bytes()


def test_a_stem_export_never_loads_as_a_stock_model(stem_export):
    with pytest.raises(ValueError, match="trust_remote_code"):
        AutoModelForCausalLM.from_pretrained(stem_export, trust_remote_code=False)


def test_tables_are_caught_up(train, stem_export):
    stale, settled = (run_of(train, "stem-up", more).state(STEPS) for more in (None, WEIGHTS_ONLY))
    for layer in (1, 3):
        assert (stale[f"stem_tables.{layer}"] - settled[f"stem_tables.{layer}"]).abs().max() > 1e-3
        torch.testing.assert_close(
            weights(stem_export)[f"model.stem_tables.{layer}.weight"], settled[f"stem_tables.{layer}"]
        )


@pytest.mark.parametrize(
    ("kind", "nproc", "settings"),
    [
        ("stem-up", 2, {}),
        pytest.param("stem-up", 4, {"parallelism.tensor_parallel_degree": 2}, marks=pytest.mark.slow),
        pytest.param("dense", 2, {"parallelism.pipeline_parallel_degree": 2}, marks=pytest.mark.slow),
        pytest.param("balanced-moe", 2, {"parallelism.expert_parallel_degree": 2}, marks=pytest.mark.slow),
        ("gqa-tied", 1, {"checkpoint.last_save_in_hf": True}),
    ],
)
def test_any_layout_gives_the_trainers_own_validation_loss(train, tmp_path, assets, kind, nproc, settings):
    run = run_of(train, kind, {**settings, "validation.steps": -1}, nproc=nproc)
    result = export(run.folder, tmp_path, held_out=[str(assets / "held-out")])
    assert result.stages[0].loss == pytest.approx(run.column("val_loss")[-1], abs=1e-4)


def test_only_one_shard_is_held_at_a_time(tmp_path):
    made = []

    def tensors():
        for number in range(10):
            assert sum(reference() is not None for reference in made) <= 3
            made.append(weakref.ref(tensor := torch.full((25,), float(number))))
            yield str(number), tensor

    write_weights(tmp_path, tensors(), shard_bytes=300)
    assert {name: tensor[0] for name, tensor in weights(tmp_path).items()} == {str(n): n for n in range(10)}


def test_superposition_is_refused_unless_asked_for(train, tmp_path):
    run = shutil.copytree(run_of(train, "dense").folder, tmp_path / "run")
    (run / f"checkpoint/step-{STEPS}/.metadata").unlink()  # as a kill during the last save leaves it
    with pytest.raises(UsageError, match=r"still in superposition.*--step 3"):
        export(run, tmp_path / "out")
    assert export(run, tmp_path / "out", step=3).step == 3
    with pytest.raises(UsageError, match=r"no step 5\. It has 3"):
        export(run, tmp_path / "other", step=5)


def test_a_failed_export_loses_and_leaves_nothing(stem_run, tmp_path):
    (tmp_path / "notes").write_text("mine")
    with pytest.raises(UsageError, match="exists already"):
        export(stem_run, tmp_path)
    with pytest.raises(UsageError, match="not a run's dump folder"):
        export(tmp_path, tmp_path / "out")
    run = shutil.copytree(stem_run, tmp_path / "run")
    os.truncate(next(run.glob(f"checkpoint/step-{STEPS}/*.distcp")), 150_000)
    with pytest.raises(UsageError, match="damaged"):
        export(run, tmp_path / "out")
    assert sorted(os.listdir(tmp_path)) == ["notes", "run"] and (tmp_path / "notes").read_text() == "mine"


def test_a_flavor_with_no_hugging_face_form_is_refused_by_name(train, tmp_path):
    run = train({**BASE, **KINDS["qwen3"], "model.flavor": "hash-moe-350m"})
    with pytest.raises(UsageError, match="hash-moe-350m"):
        export(run.folder, tmp_path)


def test_dropping_the_expert_bias_gives_the_stock_class_at_a_stated_cost(train, tmp_path):
    result = export(run_of(train, "balanced-moe").folder, tmp_path, drop_expert_bias=True)
    assert not result.remote_code and abs(result.stages[0].loss - result.stages[1].loss) > 1e-5
    assert type(AutoModelForCausalLM.from_pretrained(tmp_path)).__name__ == "Qwen3MoeForCausalLM"


def test_smaller_tables_report_their_size_and_cost(stem_run, stem_export, tmp_path, capsys):
    exact, shared, small = export(stem_run, tmp_path / "a", table_rows=100, table_bits=8).stages
    assert exact.bytes - shared.bytes == pytest.approx(2 * 233 * 48 * 4, rel=0.05)
    assert shared.bytes - small.bytes == pytest.approx(2 * 100 * 48 * 3, rel=0.05)
    assert exact.loss != shared.loss and 0 < abs(small.loss - shared.loss) < 0.01
    common, stored = load(stem_export).tokenizer("e").input_ids[-1], weights(tmp_path / "a")
    row = stored["model.stem_tables.row_of_token"][common]
    restored = stored["model.stem_tables.1.weight"][row] * stored["model.stem_tables.1.scale"][row]
    original = weights(stem_export)["model.stem_tables.1.weight"][common]
    assert (restored - original).abs().max() <= original.abs().max() / 250

    command.main([str(stem_run), "--out", str(tmp_path / "b"), "--table-bits", "8", "--dtype", "bfloat16"])
    assert "+ 8-bit tables" in capsys.readouterr().out
    assert load(tmp_path / "b").model.dtype == torch.bfloat16


@pytest.mark.parametrize("name", ["stem-v1", "stem-v2", "balanced-moe-v1"])
def test_exports_of_each_version_still_open(name, tmp_path):
    expected = json.loads((FIXTURES / "logits.json").read_text())[name]
    assert_close(
        logits_of(load(FIXTURES / name).model, torch.tensor([[0, 5, 9, 2]]))[0, -1], torch.tensor(expected)
    )
    newer = shutil.copytree(FIXTURES / name, tmp_path / name) / "config.json"
    newer.write_text(newer.read_text().replace('"version": 1', '"version": 99'))
    with pytest.raises(UsageError, match="newer torchtitan-tst"):
        load(newer.parent)


def test_a_stem_export_can_be_fine_tuned_with_recomputation(stem_export):
    grads = []
    for recompute in (False, True):
        model = load(stem_export, Loading(device="cpu")).model.train()
        if recompute:
            model.gradient_checkpointing_enable()
        sum(model(ids[None], labels=ids[None]).loss for ids in IDS).backward()
        grads.append(model.model.stem_tables["1"].weight.grad)
    torch.testing.assert_close(*grads)
    assert grads[0].any()
