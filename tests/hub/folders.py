"""Seeded makers of tokenizer and model folders, in the many ways that they are saved."""

import json
import shutil
from functools import cache

import torch
from safetensors.torch import save_file
from tokenizers import (
    AddedToken,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
    trainers,
)
from transformers import AutoConfig, AutoModelForCausalLM

CORPUS = [f"Lamp {n} is by the river, isn't it ? Naïve  cafés\n\tin 東京 ." for n in range(40)]
SPECIAL = ["<unk>", "<s>", "</s>", "<pad>", "<|turn: end|>", "<image>"]
TEXTS = [*CORPUS[:2], " a", "<think>Lamp</think> river</s><s>is", "by <tool> the<|turn: end|><image><pad>"]
CHAT = "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content }}<|turn: end|>\n{% endfor %}é"


def write(path, value):
    path.write_text(json.dumps(value))


@cache
def _trained(style):
    tokenizer = Tokenizer(models.BPE(unk_token="<unk>"))
    trainer = trainers.BpeTrainer(vocab_size=90, special_tokens=SPECIAL, show_progress=False)
    if style.startswith("bytes"):
        tokenizer = Tokenizer(models.BPE())
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=style == "bytes-space")
        tokenizer.decoder, tokenizer.post_processor = (
            decoders.ByteLevel(),
            processors.ByteLevel(trim_offsets=False),
        )
        trainer.vocab_size, trainer.initial_alphabet = 290, pre_tokenizers.ByteLevel.alphabet()
    elif style == "metaspace":
        tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    else:
        tokenizer = Tokenizer(models.WordLevel(unk_token="<unk>"))
        tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.NFKC(), pre_tokenizers.Whitespace()
        trainer = trainers.WordLevelTrainer(special_tokens=SPECIAL, show_progress=False)
    tokenizer.train_from_iterator(CORPUS, trainer)
    return tokenizer.to_str()


def make_tokenizer(folder, rng):
    """A folder that both TorchTitan and transformers load."""
    folder.mkdir(parents=True)
    style = rng.choice(["bytes", "bytes", "bytes-space", "metaspace", "words"])
    tokenizer = Tokenizer.from_str(_trained(style))
    config = {"tokenizer_class": rng.choice(["PreTrainedTokenizerFast", "TokenizersBackend"])}
    only_vocab = style == "bytes" and rng.random() < 0.4
    if only_vocab or (style == "bytes" and rng.random() < 0.4):
        config = {
            "tokenizer_class": "GPT2Tokenizer",
            "unk_token": "<unk>",
            "bos_token": None,
            "eos_token": None,
        }

    roles = rng.choice([("<s>", "</s>"), ("<s>", "</s>"), ("</s>", "</s>"), (None, "</s>"), (None, None)])
    roles = dict(zip(["bos_token", "eos_token"], roles, strict=True))
    if roles["bos_token"] and not only_vocab and rng.random() < 0.5:
        template = rng.choice(["{bos_token} $A", "{bos_token} $A {eos_token}"]).format(**roles)
        ids = [(token, tokenizer.token_to_id(token)) for token in set(roles.values())]
        steps = [tokenizer.post_processor, processors.TemplateProcessing(template, special_tokens=ids)]
        tokenizer.post_processor = processors.Sequence(steps) if steps[0] else steps[1]
    if rng.random() < 0.5:
        roles["pad_token"] = "<pad>"
    if rng.random() < 0.5:
        roles["additional_special_tokens"] = ["<|turn: end|>"]
    if rng.random() < 0.3:
        config["image_token"] = "<image>"

    ordinary = [
        AddedToken("<think>"),
        AddedToken("</think>"),
        AddedToken("<tool>", lstrip=True, normalized=False),
    ]
    tokenizer.add_tokens(ordinary[: rng.choice([0, 2, 3])])
    added = tokenizer.get_added_tokens_decoder()
    if only_vocab or rng.random() < 0.5:
        config |= roles | {"added_tokens_decoder": {n: added[n].__getstate__() for n in sorted(added)}}
    elif rng.random() < 0.5:
        config |= roles
    else:  # as before transformers 4.34, where TorchTitan finds neither BOS nor EOS
        write(folder / "special_tokens_map.json", {role: token for role, token in roles.items() if token})
        late = {"<late>": tokenizer.get_vocab_size()} if rng.random() < 0.5 else {}
        write(folder / "added_tokens.json", {t.content: n for n, t in added.items() if not t.special} | late)

    templates = rng.choice(["none", "config", "config-list", "file", "files"])
    if templates == "config":
        config["chat_template"] = CHAT
    elif templates == "config-list":
        config["chat_template"] = [
            {"name": "default", "template": CHAT},
            {"name": "rag", "template": "{{ 1 }}"},
        ]
    elif templates != "none":
        (folder / "chat_template.jinja").write_text(CHAT, "utf-8")
    if templates == "files":
        (folder / "additional_chat_templates").mkdir()
        (folder / "additional_chat_templates/tool_use.jinja").write_text("{{ tools }}")

    settings = {"padding_side": "left", "truncation_side": "left", "model_max_length": 777, "my_note": "kept"}
    config |= {key: value for key, value in settings.items() if rng.random() < 0.4}
    write(folder / "tokenizer_config.json", config)
    if only_vocab:
        tokenizer.model.save(str(folder))
    else:
        if rng.random() < 0.2:
            tokenizer.enable_truncation(5)
        tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def make_model(folder, rng, tokenizer):
    """A folder that transformers loads. Returns the settings that a run needs to start from it."""
    kind = rng.choice(["llama", "llama", "qwen3", "qwen3_moe"])
    heads = rng.choice([2, 4])
    shape = {
        "hidden_size": heads * rng.choice([4, 8]),
        "num_hidden_layers": rng.choice([1, 2]),
        "num_attention_heads": heads,
        "num_key_value_heads": rng.choice([1, 2]),
        "intermediate_size": rng.choice([24, 37]),
        "vocab_size": rng.choice([304, 333]),
        "rms_norm_eps": rng.choice([1e-6, 1e-2]),
        "rope_theta": rng.choice([30.0, 1e4]),
        "tie_word_embeddings": rng.random() < 0.5,
        "initializer_range": 0.3,
    }
    if kind != "llama":
        shape["head_dim"] = rng.choice([4, 16])
    elif rng.random() < 0.5:
        scaling = {"factor": 4.0, "low_freq_factor": 1.0, "high_freq_factor": rng.choice([2.0, 4.0])}
        shape["rope_scaling"] = {"rope_type": "llama3", "original_max_position_embeddings": 16, **scaling}
    if kind == "qwen3_moe":
        shape |= {
            "num_experts": 4,
            "num_experts_per_tok": 2,
            "moe_intermediate_size": 8,
            "norm_topk_prob": True,
        }
    torch.manual_seed(rng.randrange(2**31))
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **shape))
    for name, weight in model.named_parameters():
        if "norm" in name:
            weight.data.uniform_(0.5, 1.5)
    model.to(rng.choice([torch.float32, torch.bfloat16, torch.float16]))
    shutil.copytree(tokenizer, folder)
    settings = {"model.from_hf": folder} | ({} if kind == "llama" else {"model.name": "qwen3"})
    settings |= {"model.load_balance_coeff": 0} if kind == "qwen3_moe" else {}

    weights = {name: weight.clone() for name, weight in model.state_dict().items()}  # with stacked experts
    decoy = {name: torch.randn_like(weight) for name, weight in weights.items()}
    layouts = ["whole", "sharded", "stale-index", "bin", "sharded-bin", "state-dict", "named-in-config"]
    layout = rng.choice(layouts + ["own-head", "head-only", "base-model"] * 2 * shape["tie_word_embeddings"])
    model.config.save_pretrained(folder)
    if layout == "own-head":
        weights["lm_head.weight"] = decoy["lm_head.weight"].clone()
        settings["model.tie_embeddings"] = "False"
    elif layout == "head-only":
        del weights["model.embed_tokens.weight"]
    elif layout == "base-model":
        weights = {name.removeprefix("model."): w for name, w in weights.items() if name != "lm_head.weight"}

    if layout in ("whole", "sharded"):
        model.save_pretrained(folder, max_shard_size="9KB" if layout == "sharded" else "1GB")
    elif layout == "bin":
        torch.save(weights, folder / "pytorch_model.bin")
    elif layout == "sharded-bin":
        files = {name: f"pytorch_model-{n % 2}.bin" for n, name in enumerate(weights)}
        for file in set(files.values()):
            torch.save({name: weights[name] for name in files if files[name] == file}, folder / file)
        write(folder / "pytorch_model.bin.index.json", {"metadata": {}, "weight_map": files})
    elif layout == "named-in-config":
        save_file(weights, folder / "mine.safetensors")
        save_file(decoy, folder / "model.safetensors")
        config = json.loads((folder / "config.json").read_text())
        write(folder / "config.json", config | {"transformers_weights": "mine.safetensors"})
    else:
        save_file(weights, folder / "model.safetensors")
    if layout == "stale-index":
        save_file(decoy, folder / "model-00001-of-00001.safetensors")
        weight_map = dict.fromkeys(decoy, "model-00001-of-00001.safetensors")
        write(folder / "model.safetensors.index.json", {"metadata": {}, "weight_map": weight_map})
    for stray in rng.sample(["a.safetensors", "model.fp16.safetensors", "z.safetensors"], rng.choice([0, 2])):
        save_file(decoy, folder / stray)
    return settings
