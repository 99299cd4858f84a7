"""Exports, through llama.cpp's own converter and binary. Both must be on PATH."""

import re
import shutil
import subprocess
import sys

import pytest
from tokenizers import Tokenizer, decoders, models, normalizers, processors

from torchtitan_tst.hub.export import export
from torchtitan_tst.hub.generate import generate
from torchtitan_tst.hub.load import load

CONVERTER, BINARY = shutil.which("convert_hf_to_gguf.py"), shutil.which("llama-completion")
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not (CONVERTER and BINARY), reason="needs llama.cpp on PATH"),
]

SMOL = "HuggingFaceTB/SmolLM2-135M"
PROMPT, NEW_TOKENS = "The capital of Spain is", 12


def run(*command):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, stdin=subprocess.DEVNULL)
    assert done.returncode == 0, done.stderr[-3000:]
    return done


def in_llama_cpp(folder, *flags):
    """The prompt's tokens, and its greedy continuation."""
    gguf = folder.with_suffix(".gguf")
    run(sys.executable, CONVERTER, folder, "--outfile", gguf, "--outtype", "f32")
    exact = ["--temp", 0, "-ctk", "f32", "-ctv", "f32", "-fa", "off", "-t", 1, "-c", 256]
    plain = ["-no-cnv", "--no-display-prompt", "--verbose-prompt"]
    done = run(BINARY, "-m", gguf, "-p", PROMPT, "-n", NEW_TOKENS, *exact, *plain, *flags)
    gguf.unlink()
    return [
        int(token) for token in re.findall(r"(\d+) -> '", done.stderr)
    ], done.stdout.rstrip().removesuffix("[end of text]").rstrip()


def in_transformers(folder):
    loaded = load(folder)
    return loaded.tokenizer(PROMPT).input_ids, generate(loaded, PROMPT, max_new_tokens=NEW_TOKENS).rstrip()


@pytest.mark.parametrize("name", [SMOL, f"{SMOL}-Instruct"])
def test_an_imported_model(train, assets, tmp_path, name):
    (config := tmp_path / "run.toml").write_text(f"""
        model.from_hf = "{name}"
        training = {{steps = 1, seq_len = 16, local_batch_size = 1, mixed_precision_param = "float32"}}
        optimizer.lr = 1e-6
        checkpoint.last_save_model_only = true
        data.train = ["{assets}/train-text"]
    """)
    export(train(config=config).folder, tmp_path / "out")
    tokens, text = in_llama_cpp(tmp_path / "out")
    assert (tokens, text) == in_transformers(tmp_path / "out") and len(text) > 5


@pytest.fixture
def from_scratch(train, assets):
    def train_with(tokenizer, more=None):
        text = {"data.train": assets / "train-text", "data.validation": assets / "held-out-text"}
        shape = {"model.vocab_size": 49_280, "model.n_layers": 2, "model.dim": 64, "model.n_kv_heads": 2}
        steps = {"training.steps": 40, "validation.enable": False, "model.context_length": 256}
        return train({"model.hf_assets_path": tokenizer, **text, **shape, **steps, **(more or {})}).folder

    return train_with


@pytest.mark.parametrize("family", [{}, {"model.name": "qwen3", "model.head_dim": 16, "model.ffn_dim": 64}])
def test_a_model_trained_with_smollm2s_tokenizer(from_scratch, tmp_path, family):
    export(from_scratch(SMOL, family), tmp_path / "out")
    assert in_llama_cpp(tmp_path / "out") == in_transformers(tmp_path / "out")


def test_a_bos_that_the_original_tokenizer_does_not_add(from_scratch, tmp_path):
    """By the advice that `tst export` prints."""
    folder = from_scratch(f"{SMOL}-Instruct")
    assert export(folder, tmp_path / "as-trained").tokenizer.start == (1,)
    export(folder, tmp_path / "out", bos=False)
    with_bos = ["--override-kv", "tokenizer.ggml.add_bos_token=bool:true"]
    assert in_llama_cpp(tmp_path / "out", *with_bos) == in_transformers(tmp_path / "as-trained")


def test_a_tokenizer_that_adds_bos_does_so_in_llama_cpp(from_scratch, tmp_path):
    """A byte-fallback BPE like Llama 2's, which the converter takes without knowing it."""
    source = tmp_path / "tokenizer"
    source.mkdir()
    names = ["<unk>", "<s>", "</s>", *(f"<0x{n:02X}>" for n in range(256)), "▁", *map(chr, range(33, 127))]
    tokenizer = Tokenizer(models.BPE({name: n for n, name in enumerate(names)}, [], byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    )
    tokenizer.add_special_tokens(names[:3])
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.save(str(source / "tokenizer.json"))
    (source / "tokenizer_config.json").write_text('{"bos_token": "<s>", "eos_token": "</s>"}')
    export(from_scratch(source, {"model.vocab_size": len(names)}), tmp_path / "out")
    tokens, text = in_llama_cpp(tmp_path / "out")
    assert (tokens, text) == in_transformers(tmp_path / "out") and tokens[0] == 1
