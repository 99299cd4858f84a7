"""Train as rank 0 of a fake group, and write what each step waited for, compiled and allocated to $COUNTS."""

import json
import os
import sys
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

steps, code, kernels, orthogonalized = [], [], [], []
train_step, orthogonalize = Trainer.train_step, muon.orthogonalize


def counted_step(trainer, batches):
    trainer.metrics_processor.device_memory_monitor.reset_peak_stats = lambda: None
    torch.cuda.reset_peak_memory_stats()
    torch.cuda.set_sync_debug_mode("warn")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        train_step(trainer, batches)
    torch.cuda.set_sync_debug_mode("default")
    syncs = [w.filename for w in caught if "synchronizing CUDA operation" in str(w.message)]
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
