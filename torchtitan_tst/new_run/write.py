"""Write a new run's config, and its batch script, once a dry run has accepted them."""

import math
import shlex
import tempfile
import textwrap
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tomlkit
from jinja2 import Environment, PackageLoader, StrictUndefined

from torchtitan_tst import plugin  # noqa: F401
from torchtitan_tst.data.config import Data
from torchtitan_tst.data.loading.survey import survey_data
from torchtitan_tst.data.shards import manifest
from torchtitan_tst.data.text.tokenizer_folder import load_encoder, resolve_tokenizer
from torchtitan_tst.errors import UsageError
from torchtitan_tst.files import write_whole
from torchtitan_tst.hosts.titan_toml.dry_run import DryRun, dry_run, largest_microbatch
from torchtitan_tst.hosts.titan_toml.model.naming import name_model
from torchtitan_tst.new_run.proposal import BAG_SIZE, RATIO, Proposal, propose
from torchtitan_tst.readable import parse_count, show_count
from torchtitan_tst.runs import slurm

RECIPES = {path.stem: path for path in sorted((Path(__file__).parent.parent / "configs").glob("*.toml"))}
GPU_SEQ_LEN, CPU_SEQ_LEN = 4096, 128
GPU_VALIDATION, CPU_VALIDATION = 2**22, 2**15  # positions
SAVES, LONGEST_INTERVAL = 10, 1000
USABLE_MEMORY = 0.9


@dataclass(frozen=True)
class Inputs:
    """The entries of `data.train` and `data.validation`, and the tokenizer's folder or name."""

    train: list[str]
    validation: list[str]
    tokenizer: str

    @classmethod
    def find(cls, train: list[str], validation: list[str], tokenizer: str | None) -> "Inputs":
        """`tst tokenize` leaves its tokenizer in the shards' folder, and its held-out shards beside that."""
        train = [entry.rstrip("/") or entry for entry in train]
        if tokenizer is None:
            if not Path(train[0]).exists():
                raise UsageError(f"There is no folder {train[0]}. Give --data the --out of `tst tokenize`.")
            tokenizer = f"{train[0]}/tokenizer"
            if not (Path(tokenizer).is_dir() and Path(train[0], manifest.FILE).is_file()):
                raise UsageError(
                    f"{train[0]} was not made by `tst tokenize`. Give --data that command's --out. To train on text "
                    "or on other tools' shards, add --tokenizer."
                )
        return cls(train, validation or [f"{e}-val" for e in train if Path(f"{e}-val").is_dir()], tokenizer)


@dataclass(frozen=True)
class NewRun:
    """A config's text, its dry run, and the proposal that it came from, if it is not a shipped one."""

    text: str
    plan: DryRun
    proposal: Proposal | None = None


def from_proposal(
    name: str, inputs: Inputs, model: str, *, weights: bool, tokens: int | None, gpus: int, gpu_bytes: int
) -> NewRun:
    """A config for the model with this flavor, folder or hub name. No GPUs means one CPU process."""
    encoder = load_encoder(resolve_tokenizer(inputs.tokenizer))
    [data] = survey_data(Data(inputs.train), encoder, encoder.vocab_size).train
    named = name_model(model, encoder.vocab_size, weights=weights)
    seq_len = min(GPU_SEQ_LEN if gpus else CPU_SEQ_LEN, named.context)
    proposal = propose(
        tokens=tokens,
        data_tokens=data.tokens or 1,
        gpus=gpus,
        width=named.width,
        seq_len=seq_len,
        pretrained=named.pretrained,
    )
    short, per_rank = show_count(proposal.tokens), proposal.global_batch_size // max(gpus, 1)

    def text(microbatch: int, recomputation: str) -> str:
        return _template().render(
            proposal=proposal,
            hardware=f"{gpus} GPU{'s' * (gpus > 1)}" if gpus else "a CPU",
            on_gpus=bool(gpus),
            dump_folder=f"outputs/{name}",
            model={**named.keys, "hf_assets_path": inputs.tokenizer},
            pretrained=named.pretrained,
            uses_stem=model.startswith("stem-") and "flavor" in named.keys,
            train=inputs.train,
            validation=inputs.validation,
            tokens=short if parse_count(short) == proposal.tokens else proposal.tokens,
            bag_size=BAG_SIZE,
            ratio=RATIO,
            microbatch=microbatch,
            recomputation=recomputation,
            interval=min(LONGEST_INTERVAL, 10 ** max(0, round(math.log10(proposal.steps / SAVES)))),
            validation_steps=max(1, (GPU_VALIDATION if gpus else CPU_VALIDATION) // (microbatch * seq_len)),
        )

    if not gpus:
        return NewRun(written := text(per_rank, "none"), _checked(written, 1, 2**60), proposal)
    for recomputation in ("none", "full"):
        plan = _checked(text(1, recomputation), gpus, gpu_bytes)
        if microbatch := largest_microbatch(plan.run, USABLE_MEMORY * gpu_bytes):
            return NewRun(
                written := text(microbatch, recomputation), _checked(written, gpus, gpu_bytes), proposal
            )
    raise UsageError(
        f"{model} does not fit on {gpus} GPU(s) of that size. Raise --gpus, or choose a smaller --model."
    )


def from_recipe(name: str, inputs: Inputs, recipe: str, *, gpus: int, gpu_bytes: int) -> NewRun:
    """A shipped config with this data, tokenizer and dump folder, and on smaller GPUs a microbatch that fits."""
    if recipe not in RECIPES:
        raise UsageError(f"There is no recipe {recipe!r}. Choose from {', '.join(RECIPES)}.")
    config: Any = tomlkit.parse(RECIPES[recipe].read_text())
    config["job"]["dump_folder"], config["model"]["hf_assets_path"] = f"outputs/{name}", inputs.tokenizer
    config["data"]["train"], config["data"]["validation"] = inputs.train, inputs.validation
    if len(config["data"].get("weights", inputs.train)) != len(inputs.train):
        del config["data"]["weights"]
    config["validation"]["enable"] = bool(inputs.validation)
    if gpus:
        shipped, config["training"]["local_batch_size"] = int(config["training"]["local_batch_size"]), 1
        probe = _checked(tomlkit.dumps(config), gpus, 2**60)
        if not (microbatch := largest_microbatch(probe.run, USABLE_MEMORY * gpu_bytes)):
            raise UsageError(f"{recipe} does not fit on {gpus} GPU(s) of that size. Raise --gpus.")
        config["training"]["local_batch_size"] = min(shipped, microbatch)
    return NewRun(text := tomlkit.dumps(config), _checked(text, max(gpus, 1), 2**60))


def batch_script(config: Path, nodes: int, gpus_per_node: int) -> str:
    """The batch script of every run, with this one's size and config filled in."""
    size = f"#SBATCH --nodes={nodes}\n" + (
        f"#SBATCH --gpus-per-node={gpus_per_node}\n" if gpus_per_node else ""
    )
    header = (
        "#!/usr/bin/env bash\n"
        "# Submit it from the folder and environment of `tst init`, with your cluster's partition and time limit:\n"
        "#   sbatch --time 24:00:00 THIS_FILE [--section.key value ...]\n"
        "# It saves before the time limit or a preemption, and requeues until the run has finished.\n"
    )
    script = slurm.SCRIPT.read_text()
    body = script[script.index("#SBATCH") :].replace('"$@"', f'{shlex.quote(str(config.absolute()))} "$@"')
    return header + size + body


def save(files: dict[Path, str]) -> None:
    """Write the files, and the folders that they lie in."""
    for path, text in files.items():
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            write_whole(path, text.encode())
        except OSError as error:
            raise UsageError(f"Cannot write {path}: {error.strerror}.") from error


def _checked(text: str, gpus: int, gpu_bytes: int) -> DryRun:
    with (
        tempfile.TemporaryDirectory() as scratch
    ):  # which is also its dump folder, in case the real one has a run
        Path(scratch, "run.toml").write_text(text, "utf-8")
        plan = dry_run(
            [f"--job.config_file={scratch}/run.toml", f"--job.dump_folder={scratch}/run"], gpus, gpu_bytes
        )
    if plan.problems:
        raise UsageError("Nothing was written, because that run could not start. " + " ".join(plan.problems))
    return plan


def _template() -> Any:
    templates = Environment(
        loader=PackageLoader(__package__, "."), undefined=StrictUndefined, trim_blocks=True
    )
    templates.filters["toml"] = lambda value: tomlkit.item(value).as_string()
    templates.filters["comment"] = lambda text: textwrap.fill(
        text, 110, initial_indent="# ", subsequent_indent="# "
    )
    return templates.get_template("run.toml.jinja")
