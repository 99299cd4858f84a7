"""Timing, memory and real token ids, for all suites."""

import ctypes
import random
import re
import statistics
import time
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from torchtitan_tst.data.shards.formats import open_shard
from torchtitan_tst.data.shards.shard_set import ShardSet
from torchtitan_tst.devices import SPARE_BLOCKS

GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if GPU else "cpu")
DTYPE = torch.bfloat16 if GPU else torch.float32
MAX_TOKENS = 40_000_000


@dataclass(frozen=True)
class Table:
    method: str
    header: list[str]
    rows: list[list[str]]

    def __str__(self) -> str:
        lines = [self.header, ["---"] * len(self.header), *self.rows]
        return f"{self.method}\n\n" + "".join(f"| {' | '.join(cells)} |\n" for cells in lines)


def seconds(work: Callable[[], object]) -> float:
    torch.get_device_module(DEVICE).synchronize()
    start = time.perf_counter()
    work()
    torch.get_device_module(DEVICE).synchronize()
    return time.perf_counter() - start


def race[K: Hashable](timers: Mapping[K, Callable[[], float]], rounds: int) -> dict[K, float]:
    """The median of each timer. They take turns, so that a slow spell of the machine hits all alike."""
    times: dict[K, list[float]] = {name: [] for name in timers}
    for number in range(rounds):
        # In a new order each time: memory that the one before has just freed is cheaper to touch.
        for name in random.Random(number).sample(list(timers), len(timers)):
            times[name].append(timers[name]())
    return {name: statistics.median(taken) for name, taken in times.items()}


def reset_peak() -> int:
    """Start a new measurement of `peak_bytes`, and return the memory in use."""
    if GPU:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    else:
        SPARE_BLOCKS.clear()
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")
    return peak_bytes()


def peak_bytes() -> int:
    if GPU:
        return torch.cuda.max_memory_allocated()
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def read_tokens(shards: Path) -> np.ndarray:
    files = [open_shard(path, None) for path in sorted(shards.glob("*.bin"))]
    tokens = np.empty(min(MAX_TOKENS, sum(shard.tokens for shard in files)), np.int64)
    ShardSet(files, 2**31).read(0, tokens)
    return tokens


def show_time(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 1 else f"{seconds * 1000:.3g} ms"
