"""Find, load and copy a folder of Hugging Face tokenizer files."""

import filecmp
import json
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

from torchtitan_tst.data.downloads import download
from torchtitan_tst.data.text.encoder import BatchEncoder
from torchtitan_tst.errors import UsageError
from torchtitan_tst.files import write_whole

TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "vocab.txt",
    "merges.txt",
    "tokenizer.model",
    "chat_template.jinja",
    "additional_chat_templates/*.jinja",
    "generation_config.json",
)
"""Patterns for all that an export needs of a tokenizer's folder. Training itself reads only some."""
_SPECIAL_ROLES = ("bos", "eos", "pad", "unk", "sep", "cls", "mask")
_TOKEN_FLAGS = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": True, "special": True}


def resolve_tokenizer(name_or_dir: str) -> Path:
    """A local tokenizer folder as it is, or a hub model's tokenizer files, downloaded."""
    path = Path(name_or_dir).expanduser()
    if path.exists():
        return path if path.is_dir() else path.parent
    return download(name_or_dir, TOKENIZER_FILES, f"The tokenizer {name_or_dir!r}")


def load_encoder(folder: Path) -> BatchEncoder:
    """The tokenizer in a folder, with the special tokens and BOS/EOS rule that TorchTitan gives it."""
    tokenizer, config = load_pipeline(folder), read_settings(folder)
    roles = {role: _added_token(entry) for role in _SPECIAL_ROLES if (entry := config.get(f"{role}_token"))}
    listed = map(_added_token, _listed_tokens(config).values())
    names = [roles[role].content if role in roles else None for role in ("bos", "eos")]
    tokenizer.add_special_tokens([*roles.values(), *listed])
    bos_id, eos_id = (None if name is None else tokenizer.token_to_id(name) for name in names)
    return BatchEncoder.wrap(tokenizer, bos_id, None if eos_id == bos_id else eos_id)


def load_pipeline(folder: Path) -> Tokenizer:
    """The tokenizer in a folder, in any format that TorchTitan reads, before its settings add tokens to it."""
    try:
        if (folder / "tokenizer.json").exists():
            return Tokenizer.from_file(str(folder / "tokenizer.json"))
        return _from_vocabulary(folder)
    except Exception as error:  # `tokenizers` raises plain Exception.
        raise UsageError(f"Cannot load the tokenizer in {folder}: {error}") from error


def read_settings(folder: Path, name: str = "tokenizer_config.json") -> dict[str, Any]:
    """One of a folder's JSON files, or nothing if it is absent."""
    try:
        settings = json.loads((folder / name).read_bytes()) if (folder / name).exists() else {}
    except (OSError, ValueError) as error:
        raise UsageError(f"Cannot read {folder / name}: {error}") from error
    if not isinstance(settings, dict):
        raise UsageError(f"{folder / name} does not hold a JSON object.")
    return settings


def misnumbered_tokens(folder: Path) -> list[str]:
    """Added tokens that get another id than the folder's files state. TorchTitan numbers BOS and EOS first."""
    listed = _listed_tokens(read_settings(folder))
    stated = read_settings(folder, "added_tokens.json") | {token["content"]: n for n, token in listed.items()}
    if not stated or not has_vocabulary(folder):
        return []
    id_of = load_encoder(folder).tokenizer.token_to_id
    return [token for token, number in stated.items() if id_of(token) not in (None, number)]


def has_vocabulary(folder: Path) -> bool:
    """Whether the folder has one of the files that a tokenizer is built from."""
    return any((folder / name).is_file() for name in ("tokenizer.json", "vocab.json", "vocab.txt"))


def _from_vocabulary(folder: Path) -> Tokenizer:
    """With merges it is a byte-level BPE, and without them a list of words."""
    if not has_vocabulary(folder):
        raise FileNotFoundError(
            "it has neither tokenizer.json, nor vocab.json or vocab.txt. "
            "AutoTokenizer.from_pretrained(...).save_pretrained(...) writes the first."
        )
    if (folder / "vocab.json").exists():
        vocab = json.loads((folder / "vocab.json").read_bytes())
    else:
        lines = (folder / "vocab.txt").read_text("utf-8").split("\n")
        vocab = {token: number for number, line in enumerate(lines) if (token := line.strip())}
    if not (folder / "merges.txt").exists():
        return Tokenizer(models.WordLevel(vocab, unk_token="[UNK]"))
    pairs = (line.split() for line in (folder / "merges.txt").read_text("utf-8").split("\n"))
    # A line that starts with # is a comment, unless it makes a token such as ##.
    merges = [(p[0], p[1]) for p in pairs if len(p) > 1 and (p[0][0] != "#" or "".join(p) in vocab)]
    tokenizer = Tokenizer(models.BPE(vocab, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _listed_tokens(config: dict[str, Any]) -> dict[int, dict[str, Any]]:
    listed = config.get("added_tokens_decoder", {}).items()
    return {int(number): entry for number, entry in listed if isinstance(entry, dict) and "content" in entry}


def _added_token(entry: str | dict[str, Any]) -> AddedToken:
    if isinstance(entry, str):
        return AddedToken(entry, special=True)
    return AddedToken(
        entry["content"], **{flag: entry.get(flag, usual) for flag, usual in _TOKEN_FLAGS.items()}
    )


def copy_tokenizer(source: Path, target: Path) -> None:
    """Make `target` hold the tokenizer files of `source`, and no others of that kind."""
    names = _names_in(source)
    target.mkdir(exist_ok=True)
    for name in names:
        (target / name).parent.mkdir(exist_ok=True)
        write_whole(target / name, (source / name).read_bytes())
    for name in _names_in(target) - names:
        (target / name).unlink(missing_ok=True)


def foreign_tokenizer(target: Path, source: Path) -> bool:
    """Whether `copy_tokenizer` would replace or remove something in `target`."""
    if not target.is_dir():
        return target.exists()
    return any(
        not (source / name).is_file() or not filecmp.cmp(source / name, target / name, False)
        for name in _names_in(target)
    )


def _names_in(folder: Path) -> set[Path]:
    return {
        path.relative_to(folder)
        for pattern in TOKENIZER_FILES
        for path in folder.glob(pattern)
        if path.is_file()
    }
