"""The two entry points, `torchtitan_tst.train` and TorchTitan's own, and what both do before they build anything."""

import logging
import os
import sys
from contextlib import closing
from typing import cast

import torch.distributed as dist
from torchtitan.config import ConfigManager
from torchtitan.tools.logging import init_logger, logger

from torchtitan_tst.errors import UsageError, exit_with
from torchtitan_tst.hosts.titan_toml import checks, registry
from torchtitan_tst.hosts.titan_toml.config import Config, OurManager, resolve_implied, run_folder
from torchtitan_tst.runs import stop
from torchtitan_tst.runs.ending import Ending
from torchtitan_tst.runs.lifecycle import first_on_host
from torchtitan_tst.runs.origin import finished_step
from torchtitan_tst.runs.state import note_refusal

_stock_validate = ConfigManager._validate_config


def install() -> None:
    """Hook into the end of TorchTitan's parsing, the one place where its entry point shows us the config first."""
    ConfigManager._validate_config = _validate_and_prepare  # type: ignore[method-assign, assignment]


def _validate_and_prepare(manager: ConfigManager) -> None:
    config = cast(Config, manager.config)
    if isinstance(manager, OurManager) or not hasattr(config, "superposition"):
        return _stock_validate(manager)
    is_a_rank = "LOCAL_RANK" in os.environ  # or else someone's script, which only reads the config
    try:
        resolve_implied(config, sys.argv[1:])
        _stock_validate(manager)
        if not is_a_rank or registry.is_plain_torchtitan(config):
            return
        if config.evaluation.tasks:
            logger.warning(
                "TorchTitan's entry point does not carry out [evaluation]. Launch torchtitan_tst.train in its place, "
                f"or run `tst eval {config.job.dump_folder}` afterwards."
            )
        if getattr(sys.modules["__main__"].__spec__, "name", None) != "torchtitan.train":
            return
        stop.listen()
        if not has_steps_left(config):
            sys.exit(0)
    except UsageError as error:
        if not is_a_rank:
            raise
        exit_with(error)
    logger.info(
        "After a signal, torchrun kills its ranks within 30 seconds, which may cut a save short. To stop this run "
        f"safely, make the file {run_folder(config).stop_file}."
    )


def has_steps_left(config: Config) -> bool:
    """Make the checks that must come before TorchTitan touches the dump folder or meets the other ranks."""
    folder = run_folder(config)
    if (step := finished_step(folder, config.checkpoint, config.training.steps)) is not None:
        if first_on_host():
            length = "steps" if config.training.tokens is None else "tokens"
            logger.info(
                f"{folder.path} has already finished, at step {step}. Raise training.{length} to go on."
            )
        return False
    checks.check_no_stop_file(folder)
    if config.comm.mode == "default":
        try:
            checks.parallel_dims(config, int(os.environ["WORLD_SIZE"]))
        except UsageError as error:  # as when a requeued job gets another number of GPUs
            if os.environ.get("RANK") == "0" and not config.checkpoint.load_only:
                note_refusal(folder, error)
            raise
    if config.checkpoint.enable and (mark := folder.rollback_mark(config.checkpoint.load_step)):
        logger.warning(
            f"This run has already rolled back to step {config.checkpoint.load_step}, so it goes on from its latest "
            f"checkpoint. To roll back there again, remove {mark}."
        )
    return True


def train(config: Config) -> Ending:
    """Our entry point's training."""
    from torchtitan.train import Trainer  # which is `__main__` under TorchTitan's entry point

    init_logger()
    if not first_on_host() and "LOG_RANK" not in os.environ:
        logger.addFilter(lambda record: record.levelno >= logging.ERROR or record.filename == "metrics.py")
    if "WORLD_SIZE" not in os.environ and config.comm.mode == "default":
        raise UsageError("Start this module with torchrun, or use `tst train`.")
    registry.extended_spec(config)
    if not has_steps_left(config):
        return Ending(finished=True)
    with closing(Trainer(config)) as trainer:
        if config.checkpoint.create_seed_checkpoint:
            trainer.checkpointer.save(curr_step=0, last_step=True)
        else:
            trainer.train()
    dist.destroy_process_group()
    return trainer.lifecycle.ending(trainer.step, config.training.steps)
