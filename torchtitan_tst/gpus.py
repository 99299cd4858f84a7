"""Notice GPUs that torch cannot use, so that a run does not spend its allocation on the CPUs."""

import os
import shutil
import subprocess
import warnings
from pathlib import Path

import torch

HIDDEN = ("", "-1", "NoDevFiles")  # values of CUDA_VISIBLE_DEVICES. SLURM sets the last in a job with no GPU


def why_unusable() -> str | None:
    """A message if this machine has GPUs that torch cannot use. None if it can, or they are absent or hidden."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in HIDDEN or torch.cuda.is_available():
        return None
    if (sign := _sign_of_a_gpu()) is None:
        return None
    if torch.version.cuda is None:
        cause = f"torch {torch.__version__} was built without CUDA. Install a CUDA build of torch."
    else:
        cause = (
            f"torch {torch.__version__} cannot start CUDA {torch.version.cuda} ({_cuda_error()}). Update the "
            "driver, or install a build of torch for the CUDA version that nvidia-smi shows."
        )
    return f'{sign}, but {cause} To train on the CPUs instead, set CUDA_VISIBLE_DEVICES="".'


def ask_nvidia_smi(field: str) -> list[str]:
    """A field such as `name` or `driver_version`, for each GPU. Empty where the driver does not answer."""
    if not shutil.which("nvidia-smi"):
        return []
    command = ["nvidia-smi", f"--query-gpu={field}", "--format=csv,noheader"]
    answer = subprocess.run(command, capture_output=True, text=True)
    return [] if answer.returncode else answer.stdout.splitlines()


def _sign_of_a_gpu() -> str | None:
    if device_file := min(Path("/dev").glob("nvidia[0-9]*"), default=None):
        return f"This machine has a GPU ({device_file})"
    if names := ask_nvidia_smi("name"):
        return f"This machine has a GPU ({names[0]})"
    if visible := os.environ.get("CUDA_VISIBLE_DEVICES"):
        return f"CUDA_VISIBLE_DEVICES={visible} asks for a GPU"
    return None


def _cuda_error() -> str:
    try:
        with warnings.catch_warnings(action="ignore"):
            torch.cuda.init()
    except RuntimeError as error:
        return str(error).split(". ")[0]
    return "it finds no device"
