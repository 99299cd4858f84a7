"""Write an export's tokenizer: the one that trained, with all else that its folder says.

TorchTitan reads only the vocabulary, BOS and EOS from a tokenizer's folder, and marks every added token as special.
So ids come from the training tokenizer, and all other settings from transformers' reading of the same folder.
"""

import json
import logging
import shutil
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer
from transformers import PreTrainedTokenizerFast
from transformers.models.auto.tokenization_auto import tokenizer_class_from_name

from torchtitan_tst.data.text.tokenizer_folder import (
    copy_tokenizer,
    load_encoder,
    load_pipeline,
    read_settings,
)
from torchtitan_tst.errors import UsageError
from torchtitan_tst.files import write_json
from torchtitan_tst.runs.description import Markers

CONFIG = "tokenizer_config.json"
GENERIC_CLASS = "PreTrainedTokenizerFast"  # a model's own class would rebuild the pipeline that trained
# Settings that name code, or that an export states afresh.
REPLACED = (
    "tokenizer_class",
    "auto_map",
    "processor_class",
    "name_or_path",
    "backend",
    "chat_template",
    "fast_tokenizer_files",
    "added_tokens_decoder",
    "additional_special_tokens",
    "extra_special_tokens",
    "model_specific_special_tokens",
)
# Settings whose default depends on the tokenizer's class.
FROM_THE_CLASS = ("padding_side", "truncation_side", "clean_up_tokenization_spaces")

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Written:
    """An export's tokenizer, as far as its model's configs refer to it."""

    ids: dict[str, int | None]
    """`bos_token_id`, `eos_token_id` and `pad_token_id`."""
    start: tuple[int, ...]
    """What it puts before a text."""
    start_in_source: tuple[int, ...]
    """What the source's tokenizer does."""


def write_tokenizer(
    folder: Path,
    source: Path,
    markers: Markers,
    *,
    vocab_size: int,
    pretrained: bool,
    bos: bool | None = None,
) -> Written:
    """Write the tokenizer in `source` to `folder`. It begins a text as `_start_of_text` says, and never ends it.

    `vocab_size` is the model's, and `pretrained` is whether its run started from a Hugging Face model.
    """
    theirs = _as_transformers_reads(source)
    backend = _with_added_tokens(load_encoder(source).tokenizer, theirs, vocab_size)
    if absent := [n for n in (*markers.start, markers.end) if n is not None and not backend.id_to_token(n)]:
        raise UsageError(
            f"The tokenizer in {source} has no token {absent[0]}, which marked the training documents. Add a special "
            "token with that id."
        )
    vocab = backend.get_vocab()
    roles = {role: token for role, token in theirs.special_tokens_map.items() if token in vocab}
    if markers.end is not None:
        roles.setdefault("eos_token", backend.id_to_token(markers.end))
    if markers.start:
        roles.setdefault("bos_token", backend.id_to_token(markers.start[0]))
    if "eos_token" in roles:
        roles.setdefault("pad_token", roles["eos_token"])  # batches need one
    ids = {f"{role}_id": vocab.get(roles.get(role, "")) for role in ("bos_token", "eos_token", "pad_token")}

    in_source = _leading_markers(theirs)
    # transformers 5 ignores this setting beside a tokenizer.json, but a model that states it was trained with BOS.
    if not in_source and read_settings(source).get("add_bos_token") and ids["bos_token_id"] is not None:
        in_source = (ids["bos_token_id"],)
    start = _start_of_text(markers, in_source, pretrained) if bos is None else ()
    if bos:
        if ids["bos_token_id"] is None:
            raise UsageError(f"--bos True needs a tokenizer with a BOS, and the one in {source} has none.")
        start = (ids["bos_token_id"],)

    # transformers writes the pipeline and the chat templates. Its tokenizer_config.json is one that 4 cannot read.
    ours = PreTrainedTokenizerFast(
        tokenizer_object=_beginning_with(backend, start), chat_template=theirs.chat_template
    )
    ours.save_pretrained(folder)
    extra = [str(token) for token in theirs.extra_special_tokens if str(token) in vocab]
    write_json(folder / CONFIG, _settings(source, theirs, backend, roles, extra, adds_bos=bool(start)))
    if (source / "tokenizer.model").is_file():  # llama.cpp takes a SentencePiece model's scores from it
        shutil.copyfile(source / "tokenizer.model", folder / "tokenizer.model")
    return Written(ids, start, in_source)


def _start_of_text(markers: Markers, in_source: tuple[int, ...], pretrained: bool) -> tuple[int, ...]:
    """What training put before a document, unless the model also knows texts as the source's tokenizer begins them.

    Other tools, such as llama.cpp, recognize a tokenizer by its output, so its own rule is better where both are right.
    """
    # A token that both begins and ends documents only separates them, and most sequences begin without it.
    only_separates = markers.start == (markers.end,) and not in_source
    return in_source if pretrained or only_separates else markers.start


def _as_transformers_reads(source: Path) -> Any:
    """The tokenizer in `source`, opened by transformers. No code in `source` runs.

    TorchTitan trains with folders that transformers refuses, so it gets a copy in a form that it reads.
    """
    settings = read_settings(source)
    settings.pop("fast_tokenizer_files", None)  # TorchTitan reads tokenizer.json, whatever this names
    for key, value in settings.items():
        if key.endswith("_token") and isinstance(value, dict):
            value["__type"] = "AddedToken"
    named = tokenizer_class_from_name(str(settings.get("tokenizer_class")))
    with tempfile.TemporaryDirectory() as copy:
        copy_tokenizer(source, Path(copy))
        load_pipeline(source).save(f"{copy}/tokenizer.json")
        write_json(Path(copy, CONFIG), settings)
        if isinstance(named, type) and issubclass(named, PreTrainedTokenizerFast):
            with suppress(Exception):  # the class may be one for another kind of vocabulary
                return named.from_pretrained(copy)
        try:
            return PreTrainedTokenizerFast.from_pretrained(copy)
        except Exception as error:  # `tokenizers` raises plain Exception
            raise UsageError(
                f"transformers cannot read the tokenizer's files in {source}: {error}"
            ) from error


def _leading_markers(tokenizer: Any) -> tuple[int, ...]:
    """What a transformers tokenizer puts before a text."""
    encoding = tokenizer.backend_tokenizer.encode("a")
    return tuple(encoding.ids[: [*encoding.special_tokens_mask, 0].index(0)])


def _with_added_tokens(trained: Tokenizer, theirs: Any, vocab_size: int) -> Tokenizer:
    """`trained`, whose added tokens are special only if `theirs` says so, and with those that only `theirs` has."""
    added = theirs.backend_tokenizer.get_added_tokens_decoder()
    is_special = {token.content: token.special for token in added.values()}
    state = json.loads(trained.to_str())
    for token in state["added_tokens"]:
        token["special"] = is_special.get(token["content"], token["special"])
    tokenizer = Tokenizer.from_str(json.dumps(state))
    known = {token["content"] for token in state["added_tokens"]}
    for number, token in sorted(added.items()):
        if token.content in known:
            continue
        is_next = number == tokenizer.get_vocab_size() < vocab_size and tokenizer.id_to_token(number) is None
        if is_next or tokenizer.token_to_id(token.content) == number:
            tokenizer.add_tokens([token])
        else:
            logger.warning(
                f"The token {token.content!r} is left out of the export: the model has no row for it."
            )
    return tokenizer


def _beginning_with(tokenizer: Tokenizer, start: tuple[int, ...]) -> Tokenizer:
    """Written as JSON, since the template's own syntax cannot spell a token with a colon or a space."""
    state = json.loads(tokenizer.to_str())
    names = {tokenizer.id_to_token(token): token for token in start}

    def text(name: str, type_id: int) -> list[Any]:
        # llama.cpp adds BOS only if the template calls it by its own text.
        before = [
            {"SpecialToken": {"id": tokenizer.id_to_token(token), "type_id": type_id}} for token in start
        ]
        return [*before, {"Sequence": {"id": name, "type_id": type_id}}]

    template = {
        "type": "TemplateProcessing",
        "single": text("A", 0),
        "pair": text("A", 0) + text("B", 1),
        "special_tokens": {
            name: {"id": name, "ids": [token], "tokens": [name]} for name, token in names.items()
        },
    }
    was = state["post_processor"] or {}
    offsets = [step for step in was.get("processors", [was]) if step.get("type") == "ByteLevel"]
    state["post_processor"] = (
        {"type": "Sequence", "processors": [*offsets, template]} if offsets else template
    )
    return Tokenizer.from_str(json.dumps(state))


def _settings(
    source: Path, theirs: Any, backend: Tokenizer, roles: dict[str, str], extra: list[str], *, adds_bos: bool
) -> dict[str, Any]:
    """The source's tokenizer_config.json, spelled so that transformers 4 and 5 read it alike."""
    kept = {
        key: value
        for key, value in read_settings(source).items()
        if key not in REPLACED and not key.endswith(("_token", "_file"))
    }
    own_roles = {role: token for role, token in roles.items() if role not in theirs.SPECIAL_TOKENS_ATTRIBUTES}
    settings = {
        "model_input_names": ["input_ids", "attention_mask"],
        **kept,
        **{name: getattr(theirs, name) for name in FROM_THE_CLASS},
        **roles,
        "tokenizer_class": GENERIC_CLASS,
        "add_bos_token": adds_bos,
        "add_eos_token": False,
        "additional_special_tokens": extra,
    }
    if own_roles:
        settings["model_specific_special_tokens"] = own_roles
    # transformers 4 overwrites the pipeline's add_prefix_space with this one.
    if hasattr(backend.pre_tokenizer, "add_prefix_space"):
        settings["add_prefix_space"] = backend.pre_tokenizer.add_prefix_space
    return settings
