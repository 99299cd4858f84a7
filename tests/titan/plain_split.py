"""A custom_config_module that splits a pipeline outside any dispatch mode.

A stand-in for CUDA may supply its numbers through such a mode, under which parameters cannot be deep-copied.
"""

from torch.utils._python_dispatch import _disable_current_modes
from torchtitan.distributed import pipeline_parallel

from torchtitan_tst.plugin import JobConfig  # noqa: F401

split = pipeline_parallel.pipeline_module_split


def split_plainly(*args, **kwargs):
    with _disable_current_modes():
        return split(*args, **kwargs)


pipeline_parallel.pipeline_module_split = split_plainly
