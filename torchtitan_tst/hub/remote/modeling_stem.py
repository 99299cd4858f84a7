"""Llama and Qwen3 with STEM layers (arXiv 2601.10639), for transformers 4.57 and 5."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import LlamaConfig, LlamaForCausalLM, LlamaModel, Qwen3Config, Qwen3ForCausalLM, Qwen3Model
from transformers.models.llama.modeling_llama import LlamaDecoderLayer
from transformers.models.qwen3.modeling_qwen3 import Qwen3DecoderLayer

from .formula import bigram_ids, gated

VERSION = 2  # which adds bigram rows. An export without them is still version 1

Rows = Callable[[int], Tensor]
"""From a layer to its row for each position, `(batch, positions, ffn)`."""


class StemTable(nn.Module):
    """One layer's table: floating-point rows, or int8 rows with a scale each if `bits` is set."""

    def __init__(self, rows: int, width: int, bits: int | None) -> None:
        super().__init__()
        if bits:
            self.register_buffer("weight", torch.zeros(rows, width, dtype=torch.int8))
        else:
            self.weight = nn.Parameter(torch.zeros(rows, width))
        self.register_buffer("scale", torch.ones(rows, 1) if bits else None)

    def forward(self, index: Tensor) -> Tensor:
        """Look up the rows at `index`, and multiply quantized ones by their scales."""
        rows = nn.functional.embedding(index, self.weight)
        return rows if self.scale is None else rows * nn.functional.embedding(index, self.scale)  # type: ignore[arg-type]


class StemTables(nn.ModuleDict):
    """A table for each STEM layer. If rare tokens share a row, `row_of_token` says which."""

    row_of_token: Tensor | None

    def __init__(self, config: Any) -> None:
        stem, rows = config.stem, config.stem["rows"]
        super().__init__(
            {str(n): StemTable(rows, config.intermediate_size, stem["bits"]) for n in stem["layers"]}
        )
        shared = rows < config.vocab_size
        self.register_buffer(
            "row_of_token", torch.zeros(config.vocab_size, dtype=torch.long) if shared else None
        )

    def forward(self, ids: Tensor) -> Rows:
        """Return a function that takes a layer's number and gives that layer's rows for these token ids."""
        index = ids if self.row_of_token is None else self.row_of_token[ids]
        return lambda layer: self[str(layer)](index)


def previous_tokens(ids: Tensor, mask: Tensor | None, separator: int) -> Tensor:
    """The token before each of `ids: (batch, positions)`, skipping padding. Before the first stands `separator`."""
    places = torch.arange(1, ids.shape[1] + 1, device=ids.device).expand_as(ids)
    if mask is not None:
        places = (places * mask.to(ids.device).bool()).cummax(1).values
    return nn.functional.pad(ids, (1, 0), value=separator).gather(1, nn.functional.pad(places, (1, -1)))


def _cached_length(inputs: dict[str, Any]) -> int:
    cache = inputs.get("cache", inputs.get("past_key_values"))  # transformers has renamed this argument
    return 0 if cache is None else int(cache.get_seq_length())


class _Layer(nn.Module):
    """A mixin. The rows come as an argument, so recomputation and concurrent calls each see their own."""

    self_attn: Any
    mlp: Any
    input_layernorm: Any
    post_attention_layernorm: Any

    def __init__(self, config: Any, number: int) -> None:
        super().__init__(config, number)
        self.number = number
        self.mlp.gate_proj = None if config.stem["mode"] == "gate" else self.mlp.gate_proj
        self.mlp.up_proj = None if config.stem["mode"] == "up" else self.mlp.up_proj

    def forward(self, hidden_states: Tensor, *, stem_rows: Rows, **kwargs: Any) -> Tensor:
        x = hidden_states + self.self_attn(hidden_states=self.input_layernorm(hidden_states), **kwargs)[0]
        normed, mlp = self.post_attention_layernorm(x), self.mlp
        gate, up = (None if linear is None else linear(normed) for linear in (mlp.gate_proj, mlp.up_proj))
        return x + mlp.down_proj(gated(gate, up, stem_rows(self.number).to(x.device)))


class _Model(nn.Module):
    """A mixin. `stem_tables` is any module from ids to `Rows`, so the tables can be served from elsewhere."""

    layer_class: type
    config: Any
    layers: Any

    def __init__(self, config: Any) -> None:
        if config.stem["version"] > VERSION:
            raise ValueError(
                "This model was exported by a newer torchtitan-tst. Upgrade it to open the model."
            )
        super().__init__(config)
        for number in config.stem["layers"]:
            self.layers[number] = self.layer_class(config, number)
        self.stem_tables: nn.Module = StemTables(config)

    def forward(
        self,
        input_ids: Tensor | None = None,
        *args: Any,
        stem_rows: Rows | None = None,
        previous_ids: Tensor | None = None,
        **kwargs: Any,
    ) -> Any:
        """For bigram rows, `previous_ids` holds the token before each input. Only a call on a filled cache needs it."""
        if stem_rows is None:
            if input_ids is None:
                raise ValueError("STEM looks its rows up by token, so it needs input_ids, not inputs_embeds.")
            by_place = dict(zip(("attention_mask", "position_ids", "cache"), args, strict=False))
            stem_rows = self._rows(input_ids, previous_ids, by_place | kwargs)
        return super().forward(input_ids, *args, stem_rows=stem_rows, **kwargs)

    def _rows(self, ids: Tensor, previous: Tensor | None, inputs: dict[str, Any]) -> Rows:
        stem = self.config.stem
        if not stem.get("bigram_rows"):
            return self.stem_tables(ids)
        if previous is None:
            mask, positions = inputs.get("attention_mask"), inputs.get("position_ids")
            if _cached_length(inputs) or not (mask is None or getattr(mask, "ndim", 0) == 2):
                raise ValueError(
                    "This model's bigram rows need the token before each input, which a filled cache or a prepared "
                    "mask does not show. Use generate() on the whole text, or pass previous_ids, shaped like input_ids."
                )
            previous = previous_tokens(ids, mask, stem["markers"][0])
            if positions is not None:  # packed texts each count from 0
                previous = previous.masked_fill(positions == 0, stem["markers"][0])
        pairs = bigram_ids(ids, previous, self.config.vocab_size, stem["bigram_rows"], stem["markers"])
        rows_of = self.stem_tables(torch.cat([ids, pairs]))
        return lambda layer: torch.add(*rows_of(layer).chunk(2))


class _CausalLM(nn.Module):
    """A mixin, which shows the model the token before those that a step of `generate` feeds it."""

    config: Any

    def prepare_inputs_for_generation(self, input_ids: Tensor, *args: Any, **kwargs: Any) -> Any:
        inputs = super().prepare_inputs_for_generation(input_ids, *args, **kwargs)  # type: ignore[misc]
        stem, new = self.config.stem, inputs["input_ids"]
        # Given only a part of the text, as in a chunked prefill, the model refuses to go on.
        if stem.get("bigram_rows") and _cached_length(inputs) + new.shape[1] == input_ids.shape[1]:
            previous = previous_tokens(input_ids, kwargs.get("attention_mask"), stem["markers"][0])
            inputs["previous_ids"] = previous[:, -new.shape[1] :].to(new.device)
        return inputs


# Model types of their own keep a stock class from loading these weights with random projections.
class StemLlamaConfig(LlamaConfig):
    """Llama's config, with a `stem` entry that gives the tables' layers, mode, rows and bits."""

    model_type = "stem_llama"


class StemQwen3Config(Qwen3Config):
    """Qwen3's config, with a `stem` entry that gives the tables' layers, mode, rows and bits."""

    model_type = "stem_qwen3"


class StemLlamaLayer(_Layer, LlamaDecoderLayer):
    """A Llama decoder layer whose feed-forward reads a table's rows."""


class StemQwen3Layer(_Layer, Qwen3DecoderLayer):
    """A Qwen3 decoder layer whose feed-forward reads a table's rows."""


class StemLlamaModel(_Model, LlamaModel):
    """Llama's decoder with STEM layers and their tables, and no language model head."""

    config_class, layer_class = StemLlamaConfig, StemLlamaLayer


class StemQwen3Model(_Model, Qwen3Model):
    """Qwen3's decoder with STEM layers and their tables, and no language model head."""

    config_class, layer_class = StemQwen3Config, StemQwen3Layer


class StemLlamaForCausalLM(_CausalLM, LlamaForCausalLM):
    """Llama with STEM layers and a language model head, for `AutoModelForCausalLM` to load."""

    config_class = StemLlamaConfig
    _no_split_modules = ["LlamaDecoderLayer", "StemLlamaLayer", "StemTables"]  # noqa: RUF012

    def __init__(self, config: StemLlamaConfig) -> None:
        super().__init__(config)
        self.model = StemLlamaModel(config)
        self.post_init()


class StemQwen3ForCausalLM(_CausalLM, Qwen3ForCausalLM):
    """Qwen3 with STEM layers and a language model head, for `AutoModelForCausalLM` to load."""

    config_class = StemQwen3Config
    _no_split_modules = ["Qwen3DecoderLayer", "StemQwen3Layer", "StemTables"]  # noqa: RUF012

    def __init__(self, config: StemQwen3Config) -> None:
        super().__init__(config)
        self.model = StemQwen3Model(config)
        self.post_init()
