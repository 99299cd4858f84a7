"""torchrun, without its report of a failure that a rank has already explained in one line."""

import logging
import os
import sys

from torch.distributed import run
from torch.distributed.elastic.multiprocessing import api, errors

from torchtitan_tst.errors import ERROR_FILE


def _is_explained() -> bool:
    return os.path.exists(os.environ[ERROR_FILE])


if __name__ == "__main__":
    logging.getLogger(api.__name__).addFilter(lambda record: not _is_explained())
    try:
        run.run(run.parse_args(sys.argv[1:]))
    except errors.ChildFailedError:
        if not _is_explained():
            raise
        sys.exit(1)
