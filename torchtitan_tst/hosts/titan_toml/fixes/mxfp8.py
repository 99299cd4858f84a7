"""The `quantize.linear.mx` converter, on a current torchao. TorchTitan's imports names that torchao has dropped."""

import torch
from torch import Tensor, nn
from torchao.prototype.moe_training.mxfp8_linear import mx_mm
from torchao.prototype.mx_formats.config import (
    MXFP8Dim0CastKernelChoice,
    MXFP8Dim1CastKernelChoice,
    ScaleCalculationMode,
)
from torchao.quantization.quantize_.common import KernelPreference
from torchtitan.tools.logging import logger

from torchtitan_tst.hosts.titan_toml.config import Config
from torchtitan_tst.torch_internals import become

BLOCK = 32  # elements that share a scale
TILE = 128  # torchao's own kernels for casting columns take only multiples of this
RECIPES = {
    "mxfp8_cublas": (KernelPreference.AUTO, ScaleCalculationMode.FLOOR),
    "mxfp8_cublas_rceil": (KernelPreference.AUTO, ScaleCalculationMode.RCEIL),
    "mxfp8_emulated": (KernelPreference.EMULATED, ScaleCalculationMode.FLOOR),
}


class MXFP8Linear(nn.Linear):
    """Keeps its weight in full precision, and does all three matrix products in MXFP8."""

    recipe: str
    column_cast: str

    def forward(self, x: Tensor) -> Tensor:
        """Multiply by the weight in MXFP8, after casting both to bfloat16, and add the bias if there is one."""
        kernels, rounding = RECIPES[self.recipe]
        whole_tiles = not any(size % TILE for size in (x.shape[:-1].numel(), *self.weight.shape))
        by_column = self.column_cast if whole_tiles and kernels == KernelPreference.AUTO else "torch"
        casts = MXFP8Dim0CastKernelChoice.TRITON, MXFP8Dim1CastKernelChoice(by_column)
        formats = (torch.float8_e4m3fn,) * 3  # of the input, the weight and the gradient
        operands = x.bfloat16().contiguous(), self.weight.bfloat16()
        out = mx_mm.apply(*operands, *formats, BLOCK, kernels, *casts, rounding, False)
        return out if self.bias is None else out + self.bias.to(out.dtype)


def convert(model: nn.Module, config: Config) -> None:
    """Convert the linear layers that `filter_fqns` does not name, and whose sides are whole blocks."""
    section, converted = config.quantize.linear.mx, 0
    for name, module in model.named_modules():
        if type(module) is not nn.Linear or any(part in name for part in section.filter_fqns):
            continue
        if not any(size % BLOCK for size in module.weight.shape):
            become(module, MXFP8Linear)
            vars(module).update(recipe=section.recipe_name, column_cast=section.mxfp8_dim1_cast_kernel_choice)
            converted += 1
    logger.info(f"{converted} linear layers use MXFP8, with the recipe {section.recipe_name}.")
