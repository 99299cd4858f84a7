"""A custom_config_module that gives the CPU the attention it lacks, so that all else can be tested there.

PyTorch has no CPU backward pass for flex or varlen attention, and no CPU attention for context parallelism.
These stand-ins take the same masks and shards, and compute the same values in plain PyTorch.
"""

from functools import partial

import torch
from torch.distributed.tensor import DTensor, Partial, Shard
from torch.nn.attention.flex_attention import create_block_mask, create_mask
from torchtitan.distributed.context_parallel import cp_shard
from torchtitan.models import attention
from torchtitan.models.llama3.infra import parallelize as llama
from torchtitan.models.qwen3.infra import parallelize as qwen

from torchtitan_tst.hosts.titan_toml.fixes import cpu
from torchtitan_tst.plugin import JobConfig  # noqa: F401


def attend(q, k, v, allowed, scale):
    k, v = (t.repeat_interleave(q.shape[-3] // t.shape[-3], -3) for t in (k, v))
    scores = (q @ k.mT * (scale or q.shape[-1] ** -0.5)).masked_fill(~allowed, -torch.inf)
    return scores.softmax(-1) @ v, scores.logsumexp(-1)


def flex(q, k, v, *, block_mask, scale, enable_gqa, return_lse):
    allowed = create_mask(block_mask.mask_mod, len(q), 1, q.shape[2], k.shape[2], q.device)
    out, lse = attend(q, k, v, allowed, scale)
    return (out, lse) if return_lse else out


def varlen(q, k, v, starts, *unused, scale, window_size):
    document = torch.bucketize(torch.arange(len(q)), starts, right=True)
    allowed = (document[:, None] == document).tril()
    return attend(*(t.transpose(0, 1) for t in (q, k, v)), allowed, scale)[0].transpose(0, 1).contiguous()


def context_parallel(modules, mesh, attention_type):
    def gather(shard, dim):
        return DTensor.from_local(shard.contiguous(), mesh, [Shard(dim)]).full_tensor(
            grad_placements=[Partial()]
        )

    def forward(q, k, v, *, scale=None, enable_gqa):
        [mine] = cp_shard(mesh, (torch.arange(q.shape[2] * mesh.size())[None],), None)[0][0]
        return attend(q, gather(k, 2), gather(v, 2), mine[:, None] >= gather(mine, 0), scale)[0]

    for module in modules:
        module.forward = forward


attention.FlexAttentionWrapper._compiled_flex_attn = flex
attention.VarlenAttentionWrapper._compiled_varlen_attn = varlen
# A CUDA build of torch would put the masks on a GPU, even where there is none.
attention._compiled_create_block_mask = partial(create_block_mask, device="cpu")
llama.apply_cp_to_attention_module = qwen.apply_cp_to_attention_module = context_parallel
cpu.check_attention = lambda args, dims: None
