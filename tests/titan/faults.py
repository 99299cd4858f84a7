"""A custom_config_module that makes things go wrong on request, and records the switch hook's calls."""

import json
import os
import resource
import signal
import time
from pathlib import Path

import torch
from torch.distributed.checkpoint.staging import DefaultStager

from torchtitan_tst.plugin import JobConfig, on_switch  # noqa: F401


@on_switch
def at_switch(step, model_parts, optimizers):
    [model], rank = model_parts, os.environ["RANK"]
    if calls := os.environ.get("RECORD_CALLS"):
        adam_step = next(iter(next(iter(optimizers)).state.values()))["step"].item()
        with Path(calls).open("a") as file:
            file.write(json.dumps([int(rank), step, adam_step]) + "\n")
    if threads := os.environ.get("RECORD_THREADS"):
        Path(threads).write_text(str(torch.get_num_threads()))
    if os.environ.get("NAN_GRADIENT") == rank:
        model.layers["0"].register_forward_hook(poison_gradient)
    if os.environ.get("FULL_DISK") == rank:
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (60_000, 60_000))


def poison_gradient(module, inputs, output):
    output.register_hook(lambda grad: grad * torch.nan)


@on_switch
def check_devices(*args):
    if only := os.environ.get("ONLY_GPU"):
        assert [gpu for gpu in range(2) if torch._C._cuda_hasPrimaryContext(gpu)] == [int(only)]


if "SLOW_STAGING" in os.environ:
    stage = DefaultStager._stage
    DefaultStager._stage = lambda *args, **kwargs: time.sleep(1.5) or stage(*args, **kwargs)

if "WRONG_KERNEL" in os.environ:
    from torchtitan_tst.stem import kernels

    kernels.update = lambda *args: None
