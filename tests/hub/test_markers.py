"""An export begins and ends a text as its run's documents did."""

import json
import shutil
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from tests.hub.support import STEPS, run_of
from tests.titan.test_config import plan
from torchtitan_tst.cli import export as command
from torchtitan_tst.data.text.tokenizer_folder import load_encoder
from torchtitan_tst.errors import UsageError
from torchtitan_tst.hosts.titan_toml.describe import description
from torchtitan_tst.hub.export import export
from torchtitan_tst.hub.generate import generate
from torchtitan_tst.hub.load import load
from torchtitan_tst.hub.loaded import encode_prompt
from torchtitan_tst.hub.options import Loading
from torchtitan_tst.hub.saved_model import SavedModel

BOS, EOS = 0, 1
MASK = {"model.attn_type": "flex", "model.attn_mask_type": "block_causal"}


@pytest.fixture
def shards(assets, tmp_path):
    def write(start, end, length=None):
        """Another tool's, with no header and no manifest."""
        texts = [json.loads(line)["text"] for line in (assets / "held-out-text/text.jsonl").open()]
        documents = [tokens[1:-1] for tokens in load_encoder(assets / "tokenizer").encode(texts)]
        if length:
            documents = [np.resize(np.concatenate(documents), length)] * 2
        tokens = np.concatenate([[*start, *document, *end] for document in documents])
        path = tmp_path / f"tokens-{len(start)}{len(end)}.bin"
        tokens.astype("<u2").tofile(path)
        return {"data.train": path, "data.dtype": "uint16"}

    return write


@pytest.fixture
def one_marker(assets, tmp_path):
    """Settings for a tokenizer whose BOS is its EOS, as GPT-2's and SmolLM2's."""
    folder = shutil.copytree(assets / "tokenizer", tmp_path / "one-marker")
    (folder / "tokenizer_config.json").write_text(
        json.dumps(dict.fromkeys(["bos_token", "eos_token"], "<|end|>"))
    )
    text = {"data.train": assets / "train-text", "data.validation": assets / "held-out-text"}
    return {"model.hf_assets_path": folder, **text}


def recorded(config, settings):
    planned = plan(config, settings)
    markers = description(planned.run, planned.sizes)["document_markers"]
    return markers["start"], markers["end"]


@pytest.mark.parametrize(
    ("start", "end", "length", "expected"),
    [
        ([BOS], [EOS], None, ([BOS], EOS)),
        ([], [EOS], None, ([], EOS)),
        ([BOS], [], None, ([BOS], BOS)),
        ([], [], None, ([], None)),
        ([BOS], [EOS], 1_000_003, ([BOS], EOS)),  # documents longer than the whole sample
        ([], [EOS], 1_000_003, ([], EOS)),
    ],
)
def test_other_tools_shards_are_sampled(tiny_config, shards, start, end, length, expected):
    assert recorded(tiny_config, shards(start, end, length)) == expected


def test_our_own_shards_and_text_follow_the_tokenizer(tiny_config, assets):
    for data in ("train", "train-text"):
        assert recorded(tiny_config, {"data.train": assets / data}) == ([BOS], EOS)


@pytest.mark.parametrize(("weights", "start"), [([1, 3], []), ([3, 1], [BOS])])
def test_a_mix_follows_its_largest_share(tiny_config, assets, shards, tmp_path, weights, start):
    ours = f'["{assets}/train"]'
    mix = f'["{assets}/train", "{shards([], [EOS])["data.train"]}"]\nweights = {weights}'
    (config := tmp_path / "run.toml").write_text(tiny_config.read_text().replace(ours, mix))
    assert recorded(config, {"data.dtype": "uint16"}) == (start, EOS)


def test_a_document_mask_hides_a_bos_that_is_also_eos(tiny_config, one_marker):
    assert recorded(tiny_config, one_marker) == ([EOS], EOS)
    assert recorded(tiny_config, one_marker | MASK) == ([], EOS)
    assert recorded(tiny_config, MASK) == ([BOS], EOS)


def test_a_model_that_never_saw_bos_is_never_given_one(train, shards, assets, tmp_path, capsys):
    source = shutil.copytree(assets / "tokenizer", tmp_path / "tokenizer")
    settings = {"bos_token_id": BOS, "eos_token_id": [7, 9], "do_sample": True, "repetition_penalty": 9.0}
    (source / "generation_config.json").write_text(json.dumps(settings))
    (source / "chat_template.jinja").write_text("{{ messages[0].content }}")
    run = train({**shards([], [EOS]), "model.hf_assets_path": source})
    shutil.rmtree(source)
    (run.folder / "tokenizer/chat_template.jinja").unlink()  # the checkpoint describes itself

    loaded = load(run.folder)
    bare = loaded.tokenizer("def f", add_special_tokens=False).input_ids
    assert loaded.tokenizer("def f").input_ids == bare and loaded.token_before_text == EOS
    assert (loaded.tokenizer.bos_token_id, loaded.tokenizer.chat_template) == (
        BOS,
        "{{ messages[0].content }}",
    )
    kept = loaded.model.generation_config
    assert (kept.bos_token_id, kept.eos_token_id, kept.repetition_penalty) == (EOS, [7, 9, EOS], 9.0)
    text = generate(loaded, "def f", max_new_tokens=9)
    kept.repetition_penalty, kept.do_sample = 1.0, False
    assert generate(loaded, "def f", max_new_tokens=9) == text

    command.main([str(run.folder), "--out", str(tmp_path / "out"), "--bos", "True"])
    assert "export with --bos False" in capsys.readouterr().out
    assert AutoTokenizer.from_pretrained(tmp_path / "out")("def f").input_ids == [BOS, *bare]
    assert load(run.folder, Loading(bos=True)).token_before_text is None


@pytest.mark.parametrize(("masked", "eos", "start"), [(False, "<|end|>", [BOS]), (True, "<|begin|>", [])])
def test_a_checkpoint_without_the_record_follows_its_tokenizer_and_mask(train, tmp_path, masked, eos, start):
    run = shutil.copytree(run_of(train, "dense").folder, tmp_path / "run")
    checkpoint = run / f"checkpoint/step-{STEPS}"
    values = json.loads((checkpoint / "description.json").read_text())
    for key in ("family", "document_markers", "tokenizer_probe", "pretrained"):
        del values[key]
    if masked:
        values["model_args"]["attn_mask_type"] = "block_causal"
    (checkpoint / "description.json").write_text(json.dumps(values))
    (checkpoint / "tokenizer/tokenizer_config.json").write_text(
        json.dumps({"bos_token": "<|begin|>", "eos_token": eos})
    )
    assert list(SavedModel.open(run).markers.start) == start
    if not masked:
        assert export(run, tmp_path / "out").tokenizer.start == (BOS,)


def test_a_text_is_predicted_from_a_training_marker_whatever_bos_the_config_names(stem_export):
    loaded = load(stem_export, Loading(bos=False))
    loaded.model.config.bos_token_id = 77
    assert loaded.token_before_text == BOS
    loaded.model.config.document_markers["start"] = []
    assert loaded.token_before_text == EOS


def test_a_tokenizer_with_no_marker_and_no_line_break_still_has_a_first_context(stem):
    words = Tokenizer(models.WordLevel({"[UNK]": 0, "a": 1}, unk_token="[UNK]"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    model = SimpleNamespace(config=SimpleNamespace(document_markers={"start": [], "end": None}))
    loaded = replace(stem, model=model, tokenizer=PreTrainedTokenizerFast(tokenizer_object=words))
    assert loaded.token_before_text == 0


def test_only_the_ids_in_a_models_generation_settings_change_its_text(stem, stem_export, tmp_path):
    text = generate(stem, "def f", max_new_tokens=9)
    first = stem.model(encode_prompt(stem, "def f")).logits[0, -1].argmax().item()
    path = shutil.copytree(stem_export, tmp_path / "model") / "generation_config.json"
    settings = {"bad_words_ids": [[first]], "stop_strings": ["x"], "return_dict_in_generate": True}
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))
    loaded = load(path.parent)
    assert generate(loaded, "def f", max_new_tokens=9) == text
    assert loaded.model.generation_config.stop_strings == ["x"]
    loaded.model.generation_config.eos_token_id = [EOS, first]
    assert generate(loaded, "def f", max_new_tokens=9) == generate(stem, "def f", max_new_tokens=1) != text


def test_markers_of_a_later_release_are_refused(stem_export, tmp_path):
    config = shutil.copytree(stem_export, tmp_path / "newer") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"document_markers": {"version": 2}}))
    with pytest.raises(UsageError, match="newer torchtitan-tst"):
        load(config.parent)
