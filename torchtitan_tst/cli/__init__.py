"""The `tst` command. Each subcommand is a module here with a `main(args)`, imported only when it runs."""

import os
import sys
from importlib import import_module

from torchtitan_tst import __version__
from torchtitan_tst.errors import UsageError

COMMANDS = {
    "demo": "Train a tiny model beside its baseline, with no GPU and no download",
    "example": "Write some text, a tokenizer and a scoring task to practise on",
    "doctor": "Check that this machine or SLURM allocation can train",
    "tokenize": "Turn text into token shards",
    "init": "Write a config for your data and hardware",
    "plan": "Check a config, and show what its run will need",
    "tune": "Time a config's speed settings on this hardware, and write the fastest",
    "train": "Train from a TOML file on this machine",
    "slurm": "Print the SLURM batch script, or train as its body",
    "status": "Show where runs stand",
    "batch": "Print the text that a step read",
    "switch": "End a run's superposition now",
    "rollback": "Take a run back past a loss spike",
    "sweep": "Train a grid of runs and their baselines, here or as a SLURM array",
    "report": "Compare runs at equal FLOPs, equal data and equal loss",
    "export": "Write a run's model as a Hugging Face folder",
    "eval": "Score a model with lm-eval",
    "generate": "Continue a prompt",
    "edit": "Make one entity read another's rows in STEM's tables",
    "inspect": "Plot STEM's tables, or list a token's neighbours",
}


def main() -> None:
    """Run the subcommand that the command line names, and show a `UsageError` without a traceback."""
    name, *args = sys.argv[1:] or ["--help"]
    if name == "--version":
        print(f"torchtitan-tst {__version__}")
        return
    if name not in COMMANDS:
        listing = "\n".join(f"  {command:<10}{summary}" for command, summary in COMMANDS.items())
        usage = f"usage: tst COMMAND [--help] ...\n       tst --version\n\n{listing}"
        if name not in ("-h", "--help"):
            sys.exit(f"tst: there is no command {name!r}\n\n{usage}")
        print(usage)
        return
    try:
        import_module(f"{__name__}.{name}").main(args)
    except UsageError as error:
        sys.exit(f"tst {name}: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
    except BrokenPipeError:  # as under `| head`. Python would report it again when it flushes at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
