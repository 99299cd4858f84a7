"""Qwen3-MoE with TorchTitan's expert bias, which chooses experts but does not weigh them."""

from types import SimpleNamespace
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM

VERSION = 1


class BalancedQwen3MoeConfig(Qwen3MoeConfig):
    """`balance` lists each layer's biases. Here they stay exact when the weights load in 16 bits."""

    model_type = "balanced_qwen3_moe"


if not transformers.__version__.startswith("4."):  # 5 fuses the experts as it loads, for the types it knows
    from transformers import conversion_mapping as conversions

    _FUSE = conversions.get_checkpoint_conversion_mapping("qwen3_moe")
    conversions.register_checkpoint_conversion_mapping(
        BalancedQwen3MoeConfig.model_type, _FUSE, overwrite=True
    )


def _router_returns_probabilities() -> bool:
    """Early releases of transformers 5 return a router's softmax in place of its logits, which here are all 0."""
    if transformers.__version__.startswith("4."):
        return False
    from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeTopKRouter

    sizes: Any = SimpleNamespace(hidden_size=1, num_experts=2, num_experts_per_tok=1, norm_topk_prob=True)
    with torch.device("cpu"):
        return bool(Qwen3MoeTopKRouter(sizes)(torch.zeros(1, 1))[0].any())


_RETURNS_PROBABILITIES = _router_returns_probabilities()


class _Choose:
    """A hook on the router, which is a linear layer in transformers 4 and also picks the experts in 5."""

    def __init__(self, bias: list[float], top_k: int) -> None:
        self.bias, self.top_k = torch.tensor(bias, dtype=torch.float32, device="cpu"), top_k

    def __call__(self, router: nn.Module, args: Any, output: Any) -> Any:
        logits = output if isinstance(output, Tensor) else output[0]
        logits = logits.log() if _RETURNS_PROBABILITIES else logits
        self.bias = self.bias.to(logits.device)
        chosen = (logits.float().softmax(-1) + self.bias).topk(self.top_k).indices
        kept = logits.gather(-1, chosen)
        if isinstance(output, Tensor):
            return torch.full_like(logits, -torch.inf).scatter(-1, chosen, kept)
        return output[0], kept.float().softmax(-1).to(logits.dtype), chosen


class BalancedQwen3MoeForCausalLM(Qwen3MoeForCausalLM):
    """Qwen3-MoE whose routers add the saved expert bias when they choose experts."""

    config_class = BalancedQwen3MoeConfig

    def __init__(self, config: Any) -> None:
        if config.balance["version"] > VERSION:
            raise ValueError("This model was exported by a newer torchtitan-tst. Upgrade it to open it.")
        super().__init__(config)
        for layer, bias in zip(self.model.layers, config.balance["expert_bias"], strict=True):
            layer.mlp.gate.register_forward_hook(_Choose(bias, config.num_experts_per_tok))
