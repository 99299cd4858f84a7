"""`tst init run.toml --data tokens/ [--model NAME] [--tokens 10B] [--gpus 8] [--slurm]`"""

import logging
import shlex
import sys
from dataclasses import dataclass
from pathlib import Path

import tyro

from torchtitan_tst.cli.parsing import TokenCount, parse
from torchtitan_tst.errors import UsageError
from torchtitan_tst.runs.plan import B200_GIB

TITLES = {"tokens": "Length", "batch": "Batch", "lr": "Learning rate", "tst": "TST"}


@dataclass
class Init:
    """Write a config that trains as it is, and say what its settings rest on."""

    config: tyro.conf.Positional[Path]
    """The TOML file to write. It must be new."""

    data: list[str]
    """What to train on, such as the --out of `tst tokenize`."""

    model: str | None = None
    """tiny, a paper's flavor such as tst-270m or stem-1b, or a Hugging Face folder, config.json or hub name.
    Unset: tiny on a CPU, and tst-270m on GPUs."""

    weights: bool = True
    """Start from a Hugging Face model's weights, if it has any. --no-weights takes only its shape."""

    tokens: TokenCount = None
    """How many tokens the run reads, such as 10B. Unset: the data once, up to a limit."""

    gpus: int | None = None
    """GPUs in the run, over all machines. 0 is a CPU. Unset: this machine's."""

    gpu_memory: float | None = None
    """GiB on each GPU. Unset: that of this machine's, or else a B200's."""

    recipe: str | None = None
    """Copy a shipped config, such as tst-270m or fast-1b, in place of making a proposal."""

    validation: tuple[str, ...] = ()
    """Held-out data. Unset: DATA-val, where `tst tokenize --validation-fraction` puts it."""

    tokenizer: str | None = None
    """A folder or hub name, for text or for other tools' shards. Unset: DATA/tokenizer."""

    slurm: bool = False
    """Also write a batch script beside the config."""

    gpus_per_node: int = 8
    """For that script."""


def main(args: list[str]) -> None:
    """Parse the flags of `tst init`, write its files, and print what they hold and what to do next."""
    options: Init = parse(Init, args=args, prog="tst init")
    path, script = options.config, options.config.with_suffix(".sbatch")
    _check(options, [path, script] if options.slurm else [path])
    logging.disable(logging.WARNING)
    import torch

    from torchtitan_tst.new_run import write

    here = torch.cuda.device_count()
    gpus = here if options.gpus is None else options.gpus
    per_node = min(gpus, options.gpus_per_node)
    if options.slurm and gpus % (per_node or 1):
        raise UsageError(f"--gpus {gpus} does not fill whole nodes of --gpus-per-node {per_node}.")
    memory = torch.cuda.get_device_properties(0).total_memory if here else B200_GIB * 2**30
    gpu_bytes = int(options.gpu_memory * 2**30 if options.gpu_memory else memory)
    inputs = write.Inputs.find(options.data, list(options.validation), options.tokenizer)
    if options.recipe:
        new = write.from_recipe(path.stem, inputs, options.recipe, gpus=gpus, gpu_bytes=gpu_bytes)
    else:
        new = write.from_proposal(
            path.stem,
            inputs,
            options.model or ("tst-270m" if gpus else "tiny"),
            weights=options.weights,
            tokens=options.tokens,
            gpus=gpus,
            gpu_bytes=gpu_bytes,
        )
    files = {path: new.text}
    if options.slurm:
        files[script] = write.batch_script(path, gpus // per_node if gpus else 1, per_node)
    write.save(files)

    run = new.plan.run
    print(f"Wrote {' and '.join(map(str, files))}, for a model of {new.plan.sizes}.")
    print(run.describe_schedule(), run.describe_length(), *new.plan.data, sep="\n")
    warnings = [] if inputs.validation else ["The run has no held-out loss. Give --validation for one."]
    if new.proposal:
        print("What the proposal rests on:")
        print(*(f"  {TITLES[name]}: {reason}" for name, reason in new.proposal.reasons.items()), sep="\n")
        warnings += new.proposal.warnings
    for warning in warnings:
        print(f"warning: {warning}", file=sys.stderr)
    launch = ["sbatch", "--time", "24:00:00", str(script)] if options.slurm else ["tst", "train", str(path)]
    print(f"Next:\n  {shlex.join(launch)}")


def _check(options: Init, paths: list[Path]) -> None:
    if taken := [path for path in paths if path.exists()]:
        raise UsageError(f"{taken[0]} exists already. Choose another name, or remove it.")
    if options.config.suffix != ".toml":
        raise UsageError(f"The config's name must end in .toml, and {options.config} does not.")
    if not options.data:
        raise UsageError("Give --data a folder of shards.")
    if (options.gpus or 0) < 0 or options.gpus_per_node < 1 or options.tokens == 0:
        raise UsageError("--gpus must be 0 or more, and --gpus-per-node and --tokens at least 1.")
    if options.gpu_memory is not None and not 0 < options.gpu_memory < 2**20:
        raise UsageError("--gpu-memory must be a number of GiB above 0.")
    if options.recipe and (options.model or options.tokens):
        raise UsageError(
            "--recipe decides the model and the length. Remove --model and --tokens, and edit the file."
        )
