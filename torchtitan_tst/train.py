"""`torchrun -m torchtitan_tst.train --job.config_file run.toml`, with TorchTitan's own arguments."""

import os
import signal
import sys

from torchtitan_tst.errors import UsageError, exit_with
from torchtitan_tst.runs import stop


def main(args: list[str]) -> None:
    """Train as one rank. The first rank then scores the finished model, if `[evaluation]` asks for that."""
    stop.listen()  # before the imports below, which take seconds

    from torchtitan_tst import plugin  # noqa: F401
    from torchtitan_tst.evaluation import after_training
    from torchtitan_tst.hosts.titan_toml import entry
    from torchtitan_tst.hosts.titan_toml.config import load_config, run_folder

    try:
        config = load_config(args)
        evaluates = config.evaluation.tasks and os.environ.get("RANK", "0") == "0"
        if evaluates:
            after_training.check(config.evaluation)
        if entry.train(config) and evaluates:
            for number in stop.stop_signals():  # nothing is left to save
                signal.signal(number, signal.SIG_DFL)
            tables = config.stem.placement if config.stem.layers else "device"
            after_training.evaluate_run(
                run_folder(config), config.evaluation, tables, wandb=config.metrics.enable_wandb
            )
    except UsageError as error:
        exit_with(error)


if __name__ == "__main__":
    main(sys.argv[1:])
