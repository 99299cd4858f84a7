"""A custom_config_module for a machine with little memory, on which each microbatch has a fixed cost."""

import os
import signal
import time

import torch

from torchtitan_tst.hosts.titan_toml.model.convert import BagModel
from torchtitan_tst.plugin import JobConfig  # noqa: F401

forward = BagModel.forward


def limited(model, tokens, *args, **kwargs):
    if model.training and len(tokens) == 8:
        os.kill(os.getpid(), signal.SIGKILL)
    if model.training and len(tokens) == 4:
        raise torch.OutOfMemoryError("CUDA out of memory")
    time.sleep(0.05)
    return forward(model, tokens, *args, **kwargs)


BagModel.forward = limited
