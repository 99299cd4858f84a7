"""Read again the global batch of any step of a run."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from torchtitan.components.tokenizer import HuggingFaceTokenizer

from torchtitan_tst.data.loading.loader import SequenceLoader
from torchtitan_tst.data.loading.state import KEY, LoaderState
from torchtitan_tst.data.shards.shard_set import ShardSet
from torchtitan_tst.errors import UsageError
from torchtitan_tst.hosts.titan_toml.config import load_config
from torchtitan_tst.hosts.titan_toml.data.sequences import loader_entries, survey_of, train_sequences
from torchtitan_tst.hosts.titan_toml.registry import extended_spec
from torchtitan_tst.hosts.titan_toml.run import Run
from torchtitan_tst.runs.checkpoint import SavedState
from torchtitan_tst.runs.folder import METADATA, RunFolder


@dataclass(frozen=True)
class ReadSequence:
    """One entry of a batch. From shards, it also has the file in which it begins, and its first token's offset."""

    source: str
    file: str | None
    offset: int | None
    text: str
    tokens: list[int]


def batch_of(path: Path, step: int) -> list[ReadSequence]:
    """What `step` reads on the course that the run's latest launch has taken."""
    run, checkpoints = _as_launched(RunFolder.open(path))
    if not 1 <= step <= run.config.training.steps:
        raise UsageError(f"--step must be from 1 to {run.config.training.steps:,}, the run's last.")
    latest = max(checkpoints, default=0)
    # A run with new data, or a launch that has just begun to read it afresh, counts from where that happened.
    state = LoaderState.restore(loader_entries(checkpoints[latest]), 0) if latest else None
    begun = state.stretches[0].first_step - 1 if state and state.stretches else 0
    if (launches := run.folder.launches()) and "dataloader" in launches[-1].not_loaded:
        begun = launches[-1].first_step - 1
        state = state if latest > begun else None
    if step <= begun:
        raise UsageError(
            f"Step {step} read other data: {path} began on its present data at step {begun + 1}."
        )
    run.survey = survey_of(
        run.config, run.tokenizer, run.model_args.vocab_size, checkpoints[latest] if state else None
    )
    done = max((saved for saved in checkpoints if begun < saved < step), default=begun)
    sequences = []
    for loader in _loaders(run, done, checkpoints[done] if done > begun else None):
        if state and step <= latest:
            _check_course(loader.counts_after(latest), state, step)
        _check_microbatches(run, done, step)
        sequences.append(list(_read(run, loader, step)))
    # In the order of the global batch, which does not depend on the ranks.
    return [
        sequence
        for microbatches in zip(*sequences, strict=True)
        for each in microbatches
        for sequence in each
    ]


def _as_launched(folder: RunFolder) -> tuple[Run, dict[int, SavedState]]:
    """The run as its description has it, without any rollback that is still to be done, and its full checkpoints."""
    description = folder.description()
    assert description is not None
    if not folder.launch_config.exists():
        raise UsageError(f"{folder.path} has no launch.toml, which its next launch will write.")
    config = load_config([f"--job.config_file={folder.launch_config}"])
    config.data.skip_steps, config.training.steps = description.settings["data.skip_steps"], description.steps
    config.validation.enable = False
    run = Run.as_described(config, extended_spec(config).builder.stock, description)
    saved = {
        step: SavedState(path) for step, path in folder.saved_steps().items() if (path / METADATA).is_file()
    }
    return run, {step: state for step, state in saved.items() if f"dataloader.{KEY}" in state}


def _reads_only_shards(run: Run) -> bool:
    return bool(run.survey.train) and not any(found.files for found in run.survey.train)


def _loaders(run: Run, done: int, saved: SavedState | None) -> Iterator[SequenceLoader]:
    ranks = run.dims.dp_replicate * run.dims.dp_shard
    if _reads_only_shards(run):
        ranks, run.config.training.local_batch_size = 1, 1  # shards give the same batch on any layout
    for rank in range(ranks):
        loader = train_sequences(
            run.config,
            run.tokenizer,
            run.read_plan,
            run.survey,
            vocab_size=run.model_args.vocab_size,
            dp_rank=rank,
            dp_world_size=ranks,
            step=done,
            saved=saved,
            stock_builder=run.spec.build_dataloader_fn,
        )
        if not isinstance(loader, SequenceLoader):
            raise UsageError(
                "This run's batches come from a loader that is not ours, which cannot be read again."
            )
        yield loader


def _check_course(replayed: LoaderState, saved: LoaderState, step: int) -> None:
    counts = {(state.superposition_rows, state.next_token_rows) for state in (replayed, saved)}
    if len(counts) > 1:
        raise UsageError(
            f"What step {step} read is not known: the run's batch size, data or skipped steps have changed since, and "
            "it has no record of how. Steps after its latest checkpoint are known."
        )


def _check_microbatches(run: Run, done: int, step: int) -> None:
    """Text is read by microbatches, so steps that were taken with others cannot be read again."""
    if _reads_only_shards(run):
        return
    at_once = run.config.training.local_batch_size * run.dims.dp_replicate * run.dims.dp_shard
    if any(size % at_once for _, size in run.batch_sizes.spans(done, step)):
        raise UsageError(
            f"What step {step} read is not known: the run reads text, and its ranks or its local_batch_size have "
            "changed since. Steps after its latest checkpoint are known."
        )


def _read(run: Run, loader: SequenceLoader, step: int) -> Iterator[list[ReadSequence]]:
    tokenizer = run.tokenizer
    assert tokenizer is not None  # the loader has refused a train spec without one
    with_markers = {"skip_special_tokens": False} if isinstance(tokenizer, HuggingFaceTokenizer) else {}
    for microbatch in loader.peek(step):
        sequences = []
        for ids, place in zip(microbatch.tokens.tolist(), microbatch.places, strict=True):
            source, file, offset = loader.sources[place.source], None, None
            if isinstance(source.content, ShardSet) and place.start is not None:
                shard, offset = source.content.locate(place.start)
                file = shard.path.name
            sequences.append(
                ReadSequence(source.name, file, offset, tokenizer.decode(ids, **with_markers), ids)
            )
        yield sequences
