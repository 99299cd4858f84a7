"""What can be exported and scored goes by a model's class, and not by the name of its train spec."""

import pytest
from tokenizers import Tokenizer, decoders, models
from torchtitan.protocols.train_spec import get_train_spec

from tests.hub import own_specs
from tests.titan.test_config import plan
from torchtitan_tst.errors import UsageError
from torchtitan_tst.hosts.titan_toml.describe import description
from torchtitan_tst.hub.export import export
from torchtitan_tst.hub.load import load
from torchtitan_tst.runs.description import Description
from torchtitan_tst.runs.families import FAMILIES, LLAMA3, family_of_args, family_of_model


def spec(name):
    return {"experimental.custom_import": own_specs.__name__, "model.name": name}


@pytest.mark.parametrize("name", FAMILIES)
def test_the_table_knows_each_of_torchtitans_families_by_its_classes(name):
    stock = get_train_spec(name).builder.stock
    assert family_of_model(stock.model_cls) is FAMILIES[name]
    assert {family_of_args(args) for args in stock.model_args.values()} == {FAMILIES[name]}


def test_a_subclass_belongs_to_the_family_unless_it_computes_something_else(tiny_config):
    assert family_of_model(own_specs.OwnStart) is LLAMA3
    assert family_of_model(own_specs.OwnFunction) is family_of_model(lambda args: None) is None
    with pytest.raises(
        UsageError, match=r"Remove evaluation\.tasks.*own-function debugmodel has no Hugging Face"
    ):
        plan(tiny_config, {**spec("own-function"), "evaluation.tasks": "piqa"})
    plan(tiny_config, spec("own-function"))


def test_a_spec_with_its_own_optimizer_names_it_and_may_be_scored(tiny_config):
    planned = plan(
        tiny_config, {**spec("own-optimizer"), "optimizer.name": "Mine", "evaluation.tasks": "piqa"}
    )
    assert Description(description(planned.run, planned.sizes)).family is LLAMA3


@pytest.mark.slow
def test_a_spec_with_its_own_optimizer_is_exported(train, assets, tmp_path):
    run = train({**spec("own-optimizer"), "optimizer.name": "Mine", "validation.steps": -1})
    (stage,) = export(run.folder, tmp_path, held_out=[str(assets / "held-out")]).stages
    assert stage.loss == pytest.approx(run.column("val_loss")[-1], abs=1e-4)


@pytest.mark.slow
def test_a_spec_with_its_own_optimizer_is_scored_when_it_ends(train, evals):
    run = train({**spec("own-optimizer"), "evaluation.tasks": "piqa", "evaluation.data_dir": evals})
    assert (run.folder / "eval/step-6.json").is_file()


@pytest.mark.slow
def test_a_model_that_computes_something_else_is_not_exported_as_a_llama(train, tmp_path):
    with pytest.raises(UsageError, match="own-function debugmodel has no Hugging Face form"):
        export(train(spec("own-function")).folder, tmp_path)


@pytest.mark.slow
def test_a_specs_own_tokenizer_is_exported_as_one_that_gives_the_same_tokens(train, assets, tmp_path):
    text = {"data.train": assets / "train-text", "data.validation": assets / "held-out-text"}
    run = train({**spec("own-tokenizer"), **text, "validation.steps": -1})
    with pytest.raises(UsageError, match="tst export --tokenizer FOLDER"):  # not the unused hf_assets_path
        export(run.folder, tmp_path / "out")

    same = Tokenizer(models.BPE({chr(n): n for n in range(128)}, [], unk_token=chr(127)))
    same.decoder = decoders.Fuse()
    same.add_special_tokens(["<end>"])
    same.save(str(tmp_path / "tokenizer.json"))
    export(run.folder, tmp_path / "out", tokenizer=tmp_path)
    tokenizer = load(tmp_path / "out").tokenizer
    assert (tokenizer("def é").input_ids, tokenizer.eos_token_id) == ([100, 101, 102, 32, 127], 128)
