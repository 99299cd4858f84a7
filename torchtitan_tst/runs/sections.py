"""The sections and keys that the plugin adds to TorchTitan's config."""

from dataclasses import dataclass, field
from typing import Annotated, Literal

from torchtitan_tst.data.config import Data
from torchtitan_tst.stem.config import Stem, one_word
from torchtitan_tst.superposition.config import Superposition


@dataclass
class Shape:
    """Keys added to `[model]`. Each replaces the flavor's value."""

    from_hf: str | None = None
    """Start from this Llama or Qwen3 model, by folder or hub name: its shape, weights and tokenizer."""

    context_length: int | None = None
    """The context that an export states, if above training.seq_len. Unset: that of model.from_hf."""

    dim: int | None = None
    """Width of the model."""

    n_layers: int | None = None
    """Number of transformer blocks."""

    n_heads: int | None = None
    """Number of attention heads."""

    n_kv_heads: int | None = None
    """Number of key and value heads."""

    head_dim: int | None = None
    """Width of a head (qwen3 and gpt_oss)."""

    ffn_dim: int | None = None
    """Inner width of a dense feed-forward."""

    vocab_size: int | None = None
    """Rows of the embedding. At least the tokenizer's size."""

    tie_embeddings: bool | None = None
    """Whether the head uses the embedding's weight."""

    norm_eps: float | None = None
    """Epsilon of the RMS norms."""

    rope_theta: float | None = None
    """Base of the rotary frequencies."""

    rope_scaling_factor: float | None = None
    """Llama 3.1's RoPE scaling (llama3). 1 turns it off."""

    attn_type: Literal["sdpa", "flex", "varlen"] | None = None
    """The attention back end. Document masks need flex or varlen."""

    attn_mask_type: Literal["causal", "block_causal"] | None = None
    """block_causal keeps attention inside each document."""

    num_experts: int | None = None
    """Experts in an MoE layer."""

    top_k: int | None = None
    """Experts that each position uses."""

    expert_dim: int | None = None
    """Inner width of an expert."""

    load_balance_coeff: float | None = None
    """Step of the expert bias that evens out the experts' load. 0 turns balancing off."""


@dataclass
class OptimizerKeys:
    """Keys added to `[optimizer]`, whose name may also be Muon."""

    no_weight_decay: list[str] = field(default_factory=list)
    """Parameters or modules without weight decay, by name, such as tok_embeddings. * stands for any text."""

    lr_scale_from: list[str] = field(default_factory=list)
    """Factors on the scheduled learning rate, each with its first step, as in ["1001: 0.5"]."""


@dataclass
class TrainingKeys:
    """Keys added to `[training]`."""

    tokens: Annotated[int | float | str | None, one_word("COUNT")] = None
    """The run's length in tokens read, such as "100B", in place of training.steps."""

    global_batch_size_from: list[str] = field(default_factory=list)
    """Later global batch sizes, each with its first step, as in ["1001: 256", "3001: 512"]."""


@dataclass
class Loss:
    """Changes to the training loss. Validation always uses the plain cross-entropy."""

    z_loss: float = 0.0
    """Adds this times the square of each position's logsumexp, which keeps logits from drifting. Usually 1e-4."""


@dataclass
class Evaluation:
    """Score the model with lm-eval when `torchtitan_tst.train` has finished a run."""

    tasks: list[str] = field(default_factory=list)
    """lm-eval tasks, or suites such as tst and stem. Empty: no evaluation."""

    data_dir: str | None = None
    """A folder with the tasks' data, for machines without internet."""

    limit: int | None = None
    """Examples to score in each task. Unset: all."""

    num_fewshot: int | None = None
    """Examples in each prompt. Unset: the task's own number."""

    batch_size: int = 8
    """Texts scored at once."""

    max_length: int | None = None
    """Longer texts lose their start. Unset: the model's context."""


@dataclass
class Speed:
    """Settings that change how fast a run goes, and not what it computes. `tst tune` chooses them."""

    head_chunk: int | None = None
    """
    Positions whose logits the fused head holds at once. Unset: 1,024 on a CPU, and on a GPU from 4,096 for a wide
    model to 16,384 for a narrow one.
    """

    reduce_once: bool = False
    """
    Under FSDP, reduce gradients once a step and not once a microbatch. Each rank then holds a whole fp32 gradient.
    If parallelism.fsdp_reshard_after_forward is "never", weights are gathered once a step too. It is refused with
    DDP or a pipeline.
    """


@dataclass
class JobConfig:
    """Settings for the model's shape, the loss, superposition, STEM, data and more, on top of TorchTitan's."""

    model: Shape = field(default_factory=Shape)
    optimizer: OptimizerKeys = field(default_factory=OptimizerKeys)
    training: TrainingKeys = field(default_factory=TrainingKeys)
    loss: Loss = field(default_factory=Loss)
    superposition: Superposition = field(default_factory=Superposition)
    stem: Stem = field(default_factory=Stem)
    data: Data = field(default_factory=Data)
    evaluation: Evaluation = field(default_factory=Evaluation)
    speed: Speed = field(default_factory=Speed)
