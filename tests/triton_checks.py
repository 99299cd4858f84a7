"""Ways to check Triton kernels on a machine with no GPU."""

import os
import subprocess
import sys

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


def compile_for(architecture, kernel, types, num_warps=4, **constants):
    """`types` has one entry for each argument that is not in `constants`, in order."""
    import triton
    from triton.backends.compiler import GPUTarget

    variables = dict(zip((name for name in kernel.arg_names if name not in constants), types, strict=True))
    signature = {name: variables.get(name, "constexpr") for name in kernel.arg_names}
    source = triton.compiler.ASTSource(kernel, signature, constexprs=constants)
    compiled = triton.compile(source, GPUTarget("cuda", architecture, 32), {"num_warps": num_warps})
    assert f"sm_{architecture}" in compiled.asm["ptx"]
    return compiled.asm["cubin"]
