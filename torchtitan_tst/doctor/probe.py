"""The checks that every rank makes: `torchrun -m torchtitan_tst.doctor.probe FOLDER`.

Those that need no other rank come first, so that a hang in the network hides none of them.
"""

import os
import platform
import shutil
import socket
import sys
import time
from collections.abc import Callable
from datetime import timedelta
from importlib import metadata
from pathlib import Path

import torch
import torch.distributed as dist
from packaging.requirements import Requirement

from torchtitan_tst import gpus, kernel_checks
from torchtitan_tst.collectives import barrier, cpu_group_like
from torchtitan_tst.doctor.finding import COLLECTIVES, DEVICES, FOLDER, KERNELS, VERSIONS, Finding
from torchtitan_tst.errors import UsageError
from torchtitan_tst.files import write_whole
from torchtitan_tst.runs.launch import cores_per_rank

MARKER = "made-by-tst-doctor"
SHOWN = ("torchtitan-tst", "torch", "triton", "torchtitan", "torchao", "transformers", "numpy")
VOCABULARIES = (128_256, 50_257)  # Llama 3's, and one that ends inside a vector
TIMEOUT = timedelta(seconds=60)


def versions() -> str:
    """The main packages. Fails if any is outside the range that we declare."""
    for requirement in map(Requirement, _requirements()):
        if requirement.marker is None:  # the others belong to extras
            found = _version(requirement.name)
            if found is None or not requirement.specifier.contains(found, prereleases=True):
                raise UsageError(f"{requirement.name} is {found or 'missing'}. Install '{requirement}'.")
    shown = [f"{name} {version}" for name in SHOWN if (version := _version(name))]
    return ", ".join([f"Python {platform.python_version()}", *shown])


def _requirements() -> list[str]:
    return (metadata.requires("torchtitan-tst") or []) if _version("torchtitan-tst") else []


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def devices() -> str:
    """This machine's GPUs and driver, or its CPUs."""
    if reason := gpus.why_unusable():
        raise UsageError(reason)
    ranks_here = int(os.environ["LOCAL_WORLD_SIZE"])
    cores = f"{cores_per_rank(ranks_here)} CPU core(s) a rank"
    if not torch.cuda.is_available():
        return f"no GPU, {cores}"
    if (count := torch.cuda.device_count()) < ranks_here:
        raise UsageError(f"{ranks_here} ranks were started on a machine with {count} GPU(s). Lower --nproc.")
    torch.cuda.set_device(_device())
    gpu, driver = (
        torch.cuda.get_device_properties(_device()),
        gpus.ask_nvidia_smi("driver_version") or ["unknown"],
    )
    return (
        f"{count} × {gpu.name}, {gpu.total_memory / 2**30:.0f} GiB, sm_{gpu.major}{gpu.minor}; driver {driver[0]}, "
        f"CUDA {torch.version.cuda}, NCCL {'.'.join(map(str, torch.cuda.nccl.version()))}; {cores}"
    )


def _device() -> torch.device:
    return (
        torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        if torch.cuda.is_available()
        else torch.device("cpu")
    )


def shared_folder(folder: Path) -> str:
    """Whether this rank sees what the first machine wrote, and can write as a checkpoint does."""
    if not (folder / MARKER).exists():
        raise UsageError(
            f"{folder.parent} is not shared with this machine. Name one that is in --dump-folder."
        )
    write_whole(folder / f"rank-{os.environ['RANK']}", b"\0" * 4096)
    return f"shared and writable, {shutil.disk_usage(folder).free / 2**30:,.0f} GiB free"


def kernels() -> str:
    """Every Triton kernel against its PyTorch twin. A CPU runs the twins, so it checks those in fp32."""
    device = _device()
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    for vocab, bag, sharded in zip(VOCABULARIES, (6, 1), (False, True), strict=True):
        kernel_checks.check_head(vocab, [bag], dtype, device, sharded=sharded)
    kernel_checks.check_feed_forward(2560, "add", [6], dtype, device)
    kernel_checks.check_gradient_sum(128, dtype, device)
    kernel_checks.check_table_update(128, (0.9, 0.95), 1e-8, device)
    what = "Triton, in bf16" if device.type == "cuda" else "PyTorch on the CPU, in fp32"
    return f"the head's and STEM's match float64 ({what})"


def collectives() -> str:
    """Each kind of collective that training uses must give the right values, between all ranks."""
    device = _device()
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=TIMEOUT)
    rank, ranks = dist.get_rank(), dist.get_world_size()
    numbers = torch.arange(ranks, dtype=torch.float32, device=device)
    total, gathered, exchanged = numbers + rank, torch.empty_like(numbers), torch.empty_like(numbers)
    scattered, on_cpu = numbers.new_empty(1), torch.tensor([float(rank)])
    dist.all_reduce(total)
    dist.all_gather(list(gathered[:, None]), numbers[rank, None].clone())
    dist.reduce_scatter(scattered, list((numbers + rank)[:, None]))
    dist.all_to_all_single(exchanged, numbers + ranks * rank)
    dist.all_reduce(on_cpu, group=cpu_group_like(dist.group.WORLD, TIMEOUT))
    sums = numbers * ranks + numbers.sum()
    for name, got, wanted in (
        ("all-reduce", total, sums),
        ("all-gather", gathered, numbers),
        ("reduce-scatter", scattered, sums[rank, None]),
        ("all-to-all", exchanged, numbers * ranks + rank),
        ("all-reduce between CPUs", on_cpu, numbers.sum()[None].cpu()),
    ):
        if not torch.equal(got, wanted):
            raise UsageError(f"An {name} gave wrong values.")
    speed = f"; all-reduce at {_bus_bandwidth(device) / 1e9:.3g} GB/s" if ranks > 1 else ""
    detail = f"right between {ranks} rank(s) over {dist.get_backend()}{speed}"
    dist.destroy_process_group()
    return detail


def _bus_bandwidth(device: torch.device) -> float:
    """In bytes a second, as nccl-tests counts it. A slow figure shows a job that fell back to Ethernet."""
    payload, times, ranks = (
        torch.zeros(2**24 if device.type == "cuda" else 2**20, device=device),
        [],
        dist.get_world_size(),
    )
    for _ in range(3):
        barrier()
        start = time.perf_counter()
        dist.all_reduce(payload)
        payload[0].item()
        times.append(time.perf_counter() - start)
    return 2 * (ranks - 1) / ranks * payload.nbytes / min(times)


def _report(check: str, make: Callable[[], str]) -> bool:
    who = socket.gethostname(), int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    try:
        finding = Finding(check, "ok", make(), *who)
    except Exception as error:  # whatever goes wrong is the finding
        cause = str(error) if isinstance(error, UsageError) else f"{type(error).__name__}: {error}"
        finding = Finding(check, "FAILED", " ".join(cause.split())[:600], *who)
    os.write(
        sys.stdout.fileno(), finding.to_line().encode()
    )  # in one piece, since all ranks share the output
    return finding.state == "ok"


def main(folder: Path) -> None:
    """A failed check does not fail the process, or torchrun would end the other ranks before they report."""
    _report(VERSIONS, versions)
    _report(FOLDER, lambda: shared_folder(folder))
    if _report(DEVICES, devices):
        _report(KERNELS, kernels)
        _report(COLLECTIVES, collectives)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
