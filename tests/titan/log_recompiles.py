import sys

import torch

from torchtitan_tst.train import main

torch._logging.set_logs(recompiles=True)
main(sys.argv[1:])
