import copy
import json
from typing import get_args

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from tests.hub.support import FIXTURES, logits_of
from torchtitan_tst.cli import edit as command
from torchtitan_tst.errors import UsageError
from torchtitan_tst.hub.edit import Edit, next_tokens
from torchtitan_tst.hub.load import load
from torchtitan_tst.hub.loaded import encode_prompt
from torchtitan_tst.hub.options import Loading
from torchtitan_tst.stem.edits import Scheme, replacement


def on(loaded, text):
    return logits_of(loaded.model, encode_prompt(loaded, text))


@pytest.mark.parametrize(
    ("scheme", "target", "length", "keep", "expected"),
    [
        *((scheme, [1, 2], 2, (), [1, 2]) for scheme in get_args(Scheme)),
        ("pad-left", [1, 2], 3, (), [0, 1, 2]),
        ("pad-right", [1, 2], 3, (), [1, 2, 0]),
        ("pad-left", [1, 2, 3], 2, (), [2, 3]),
        ("pad-right", [1, 2, 3], 2, (), [1, 2]),
        ("copy", [1, 2], 5, (), [1, 2, 1, 2, 1]),
        ("subset", [1, 2, 3, 4], 2, (), [2, 4]),
        ("subset", [1, 2, 3, 4], 2, (0, 2), [1, 3]),
        ("average", [1, 2, 6], 2, (), [3, 3]),
    ],
)
def test_schemes(scheme, target, length, keep, expected):
    assert (
        replacement(torch.tensor(target).float()[:, None], length, scheme, keep).flatten().tolist()
        == expected
    )


@pytest.mark.parametrize("text", ["QZJ is", "to QZJ is", "a (QZJ) b\nQZJ, QZJ"])
@pytest.mark.parametrize("layers", [(), (3,)])
def test_an_edit_is_the_model_with_those_rows_overwritten(stem, text, layers):
    other = copy.deepcopy(stem)
    source, target = (stem.tokenizer.encode(word, add_special_tokens=False) for word in ("QZJ", "XKW"))
    for layer in layers or (1, 3):
        table = other.model.model.stem_tables[str(layer)].weight.data
        table[source] = table[target]
    before = on(stem, text)
    with Edit("QZJ", "XKW", layers=layers).apply(stem):
        assert torch.equal(on(stem, text), on(other, text)) and not torch.equal(on(stem, text), before)
    assert torch.equal(on(stem, text), before)


@settings(max_examples=40)
@given(
    st.lists(
        st.sampled_from(["QZ", "ZJ", "QZJx", "xQZJ", "Q", "J", "QZJ7", "éQZJ", "self", "\n"]), max_size=8
    ),
    st.sampled_from(get_args(Scheme)),
)
def test_text_without_the_entity_is_unaffected(stem, words, scheme):
    before = on(stem, " ".join(words))
    with Edit("QZJ", "XK", scheme).apply(stem):
        assert torch.equal(on(stem, " ".join(words)), before)


def test_both_spellings_are_found_under_a_sentencepiece_tokenizer():
    pieces = ["<unk>", "▁", "\n", "(", "▁a", "▁Spain", "Sp", "ain", "s", "東", "京", "の"]
    tokenizer = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], 0))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=tokenizer)

    def starts(entity, text):
        ids = torch.tensor([tokenizer.encode(text)])
        return sorted({start for _, start, _ in Edit(entity, "a").mentions(tokenizer, ids)})

    assert starts("Spain", "Spain a Spain(Spain Spains") == [0, 2, 4]
    assert starts("東京", "の東京の") == [2]


def test_edits_stack_and_undo_in_any_order(stem):
    first, second, text = Edit("QZJ", "XK"), Edit("QZJ", "WW", layers=(1,)), "a QZJ b"
    plain = on(stem, text)
    with Edit("QZJ", "XK", layers=(3,)).apply(stem), second.apply(stem):
        both = on(stem, text)
    with second.apply(stem):
        only_second = on(stem, text)
    handles = first.apply(stem), second.apply(stem)
    assert torch.equal(on(stem, text), both)
    handles[0].remove()
    assert torch.equal(on(stem, text), only_second)
    handles[1].remove()
    assert torch.equal(on(stem, text), plain)


def test_an_edit_file_works_on_served_tables_in_padded_generation(stem, stem_export, tmp_path):
    (edit := Edit("QZJ", "XK", "copy")).write(tmp_path / "edit.json")
    edited = load(stem_export, Loading(tables="disk", edits=(tmp_path / "edit.json",)))
    prompts = ["QZJ =", "return QZJ or QZJ", "none"]
    batch = edited.tokenizer(prompts, padding=True, padding_side="left", return_tensors="pt").to(
        edited.model.device
    )
    done = edited.model.generate(**batch, max_new_tokens=3, output_logits=True, return_dict_in_generate=True)
    with edit.apply(stem):
        for tokens, mask, logits in zip(done.sequences, batch.attention_mask, done.logits[-1], strict=True):
            alone = tokens[None, int((mask == 0).sum()) : -1]
            torch.testing.assert_close(logits.cpu(), logits_of(stem.model, alone)[0, -1], atol=1e-4, rtol=0)


def test_the_first_version_still_opens_however_it_was_saved(tmp_path):
    text = (FIXTURES / "edit-v1.json").read_text("utf-8")
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        (tmp_path / "edit.json").write_text(text, encoding, newline="\r\n")
        assert Edit.read(tmp_path / "edit.json") == Edit("España", "New Zealand", "subset", (1, 3), (0, 2))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 2}, "newer torchtitan-tst"),
        ({"format": "other"}, "not a file from"),
        ({"layer": [1]}, "no key 'layer'"),
        ({"layers": "1"}, "list of whole numbers"),
        ({"source": " "}, "source must be"),
        ({"scheme": "mean"}, "not one of"),
        ({"target": "x" * 70_000}, "over 65,536 bytes"),
        ({"layers": [2]}, "Layer 2 has no table"),
        ({"keep": [40]}, "keep names token 40"),
    ],
)
def test_a_bad_file_is_named(stem, tmp_path, change, message):
    (tmp_path / "edit.json").write_text(
        json.dumps(json.loads((FIXTURES / "edit-v1.json").read_bytes()) | change)
    )
    with pytest.raises(UsageError, match=message):
        Edit.read(tmp_path / "edit.json").apply(stem)


def test_the_command_shows_predictions_and_never_overwrites(stem, stem_export, tmp_path, capsys):
    arguments = [
        str(stem_export),
        "--source",
        "[b]Q",
        "--target",
        "[/b]",
        "--out",
        str(tmp_path / "edit.json"),
    ]
    command.main([*arguments, "--prompt", "x [b]Q"])
    printed, before = capsys.readouterr().out, next_tokens(stem, "x [b]Q")
    with Edit.read(tmp_path / "edit.json").apply(stem):
        after = next_tokens(stem, "x [b]Q")
    assert (
        f"{before.max():.2%}" in printed
        and f"{after.max():.2%}" in printed
        and not torch.equal(before, after)
    )
    with pytest.raises(UsageError, match="File exists"):
        command.main(arguments)
    with pytest.raises(UsageError, match="does not mention"):
        command.main([*arguments, "--prompt", "nothing"])
