"""Float8 and MXFP8 through `model.converters`: what each needs, and MXFP8's converter for a current torchao."""

from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
from torchtitan.components.quantization import QuantizationConverter
from torchtitan.distributed import ParallelDims
from torchtitan.protocols.model_converter import _registry_model_converter_cls as CONVERTERS
from torchtitan.tools.utils import has_cuda_capability

from torchtitan_tst.hosts.titan_toml.checks import refuse
from torchtitan_tst.hosts.titan_toml.config import Config
from torchtitan_tst.hosts.titan_toml.fixes import torchao_autotune
from torchtitan_tst.hosts.titan_toml.run import Run

FLOAT8, MXFP8 = "quantize.linear.float8", "quantize.linear.mx"
INSTALL = "Install torchtitan-tst with its extra, as in: pip install '.[float8]'"


class _MXFP8Converter(QuantizationConverter):
    def __init__(self, job_config: Config, parallel_dims: ParallelDims) -> None:
        super().__init__(job_config, parallel_dims)
        self.config = job_config

    def convert(self, model: Any) -> None:
        from torchtitan_tst.hosts.titan_toml.fixes import mxfp8  # torchao is optional

        mxfp8.convert(model, self.config)

    def post_optimizer_hook(self, model: Any) -> None:
        pass


def install() -> None:
    """Put our MXFP8 converter under TorchTitan's name for it."""
    CONVERTERS[MXFP8] = _MXFP8Converter


def check(run: Run) -> None:
    """Refuse a converter that could not start on this machine."""
    config = run.config
    for name in config.model.converters:
        if not name.startswith("quantize."):
            continue
        refuse(not find_spec("torchao"), f"model.converters names {name}, which needs torchao. {INSTALL}")
        if name != FLOAT8:
            torchao_autotune.load()
        if name == MXFP8:
            _check_mxfp8(run)
        elif name == FLOAT8:
            emulated = config.quantize.linear.float8.emulate and not config.compile.enable
            refuse(
                not emulated and not has_cuda_capability(8, 9),
                f"{name} needs a GPU of compute capability 8.9 or more, such as an H100. Remove it from "
                f"model.converters, or set {name}.emulate = true and compile.enable = false.",
            )
        elif name.startswith("quantize.grouped_mm."):
            refuse(
                not hasattr(
                    import_module("torchao.prototype.moe_training.conversion_utils"), "MoETrainingConfig"
                ),
                f"TorchTitan's {name} does not work with this torchao. Remove it from model.converters.",
            )


def _check_mxfp8(run: Run) -> None:
    refuse(
        not find_spec("torchao.prototype.moe_training.mxfp8_linear"),
        f"{MXFP8} needs a newer torchao. {INSTALL}",
    )
    from torchtitan_tst.hosts.titan_toml.fixes.mxfp8 import BLOCK, RECIPES

    training, recipe = run.config.training, run.config.quantize.linear.mx.recipe_name
    refuse(recipe not in RECIPES, f"{MXFP8}.recipe_name = {recipe!r} must be one of {', '.join(RECIPES)}.")
    refuse(
        recipe != "mxfp8_emulated" and not has_cuda_capability(10, 0),
        f"{MXFP8} needs a GPU of compute capability 10 or more, such as a B200. Remove it from "
        f"model.converters, or set {MXFP8}.recipe_name = 'mxfp8_emulated'.",
    )
    refuse(run.dims.tp_enabled, f"{MXFP8} needs parallelism.tensor_parallel_degree = 1.")
    refuse(
        run.compute_dtype != torch.bfloat16,
        f"{MXFP8} casts from bfloat16. Set training.mixed_precision_param = 'bfloat16', with FSDP in a pipeline.",
    )
    refuse(
        training.seq_len // run.dims.cp % BLOCK,
        f"{MXFP8} scales blocks of {BLOCK} positions. Make training.seq_len a multiple of {BLOCK * run.dims.cp}.",
    )
