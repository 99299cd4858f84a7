"""Which settings decide a run's result, and what a change to each does. This file imports no torch.

Resuming and sweeps both go by this one list. A key of a user's own config module counts as applied.
"""

from collections.abc import Collection, Mapping
from enum import Enum
from typing import Any

from torchtitan_tst.errors import UsageError
from torchtitan_tst.runs.description import (
    INITIAL_LOAD,
    Description,
    changes_between,
    flatten,
    initial_weights_in,
)


class Effect(Enum):
    """What a new value does when a run is resumed."""

    APPLIED = "applied from this step on"
    REFUSED = "refused by name, if it would change what the run has done"
    NONE = "without effect on the result"


_KEYS = {
    Effect.APPLIED: {
        "job": "custom_config_module",
        "experimental": "custom_import custom_args_module",
        "model": "converters context_length attn_type load_balance_coeff",
        "optimizer": "name lr beta1 beta2 eps weight_decay no_weight_decay lr_scale_from implementation",
        "loss": "z_loss",
        "lr_scheduler": "warmup_steps total_steps decay_ratio decay_type min_lr_factor",
        "training": """local_batch_size global_batch_size global_batch_size_from max_norm steps tokens
            enable_cpu_offload dtype mixed_precision_param mixed_precision_reduce""",
        "stem": "placement optimizer lr_scale weight_decay",
        "data": "skip_steps weights_from",
        "debug": "deterministic deterministic_warn_only moe_force_load_balance",
        # These change only speed and rounding, but that is what a sweep over them is for.
        "parallelism": """data_parallel_replicate_degree data_parallel_shard_degree fsdp_reshard_after_forward
            tensor_parallel_degree disable_loss_parallel enable_async_tensor_parallel pipeline_parallel_degree
            module_fqns_per_model_part pipeline_parallel_first_stage_less_layers
            pipeline_parallel_last_stage_less_layers pipeline_parallel_layers_per_stage pipeline_parallel_schedule
            pipeline_parallel_schedule_csv pipeline_parallel_microbatch_size
            pipeline_parallel_expert_parallel_overlap context_parallel_degree context_parallel_load_balancer
            context_parallel_rotate_method expert_parallel_degree expert_tensor_parallel_degree
            expert_parallel_comm_backend""",
        "activation_checkpoint": """mode selective_ac_option per_op_sac_force_recompute_mm_shapes_by_fqns early_stop
            memory_budget preserve_rng_state""",
        "compile": "enable components backend",
        "speed": "head_chunk reduce_once",
        "quantize.linear.float8": """enable_fsdp_float8_all_gather precompute_float8_dynamic_scale_for_fsdp
            recipe_name filter_fqns emulate""",
        "quantize.linear.mx": "mxfp8_dim1_cast_kernel_choice recipe_name filter_fqns",
        "quantize.grouped_mm.float8": "fqns",
        "quantize.grouped_mm.mx": "recipe_name fqns",
    },
    Effect.REFUSED: {
        "model": """name flavor hf_assets_path tokenizer_path from_hf dim n_layers n_heads n_kv_heads head_dim ffn_dim
            vocab_size tie_embeddings norm_eps rope_theta rope_scaling_factor attn_mask_type num_experts top_k
            expert_dim""",
        "superposition": "bag_size ratio steps weighting sides redraw",
        "stem": "layers mode bigram_rows init_scale",
        "training": "dataset dataset_path seq_len",
        "training.dataloader": "num_workers",
        "data": "train seed weights superposition_weights dtype text_field parse_special_tokens",
        "checkpoint": "initial_load_path initial_load_model_only initial_load_in_hf initial_load_in_hf_quantized",
        "debug": "seed",
        # Refused in any run.
        "optimizer": "early_step_in_backward",
        "fault_tolerance": "enable",
    },
    Effect.NONE: {
        "job": "config_file dump_folder description print_config save_config_file",
        "profiling": """enable_profiling save_traces_folder profile_freq profiler_active profiler_warmup
            enable_memory_snapshot save_memory_snapshot_folder""",
        "metrics": "log_freq enable_tensorboard disable_color_printing save_tb_folder save_for_all_ranks enable_wandb",
        "model": "print_after_conversion",
        "training": "gc_freq gc_debug",
        "training.dataloader": "persistent_workers pin_memory prefetch_factor",
        # load_step and exclude_from_loading are actions. Each happens once, and stands in the launch history.
        "checkpoint": """enable enable_ft_dataloader_checkpoints folder interval last_save_model_only last_save_in_hf
            export_dtype async_mode keep_latest_k load_step exclude_from_loading enable_first_step_checkpoint
            create_seed_checkpoint load_only""",
        "activation_checkpoint": "visualize_memory_budget_pareto determinism_check debug",
        "comm": """init_timeout_seconds train_timeout_seconds trace_buf_size save_traces_folder
            save_traces_file_prefix mode""",
        "memory_estimation": "enable disable_fake_mode",
        "fault_tolerance": """process_group process_group_timeout_ms replica_id group_size min_replica_size
            semi_sync_method""",
        "validation": "enable dataset dataset_path local_batch_size seq_len freq steps",
        "validation.dataloader": "num_workers persistent_workers pin_memory prefetch_factor",
        "data": "validation check_tokenizer skip_broken_records",
        "evaluation": "tasks data_dir limit num_fewshot batch_size max_length",
    },
}
EFFECTS = {
    f"{section}.{name}": effect
    for effect, sections in _KEYS.items()
    for section, names in sections.items()
    for name in names.split()
}

# Changes that a report must mention, since the run's last config no longer tells its whole story.
OPTIMIZER_KEYS = (
    "optimizer.",
    "loss.",
    "stem.optimizer",
    "stem.lr_scale",
    "stem.weight_decay",
    "training.max_norm",
)
# Settings that change a run's course at a step that they name.
SCHEDULING_KEYS = (
    "data.weights_from",
    "data.skip_steps",
    "training.global_batch_size_from",
    "optimizer.lr_scale_from",
)
# Refused keys that are compared as they stand. The others go by what they resolve to: the model's arguments, the
# schedule, or the content of the data.
_AS_THEY_STAND = ("model.name", "stem.init_scale", "debug.seed")
_READING = ("data.dtype", "training.dataloader.num_workers")
# Model arguments that follow from applied settings or from the hardware, or that the weights' shapes show.
_NOT_THE_MODEL = (
    *("max_seq_len", "attn_type", "moe_impl", "multiple_of", "ffn_dim_multiplier"),
    *("moe_args.use_grouped_mm", "moe_args.load_balance_coeff", "moe_args._debug_force_load_balance"),
)


def decides_result(key: str) -> bool:
    """Whether two runs that differ in this config key are different runs."""
    return EFFECTS.get(key, Effect.APPLIED) is not Effect.NONE


def replaced_by(keys: Collection[str]) -> set[str]:
    """The keys to drop from a config that gets these. A length may be given in either of two ways, but not in both."""
    pairs = ({"superposition.ratio", "superposition.steps"}, {"training.steps", "training.tokens"})
    return {key for pair in pairs if pair.intersection(keys) for key in pair}


def model_definition(model_args: Mapping[str, Any]) -> dict[str, Any]:
    """The model arguments that a resume may not change, flat."""
    return {key: value for key, value in flatten(model_args).items() if key not in _NOT_THE_MODEL}


def refuse_changes(where: object, old: Mapping[str, Any], new: Mapping[str, Any], prefix: str = "") -> None:
    """Raise for the first key whose value differs from the one that the checkpoint `where` was trained with."""
    for key, (was, now) in changes_between(old, new).items():
        raise UsageError(
            f"{prefix}{key} is {now!r}, but {where} was trained with {was!r}. Set it back to go on from there, or "
            "use a new job.dump_folder for a new run."
        )


def refuse_plain_changes(
    where: object, earlier: Description, new: Mapping[str, Any], *, restarts_data: bool
) -> None:
    """Check the refused settings that need no resolving, when a run resumes or branches with the flat config `new`."""
    keys = _AS_THEY_STAND if restarts_data else _AS_THEY_STAND + _READING
    unused = () if earlier.values["tables"] else ("stem.init_scale",)
    refuse_changes(where, earlier.settings, {key: new[key] for key in keys if key not in unused})


def refuse_other_initial_weights(where: object, earlier: Description, new: Mapping[str, Any]) -> None:
    """A run that resumes from its own checkpoint would ignore them."""
    old, was, now = earlier.settings, earlier.initial_weights, initial_weights_in(new)
    if now is None or (new["model.from_hf"] and new["model.from_hf"] == old["model.from_hf"]):
        return  # they may be left out, and the hub may have a new revision
    # Where either folder is gone, they have been moved or deleted, which is fine too.
    if was is None or (was.exists() and now.exists() and not was.samefile(now)):
        key = (
            "model.from_hf"
            if new["model.from_hf"]
            else INITIAL_LOAD + ("path" if new[INITIAL_LOAD + "path"] else "in_hf")
        )
        raise UsageError(
            f"{key} = {new[key]!r} would be ignored: this run goes on from {where}. Remove the setting, or use a new "
            "job.dump_folder to start from those weights."
        )
    how = [key for key in new if key.startswith(INITIAL_LOAD) and key != INITIAL_LOAD + "path"]
    refuse_changes(where, old, {key: new[key] for key in how})
