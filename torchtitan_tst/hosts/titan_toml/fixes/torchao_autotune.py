"""Import torchao's training kernels on Triton 3.9.

Some of them tune by an argument that they do not have. Triton used to pass over such a name, and now refuses it.
"""

from collections.abc import Callable
from importlib import import_module
from typing import Any

import triton


def load() -> None:
    """Call it before anything else imports `torchao.prototype.moe_training`."""
    autotune = triton.autotune

    def by_real_arguments(configs: list[Any], key: list[str], **options: Any) -> Callable[[Any], Any]:
        return lambda kernel: autotune(configs, [n for n in key if n in kernel.arg_names], **options)(kernel)

    triton.autotune = by_real_arguments
    try:
        import_module("torchao.prototype.moe_training")
    finally:
        triton.autotune = autotune
