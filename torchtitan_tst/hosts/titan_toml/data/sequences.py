"""A TorchTitan job's sequences of tokens: from `[data]`, `training.dataset` or the train spec's own loader."""

import operator
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Protocol, cast

from torchtitan.components.dataloader import BaseDataLoader
from torchtitan.components.tokenizer import BaseTokenizer, HuggingFaceTokenizer
from torchtitan.hf_datasets.text_datasets import build_text_dataloader

from torchtitan_tst.data.loading.loader import SequenceLoader
from torchtitan_tst.data.loading.overlap import EFFECT, OVERLAP
from torchtitan_tst.data.loading.plan import ReadPlan
from torchtitan_tst.data.loading.skips import Skips
from torchtitan_tst.data.loading.sources import open_sources
from torchtitan_tst.data.loading.state import KEY, NEW_STAGE, LoaderState, OtherContent
from torchtitan_tst.data.loading.survey import Found, Survey, survey_data
from torchtitan_tst.data.loading.validation import ValidationSequences, held_out_texts
from torchtitan_tst.data.loading.weights import check_weights
from torchtitan_tst.data.pins import Pins
from torchtitan_tst.data.shards.checks import id_limit
from torchtitan_tst.data.text.encoder import BatchEncoder, Encoder
from torchtitan_tst.data.text.plain_text import as_plain_text
from torchtitan_tst.data.text.tokenizer_folder import load_encoder
from torchtitan_tst.errors import UsageError
from torchtitan_tst.hosts.titan_toml.config import Config, flat_settings
from torchtitan_tst.hosts.titan_toml.data.dataset import dataset_source, from_stock, open_dataset
from torchtitan_tst.hosts.titan_toml.data.own_loader import OwnSequences
from torchtitan_tst.hosts.titan_toml.data.tokenizer import as_encoder
from torchtitan_tst.hosts.titan_toml.run import Run
from torchtitan_tst.runs.checkpoint import SavedState
from torchtitan_tst.runs.description import changes_between, from_anywhere
from torchtitan_tst.runs.origin import Origin


class Sequences(Protocol):
    """What training needs of a loader: microbatches of tokens, and a state to resume from."""

    def __iter__(self) -> Iterator[Any]:
        """One int64 tensor of sequences a microbatch.

        A train spec's own loader may make batches that sequences cannot express, with masked labels or further
        inputs. Those come as it made them, as `(inputs, labels)`.
        """

    def has_next_step(self, seconds: float) -> bool:
        """Whether a further step's microbatches are read within `seconds`. Raises if they cannot be read."""

    def state_dict(self) -> dict[str, Any]:
        """Flat, and to be saved under `dataloader.`."""

    def describe(self) -> list[str]:
        """Lines that tell the user what the run reads."""

    def warnings(self) -> list[str]:
        """What the user must not miss, such as that the run will repeat its data."""

    def close(self) -> None:
        """Release the loader's files and background threads."""


def train_sequences(
    config: Config,
    tokenizer: BaseTokenizer | None,
    plan: ReadPlan,
    survey: Survey,
    *,
    vocab_size: int,
    dp_rank: int,
    dp_world_size: int,
    step: int,
    saved: SavedState | None,
    stock_builder: Callable[..., BaseDataLoader],
) -> Sequences:
    """The sequences after `step` steps: from where `saved` stood, or from the start of the data if it is None."""
    data, training = config.data, config.training
    lookup = loader_entries(saved) if saved and step else None
    # TorchTitan's workers each read the data set in their own way, which only its own loader reproduces.
    workers = training.dataloader.num_workers and not plan.switch_step
    if not data.train and (stock_builder is not build_text_dataloader or workers):
        if plan.in_superposition(step + 1):
            raise UsageError(
                "Superposition needs long sequences of unbroken text, which a custom build_dataloader_fn "
                "does not promise. Name the data in data.train, or add it to TorchTitan's DATASETS."
            )
        loader = stock_builder(
            dp_world_size=dp_world_size, dp_rank=dp_rank, tokenizer=tokenizer, job_config=config
        )
        skips, rank = Skips(data.skip_steps), {"rank": dp_rank, "ranks": dp_world_size}
        own = OwnSequences(loader, plan, skips, survey.pins, batch_size=training.local_batch_size, **rank)
        own.start_at(step, lookup)
        return own

    encoder = _encoder(tokenizer, vocab_size, survey, has_text=any(found.files for found in survey.train))
    if data.train:
        sources = open_sources(survey, data, id_limit(data, encoder, vocab_size), dp_rank, dp_world_size)
    else:
        sources = [dataset_source(training.dataset, training.dataset_path, encoder, dp_rank, dp_world_size)]
    if lookup is None:
        state = None
    elif lookup(KEY) is not None:
        state = LoaderState.restore(lookup, dp_rank)
    else:
        _check_stock(lookup("world_size"), dp_world_size, bool(data.train))
        state = from_stock(lookup(f"dp_rank_{dp_rank}"), sources[0], plan.batch_sizes.total(0, step))
    return SequenceLoader(
        sources,
        survey,
        data,
        encoder,
        plan,
        batch_size=training.local_batch_size,
        rank=dp_rank,
        ranks=dp_world_size,
        step=step,
        saved=state,
    )


def survey_of(
    config: Config,
    tokenizer: BaseTokenizer | None,
    vocab_size: int,
    saved: SavedState | None,
    pinned: Pins | None = None,
) -> Survey:
    """Find and check the config's `[data]`. A run that goes on from `saved` keeps the inputs that it began with.

    Any other gets those that are `pinned` for it, or else the present ones.
    """
    data, training, validation = config.data, config.training, config.validation
    lookup = loader_entries(saved) if saved else None
    begun = LoaderState.restore(lookup, 0).pins if lookup and lookup(KEY) is not None else pinned
    check_weights(data)
    if data.train or (data.validation and validation.enable):
        encoder = as_encoder(tokenizer, vocab_size)
        return survey_data(data, encoder, vocab_size, begun=begun, validates=validation.enable)
    same = (training.dataset, training.dataset_path) == (validation.dataset, validation.dataset_path)
    warnings = [f"{OVERLAP}: both read {training.dataset}. {EFFECT}"] if same and validation.enable else []
    return Survey([], None, begun or Pins(), True, warnings)


def validation_sequences(
    config: Config,
    tokenizer: BaseTokenizer | None,
    survey: Survey,
    *,
    vocab_size: int,
    dp_rank: int,
    dp_world_size: int,
    entry: Found | None = None,
) -> ValidationSequences:
    """The held-out sequences of `data.validation`, or else of `validation.dataset`.

    Given an `entry` of several, they are that entry's own, and as many as an equal share of the whole.
    """
    data, validation, found = config.data, config.validation, entry or survey.validation
    steps = -(-validation.steps // len(survey.validation_entries)) if entry else validation.steps
    texts: Iterator[str] | None = None
    if found is None:
        stock = open_dataset("validation", validation.dataset, validation.dataset_path)
        texts = stock.texts(stock.dataset)
    elif found.files:
        texts = held_out_texts(found.files, data)
    encoder = _encoder(tokenizer, vocab_size, survey, has_text=bool(found and found.files))
    return ValidationSequences(
        found.shards if found else [],
        texts,
        encoder,
        vocab_size=id_limit(data, encoder, vocab_size),
        seq_len=validation.seq_len,
        batch_size=validation.local_batch_size,
        limit=None if validation.steps == -1 else steps * validation.local_batch_size,
        rank=dp_rank,
        ranks=dp_world_size,
    )


def open_sequences(
    run: Run, once: Callable[[Callable[[], Survey]], Survey], *, dp_rank: int, dp_world_size: int
) -> Sequences:
    """The sequences that this launch trains on, from where its checkpoint stood if that counts. Sets `run.survey`.

    `once` calls a function on one rank, and gives each rank its result.
    """
    config, vocab_size, step = run.config, run.model_args.vocab_size, run.start.step
    pinned = None if step else run.folder.data_pins()

    def start(saved: SavedState | None) -> Sequences:
        run.survey = once(
            partial(survey_of, config, run.tokenizer, vocab_size, saved if step else None, pinned)
        )
        return train_sequences(
            config,
            run.tokenizer,
            run.read_plan,
            run.survey,
            vocab_size=vocab_size,
            dp_rank=dp_rank,
            dp_world_size=dp_world_size,
            step=step,
            saved=saved,
            stock_builder=run.spec.build_dataloader_fn,
        )

    try:
        return start(run.restores("dataloader"))
    except UsageError as error:
        if NEW_STAGE not in str(error) or "dataloader" not in config.checkpoint.exclude_from_loading:
            raise
        assert run.origin is not None
        if not _has_other_data(run, run.origin, other_content=isinstance(error, OtherContent)):
            raise UsageError(
                f"{str(error).replace(NEW_STAGE, 'Restore it.')} checkpoint.exclude_from_loading has had its effect on "
                "this data. To read it from its start once more, branch into a new job.dump_folder."
            ) from error
    run.origin = replace(run.origin, not_loaded=(*run.origin.not_loaded, "dataloader"))
    return start(None)


def _has_other_data(run: Run, origin: Origin, *, other_content: bool) -> bool:
    """Whether a setting that has restarted the data once is now meant for a further stage."""
    if not origin.saved.describes_itself or origin.description is None:
        return True  # nothing says which data it read
    changes = changes_between(origin.description.settings, flat_settings(run.config))
    if origin.description.data("train") == [from_anywhere(entry, Path()) for entry in run.config.data.train]:
        changes.pop("data.train", None)  # the same files, spelled another way
    elif other_content:
        return True  # other files, even if they are spelled the same way from another working folder
    return any(key.startswith(("data.train", "training.dataset")) or "weights" in key for key in changes)


def check_data(run: Run) -> list[str]:
    """Raise the data errors that the launch's first rank would, and return its start-up lines."""
    first_rank = {"dp_rank": 0, "dp_world_size": run.dims.dp_replicate * run.dims.dp_shard}
    with closing(open_sequences(run, operator.call, **first_rank)) as sequences:
        next(iter(sequences), None)
        if run.config.validation.enable:
            validation_sequences(
                run.config, run.tokenizer, run.survey, vocab_size=run.model_args.vocab_size, **first_rank
            )
        return [*sequences.describe(), *run.survey.warnings, *sequences.warnings()]


def _encoder(tokenizer: BaseTokenizer | None, vocab_size: int, survey: Survey, *, has_text: bool) -> Encoder:
    """TorchTitan's for its own data sets. Text in `[data]` gets the tokens that `tst tokenize` would give it."""
    encoder = as_encoder(tokenizer, vocab_size)
    if not has_text or survey.pins.version_1 or not isinstance(encoder, BatchEncoder):
        return encoder  # a train spec's own tokenizer class decides for itself
    folder = Path(cast(HuggingFaceTokenizer, tokenizer).tokenizer_path)
    if not (folder / "tokenizer.json").exists():
        encoder = load_encoder(folder)  # TorchTitan takes merges that begin with # for comments
    return encoder if survey.parses_special_tokens else as_plain_text(encoder, folder)


def loader_entries(saved: SavedState) -> Callable[[str], Any]:
    """Looks up an entry of the loader's state in a checkpoint, and gives None for one that is not there."""
    return lambda key: saved[name] if (name := f"dataloader.{key}") in saved else None


def _check_stock(saved_ranks: int | None, ranks: int, own_data: bool) -> None:
    if saved_ranks is None:
        raise UsageError(
            "The checkpoint does not say how far its data was read. To read from the start, run with "
            "--checkpoint.exclude_from_loading dataloader."
        )
    if own_data:
        raise UsageError(f"data.train is set, and the checkpoint was reading training.dataset. {NEW_STAGE}")
    if saved_ranks != ranks:
        raise UsageError(
            f"The number of data-parallel ranks has changed since the checkpoint: {saved_ranks} then, "
            f"{ranks} now. {NEW_STAGE}"
        )
