"""`tst export RUN_DIR --out DIR`"""

from pathlib import Path
from typing import Literal

import tyro


def command(
    run_dir: Path,
    /,
    out: Path,
    step: int | None = None,
    dtype: Literal["float32", "bfloat16", "float16"] = "float32",
    shard_bytes: int = 2**31,
    table_bits: Literal[8] | None = None,
    table_rows: int | None = None,
    drop_expert_bias: bool = False,
    held_out: tuple[str, ...] = (),
    held_out_tokens: int = 2**16,
    count_on: tuple[str, ...] = (),
) -> None:
    """Write a run's model as a Hugging Face folder.

    Args:
        run_dir: The run's job.dump_folder.
        out: A new or empty folder.
        step: The checkpoint to export, even one from before the switch. By default the latest.
        dtype: The type of the saved weights.
        shard_bytes: The size of a weights file, which also bounds the memory used.
        table_bits: Store STEM's tables in 8 bits, with one scale a row.
        table_rows: Keep this many rows in each table. Rare tokens share the last.
        drop_expert_bias: Give up an MoE's balancing bias, to get the stock Qwen3-MoE class.
        held_out: Text or shards on which to measure those options' cost. By default data.validation.
        held_out_tokens: How many tokens to measure it on.
        count_on: Text or shards that say which tokens are rare. By default data.train.
    """
    options = dict(locals())
    from torchtitan_tst.hub.export import export

    result = export(**options)
    for before, stage in zip([None, *result.stages], result.stages, strict=False):
        line = f"{'+ ' * bool(before) + stage.name:<20}{stage.bytes / 1e6:>12,.2f} MB"
        if stage.loss is not None:
            line += f"  held-out loss {stage.loss:.5f}"
            line += f" ({stage.loss - before.loss:+.5f})" if before and before.loss is not None else ""
        print(line)
    trust = ", trust_remote_code=True" * result.remote_code
    print(f"Exported step {result.step} for AutoModelForCausalLM.from_pretrained({str(out)!r}{trust}).")


def main(args: list[str]) -> None:
    """Run `tst export` on the arguments that follow its name."""
    tyro.cli(command, args=args, prog="tst export")
