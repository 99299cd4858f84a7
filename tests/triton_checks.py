"""Ways to check Triton kernels on a machine with no GPU."""

import os
import re
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import pytest

architectures = pytest.mark.parametrize("architecture", [90, 100])


def passes_in_the_interpreter(*pytest_args):
    """Run tests again on the kernels. Triton picks its interpreter at import, so this takes a new process."""
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-x", "-p", "no:cacheprovider", *map(str, pytest_args)],
        env={**os.environ, "TRITON_INTERPRET": "1"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout[-4000:]
    return " passed" in result.stdout


@dataclass(frozen=True)
class Binary:
    name: str
    ptx: str
    registers: int
    spill_bytes: int

    @property
    def loops(self):
        """The text from each label to the last branch back to it."""
        bodies = (
            re.match(rf"(?s).*bra(?:\.uni)?\s+{re.escape(label[1])};", self.ptx[label.end() :])
            for label in re.finditer(r"^(\$L__BB\w+):", self.ptx, re.M)
        )
        return [body[0] for body in bodies if body]


def access_bits(ptx):
    """The width of each load from global memory, and of each store to it."""
    accesses = re.findall(r"\b(?:ld|st)\.global\S*?(?:\.v(\d))?\.[bfsu](\d+)\s", ptx)
    return [int(lanes or 1) * int(bits) for lanes, bits in accesses]


@contextmanager
def compiling_for(architecture):
    """Make each launch compile its kernel and stop there. Yields a list, which receives the binaries.

    Triton specializes a kernel on its real arguments, so only a real launch gives the binary that a GPU runs.
    """
    import triton
    from triton.backends.compiler import GPUTarget

    driver = SimpleNamespace(
        get_current_device=lambda: f"sm_{architecture}",  # only a key of Triton's cache
        get_current_stream=lambda device: None,
        get_current_target=lambda: GPUTarget("cuda", architecture, 32),
    )
    launch, binaries = triton.JITFunction.run, []

    def compile_only(kernel, *args, **kwargs):
        compiled = launch(kernel, *args, **{**kwargs, "warmup": True})
        assert f"sm_{architecture}" in compiled.asm["ptx"]
        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            Path(file.name).write_bytes(compiled.asm["cubin"])
            usage = subprocess.check_output(
                [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True
            )
        registers, stack = (int(re.search(rf"{name}:(\d+)", usage)[1]) for name in ("REG", "STACK"))
        binaries.append(Binary(compiled.name, compiled.asm["ptx"], registers, stack))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(triton.runtime.jit, "driver", SimpleNamespace(active=driver))
        patch.setattr(triton.JITFunction, "run", compile_only)
        yield binaries
