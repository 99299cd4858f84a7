"""Start tiny training runs under torchrun, and read what they leave."""

import json
import os
import secrets
import select
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp

ROOT = Path(__file__).parent.parent
TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]
ONE_HOST = ["--standalone", "--local-addr=127.0.0.1"]
OURS, STOCK = "torchtitan_tst.train", "torchtitan.train"
RANKS = 4

CONFIG = """
[job]
custom_config_module = "torchtitan_tst.plugin"

[model]
hf_assets_path = "{assets}/tokenizer"
dim = 32
n_layers = 4
n_heads = 4
vocab_size = 333

[training]
steps = 6
seq_len = 16
local_batch_size = 2
global_batch_size = 8
mixed_precision_param = "float32"

[optimizer]
lr = 0.01
eps = 1e-5  # a smaller one blows the rounding of tiny gradients up into whole steps

[lr_scheduler]
warmup_steps = 2

[metrics]
log_freq = 1
disable_color_printing = true

[debug]
seed = 0

[superposition]
bag_size = 3
steps = 3
weighting = "power_law"

[data]
train = ["{assets}/train"]
validation = ["{assets}/held-out"]

[validation]
enable = true
freq = 2
steps = 3
local_batch_size = 2
"""


def flags(settings):
    """`{"a.b": 1, "a.c": True}` as TorchTitan's command line."""
    words = []
    for key, value in settings.items():
        section, _, name = key.rpartition(".")
        if isinstance(value, bool):
            words.append(f"--{section}.{'' if value else 'no-'}{name}")
        else:
            words += [f"--{key}", str(value)]
    return words


def free_port():
    """One below 32768, since Linux may give a higher one to any connection before the job listens on it."""
    while True:
        with socket.socket() as listener, suppress(OSError):
            listener.bind(("", port := 10000 + secrets.randbelow(10000)))
            return port


def read_checkpoint(path):
    """Every tensor in a checkpoint, whole, by its flat name."""
    entries = dcp.FileSystemReader(path).read_metadata().state_dict_metadata
    tensors = {
        k: torch.empty(e.size, dtype=e.properties.dtype) for k, e in entries.items() if hasattr(e, "size")
    }
    dcp.load(tensors, checkpoint_id=path, no_dist=True)
    return tensors


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.005)


@dataclass
class Result:
    folder: Path
    log: str = ""
    code: int = 0

    @property
    def lines(self):
        path = self.folder / "metrics.jsonl"
        return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []

    def column(self, name):
        return [line[name] for line in self.lines if name in line]

    @property
    def curves(self):
        """All that a repeated run must repeat."""
        return [{key: value for key, value in line.items() if key != "seconds"} for line in self.lines]

    @property
    def saved(self):
        return sorted(int(path.parent.name[5:]) for path in self.folder.glob("checkpoint/step-*/.metadata"))

    def checkpoint(self, step):
        return self.folder / f"checkpoint/step-{step}"

    def state(self, step):
        return read_checkpoint(self.checkpoint(step))

    def assert_close_to(self, other, rel=2e-5):
        assert self.column("step") == other.column("step") != []
        for name in ("loss", "grad_norm", "table_grad_norm", "val_loss", "tokens"):
            assert self.column(name) == pytest.approx(other.column(name), rel=rel), name


class Job:
    def __init__(self, answers, log, folder):
        self.answers, self.log, self.folder = answers, log, folder
        self.pids = [int(pipe.readline()) for pipe in answers]

    def signal(self, number, ranks=slice(None)):
        for pid in self.pids[ranks]:
            with suppress(ProcessLookupError):
                os.kill(pid, number)

    def wait(self, seconds=300):
        """As torchrun does, end all ranks once one has failed."""
        waiting, code = list(self.answers), 0
        while waiting:
            ready = select.select(waiting, [], [], seconds)[0]
            for pipe in ready:
                waiting.remove(pipe)
                ended = int(pipe.readline())
                code = code or ended
            if code or not ready:
                self.signal(signal.SIGKILL)
        return Result(self.folder, self.log.read_text(), code)


class Ranks:
    def __init__(self, scratch, jobs, answers):
        self.scratch, self.jobs, self.answers, self.count = scratch, jobs, answers, 0

    def start(self, module, args, nproc=1, env=None, folder=None):
        self.count += 1
        log = self.scratch / f"{self.count}.log"
        world = dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE"], str(nproc))
        store = {"MASTER_PORT": str(free_port()), "TORCHELASTIC_USE_AGENT_STORE": "False"}
        job = {"module": module, "args": args, "log": str(log), "env": {**world, **store, **(env or {})}}
        for pipe in self.jobs[:nproc]:
            print(json.dumps(job), file=pipe, flush=True)
        return Job(self.answers[:nproc], log, folder)


@contextmanager
def shared_torchrun(scratch):
    names = [[scratch / f"{kind}{rank}" for rank in range(RANKS)] for kind in ("jobs", "answers")]
    for path in (*names[0], *names[1]):
        os.mkfifo(path)
    command = [*TORCHRUN, *ONE_HOST, f"--nproc-per-node={RANKS}", "-m", "tests.rank_server", str(scratch)]
    environment = {**os.environ, "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    with subprocess.Popen(command, cwd=ROOT, env=environment):
        jobs = [path.open("w") for path in names[0]]
        try:
            yield Ranks(scratch, jobs, [path.open("rb", buffering=0) for path in names[1]])
        finally:
            for pipe in jobs:
                pipe.close()


class Trainer:
    """`train({"training.steps": 3}, nproc=2)` runs the tiny config with those settings."""

    def __init__(self, ranks, config, new_folder):
        self.ranks, self.config, self.new_folder, self.cache = ranks, config, new_folder, {}

    def args(self, folder, settings=None, config=None):
        return flags(
            {"job.config_file": config or self.config, "job.dump_folder": folder, **(settings or {})}
        )

    def start(self, settings=None, *, nproc=1, folder=None, entry=OURS, config=None, env=None):
        folder = folder or self.new_folder()
        return self.ranks.start(entry, self.args(folder, settings, config), nproc, env, folder)

    def __call__(self, settings=None, **how):
        result = self.start(settings, **how).wait()
        assert result.code == 0, result.log[-6000:]
        return result

    def once(self, settings=None, **how):
        """A run that several tests read, and none changes."""
        key = repr((settings, how))
        if key not in self.cache:
            self.cache[key] = self(settings, **how)
        return self.cache[key]

    def error(self, settings=None, **how):
        """The one message with which a run is refused."""
        result = self.start(settings, **how).wait()
        assert result.code == 1 and "Traceback" not in result.log, result.log[-6000:]
        assert result.log.count("error: ") == 1
        return result.log.split("error: ")[1]
