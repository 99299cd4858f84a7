"""Refuse a run that would crash late or train wrongly, before anything is allocated."""

import math
from pathlib import Path
from typing import Any

import torch
from torchtitan.components.optimizer import build_optimizers, build_optimizers_with_moe_load_balancing
from torchtitan.distributed import ParallelDims
from torchtitan.protocols.model_converter import _registry_model_converter_cls as CONVERTERS
from torchtitan.protocols.train_spec import TrainSpec

from torchtitan_tst.errors import UsageError
from torchtitan_tst.hosts.titan_toml.config import Config
from torchtitan_tst.hosts.titan_toml.model.architecture import as_dict, is_tied
from torchtitan_tst.runs.families import family_of_args, family_of_model
from torchtitan_tst.runs.folder import DESCRIPTION, RunFolder
from torchtitan_tst.runs.hf_config import to_hf_config
from torchtitan_tst.runs.learning_rate import lr_scales

COUNTS = {
    "training": ["steps", "seq_len", "local_batch_size"],
    "metrics": ["log_freq"],
    "checkpoint": ["interval"],
    "validation": ["freq", "seq_len", "local_batch_size"],
}


def refuse(condition: Any, message: str) -> None:
    """Raise `UsageError` with this message if the condition holds."""
    if condition:
        raise UsageError(message)


def parallel_dims(config: Config, world_size: int) -> ParallelDims:
    """TorchTitan's `ParallelDims` for `[parallelism]`. Raise `UsageError` if the degrees do not fit the ranks."""
    degrees = config.parallelism
    try:
        return ParallelDims(
            dp_replicate=degrees.data_parallel_replicate_degree,
            dp_shard=degrees.data_parallel_shard_degree,
            cp=degrees.context_parallel_degree,
            tp=degrees.tensor_parallel_degree,
            pp=degrees.pipeline_parallel_degree,
            ep=degrees.expert_parallel_degree,
            etp=degrees.expert_tensor_parallel_degree,
            world_size=world_size,
        )
    except (AssertionError, ZeroDivisionError) as error:
        raise UsageError(
            f"The degrees in [parallelism] do not fit {world_size} rank(s): the replicate, shard, context, "
            f"tensor and pipeline degrees must multiply to that. {error}".rstrip()
        ) from error


def check_batch_sizes(config: Config, ranks: int, sizes: list[int]) -> None:
    """Refuse a global batch size that so many data-parallel ranks cannot share in whole microbatches."""
    training = config.training
    for size in sizes:
        setting = "global_batch_size =" if size == training.global_batch_size else "global_batch_size_from's"
        refuse(
            size % (at_once := training.local_batch_size * ranks) or not size,
            f"training.{setting} {size} must be a multiple of {at_once}: "
            f"training.local_batch_size = {training.local_batch_size} on {ranks} data-parallel rank(s).",
        )


def check_settings(config: Config) -> None:
    """Refuse settings that are out of range, unsupported or would be ignored, whatever the layout."""
    for section, keys in COUNTS.items():
        for key in keys:
            value = getattr(getattr(config, section), key)
            refuse(
                type(value) is not int or value < 1,
                f"{section}.{key} = {value} must be a whole number from 1.",
            )
    refuse(
        config.checkpoint.enable and config.checkpoint.keep_latest_k == 1,
        "checkpoint.keep_latest_k = 1 would leave no checkpoint during a save. Use 2 or more, or 0 for all.",
    )
    refuse(
        config.checkpoint.initial_load_path and not config.checkpoint.enable,
        "checkpoint.initial_load_path would be ignored. Set checkpoint.enable = true.",
    )
    refuse(
        config.checkpoint.create_seed_checkpoint and not config.checkpoint.enable,
        "checkpoint.create_seed_checkpoint needs checkpoint.enable = true.",
    )
    schedule = config.lr_scheduler
    refuse(
        schedule.decay_type
        not in ("linear", "sqrt", "cosine"),  # TorchTitan notices only when the decay starts
        f"lr_scheduler.decay_type = {schedule.decay_type!r} must be 'linear', 'sqrt' or 'cosine'.",
    )
    refuse(not 0 <= (schedule.decay_ratio or 0) <= 1, "lr_scheduler.decay_ratio must be from 0 to 1.")
    refuse(
        (schedule.total_steps or config.training.steps) < config.training.steps,
        "lr_scheduler.total_steps must not be below training.steps: the learning rate would turn negative.",
    )
    refuse(not config.optimizer.lr >= 0, f"optimizer.lr = {config.optimizer.lr} must be 0 or more.")
    lr_scales(config.optimizer.lr_scale_from)
    refuse(
        not 0 <= config.loss.z_loss < math.inf,
        f"loss.z_loss = {config.loss.z_loss} must be 0 or more. The usual value is 1e-4.",
    )
    refuse(not config.training.max_norm > 0, "training.max_norm must be above 0. For no clipping, use inf.")
    for name in config.model.converters:
        refuse(
            name not in CONVERTERS,
            f"model.converters names {name!r}. Choose from {', '.join(CONVERTERS)}.",
        )
    chunk = config.speed.head_chunk
    refuse(chunk is not None and chunk < 1, f"speed.head_chunk = {chunk} must be 1 or more.")
    checkpoint = config.checkpoint
    refuse(
        config.evaluation.tasks and (not checkpoint.enable or checkpoint.load_only),
        "evaluation.tasks needs checkpoint.enable = true, and no checkpoint.load_only.",
    )
    refuse(
        checkpoint.load_step != -1 and not checkpoint.enable,
        "checkpoint.load_step would be ignored. Set checkpoint.enable = true.",
    )
    refuse(
        Path(config.job.save_config_file or "") == Path(DESCRIPTION),
        f"job.save_config_file would replace the run's own {DESCRIPTION}. Choose another name.",
    )
    refuse(config.fault_tolerance.enable, "fault_tolerance.enable is not supported. Turn it off.")
    refuse(
        config.optimizer.early_step_in_backward,
        "optimizer.early_step_in_backward updates weights before their gradients are summed, clipped or "
        "checked. Turn it off.",
    )


def check_model(config: Config, args: Any) -> None:
    """Refuse head counts, expert counts and attention settings that do not fit each other or the model."""
    heads = getattr(args, "n_heads", 1)
    kv_heads = getattr(args, "n_kv_heads", None) or heads
    refuse(heads % kv_heads, f"model.n_heads = {heads} must be a multiple of model.n_kv_heads = {kv_heads}.")
    refuse(
        hasattr(args, "ffn_dim_multiplier") and args.dim % (2 * heads),
        f"model.dim = {getattr(args, 'dim', 0)} must split into model.n_heads = {heads} heads of even width.",
    )
    if moe := getattr(args, "moe_args", None):
        refuse(
            moe.top_k > moe.num_experts, f"model.top_k must not exceed model.num_experts = {moe.num_experts}."
        )
    attention, mask = getattr(args, "attn_type", "sdpa"), getattr(args, "attn_mask_type", "causal")
    refuse(
        attention == "sdpa" and mask == "block_causal",
        "model.attn_mask_type = 'block_causal' is ignored by sdpa. Set model.attn_type to 'flex' or 'varlen'.",
    )
    family = family_of_args(args)
    refuse(
        attention == "varlen" and (mask != "block_causal" or (family and not family.varlen_attention)),
        "model.attn_type = 'varlen' needs llama3 or qwen3, and model.attn_mask_type = 'block_causal'.",
    )
    refuse(
        family and family.only_causal_flex and (attention, mask) != ("flex", "causal"),
        f"{config.model.name} needs model.attn_type = 'flex' and model.attn_mask_type = 'causal': TorchTitan's "
        "document mask for it lets positions see the future.",
    )


def has_stock_optimizers(spec: TrainSpec) -> bool:
    """Whether the train spec builds its optimizers with one of TorchTitan's own functions."""
    return spec.build_optimizers_fn in (build_optimizers, build_optimizers_with_moe_load_balancing)


def _check_spec(config: Config, spec: TrainSpec, args: Any) -> None:
    """Refuse an optimizer that the train spec cannot build, and scoring a model that cannot be exported."""
    refuse(
        has_stock_optimizers(spec) and config.optimizer.name not in ("Adam", "AdamW", "Muon"),
        f"optimizer.name = {config.optimizer.name!r} must be 'AdamW', 'Adam' or 'Muon'.",
    )
    if config.evaluation.tasks:
        model = f"{config.model.name} {config.model.flavor}"
        try:
            to_hf_config(family_of_model(spec.model_cls), model, as_dict(args))
        except UsageError as error:
            raise UsageError(f"Remove evaluation.tasks, which scores an export. {error}") from error


def check_layout(config: Config, spec: TrainSpec, args: Any, dims: ParallelDims) -> None:
    """Refuse what the train spec cannot do, and degrees that do not fit the model, the batch or each other."""
    _check_spec(config, spec, args)
    is_compiled = config.compile.enable and "model" in config.compile.components
    refuse(
        torch.__version__.startswith("2.13.")
        and not torch.cuda.is_available()
        and (dims.tp_enabled and is_compiled and config.activation_checkpoint.mode != "none"),
        "On CPUs, torch 2.13 cannot compile recomputed blocks under tensor parallelism. Set "
        "activation_checkpoint.mode = 'none', or use another release of torch.",
    )
    training, validation = config.training, config.validation
    for section in ("training", "validation") if validation.enable else ("training",):
        length = getattr(config, section).seq_len
        refuse(
            length % dims.seq_len_divisor and (section == "training" or dims.tp * dims.cp > 1),
            f"{section}.seq_len = {length} must be a multiple of {dims.seq_len_divisor}: twice the tensor "
            "degree times the context degree.",
        )
    refuse(
        config.checkpoint.create_seed_checkpoint and dims.world_size > 1,
        "checkpoint.create_seed_checkpoint needs a single rank.",
    )
    kv_heads = getattr(args, "n_kv_heads", None) or getattr(args, "n_heads", dims.tp)
    refuse(
        kv_heads % dims.tp, f"parallelism.tensor_parallel_degree must divide the model's {kv_heads} KV heads."
    )
    refuse(
        is_ddp(dims) and dims.dp_replicate != dims.world_size,
        "parallelism.data_parallel_replicate_degree combines with tensor or pipeline parallelism only when "
        "data_parallel_shard_degree is 2 or more.",
    )
    refuse(
        config.speed.reduce_once and (dims.pp_enabled or is_ddp(dims)),
        "speed.reduce_once is for FSDP without a pipeline. Turn it off.",
    )
    if dims.ep_enabled:
        moe = getattr(args, "moe_args", None) if getattr(args, "moe_enabled", True) else None
        refuse(
            moe is None
            or moe.num_experts % dims.ep
            or (dims.dp_shard * dims.cp * dims.tp) % (dims.ep * dims.etp),
            f"parallelism.expert_parallel_degree = {dims.ep} needs an MoE model, and must divide both its "
            "number of experts and the ranks that shard the model.",
        )
        refuse(
            not dims.fsdp_enabled,
            "parallelism.expert_parallel_degree needs data_parallel_shard_degree of 2 or more.",
        )
    if dims.pp_enabled:
        refuse(
            spec.pipelining_fn is None,
            f"TorchTitan has no pipeline for {config.model.name}. Set parallelism.pipeline_parallel_degree = 1.",
        )
        refuse(
            is_tied(args), "A pipeline cannot tie weights across stages. Set model.tie_embeddings = false."
        )
        refuse(
            training.local_batch_size % config.parallelism.pipeline_parallel_microbatch_size,
            "training.local_batch_size must be a multiple of parallelism.pipeline_parallel_microbatch_size.",
        )
        refuse(
            validation.enable
            and (validation.seq_len, validation.local_batch_size)
            != (training.seq_len, training.local_batch_size),
            "A pipeline takes one shape. Give validation.seq_len and validation.local_batch_size the values "
            "in [training].",
        )
        refuse(
            getattr(args, "attn_type", "") == "varlen",
            "A pipeline cannot split varlen masks into microbatches. Set model.attn_type = 'flex'.",
        )


def check_no_stop_file(folder: RunFolder) -> None:
    """The launch would stop before its first step, which would look like success."""
    refuse(folder.stop_file.exists(), f"{folder.stop_file} asks this run to stop. Remove that file to train.")


def is_ddp(dims: ParallelDims) -> bool:
    """Whether data parallelism only replicates, so that TorchTitan uses DDP in place of FSDP."""
    return dims.dp_replicate_enabled and not dims.fsdp_enabled
