"""Find, load and copy a folder of Hugging Face tokenizer files."""

import filecmp
import json
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

from torchtitan_tst.data.text.encoder import BatchEncoder
from torchtitan_tst.errors import UsageError
from torchtitan_tst.files import write_whole

TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "vocab.json",
    "merges.txt",
)
_SPECIAL_ROLES = ("bos", "eos", "pad", "unk", "sep", "cls", "mask")
_TOKEN_FLAGS = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": True, "special": True}


def resolve_tokenizer(name_or_dir: str) -> Path:
    """A local tokenizer folder as it is, or a hub model's tokenizer files, downloaded."""
    path = Path(name_or_dir).expanduser()
    if path.exists():
        return path if path.is_dir() else path.parent
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(name_or_dir, allow_patterns=list(TOKENIZER_FILES)))
    except Exception as error:  # The hub client's errors have no common base.
        raise UsageError(
            f"The tokenizer {name_or_dir!r} is not a folder, and the hub did not give it: {error}"
        ) from error


def load_encoder(folder: Path) -> BatchEncoder:
    """The tokenizer in a folder, with the special tokens and BOS/EOS rule that TorchTitan gives it."""
    config_file = folder / "tokenizer_config.json"
    try:
        tokenizer = _load_tokenizer(folder)
        config = json.loads(config_file.read_bytes()) if config_file.exists() else {}
    except Exception as error:  # `tokenizers` raises plain Exception.
        raise UsageError(f"Cannot load the tokenizer in {folder}: {error}") from error
    roles = {role: _added_token(entry) for role in _SPECIAL_ROLES if (entry := config.get(f"{role}_token"))}
    listed = map(_added_token, config.get("added_tokens_decoder", {}).values())
    names = [roles[role].content if role in roles else None for role in ("bos", "eos")]
    tokenizer.add_special_tokens([*roles.values(), *listed])
    bos_id, eos_id = (None if name is None else tokenizer.token_to_id(name) for name in names)
    return BatchEncoder.wrap(tokenizer, bos_id, None if eos_id == bos_id else eos_id)


def _load_tokenizer(folder: Path) -> Tokenizer:
    if (folder / "tokenizer.json").exists():
        return Tokenizer.from_file(str(folder / "tokenizer.json"))
    if not ((folder / "vocab.json").exists() and (folder / "merges.txt").exists()):
        raise FileNotFoundError(
            "it has neither tokenizer.json nor vocab.json and merges.txt. "
            "AutoTokenizer.from_pretrained(...).save_pretrained(...) writes the first."
        )
    tokenizer = Tokenizer(models.BPE.from_file(str(folder / "vocab.json"), str(folder / "merges.txt")))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _added_token(entry: str | dict[str, Any]) -> AddedToken:
    if isinstance(entry, str):
        return AddedToken(entry, special=True)
    return AddedToken(
        entry["content"], **{flag: entry.get(flag, usual) for flag, usual in _TOKEN_FLAGS.items()}
    )


def copy_tokenizer(source: Path, target: Path) -> None:
    """Make `target` hold the tokenizer files of `source`, and no others of that kind."""
    target.mkdir(exist_ok=True)
    for name in TOKENIZER_FILES:
        if (source / name).is_file():
            write_whole(target / name, (source / name).read_bytes())
        else:
            (target / name).unlink(missing_ok=True)


def foreign_tokenizer(target: Path, source: Path) -> bool:
    """Whether `copy_tokenizer` would replace or remove something in `target`."""
    if not target.is_dir():
        return target.exists()
    there = [name for name in TOKENIZER_FILES if (target / name).exists()]
    return any(
        not (source / name).is_file() or not filecmp.cmp(source / name, target / name, False)
        for name in there
    )
