"""Train as rank 0 of a fake group, and write what each step waited for, compiled and allocated to $COUNTS."""

import json
import os
import sys
import traceback
import warnings
from pathlib import Path

import torch
import triton
from torch._dynamo.utils import counters
from torch._inductor.graph import GraphLowering

from torchtitan_tst import train
from torchtitan_tst.hosts.titan_toml.trainer import Trainer
from torchtitan_tst.optim import muon
from torchtitan_tst.runs.lifecycle import Lifecycle

OURS = str(Path(train.__file__).parent) + "/"
steps, code, kernels, orthogonalized = [], [], [], []
train_step, orthogonalize = Trainer.train_step, muon.orthogonalize


def note_sync(message, syncs):
    """Add the file that asked torch for it."""
    if "synchronizing CUDA operation" in message:
        files = [frame.filename for frame in traceback.extract_stack()]
        syncs.append([file for file in files if "/torchtitan/" in file or file.startswith(OURS)][-1])


def counted_step(trainer, batches):
    trainer.metrics_processor.device_memory_monitor.reset_peak_stats = lambda: None
    torch.cuda.reset_peak_memory_stats()
    torch.cuda.set_sync_debug_mode("warn")
    syncs = []
    with warnings.catch_warnings():
        warnings.simplefilter("always")
        warnings.showwarning = lambda message, *where: note_sync(str(message), syncs)
        train_step(trainer, batches)
    torch.cuda.set_sync_debug_mode("default")
    steps.append(
        {
            "syncs": syncs,
            "graphs": counters["stats"]["unique_graphs"],
            "kernels": len(kernels),
            "peak": torch.cuda.max_memory_allocated(),
        }
    )


Trainer.train_step = counted_step
muon.orthogonalize = lambda matrices: orthogonalized.append(len(matrices)) or orthogonalize(matrices)
after_step = Lifecycle.after_step
# A fake group's collectives return whatever was in memory.
Lifecycle.after_step = lambda self, step, health, *more: after_step(self, step, health.nan_to_num(), *more)
triton.knobs.runtime.jit_post_compile_hook = lambda **compiled: kernels.append(compiled["repr"])
GraphLowering.save_output_code = code.append
train.main(sys.argv[1:])
Path(os.environ["COUNTS"]).write_text(
    json.dumps({"steps": steps, "code": code, "orthogonalized": sum(orthogonalized)})
)
