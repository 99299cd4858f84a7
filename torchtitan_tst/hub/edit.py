"""An edit as a small file, and as a hook on a loaded model. No weight changes, so undoing is exact."""

import json
import unicodedata
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any, get_args

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from torchtitan_tst.errors import UsageError, refuse_newer_format
from torchtitan_tst.hub.loaded import Loaded, encode_prompt
from torchtitan_tst.hub.options import Editing, Scheme
from torchtitan_tst.stem.edits import occurrences, replacement

FORMAT = "torchtitan-tst edit"
VERSION = 1
MAX_BYTES = 2**16
NEIGHBOURS = 4  # tokens that are sure to spell a whole character


@dataclass(frozen=True)
class Edit(Editing):
    """Where a text mentions `source`, the tables give the rows of `target`."""

    def __post_init__(self) -> None:
        for name in ("source", "target"):
            text = getattr(self, name)
            if (
                not isinstance(text, str)
                or not text.strip().isprintable()
                or not 0 < len(text.strip()) <= 1000
            ):
                raise UsageError(f"The {name} must be one line of text, of 1 to 1,000 characters.")
            object.__setattr__(self, name, text.strip())
        for name in ("layers", "keep"):
            numbers = getattr(self, name)
            if not isinstance(numbers, list | tuple) or any(type(n) is not int or n < 0 for n in numbers):
                raise UsageError(f"{name} must be a list of whole numbers from 0, not {numbers!r}.")
            object.__setattr__(self, name, tuple(numbers))
        if self.scheme not in get_args(Scheme):
            raise UsageError(f"The scheme {self.scheme!r} is not one of {', '.join(get_args(Scheme))}.")
        if self.keep and self.scheme != "subset":
            raise UsageError("keep chooses tokens for the scheme subset, and for no other.")

    @classmethod
    def read(cls, path: str | Path) -> "Edit":
        """Load an edit that `write` saved. Raise `UsageError` if the file is not one, or is from a newer version."""
        try:
            with open(path, "rb") as file:
                if len(content := file.read(MAX_BYTES + 1)) > MAX_BYTES:
                    raise UsageError(f"It is over {MAX_BYTES:,} bytes.")
            saved = json.loads(content)
            if not isinstance(saved, dict) or saved.pop("format", None) != FORMAT:
                raise UsageError("It is not a file from `tst edit`.")
            if type(version := saved.pop("version", None)) is not int or version < 1:
                raise UsageError(f"Its version is {version!r}, not a whole number from 1.")
            refuse_newer_format("It", version, VERSION)
            if unknown := saved.keys() - {field.name for field in fields(cls)}:
                raise UsageError(f"There is no key {min(unknown)!r}.")
            return cls(**{"source": None, "target": None, **saved})  # type: ignore[arg-type]
        except (OSError, ValueError, RecursionError) as error:
            raise UsageError(f"Cannot read the edit {path}: {error}") from error

    def write(self, path: str | Path) -> None:
        """Save the edit as JSON. Raise `UsageError` if the file already exists or cannot be written."""
        text = json.dumps({"format": FORMAT, "version": VERSION, **asdict(self)}, ensure_ascii=False)
        try:
            with open(path, "x", encoding="utf-8") as file:
                file.write(text + "\n")
        except OSError as error:
            raise UsageError(f"Cannot write {path}: {error.strerror}.") from error

    def apply(self, loaded: Loaded) -> RemovableHandle:
        """`.remove()` on the result undoes it, as does the end of a `with` block. A later edit wins."""
        if loaded.stem.get("bigram_rows"):
            raise UsageError(
                f"{loaded.name} has bigram rows, which keep what it knows of an entity in rows that other pairs of "
                "tokens share. Edits need a model that was trained with stem.bigram_rows = 0."
            )
        if without := set(self.layers) - set(loaded.stem["layers"]):
            raise UsageError(f"Layer {min(without)} has no table. These have: {loaded.stem['layers']}.")
        return loaded.model.model.register_forward_pre_hook(_Swap(self, loaded), with_kwargs=True)

    def mentions(self, tokenizer: Any, ids: Tensor) -> list[tuple[int, int, int]]:
        """The text, position and spelling of each mention in `ids: (batch, positions)`."""
        return [
            (text, start, spelling)
            for spelling, tokens in enumerate(spellings(tokenizer, self.source))
            for text, start in occurrences(ids, tokens)
            if _stands_alone(tokenizer, self.source, ids[text], start, start + len(tokens))
        ]


class _Swap:
    def __init__(self, edit: Edit, loaded: Loaded) -> None:
        self.edit, self.tokenizer, model = edit, loaded.tokenizer, loaded.model
        sources, targets = (spellings(self.tokenizer, text) for text in (edit.source, edit.target))
        if edit.keep:  # it numbers the tokens of one spelling
            targets[0] = targets[1]
            if max(edit.keep) >= len(targets[1]):
                raise UsageError(
                    f"keep names token {max(edit.keep)}, and the target has 0 to {len(targets[1]) - 1}."
                )
        self.rows = []  # by spelling and layer
        for source, target in zip(sources, targets, strict=True):
            with torch.no_grad():
                rows_of = model.model.stem_tables(torch.tensor([target], device=model.device))
                layers = edit.layers or loaded.stem["layers"]
                self.rows.append(
                    {n: replacement(rows_of(n)[0], len(source), edit.scheme, edit.keep) for n in layers}
                )

    def __call__(self, model: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        ids = args[0] if args else kwargs["input_ids"]
        cache = kwargs.get("cache", kwargs.get("past_key_values"))
        # One generated token cannot show whether it is the entity or only the start of another word.
        if ids is None or (ids.shape[1] == 1 and cache is not None and cache.get_seq_length()):
            return None
        if not (mentions := self.edit.mentions(self.tokenizer, ids)):
            return None
        before = kwargs.get("stem_rows") or model.stem_tables(ids)  # type: ignore[operator]

        def rows_of(layer: int) -> Tensor:
            rows = before(layer)
            if layer in self.rows[0]:
                rows = rows.clone()
                for text, start, spelling in mentions:
                    new = self.rows[spelling][layer]
                    rows[text, start : start + len(new)] = new
            return rows

        return args, {**kwargs, "stem_rows": rows_of}


def spellings(tokenizer: Any, entity: str) -> list[list[int]]:
    """The entity's tokens at the start of a line, and after a space."""
    found = []
    for context, space in (("\n", ""), ("a", " ")):  # some tokenizers put a space before a whole text
        before, both = (
            tokenizer.encode(text, add_special_tokens=False) for text in (context, context + space + entity)
        )
        tokens = both[len(before) :]
        found.append(tokens[1:] if space and tokenizer.decode([*before, *tokens[:1]]) == "a " else tokens)
    if not all(found):
        raise UsageError(f"The tokenizer has no tokens for {entity!r}.")
    return found


def _stands_alone(tokenizer: Any, entity: str, ids: Tensor, start: int, stop: int) -> bool:
    """Whether these tokens are not part of a longer word, as India is of Indiana."""
    first = max(0, start - NEIGHBOURS)
    through, beyond = (tokenizer.decode(ids[first:end]) for end in (stop, stop + NEIGHBOURS))
    edges = (through[: -len(entity)][-1:], entity[0]), (entity[-1], beyond[len(through) :][:1])
    return not any(_in_word(left) and _in_word(right) for left, right in edges)


def _in_word(letter: str) -> bool:
    return letter.isalnum() and unicodedata.east_asian_width(letter) != "W"  # wide scripts use no spaces


@torch.no_grad()
def next_tokens(loaded: Loaded, prompt: str) -> Tensor:
    """The probability of each token after the prompt."""
    logits = loaded.model(encode_prompt(loaded, prompt)).logits[0, -1]
    return logits.float().softmax(-1)[: len(loaded.tokenizer)]
