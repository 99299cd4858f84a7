"""Varied tokenizers and model folders go in and come out again, with transformers as the judge."""

import json
import os
import subprocess
import sys
from random import Random
from unittest.mock import patch

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torchtitan.components.tokenizer import HuggingFaceTokenizer
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.hub.folders import CORPUS, TEXTS, make_model, make_tokenizer, write
from tests.hub.support import HISTC, IDS, assert_close, logits_of
from torchtitan_tst import plugin  # noqa: F401
from torchtitan_tst.data.text.tokenizer_folder import copy_tokenizer, load_encoder
from torchtitan_tst.errors import UsageError
from torchtitan_tst.hosts.titan_toml.config import load_config
from torchtitan_tst.hosts.titan_toml.model.flavors import model_args_for
from torchtitan_tst.hosts.titan_toml.registry import extended_spec
from torchtitan_tst.hub.export import export
from torchtitan_tst.hub.tokenizer import write_tokenizer
from torchtitan_tst.runs.description import Markers
from torchtitan_tst.runs.markers import encoder_markers

MESSAGES = [{"role": "user", "content": "Lamp"}]


def seeds(quick, in_all):
    return [pytest.param(seed, marks=[pytest.mark.slow] if seed >= quick else []) for seed in range(in_all)]


def exported(source, out, markers=None, vocab_size=333, pretrained=False):
    """By way of a run's copy of the folder."""
    out.mkdir()
    copy_tokenizer(source, copy := out.with_name(f"{out.name}-copy"))
    markers = markers or encoder_markers(load_encoder(copy))
    write_tokenizer(out, copy, markers, vocab_size=vocab_size, pretrained=pretrained)
    return out


def assert_same_tokenizer(ours, theirs):
    assert ours.get_vocab() == theirs.get_vocab()
    for text in [*TEXTS, "<late>"]:
        ids = theirs(text, add_special_tokens=False).input_ids
        assert ours(text, add_special_tokens=False).input_ids == ids
        for skip in (True, False):
            assert ours.decode(ids, skip_special_tokens=skip) == theirs.decode(ids, skip_special_tokens=skip)
    assert theirs.special_tokens_map.items() <= ours.special_tokens_map.items()
    assert set(ours.all_special_tokens) == set(theirs.all_special_tokens)
    for name in ("chat_template", "padding_side", "truncation_side", "model_max_length"):
        assert getattr(ours, name) == getattr(theirs, name), name
    assert ours.init_kwargs.get("my_note") == theirs.init_kwargs.get("my_note")
    if theirs.chat_template:
        assert ours.apply_chat_template(MESSAGES) == theirs.apply_chat_template(MESSAGES)


@pytest.mark.parametrize("seed", seeds(16, 300))
def test_an_exported_tokenizer_keeps_all_that_its_source_had(tmp_path, seed):
    source = make_tokenizer(tmp_path / "source", Random(seed))
    ours, theirs = (AutoTokenizer.from_pretrained(f) for f in (exported(source, tmp_path / "out"), source))
    assert_same_tokenizer(ours, theirs)

    stock, encoder = HuggingFaceTokenizer(str(source)), load_encoder(source)
    stock.tokenizer.no_truncation()
    document = stock.encode(CORPUS[0], add_bos=True, add_eos=True)
    only_separates = stock.eos_id is None and not stock.tokenizer.encode("").ids
    assert (
        ours(CORPUS[0]).input_ids
        == document[len(encoder.prefix) * only_separates : -len(encoder.suffix) or None]
    )


READ_WITH_4 = """
import json, sys
from transformers import AutoTokenizer, __version__
assert __version__.startswith("4.")
texts, found = json.loads(sys.argv[1]), []
for folder in sys.argv[2:]:
    t = AutoTokenizer.from_pretrained(folder)
    ids = t(texts).input_ids
    found.append([ids, t.batch_decode(ids, skip_special_tokens=True), t.chat_template, t.eos_token, t.pad_token])
print(json.dumps(found))
"""


@pytest.mark.slow
def test_transformers_4_reads_exported_tokenizers_as_5_does(tmp_path):
    path = os.environ.get("TRANSFORMERS_4") or pytest.skip("needs TRANSFORMERS_4")
    folders = [
        exported(make_tokenizer(tmp_path / f"{n}", Random(n)), tmp_path / f"out{n}") for n in range(60)
    ]
    command = [sys.executable, "-c", READ_WITH_4, json.dumps(TEXTS), *folders]
    found = json.loads(subprocess.check_output(command, env={**os.environ, "PYTHONPATH": path}))
    for folder, with_4 in zip(folders, found, strict=True):
        t = AutoTokenizer.from_pretrained(folder)
        ids = t(TEXTS).input_ids
        assert with_4 == [
            ids,
            t.batch_decode(ids, skip_special_tokens=True),
            t.chat_template,
            t.eos_token,
            t.pad_token,
        ]


@pytest.mark.parametrize("vocab_file", ["vocab.json", "vocab.txt"])
@pytest.mark.parametrize("merges", [None, "#version: 0.2\n# a comment\na b\n"])
def test_formats_that_only_torchtitan_reads_are_exported(tmp_path, vocab_file, merges):
    (source := tmp_path / "source").mkdir()
    words = ["[UNK]", "a", "b", "ab", "Ġ"]
    content = (
        json.dumps({word: n for n, word in enumerate(words)}) if "json" in vocab_file else "\n".join(words)
    )
    (source / vocab_file).write_text(content, "utf-8")
    if merges:
        (source / "merges.txt").write_text(merges)
    write(source / "tokenizer_config.json", {"bos_token": "<s>", "eos_token": "</s>"})
    ours, stock = (
        AutoTokenizer.from_pretrained(exported(source, tmp_path / "out")),
        HuggingFaceTokenizer(str(source)),
    )
    for text in ("ab", "b ab a"):
        assert [*ours(text).input_ids, ours.eos_token_id] == stock.encode(text, add_bos=True, add_eos=True)


def test_a_tokenizers_own_code_is_neither_run_nor_needed(assets, tmp_path):
    copy_tokenizer(assets / "tokenizer", source := tmp_path / "source")
    code = {"tokenizer_class": "MyTokenizer", "auto_map": {"AutoTokenizer": ["mine.MyTokenizer", None]}}
    write(source / "tokenizer_config.json", code | {"eos_token": "<|end|>"})
    assert AutoTokenizer.from_pretrained(exported(source, tmp_path / "out")).eos_token == "<|end|>"


@pytest.mark.parametrize("only_vocab", [True, False])
@pytest.mark.parametrize(("bos", "pretrained"), [("<|begin|>", True), ("<|end|>", True), ("<|end|>", False)])
def test_a_bos_that_only_the_settings_ask_for_is_kept(assets, tmp_path, only_vocab, bos, pretrained):
    """As in OPT's folder, which has no tokenizer.json, and DeepSeek's, whose tokenizer.json adds nothing."""
    (source := tmp_path / "source").mkdir()
    tokenizer = load_encoder(assets / "tokenizer").tokenizer
    tokenizer.post_processor = None
    tokenizer.model.save(str(source)) if only_vocab else tokenizer.save(str(source / "tokenizer.json"))
    roles = {"bos_token": bos, "eos_token": "<|end|>", "unk_token": "<|end|>"}
    write(
        source / "tokenizer_config.json", {"tokenizer_class": "GPT2Tokenizer", "add_bos_token": True, **roles}
    )
    ours = AutoTokenizer.from_pretrained(exported(source, tmp_path / "out", pretrained=pretrained))
    assert ours("def f").input_ids == [tokenizer.token_to_id(bos), *tokenizer.encode("def f").ids]
    if only_vocab:
        assert ours("def f").input_ids == AutoTokenizer.from_pretrained(source)("def f").input_ids


@pytest.mark.parametrize(
    "settings",
    [
        {"eos_token": {"content": "<|end|>", "lstrip": False}},
        {"tokenizer_class": "T5Tokenizer"},  # which is for Unigram vocabularies
        {"fast_tokenizer_files": ["tokenizer.4.0.0.json"]},
    ],
)
def test_settings_that_train_but_that_transformers_refuses_are_exported(assets, tmp_path, settings):
    copy_tokenizer(assets / "tokenizer", source := tmp_path / "source")
    write(source / "tokenizer_config.json", {"bos_token": "<|begin|>", "eos_token": "<|end|>"} | settings)
    ours = AutoTokenizer.from_pretrained(exported(source, tmp_path / "out"))
    trained = HuggingFaceTokenizer(str(source)).encode("def f", add_bos=True, add_eos=True)
    assert [*ours("def f").input_ids, ours.eos_token_id] == trained


def test_a_tokenizer_that_lacks_a_training_marker_is_refused_until_it_has_one(assets, tmp_path):
    copy_tokenizer(assets / "tokenizer", source := tmp_path / "source")
    with pytest.raises(UsageError, match="has no token 300"):
        exported(source, tmp_path / "refused", Markers((300,), 1))
    tokenizer = load_encoder(source).tokenizer
    tokenizer.add_special_tokens(["<start>"])
    tokenizer.save(str(source / "tokenizer.json"))
    ours = AutoTokenizer.from_pretrained(exported(source, tmp_path / "out", Markers((300,), 1)))
    assert ours("").input_ids == [300]


def test_a_token_that_the_model_has_no_row_for_is_left_out(assets, tmp_path, caplog):
    copy_tokenizer(assets / "tokenizer", source := tmp_path / "source")
    write(source / "special_tokens_map.json", {"pad_token": "<pad>"})
    ours = AutoTokenizer.from_pretrained(exported(source, tmp_path / "out", Markers((), 1), vocab_size=300))
    assert (len(ours), ours.pad_token) == (300, ours.eos_token) and "'<pad>' is left out" in caplog.text


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("seed", seeds(8, 150))
def test_a_run_starts_from_the_model_that_transformers_loads(train, assets, tmp_path, seed):
    folder = tmp_path / "hf"
    settings = make_model(folder, Random(seed), assets / "tokenizer")
    (file := tmp_path / "run.toml").write_text("training.seq_len = 16")
    config = load_config(train.args(tmp_path / "run", settings, file))
    builder = extended_spec(config).builder
    args = model_args_for(config, builder.stock.model_args)
    model, adapter = builder.stock.model_cls(args).eval(), builder.adapter(args, None)
    if args.enable_weight_tying:
        model.output.weight = model.tok_embeddings.weight
    state = adapter.to_hf(model.state_dict())
    dcp.load(state, storage_reader=adapter.get_hf_storage_reader(str(folder)), no_dist=True)
    model.load_state_dict(adapter.from_hf(state), strict=False)
    with torch.no_grad(), patch("torch.histc", lambda values, **bins: HISTC(values.double(), **bins).long()):
        assert_close(model(IDS), logits_of(AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(12))
def test_a_folder_comes_back_from_a_run_as_it_went_in(train, assets, tmp_path, seed):
    rng, folder = Random(seed), tmp_path / "hf"
    settings = make_model(folder, rng, make_tokenizer(tmp_path / "tokenizer", rng))
    (folder / "generation_config.json").unlink(missing_ok=True)
    generation = {"eos_token_id": [2, 4], "pad_token_id": 3, "bos_token_id": 1}
    if seed % 2:
        write(folder / "generation_config.json", generation | {"do_sample": True, "top_k": 7})
    else:
        write(folder / "config.json", json.loads((folder / "config.json").read_text()) | generation)
    (file := tmp_path / "run.toml").write_text(f"""
        training = {{steps = 1, seq_len = 16, local_batch_size = 2, mixed_precision_param = "float32"}}
        optimizer.lr = 0.0
        data.train = ["{assets}/train-text"]
    """)
    export(train(settings, config=file, nproc=1 + seed % 2).folder, tmp_path / "out")
    ours, theirs = (
        AutoModelForCausalLM.from_pretrained(f, dtype=torch.float32) for f in (tmp_path / "out", folder)
    )
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)
    assert_close(logits_of(ours), logits_of(theirs))
    for name in (*generation, "do_sample", "top_k"):
        assert getattr(ours.generation_config, name) == getattr(theirs.generation_config, name)
    assert_same_tokenizer(*(AutoTokenizer.from_pretrained(f) for f in (tmp_path / "out", folder)))
