"""Propose a run's length, batch, learning rate and superposition, by scaling the TST paper's recipe."""

import math
from dataclasses import dataclass

from torchtitan_tst.readable import show_count
from torchtitan_tst.runs.plan import FEWEST_TST_STEPS

PAPER_STEPS, PAPER_WARMUP, PAPER_BATCH = 20_000, 2000, 2**21  # the batch is in positions
BAG_SIZE, RATIO = 6, 0.3
TST_TOKENS = 1 + RATIO * (BAG_SIZE - 1)  # read for each position, over the whole run
PAPER_RATES = {576: 2e-3, 960: 1e-3, 2048: 2e-4}  # by the model's width
SMALL_WIDTH, SMALL_RATE = 256, 4e-3  # far below the paper's models, at any batch size
SMALLEST_BATCH_ON_A_GPU, SMALLEST_BATCH_ON_A_CPU = 2**14, 2**11
CPU_TOKENS = 4_000_000  # a few minutes of the tiny model
PRETRAINED_RATE = 0.1  # of the rate from random weights


@dataclass(frozen=True)
class Proposal:
    """`reasons` say what each choice rests on, by its name, and `warnings` what the user should think over."""

    tokens: int
    steps: int
    seq_len: int
    global_batch_size: int
    lr: float
    warmup_steps: int
    uses_tst: bool
    reasons: dict[str, str]
    warnings: list[str]


def propose(
    *, tokens: int | None, data_tokens: int, gpus: int, width: int, seq_len: int, pretrained: bool
) -> Proposal:
    """A run that reads `tokens`, or by default its data once. No GPUs means one CPU process."""
    ranks, reasons, warnings = max(gpus, 1), {}, []
    smallest = gpus * SMALLEST_BATCH_ON_A_GPU or SMALLEST_BATCH_ON_A_CPU
    most = round(PAPER_STEPS * PAPER_BATCH * TST_TOKENS) if gpus else CPU_TOKENS
    wanted = tokens or min(
        most, data_tokens * seq_len // (seq_len + 1)
    )  # a sequence also takes its last target

    def batch_for(positions: float) -> int:
        """In sequences: a power of two on each rank."""
        batch = max(smallest, min(positions / PAPER_STEPS, PAPER_BATCH))
        return ranks * 2 ** max(0, round(math.log2(batch / (ranks * seq_len))))

    steps_with_tst = wanted / TST_TOKENS / (batch_for(wanted / TST_TOKENS) * seq_len)
    uses_tst = steps_with_tst >= FEWEST_TST_STEPS and not pretrained
    per_position = TST_TOKENS if uses_tst else 1
    sequences = batch_for(wanted / per_position)
    batch = sequences * seq_len
    if tokens is None:
        # A run ends with the step that reaches its tokens, which must not take it past the end of the data.
        wanted = _round_down(max(batch, wanted - (BAG_SIZE if uses_tst else 1) * batch * (wanted < most)))
        limit = "the TST paper's budget" if gpus else "a few minutes of the tiny model"
        reasons["tokens"] = f"The data once, or {limit} if that is less."
    steps = math.ceil(wanted / per_position / batch)
    reasons["batch"] = (
        f"{batch:,} positions a step. It aims at the TST paper's {PAPER_STEPS:,} steps, with no fewer than "
        f"{smallest:,} positions to keep the hardware busy, and no more than the paper's 2M."
    )
    lr, reasons["lr"] = _rate(width, batch, pretrained)

    if uses_tst:
        reasons["tst"] = (
            f"The paper's choice for its dense models. It reads {TST_TOKENS:g}× the text of a plain run."
        )
    elif pretrained:
        reasons["tst"] = "Off: TST has only been shown to pay from random weights."
    else:
        reasons["tst"] = f"Off: no gain has been reported in a run of under {FEWEST_TST_STEPS:,} steps."
        enough = show_count(FEWEST_TST_STEPS * TST_TOKENS * batch_for(0) * seq_len * 1.005)
        warnings.append(
            f"This run is too short for TST, so it is left off. TST needs --tokens {enough} or more."
        )
    if wanted > data_tokens:
        warnings.append(
            f"The data is too small: it has {show_count(data_tokens)} tokens, and the run reads {show_count(wanted)}. "
            "Tokenize more, or lower --tokens."
        )
    elif uses_tst and wanted > data_tokens / 1.1:
        warnings.append(
            "The run reads all of the data. TST saves compute and not data: on the same text, the paper's plain run "
            f"ends with a lower loss, at {TST_TOKENS:g}× the cost."
        )
    return Proposal(
        wanted, steps, seq_len, sequences, lr, min(PAPER_WARMUP, steps // 10), uses_tst, reasons, warnings
    )


def _rate(width: int, batch: int, pretrained: bool) -> tuple[float, str]:
    if width <= SMALL_WIDTH:
        lr, reason = SMALL_RATE, "A rate that suits our own small models"
    else:
        nearest = min(PAPER_RATES, key=lambda known: abs(math.log(known / width)))
        lr = PAPER_RATES[nearest] * min(1, max(PAPER_RATES) / width) * math.sqrt(min(1, batch / PAPER_BATCH))
        reason = f"The paper's {PAPER_RATES[nearest]:g} at width {nearest}, less for a smaller batch or a wider model"
    if pretrained:
        lr, reason = lr * PRETRAINED_RATE, f"{reason}, and a tenth of that for trained weights"
    return float(f"{lr:.2g}"), f"{reason}. It has not been tuned for this run."


def _round_down(count: int) -> int:
    """To three digits."""
    unit = 10 ** max(0, len(str(count)) - 3)
    return count // unit * unit
