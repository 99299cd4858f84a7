"""`torchrun -m torchtitan_tst.train --job.config_file run.toml`, with TorchTitan's own arguments."""

import os
import signal
import sys

from torchtitan_tst.errors import UsageError, exit_with
from torchtitan_tst.stop import SIGNALS, StopRequest


def main(args: list[str]) -> None:
    stop = StopRequest()  # before the imports below, which take seconds

    from torchtitan_tst import plugin  # noqa: F401
    from torchtitan_tst.hub import after_training
    from torchtitan_tst.titan import trainer
    from torchtitan_tst.titan.config import load_config

    try:
        if os.environ.get("RANK", "0") == "0" and (config := load_config(args)).evaluation.tasks:
            after_training.check(config)
        if (config := trainer.main(args, stop)) and config.evaluation.tasks:
            for number in SIGNALS:  # nothing is left to save
                signal.signal(number, signal.SIG_DFL)
            after_training.evaluate_run(config)
    except UsageError as error:
        exit_with(error)


if __name__ == "__main__":
    main(sys.argv[1:])
