"""Turn one checkpoint into one Hugging Face folder."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from torchtitan_tst.files import write_json
from torchtitan_tst.hub import files
from torchtitan_tst.hub.options import Exporting
from torchtitan_tst.hub.remote import modeling_balanced_moe, modeling_stem
from torchtitan_tst.hub.saved_model import SavedModel
from torchtitan_tst.hub.tokenizer import Written, write_tokenizer
from torchtitan_tst.runs.description import Markers
from torchtitan_tst.stem.serving import compress

MARKERS_VERSION = 1
# By the `model_type` of the dense model.
STEM_CLASSES = {"llama": modeling_stem.StemLlamaForCausalLM, "qwen3": modeling_stem.StemQwen3ForCausalLM}


@dataclass(frozen=True)
class Form:
    """How to store a model. The defaults lose nothing."""

    dtype: torch.dtype = torch.float32
    shard_bytes: int = Exporting.shard_bytes
    bos: bool | None = None
    expert_bias: bool = True
    table_bits: int | None = None
    table_rows: int | None = None
    token_counts: Tensor | None = None  # decide which tokens keep a row of their own


def write_model(saved: SavedModel, folder: Path, form: Form = Form()) -> Written:
    """Write a model's weights, config, tokenizer and any remote code to `folder`, with the options in `form`."""
    config, stem = saved.hf_config(), saved.stem
    if stem:
        rows = form.table_rows or config["vocab_size"] + stem.get("bigram_rows", 0)
        config["stem"] = {"version": 1, **stem, "rows": rows, "bits": form.table_bits}
        if "bigram_rows" in stem:
            config["stem"] |= {
                "version": modeling_stem.VERSION,
                "markers": saved.description.bigram_markers,
            }
        config |= files.write_code(folder, STEM_CLASSES[config["model_type"]])
    if form.expert_bias and (biases := saved.expert_biases()):
        by_layer = [biases[layer].tolist() for layer in sorted(biases)]
        config["balance"] = {"version": modeling_balanced_moe.VERSION, "expert_bias": by_layer}
        config |= files.write_code(folder, modeling_balanced_moe.BalancedQwen3MoeForCausalLM)
    markers, pretrained = saved.markers, saved.description.pretrained is not None
    tokenizer = write_tokenizer(
        folder, saved.tokenizer, markers, vocab_size=config["vocab_size"], pretrained=pretrained, bos=form.bos
    )
    generation = _generation_config(saved.generation, tokenizer, markers, pretrained=pretrained)
    write_json(folder / "generation_config.json", generation)
    config |= {
        "bos_token_id": generation["bos_token_id"],
        "eos_token_id": generation["eos_token_id"],
        "pad_token_id": None,  # as a model's setting, it would freeze that token's embedding in fine-tuning
        "document_markers": {"version": MARKERS_VERSION, **asdict(markers)},
        "torch_dtype": str(form.dtype).removeprefix("torch."),
    }
    files.write_weights(folder, _tensors(saved, form), form.shard_bytes)
    write_json(folder / "config.json", config)
    return tokenizer


def _generation_config(
    source: dict[str, Any], tokenizer: Written, markers: Markers, *, pretrained: bool
) -> dict[str, Any]:
    """The source's settings, which also stop where a training document did, and begin with no token never seen."""
    # With _from_model_config, transformers 4 would rebuild the settings from config.json.
    left_out = ("_from_model_config", "transformers_version")
    settings = tokenizer.ids | {
        key: value for key, value in source.items() if value is not None and key not in left_out
    }
    stops = settings["eos_token_id"]
    stops = stops if isinstance(stops, list) else [] if stops is None else [stops]
    if markers.end is not None and markers.end not in stops:
        settings["eos_token_id"] = [*stops, markers.end] if stops else markers.end
    if not pretrained:  # generating without a prompt begins with this token
        settings["bos_token_id"] = next(iter([*tokenizer.start, *markers.start]), markers.end)
    return settings


def _tensors(saved: SavedModel, form: Form) -> Iterator[tuple[str, Tensor]]:
    yield from ((name, tensor.to(form.dtype)) for name, tensor in saved.backbone())
    row_of_token = None
    if form.table_rows and form.token_counts is not None:
        row_of_token = compress.rows_by_frequency(form.token_counts, form.table_rows)
        yield "model.stem_tables.row_of_token", row_of_token
    for layer in saved.stem["layers"] if saved.stem else ():
        table = saved.table(layer)
        if row_of_token is not None and form.token_counts is not None:
            table = compress.share_rows(table, row_of_token, form.token_counts)
        if form.table_bits:
            table, scale = compress.quantize(table)
            yield f"model.stem_tables.{layer}.scale", scale.to(form.dtype)
        yield f"model.stem_tables.{layer}.weight", table if form.table_bits else table.to(form.dtype)
        del table
