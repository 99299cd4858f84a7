"""Other tools' token files. `makers/README.md` says which package wrote each fixture."""

import random
import shutil
from pathlib import Path

import numpy as np
import pytest

from tests.data.support import VOCAB, job, make_documents, open_sequences
from torchtitan_tst.data.loading.plan import ReadPlan
from torchtitan_tst.data.pins import Pins
from torchtitan_tst.data.shards.formats import open_shard
from torchtitan_tst.data.shards.megatron import ShardWriter
from torchtitan_tst.data.shards.shard_set import ShardSet
from torchtitan_tst.data.text.files import find_data
from torchtitan_tst.data.text.tokenizer_folder import load_encoder
from torchtitan_tst.errors import UsageError

DOCUMENTS = [[5, 6, 7, 1], [300, 1], [999, 0, 42, 43, 44, 1]]
TOKENS = [token for document in DOCUMENTS for token in document]
PLAN = ReadPlan(3, 2, 1)
SELF_DESCRIBED = [
    "megatron-uint16.bin",
    "megatron-int32.bin",
    "datatrove-2.ds",
    "datatrove-4.ds",
    "llmc-gpt2.bin",
    "llmc-llama3.bin",
    "flat.npy",
    "rows.npy",
    "big-endian.npy",
]


@pytest.fixture
def files(tmp_path):
    shutil.copytree(Path(__file__).parent / "makers", tmp_path, dirs_exist_ok=True)
    for name, magic, version, dtype in ("gpt2", 20240520, 1, "<u2"), ("llama3", 20240801, 7, "<u4"):
        header = np.array([magic, version, len(TOKENS)] + [0] * 253, "<i4")
        (tmp_path / f"llmc-{name}.bin").write_bytes(header.tobytes() + np.array(TOKENS, dtype).tobytes())
    np.save(tmp_path / "flat.npy", np.array(TOKENS, np.uint16))
    np.save(tmp_path / "rows.npy", np.array(TOKENS).reshape(3, 4))
    np.save(tmp_path / "big-endian.npy", np.array(TOKENS, ">u4"))
    np.array(TOKENS, np.uint16).tofile(tmp_path / "nanogpt.bin")
    return tmp_path


def read(path, dtype=None):
    shards = ShardSet([open_shard(path, dtype)], VOCAB)
    tokens = np.empty(shards.tokens, np.int64)
    shards.read(0, tokens)
    return tokens.tolist()


def find_shards(entry):
    return find_data(entry, Pins(), training=True).shards


def cut(path, count):
    path.write_bytes(path.read_bytes()[:-count])


@pytest.mark.parametrize("name", SELF_DESCRIBED)
def test_a_file_that_states_its_width_is_read_whatever_dtype_says(files, name):
    assert read(files / name) == read(files / name, "uint8") == TOKENS


@pytest.mark.parametrize("name", SELF_DESCRIBED)
def test_a_truncated_file_is_refused(files, name):
    cut(files / name, 8)
    with pytest.raises(UsageError, match=f"{name} is truncated"):
        read(files / name)


@pytest.mark.parametrize(("name", "dtype"), [("nanogpt.bin", "uint16"), ("olmo-uint32.npy", "uint32")])
def test_a_headerless_file_needs_its_dtype(files, name, dtype):
    assert read(files / name, dtype) == TOKENS
    with pytest.raises(UsageError, match=r"data\.dtype"):
        read(files / name)
    cut(files / name, 1)
    with pytest.raises(UsageError, match="truncated"):
        read(files / name, dtype)


@pytest.mark.parametrize("width", [2, 4])
def test_datatrove_falls_back_on_its_index_and_never_guesses(files, width):
    path = files / f"datatrove-{width}.ds"
    Path(f"{path}.metadata").unlink()
    assert read(path) == TOKENS
    Path(f"{path}.index").unlink()
    with pytest.raises(UsageError, match=r"data\.dtype"):
        read(path)


@pytest.mark.parametrize("count", [4, 90])
def test_a_truncated_megatron_index_is_refused(files, count):
    cut(files / "megatron-int32.idx", count)
    with pytest.raises(UsageError, match="idx is truncated"):
        read(files / "megatron-int32.bin")


@pytest.mark.parametrize(
    "array", [np.ones(4), np.ones((2, 3), int, order="F"), np.array([[1], None], object)]
)
def test_an_array_that_is_not_a_run_of_integers_is_refused(tmp_path, array):
    np.save(tmp_path / "odd.npy", array)
    with pytest.raises(UsageError, match=r"odd\.npy"):
        read(tmp_path / "odd.npy")


@pytest.mark.parametrize(("vocab_size", "name"), [(2**16, "megatron-uint16"), (2**16 + 1, "megatron-int32")])
def test_our_writer_gives_megatrons_bytes(files, vocab_size, name):
    writer = ShardWriter(files / "ours.bin", vocab_size)
    writer.add([np.array(document, np.uint32) for document in DOCUMENTS[:2]])
    writer.add([np.array(DOCUMENTS[2], np.uint32)])
    assert not (files / "ours.bin").exists()
    writer.finish()
    for suffix in (".bin", ".idx"):
        assert (files / f"ours{suffix}").read_bytes() == (files / f"{name}{suffix}").read_bytes()


@pytest.mark.parametrize("entry", ["megatron-int32", "megatron-int32.idx", "megatron-int32.bin", "*-int32*"])
def test_a_megatron_pair_has_several_names(files, entry):
    assert find_shards(str(files / entry)) == [files / "megatron-int32.bin"]


def test_a_folder_is_read_in_natural_order(tmp_path):
    for name in ("b/1.bin", "a/10.bin", "a/9.bin", "a/.hidden.bin", "a/notes.txt"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    expected = [tmp_path / name for name in ("a/9.bin", "a/10.bin", "b/1.bin")]
    assert find_shards(str(tmp_path)) == find_shards(f"{tmp_path}/**") == expected


def test_a_shard_that_shrinks_under_a_run_is_named(files):
    opened, unopened = (ShardSet([open_shard(files / "flat.npy", None)], VOCAB) for _ in range(2))
    opened.read(0, np.empty(1, np.int64))
    cut(files / "flat.npy", 2)
    with pytest.raises(UsageError, match=r"flat\.npy has been truncated"):
        opened.read(0, np.empty(12, np.int64))
    with pytest.raises(UsageError, match=r"flat\.npy is truncated"):
        unopened.read(0, np.empty(1, np.int64))


@pytest.mark.parametrize("count", [30, 901, 5003])
@pytest.mark.parametrize(
    ("written", "read_as"),
    [
        *(("int64", narrow) for narrow in ("uint8", "uint16", "uint32", "int32")),
        *(("uint32", narrow) for narrow in ("uint8", "uint16")),
        ("uint16", "uint8"),
    ],
)
def test_too_narrow_a_dtype_gets_the_advice_that_reads_it(tmp_path, stock_tokenizer, written, read_as, count):
    tokens = np.arange(count) * 7 % 1000
    tokens.astype(written).tofile(tmp_path / "wide.bin")
    with pytest.raises(UsageError, match=f'dtype = "{written}"'):
        open_sequences(job(train=[tmp_path], dtype=read_as, check_tokenizer=False), stock_tokenizer, PLAN)
    first = next(iter(open_sequences(job(train=[tmp_path], dtype=written), stock_tokenizer, PLAN)))
    assert (first.diff() % 1000 == 7).all()


def test_a_tiny_vocabulary_is_not_taken_for_wide_tokens(tmp_path, stock_tokenizer):
    np.random.default_rng(0).integers(6, size=4000, dtype="uint16").tofile(tmp_path / "dna.bin")
    assert (
        "of its 4,000"
        in open_sequences(job(train=[tmp_path], dtype="uint16"), stock_tokenizer, PLAN).describe()[0]
    )


def test_one_wide_file_among_many_is_noticed(tmp_path, stock_tokenizer):
    for number in range(40):
        np.arange(number, 900, dtype="int64" if number == 33 else "uint16").tofile(tmp_path / f"{number}.bin")
    with pytest.raises(UsageError, match=r"33\.bin come with zeros"):
        open_sequences(job(train=[tmp_path], dtype="uint16"), stock_tokenizer, PLAN)


def test_an_id_in_the_models_padding_is_another_tokenizers(tmp_path, stock_tokenizer):
    np.save(tmp_path / "tokens.npy", np.arange(1010))
    with pytest.raises(UsageError, match="outside the vocabulary of 1,000"):
        open_sequences(job(train=[tmp_path]), stock_tokenizer, PLAN)


def test_foreign_shards_from_another_tokenizer_of_the_same_size_are_refused(
    tmp_path, stock_tokenizer, other_bpe_folder
):
    texts = make_documents(100, random.Random(1))
    np.save(tmp_path / "tokens.npy", np.concatenate(load_encoder(other_bpe_folder).encode(texts)))
    with pytest.raises(UsageError, match="another tokenizer"):
        open_sequences(job(train=[tmp_path]), stock_tokenizer, PLAN)
    assert open_sequences(
        job(train=[tmp_path]), type(stock_tokenizer)(str(other_bpe_folder)), PLAN
    ).describe()
    assert open_sequences(job(train=[tmp_path], check_tokenizer=False), stock_tokenizer, PLAN).describe()
