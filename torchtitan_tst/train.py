"""`torchrun -m torchtitan_tst.train --job.config_file run.toml`, with TorchTitan's own arguments."""

import sys

from torchtitan_tst.stop import StopRequest


def main(args: list[str]) -> None:
    stop = StopRequest()  # before the imports below, which take seconds

    from torchtitan_tst import plugin  # noqa: F401
    from torchtitan_tst.titan import trainer

    trainer.main(args, stop)


if __name__ == "__main__":
    main(sys.argv[1:])
