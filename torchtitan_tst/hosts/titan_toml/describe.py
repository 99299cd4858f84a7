"""A run's description: its resolved config, with its model's shape and the fingerprints of its inputs."""

import os
from dataclasses import asdict
from hashlib import sha256
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from torchtitan.hf_datasets.text_datasets import build_text_dataloader
from torchtitan.tools.logging import logger

from torchtitan_tst import __version__
from torchtitan_tst.data.loading.sources import Source, open_sources
from torchtitan_tst.data.loading.weights import weights_by_step
from torchtitan_tst.data.text.encoder import Encoder
from torchtitan_tst.hosts.titan_toml.config import as_tables, flat_settings
from torchtitan_tst.hosts.titan_toml.data.sequences import validation_sequences
from torchtitan_tst.hosts.titan_toml.data.tokenizer import as_encoder
from torchtitan_tst.hosts.titan_toml.launch_config import launch_config
from torchtitan_tst.hosts.titan_toml.model.architecture import as_dict
from torchtitan_tst.hosts.titan_toml.model.pretrained import generation_settings
from torchtitan_tst.hosts.titan_toml.run import Run
from torchtitan_tst.runs.description import (
    VERSION,
    Description,
    as_json_values,
    changes_between,
    initial_weights_in,
)
from torchtitan_tst.runs.families import family_of_model
from torchtitan_tst.runs.folder import METADATA
from torchtitan_tst.runs.hf_weights import weight_files
from torchtitan_tst.runs.identity import OPTIMIZER_KEYS, SCHEDULING_KEYS
from torchtitan_tst.runs.lifecycle import LaunchRecord
from torchtitan_tst.runs.markers import data_markers, encoder_markers, probe_digest, under_document_mask
from torchtitan_tst.runs.origin import Origin
from torchtitan_tst.runs.plan import Sizes

SAMPLE_BYTES = 1 << 20  # from each end of a file of initial weights


def launch_record(run: Run, sizes: Sizes) -> LaunchRecord:
    """What this launch leaves in its dump folder."""
    resolved = description(run, sizes)
    resolved["device"] = torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU"
    weights = initial_weights_in(flat_settings(run.config))
    resolved |= {
        "branched_from": None,
        "versions": {
            "torchtitan-tst": __version__,
            "torchtitan": version("torchtitan"),
            "torch": str(torch.__version__),
        },
        "working_folder": os.getcwd(),
        "initial_weights": weights and str(weights),
        "pretrained": _pretrained(run, weights),
    }
    if run.origin and not (run.origin.foreign and run.origin.weights_only):
        _add_history(run, run.origin, resolved)
    described = Description(resolved)
    if (markers := described.document_markers) and markers.end is None:
        logger.warning(
            "No token was found between the training documents, so the model will not learn where a text ends. "
            "TorchTitan takes that token from eos_token in the tokenizer_config.json of model.hf_assets_path."
        )
    return LaunchRecord(described, launch_config(run.config), Path(run.config.model.hf_assets_path))


def description(run: Run, sizes: Sizes, data: dict[str, Any] | None = None) -> dict[str, Any]:
    """The config and what follows from it, as JSON values: all that a report needs, with no torch.

    `data` is what `describe_data` gave for a run on the same data, which saves reading it again.
    """
    family = family_of_model(run.spec.model_cls)
    resolved = {
        "version": VERSION,
        **as_tables(run.config),
        "family": family and family.name,
        "model_args": as_dict(run.model_args),
        "schedule": asdict(run.schedule),
        "tables": run.start.stem,
        **({"bigram_markers": run.bigram_markers} if run.bigram_rows else {}),
        "sizes": {**asdict(sizes), "total": sizes.total, "active": sizes.active},
        "ranks": run.dims.world_size,
        "rows_per_step": run.configured_batch_size,
        "batch_sizes": run.batch_sizes.changes,
        "lr_phases": run.lr_phases,
        **(data or describe_data(run)),
    }
    if any(source.files for source in run.survey.train):  # a run may have begun when that was the only way
        resolved["data"]["parse_special_tokens"] = run.survey.parses_special_tokens
    return as_json_values(resolved)


def describe_data(run: Run) -> dict[str, Any]:
    """Fingerprints of contents, not of paths. `validation` holds pairs: after this step, those sequences."""
    config, vocab_size = run.config, run.model_args.vocab_size
    found: dict[str, Any] = {
        "tokenizer": None,
        "train": None,
        "validation": [],
        "pins": asdict(run.survey.pins),
    }
    sizes: list[Any] = [None]
    sources: list[Source] = []
    reads_text = config.data.train or run.spec.build_dataloader_fn is build_text_dataloader
    if reads_text or config.validation.enable:
        encoder = as_encoder(run.tokenizer, vocab_size)
    if config.data.train or config.validation.enable:
        found["tokenizer"] = encoder.fingerprint
    if config.data.train:
        sources = open_sources(run.survey, config.data, vocab_size, 0, 1)
        found["train"] = [source.fingerprint for source in sources]
        if samples := [source.sampled for source in run.survey.train if source.files]:
            found["train_text"] = samples  # its fingerprint goes only by names and sizes
        sizes = [source.tokens for source in sources]
    if config.validation.enable:
        digest = sha256(str(config.validation.seq_len).encode())
        for sequences in validation_sequences(
            config, run.tokenizer, run.survey, vocab_size=vocab_size, dp_rank=0, dp_world_size=1
        ):
            digest.update(sequences[sequences[:, 0] >= 0].numpy().astype("<u4").tobytes())
        found["validation"].append([run.start.step, digest.hexdigest()[:16]])
    if weights := _initial_weights(run):
        found["initial_weights"] = weights
    return {
        "fingerprints": found,
        "train_tokens": sum(sizes) if all(sizes) else None,
        **(_tokenization(run, encoder, sources) if reads_text else {}),
    }


def _tokenization(run: Run, encoder: Encoder, sources: list[Source]) -> dict[str, Any]:
    """What an export must know of how text became tokens. `sources` is empty for `training.dataset`."""
    bos, eos = (getattr(run.tokenizer, name, None) for name in ("bos_id", "eos_id"))
    weights = weights_by_step(run.config.data, run.read_plan).at(run.schedule.switch_step + 1)
    markers = data_markers(sources, weights, encoder, bos, eos) if sources else encoder_markers(encoder)
    if getattr(run.model_args, "attn_mask_type", None) == "block_causal":
        markers = under_document_mask(markers, run.separator)
    return {"document_markers": asdict(markers), "tokenizer_probe": probe_digest(encoder)}


def _pretrained(run: Run, initial_weights: Path | None) -> dict[str, Any] | None:
    """What the run keeps of the Hugging Face model that its weights go back to, through any resumes and stages."""
    if run.origin:
        return run.origin.description.pretrained if run.origin.description else None
    checkpoint = run.config.checkpoint
    if initial_weights and checkpoint.enable and checkpoint.initial_load_in_hf:
        return {"generation": generation_settings(initial_weights)}
    return None


def _initial_weights(run: Run) -> str | None:
    """A fingerprint of the weights that the run starts from, if they are not random."""
    checkpoint, origin = run.config.checkpoint, run.origin
    if origin and not origin.foreign:
        return None  # `_add_history` carries it over
    if origin:
        files = [origin.saved.path / METADATA] if origin.weights_only else []  # it holds the save's own id
    elif checkpoint.enable and checkpoint.initial_load_in_hf:
        folder = Path(checkpoint.initial_load_path or run.config.model.hf_assets_path)
        files = weight_files(folder) or sorted(folder.glob("*.safetensors"))
    else:
        return None
    digest = sha256()
    for path in files:
        with path.open("rb") as file:
            digest.update(file.read(SAMPLE_BYTES))
            file.seek(max(0, path.stat().st_size - SAMPLE_BYTES))
            digest.update(file.read())
    return digest.hexdigest()[:16] if files else None


def _add_history(run: Run, origin: Origin, resolved: dict[str, Any]) -> None:
    """Say whose the earlier steps are, and what they had that a resume may change."""
    step, earlier = run.start.step, origin.description
    if origin.foreign:
        resolved["branched_from"] = {"folder": str(origin.saved.path.absolute().parent.parent), "step": step}
    if earlier is None:  # stock TorchTitan saved it
        return
    changes = changes_between(earlier.settings, flat_settings(run.config)) if step else {}
    resolved["earlier_settings"] = earlier.earlier_settings + [
        f"{key} = {old} until step {step}"
        for key, (old, _) in changes.items()
        if key.startswith(OPTIMIZER_KEYS) and key not in SCHEDULING_KEYS  # those say their own steps
    ]
    if not origin.foreign:
        prints, known = resolved["fingerprints"], earlier.values["fingerprints"]
        resolved["branched_from"] = earlier.values["branched_from"]
        # How the run began stays in its record, whatever this launch's config still says of that.
        resolved["initial_weights"] = earlier.initial_weights and str(earlier.initial_weights)
        resolved["model"]["from_hf"] = earlier.settings["model.from_hf"]
        began = earlier.values["checkpoint"].items()
        resolved["checkpoint"] |= {key: value for key, value in began if key.startswith("initial_load_")}
        prints["validation"][:0] = [pair for pair in known["validation"] if pair[0] < step]
        prints |= {key: known[key] for key in ["initial_weights"] if key in known}
