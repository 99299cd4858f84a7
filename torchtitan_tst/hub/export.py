"""Export a run as a Hugging Face folder, and measure what each lossy option costs."""

import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError

from torchtitan_tst.data.text.tokenizer_folder import resolve_tokenizer
from torchtitan_tst.errors import UsageError
from torchtitan_tst.files import draft_of
from torchtitan_tst.hub.convert import Form, write_model
from torchtitan_tst.hub.load import load
from torchtitan_tst.hub.options import Exporting, Loading
from torchtitan_tst.hub.sample import data_section, mean_loss, sample_rows
from torchtitan_tst.hub.saved_model import SavedModel
from torchtitan_tst.hub.tokenizer import Written

COUNTED_TOKENS = 2**24


@dataclass(frozen=True)
class Stage:
    """The model with one more option than the stage before it. The last stage is the export."""

    name: str
    bytes: int
    loss: float | None


@dataclass(frozen=True)
class Exported:
    """What an export wrote: the checkpoint's step, whether it has remote code, and each option's size and loss."""

    step: int
    remote_code: bool
    stages: list[Stage]
    tokenizer: Written
    averaged: list[int]
    """The steps whose mean it is, oldest first."""


def export(run_dir: Path, out: Path, **options: Any) -> Exported:
    """Write `out`, which appears whole or not at all. `options` are the fields of `Exporting`."""
    how = Exporting(**options)
    table_bits, table_rows = how.table_bits, how.table_rows
    saved = SavedModel.open(Path(run_dir), how.step).averaged(how.average)
    if how.tokenizer:
        saved = replace(saved, other_tokenizer=resolve_tokenizer(str(how.tokenizer)))
    out = Path(out).resolve()
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise UsageError(f"{out} exists already. Choose another --out, or remove it.")
    vocab, data = saved.hf_config()["vocab_size"], data_section(saved.description)
    if (table_bits is not None or table_rows is not None) and not saved.stem:
        raise UsageError(f"--table-bits and --table-rows need STEM tables, and {run_dir} has none.")
    if table_rows is not None and "bigram_rows" in (saved.stem or {}):
        raise UsageError(
            f"--table-rows cannot shrink tables with bigram rows, as {run_dir} has. Use --table-bits 8."
        )
    if table_bits not in (None, 8) or not (table_rows is None or 0 < table_rows < vocab):
        raise UsageError(f"--table-bits can only be 8, and --table-rows must be from 1 to {vocab - 1}.")

    def sample(flag: str, entries: Sequence[str], tokens: int) -> torch.Tensor:
        length = saved.description.seq_len + 1
        return sample_rows(flag, entries, saved.tokenizer, data, length=length, tokens=tokens)

    form = Form(getattr(torch, how.dtype), how.shard_bytes, how.bos)
    forms: dict[str, Form] = {how.dtype: form}
    if how.drop_expert_bias and saved.expert_biases():
        forms["no expert bias"] = form = replace(form, expert_bias=False)
    if table_rows:
        # Not on the held-out text, whose loss would then flatter the choice.
        counts = (
            sample("--count-on", how.count_on or data.train, COUNTED_TOKENS)
            .flatten()
            .bincount(minlength=vocab)
        )
        forms[f"{table_rows:,} rows"] = form = replace(form, table_rows=table_rows, token_counts=counts)
    if table_bits:
        forms["8-bit tables"] = form = replace(form, table_bits=table_bits)
    measured = len(forms) > 1 or how.held_out
    rows = sample("--held-out", how.held_out or data.validation, how.held_out_tokens) if measured else None

    stages = []
    loading = Loading(dtype="float32", tables="disk" if saved.stem else "device")
    for name, stage in forms.items():
        with _draft(out) as draft:
            tokenizer = write_model(saved, draft, stage)
            size = sum(path.stat().st_size for path in draft.glob("*.safetensors"))
            stages.append(
                Stage(name, size, None if rows is None else mean_loss(load(draft, loading).model, rows))
            )
            if stage is form:
                draft.rename(out)  # fails if someone has filled `out` meanwhile
    return Exported(saved.step, any(out.glob("*.py")), stages, tokenizer, saved.steps)


@contextmanager
def _draft(out: Path) -> Iterator[Path]:
    draft = draft_of(out)
    try:
        draft.mkdir(parents=True)
        yield draft
    except (OSError, SafetensorError) as error:
        raise UsageError(f"Cannot write {out}: {error}") from error
    finally:
        shutil.rmtree(draft, ignore_errors=True)
