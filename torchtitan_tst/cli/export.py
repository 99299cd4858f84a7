"""`tst export RUN_DIR --out DIR`"""

from pathlib import Path

import tyro

from torchtitan_tst.cli.parsing import parse
from torchtitan_tst.hub.options import Exporting


def command(run_dir: Path, /, out: Path, exporting: tyro.conf.OmitArgPrefixes[Exporting]) -> None:
    """Write a run's model as a Hugging Face folder.

    Args:
        run_dir: The run's job.dump_folder.
        out: A new or empty folder.
    """
    from torchtitan_tst.hub.export import export

    result = export(run_dir, out, **vars(exporting))
    for before, stage in zip([None, *result.stages], result.stages, strict=False):
        line = f"{'+ ' * bool(before) + stage.name:<20}{stage.bytes / 1e6:>12,.2f} MB"
        if stage.loss is not None:
            line += f"  held-out loss {stage.loss:.5f}"
            line += f" ({stage.loss - before.loss:+.5f})" if before and before.loss is not None else ""
        print(line)
    adds_bos, source_adds_bos = bool(result.tokenizer.start), bool(result.tokenizer.start_in_source)
    if adds_bos != source_adds_bos:
        print(
            f"The exported tokenizer adds {'a' if adds_bos else 'no'} BOS token before a text, to match training. "
            f"Only if you will use llama.cpp: export with --bos {source_adds_bos}, and run it with --override-kv "
            f"tokenizer.ggml.add_bos_token=bool:{str(adds_bos).lower()}."
        )
    trust = ", trust_remote_code=True" * result.remote_code
    steps = ", ".join(map(str, result.averaged))
    what = f"the mean of steps {steps}" if len(result.averaged) > 1 else f"step {steps}"
    print(f"Exported {what} for AutoModelForCausalLM.from_pretrained({str(out)!r}{trust}).")


def main(args: list[str]) -> None:
    """Run `tst export` on the arguments that follow its name."""
    parse(command, args=args, prog="tst export")
