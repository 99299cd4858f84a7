"""`torchrun -m torchtitan_tst.train --job.config_file run.toml`, with TorchTitan's own arguments."""

import gc
import os
import sys
from dataclasses import replace

from torchtitan_tst.errors import UsageError, exit_with
from torchtitan_tst.runs import stop
from torchtitan_tst.runs.ending import ENDING_FILE
from torchtitan_tst.runs.folder import RunFolder


def main(args: list[str]) -> None:
    """Train as one rank. If `[evaluation]` asks for scores, our launcher makes them, or else the first rank."""
    stop.listen()  # before the imports below, which take seconds

    from torchtitan_tst import plugin  # noqa: F401
    from torchtitan_tst.evaluation import after_training
    from torchtitan_tst.hosts.titan_toml import entry
    from torchtitan_tst.hosts.titan_toml.config import load_config, run_folder

    is_first = os.environ.get("RANK", "0") == "0"
    try:
        config = load_config(args)
        if config.evaluation.tasks and is_first:
            after_training.check(config.evaluation)
        ending = entry.train(config)
    except UsageError as error:
        exit_with(error)
    if ending.finished and is_first:
        tables = config.stem.placement if config.stem.layers else "device"
        scoring = after_training.scoring_command(
            run_folder(config), config.evaluation, tables, wandb=config.metrics.enable_wandb
        )
        ending = replace(ending, scoring=scoring)
    if is_first:
        ending.tell_launcher()
    if ending.scoring and ENDING_FILE not in os.environ:
        _score_under_torchrun(ending.scoring, run_folder(config))


def _score_under_torchrun(command: list[str], folder: RunFolder) -> None:
    """The other ranks exit meanwhile. torchrun would keep other machines waiting for this one, so then it exits too."""
    import torch

    from torchtitan_tst.evaluation import after_training

    gc.collect()  # the trainer still holds the device's memory
    torch.cuda.empty_cache()
    if stop.signalled.is_set():
        after_training.say_unscored(command, "it was asked to stop")
    elif os.environ.get("WORLD_SIZE") != os.environ.get("LOCAL_WORLD_SIZE"):
        after_training.score_in_background(command, folder)
    else:
        after_training.score(command)


if __name__ == "__main__":
    main(sys.argv[1:])
