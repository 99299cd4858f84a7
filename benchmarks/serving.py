"""Decoding speed with STEM's tables on the device, in host memory and on disk, against the dense twin.

python benchmarks/serving.py make HuggingFaceTB/SmolLM2-135M stem-135m
python benchmarks/serving.py measure stem-135m TEXT
"""

import time
from pathlib import Path
from typing import Any

import torch
import tyro
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from torchtitan_tst.data.config import Data
from torchtitan_tst.hub.convert import STEM_CLASSES
from torchtitan_tst.hub.load import load
from torchtitan_tst.hub.options import Loading
from torchtitan_tst.hub.sample import sample_rows
from torchtitan_tst.stem.config import choose_layers


def make(like: str, out: Path, /, layers: str = "1/3") -> None:
    """Save a STEM model with another's shape and tokenizer. Its weights are random, which speed ignores."""
    out.mkdir(parents=True)
    dense = AutoConfig.from_pretrained(like)
    chosen = choose_layers(layers, dense.num_hidden_layers)
    stem = {"version": 1, "layers": chosen, "mode": "up", "rows": dense.vocab_size, "bits": None}
    cls = STEM_CLASSES[dense.model_type]
    shape = {key: value for key, value in dense.to_dict().items() if key != "model_type"}
    model = cls(cls.config_class(**shape, stem=stem))
    for table in model.model.stem_tables.values():
        torch.nn.init.xavier_normal_(table.weight)
    model.save_pretrained(out)
    AutoTokenizer.from_pretrained(like).save_pretrained(out)


@torch.no_grad()
def measure(export: Path, text: str, /, steps: int = 200, batch: int = 1, warm_up: int = 100_000) -> None:
    """Decode real text token by token, after the caches have seen `warm_up` earlier tokens of it.

    The models take turns at every token, so a machine's drift falls on all alike.
    """
    hows = {
        "device": Loading(),
        "host, LFU": Loading(tables="host"),
        "disk, LFU": Loading(tables="disk"),
        "disk, LRU": Loading(tables="disk", cache_policy="lru"),
    }
    models = {name: load(export, how).model for name, how in hows.items()}
    resident = models["device"]
    shape = resident.config.to_dict()
    twin = AutoConfig.for_model(shape.pop("model_type").removeprefix("stem_"), **shape | {"auto_map": {}})
    models["dense twin"] = AutoModelForCausalLM.from_config(twin).to(resident.device).eval()
    # One copy of the common weights, so that where they lie in memory favours no model.
    common = {name: tensor.clone() for name, tensor in resident.state_dict().items() if "tables" not in name}
    for model in models.values():
        model.load_state_dict(common, strict=False, assign=True)

    rows = sample_rows("TEXT", [text], export, Data(), length=steps, tokens=warm_up + batch * steps)
    earlier, decoded = rows[:-batch].to(resident.device), rows[-batch:].to(resident.device)
    served = {name: models[name].model.stem_tables for name in list(hows)[1:]}
    for tables in served.values():
        for ids in earlier.flatten().split(16):
            list(map(tables(ids[None]), tables.tables))
        tables.hits = tables.misses = 0

    seconds: dict[str, list[float]] = {name: [] for name in models}
    caches: dict[str, Any] = dict.fromkeys(models)
    same, names = dict.fromkeys(served, True), list(models)
    for ids in decoded.split(1, dim=1):
        logits = {}
        for name in (names[place] for place in torch.randperm(len(names))):
            start = time.perf_counter()
            logits[name], caches[name] = _step(models[name], ids, caches[name])
            seconds[name].append(time.perf_counter() - start)
        same = {name: same[name] and torch.equal(logits[name], logits["device"]) for name in same}

    speeds = {name: batch * (steps - 5) / sum(times[5:]) for name, times in seconds.items()}
    for name, speed in speeds.items():
        line = f"{name:<12}{speed:9.1f} tokens/s {speed / speeds['device'] - 1:+7.1%}"
        if name in served:
            line += (
                f"  hit rate {served[name].hit_rate:.1%}, logits {'identical' if same[name] else 'DIFFER'}"
            )
        print(line)


def _step(model: Any, ids: torch.Tensor, cache: Any) -> tuple[torch.Tensor, Any]:
    output = model(ids, None, None, cache, use_cache=True)  # transformers has renamed this argument
    output.logits.argmax(-1).tolist()  # as a decoder does, which waits for the device
    return output.logits, output[1]


if __name__ == "__main__":
    tyro.extras.subcommand_cli_from_dict({"make": make, "measure": measure})
