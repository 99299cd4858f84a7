"""Copy the resolved config and the tokenizer into a run's dump folder, so that it describes itself."""

import json
from contextlib import suppress
from dataclasses import asdict
from hashlib import sha256
from pathlib import Path
from typing import Any

import torch
from torchtitan.components.lr_scheduler import build_lr_schedulers
from torchtitan.config.job_config import LRScheduler

from torchtitan_tst.data.sources import open_sources
from torchtitan_tst.data.tokenizer import TOKENIZER_FILES
from torchtitan_tst.files import write_whole
from torchtitan_tst.titan.architecture import is_tied
from torchtitan_tst.titan.resume import Origin
from torchtitan_tst.titan.rows import validation_rows
from torchtitan_tst.titan.rows_tokenizer import as_encoder
from torchtitan_tst.titan.run import Run
from torchtitan_tst.titan.sizes import Sizes

VERSION = 1


def describe_run(run: Run, sizes: Sizes) -> None:
    (run.folder / "tokenizer").mkdir(parents=True, exist_ok=True)
    resolved = description(run, sizes)
    resolved["device"] = torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU"
    resolved["branched_from"] = None
    if run.origin and run.start.step:
        _add_history(run, run.origin, resolved)
    write_whole(run.folder / "config.json", json.dumps(resolved, indent=2).encode() + b"\n")
    for name in TOKENIZER_FILES:
        if (file := Path(run.config.model.hf_assets_path, name)).is_file():
            write_whole(run.folder / "tokenizer" / name, file.read_bytes())


def description(run: Run, sizes: Sizes) -> dict[str, Any]:
    """The config and what follows from it, as JSON values: all that a report needs, with no torch."""
    stock_lr = run.spec.build_lr_schedulers_fn is build_lr_schedulers
    resolved = {
        "version": VERSION,
        **run.config.to_dict(),
        "model_args": {**asdict(run.model_args), "enable_weight_tying": is_tied(run.model_args)},
        "schedule": asdict(run.schedule),
        "tables": run.start.stem,
        "sizes": {**asdict(sizes), "total": sizes.total, "active": sizes.active},
        "ranks": run.dims.world_size,
        "rows_per_step": run.rows_per_step,
        "lr_phases": lr_phases(run.config.lr_scheduler, run.config.training.steps) if stock_lr else None,
        **_data(run),
    }
    return json.loads(json.dumps(resolved, default=str))


def lr_phases(section: LRScheduler, steps: int) -> dict[str, int]:
    """The lengths in TorchTitan's warmup-stable-decay schedule."""
    total = steps if section.total_steps is None else section.total_steps
    warmup = min(int(section.warmup_steps), total)
    decay = total if section.decay_ratio is None else round(total * section.decay_ratio)
    return {"total": total, "warmup": warmup, "decay": min(decay, total - warmup)}


def _data(run: Run) -> dict[str, Any]:
    """Fingerprints of contents, not of paths. `validation` holds pairs: after this step, those rows."""
    config, vocab_size = run.config, run.model_args.vocab_size
    found: dict[str, Any] = {"tokenizer": None, "train": None, "validation": []}
    sizes: list[Any] = [None]
    if config.data.train or config.validation.enable:
        encoder = as_encoder(run.tokenizer, vocab_size)
        found["tokenizer"] = encoder.fingerprint
    if config.data.train:
        sources = open_sources(config.data, encoder, vocab_size, 0, 1)
        found["train"] = [source.fingerprint for source in sources]
        sizes = [source.tokens for source in sources]
    if config.validation.enable:
        digest = sha256(str(config.validation.seq_len).encode())
        for rows in validation_rows(config, run.tokenizer, vocab_size=vocab_size, dp_rank=0, dp_world_size=1):
            digest.update(rows[rows[:, 0] >= 0].numpy().astype("<u4").tobytes())
        found["validation"].append([run.start.step, digest.hexdigest()[:16]])
    return {"fingerprints": found, "train_tokens": sum(sizes) if all(sizes) else None}


def _add_history(run: Run, origin: Origin, resolved: dict[str, Any]) -> None:
    """Say whose the earlier steps are, and on which rows they were validated: a resume may change those."""
    if origin.foreign:
        parent = origin.saved.path.absolute().parent.parent
        resolved["branched_from"] = {"folder": str(parent), "step": run.start.step}
        return
    with suppress(OSError, ValueError, KeyError):  # stock TorchTitan may have begun this folder
        earlier = json.loads((run.folder / "config.json").read_bytes())
        resolved["branched_from"] = earlier["branched_from"]
        pairs = earlier["fingerprints"]["validation"]
        resolved["fingerprints"]["validation"][:0] = [pair for pair in pairs if pair[0] < run.start.step]
