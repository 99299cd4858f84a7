"""The batch encoder against TorchTitan's tokenizer."""

import json
import random
import shutil

import pytest
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors, trainers
from torchtitan.components.tokenizer import HuggingFaceTokenizer

from tests.data.support import make_documents
from torchtitan_tst.data.text import encoder as module
from torchtitan_tst.data.text.documents import read_documents
from torchtitan_tst.data.text.files import find_text
from torchtitan_tst.data.text.tokenizer_folder import load_encoder, resolve_tokenizer
from torchtitan_tst.errors import UsageError
from torchtitan_tst.hosts.titan_toml.data.tokenizer import as_encoder

TEXTS = ["a", "", "tea <s> and </s> <new> again", " 東京、naïve\r\n\n🙂 "]
BOTH = {"bos_token": "<s>", "eos_token": "</s>"}


def assert_like_stock(folder, texts):
    stock = HuggingFaceTokenizer(str(folder))
    expected = [stock.encode(text, add_bos=True, add_eos=True) for text in texts]
    ours, adapted = load_encoder(folder), as_encoder(stock, 10**6)
    assert [tokens.tolist() for tokens in ours.encode(texts)] == expected
    assert (ours.bos_id, ours.eos_id, ours.fingerprint) == (stock.bos_id, stock.eos_id, adapted.fingerprint)


@pytest.mark.parametrize("template", [None, "<s> $A", "$A </s>", "<s> $A </s>"])
@pytest.mark.parametrize(
    "config",
    [
        {},
        BOTH,
        {"bos_token": "<s>", "eos_token": "<s>"},
        {"bos_token": None, "eos_token": {"__type": "AddedToken", "content": "</s>"}, "add_eos_token": False},
        {"eos_token": "<new>"},
        BOTH | {"added_tokens_decoder": {"1000": {"content": "<new>", "lstrip": True, "special": False}}},
    ],
)
def test_bos_and_eos_are_added_as_torchtitan_adds_them(bpe_folder, tmp_path, template, config):
    tokenizer = Tokenizer.from_file(str(bpe_folder / "tokenizer.json"))
    if template:
        tokenizer.post_processor = processors.TemplateProcessing(
            template, special_tokens=[("<s>", 0), ("</s>", 1)]
        )
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    assert_like_stock(tmp_path, TEXTS)


def test_a_folder_of_vocab_and_merges(bpe_folder, tmp_path):
    Tokenizer.from_file(str(bpe_folder / "tokenizer.json")).model.save(str(tmp_path))
    shutil.copy(bpe_folder / "tokenizer_config.json", tmp_path)
    assert_like_stock(tmp_path, TEXTS)


@pytest.mark.parametrize("style", ["bytes", "metaspace", "llama2"])
def test_a_long_document_gives_the_same_tokens_in_pieces(bpe_folder, documents, tmp_path, monkeypatch, style):
    if style != "bytes":  # Both put a mark before the start of a text, and the second never splits words.
        tokenizer = Tokenizer(models.BPE())
        if style == "metaspace":
            tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
        else:
            tokenizer.normalizer = normalizers.Sequence(
                [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
            )
        tokenizer.train_from_iterator(documents, trainers.BpeTrainer(vocab_size=600, show_progress=False))
        tokenizer.save(str(tmp_path / "tokenizer.json"))
    monkeypatch.setattr(module, "PIECE", 600)
    texts = [
        "\n\n".join(make_documents(150, random.Random(0))),
        "short",
        "東京、" * 2000,
        "e" * 3000 + " t" * 900,
    ]
    assert_like_stock(bpe_folder if style == "bytes" else tmp_path, texts)


def test_an_endless_word_is_refused(bpe_folder):
    with pytest.raises(UsageError, match="without the end of a word"):
        load_encoder(bpe_folder).encode(["e" * (module.MAX_PIECE + 1)])


def test_truncation_and_padding_in_a_tokenizer_lose_nothing(bpe_folder, documents, tmp_path):
    shutil.copytree(bpe_folder, tmp_path, dirs_exist_ok=True)
    tokenizer = Tokenizer.from_file(str(bpe_folder / "tokenizer.json"))
    tokenizer.enable_truncation(4)
    tokenizer.enable_padding(length=4)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    limited, plain = (load_encoder(folder).encode(["a", *documents[:9]]) for folder in (tmp_path, bpe_folder))
    assert [tokens.tolist() for tokens in limited] == [tokens.tolist() for tokens in plain]


def test_a_missing_tokenizer_is_explained(tmp_path):
    with pytest.raises(UsageError, match=r"neither tokenizer\.json"):
        load_encoder(tmp_path)
    with pytest.raises(UsageError, match="there is no folder"):
        resolve_tokenizer(str(tmp_path / "absent"))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M"])
def test_hub_tokenizers_on_real_text(shared_data, name):
    texts = list(read_documents(find_text(str(shared_data / "corpus" / "validation.jsonl.zst"))[0], "text"))
    assert_like_stock(resolve_tokenizer(name), [*texts, "\n\n".join(texts)])
