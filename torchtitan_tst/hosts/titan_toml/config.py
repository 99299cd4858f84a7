"""Read a run's config through TorchTitan, and turn what it lets pass into clear errors."""

import difflib
import os
import sys
import tomllib
import types
import typing
import warnings
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, fields, is_dataclass
from functools import lru_cache, reduce
from pathlib import Path
from typing import Any, Literal, cast

from torchtitan.config import TORCH_DTYPE_MAP, ConfigManager
from torchtitan.config import job_config as stock
from torchtitan.tools.logging import logger

from torchtitan_tst.errors import UsageError
from torchtitan_tst.flags import boolean_flags, with_usual_booleans
from torchtitan_tst.runs import sections
from torchtitan_tst.runs.description import as_json_values, flatten
from torchtitan_tst.runs.folder import RunFolder, refuse_url
from torchtitan_tst.runs.length import steps_for_tokens
from torchtitan_tst.runs.origin import last_trained
from torchtitan_tst.runs.steering import Steering

HERE = "{this folder}"  # in a config file, the folder that holds the file
WRITERS = {"metrics.enable_tensorboard": False, "metrics.enable_wandb": False, "job.save_config_file": None}
DTYPE_KEYS = ("dtype", "mixed_precision_param", "mixed_precision_reduce")
SCALARS = {
    int: "a whole number without quotes",
    float: "a number without quotes",
    bool: "true or false",
    str: "text in quotes",
}
_type_hints = lru_cache(typing.get_type_hints)


@dataclass
class Model(sections.Shape, stock.Model):
    """TorchTitan's `[model]`, with our keys."""


@dataclass
class Optimizer(sections.OptimizerKeys, stock.Optimizer):
    """TorchTitan's `[optimizer]`, with our keys. The name may also be Muon."""


@dataclass
class Training(sections.TrainingKeys, stock.Training):
    """TorchTitan's `[training]`, with our keys."""


@dataclass
class Checkpoint(stock.Checkpoint):
    """TorchTitan's `[checkpoint]`, with defaults that lose no work."""

    enable: bool = True
    """Whether to save checkpoints, and resume from the latest."""

    last_save_model_only: bool = False
    """Save only the weights at the last step. The run then cannot be continued."""


@dataclass
class TrainerConfig(sections.JobConfig, stock.JobConfig):
    """Train with TorchTitan, token superposition and STEM."""

    model: Model = field(default_factory=Model)
    optimizer: Optimizer = field(default_factory=Optimizer)
    training: Training = field(default_factory=Training)
    checkpoint: Checkpoint = field(default_factory=Checkpoint)


type Config = TrainerConfig  # at run time, TorchTitan's merge of this and the user's module


class OurManager(ConfigManager):
    """TorchTitan's parser, with clear errors for a file's mistakes."""

    config: Config

    def parse_args(self, args: list[str]) -> Any:  # type: ignore[override]
        """Without further flags, as in a sweep, tyro would take a hundred times as long and change nothing."""
        values = self._maybe_load_toml(args)
        config_cls = self._maybe_add_custom_config(args, values)
        if len(args) > 1 or values is None:
            return super().parse_args(with_usual_booleans(args, boolean_flags(config_cls)))
        self.config = self._dict_to_dataclass(config_cls, values)
        self.config.job.config_file = args[0].partition("=")[2]
        self._validate_config()
        return self.config

    _merge_configs = staticmethod(lru_cache(ConfigManager._merge_configs))

    def _validate_config(self) -> None:
        resolve_implied(self.config, self.args)
        super()._validate_config()

    def _maybe_load_toml(self, args: list[str]) -> dict[str, Any] | None:
        self.args = args
        for flag, value in zip(args, [*args[1:], ""], strict=False):
            name, equals, inline = flag.partition("=")
            if name in ("--job.config_file", "--job.config-file"):
                return read_toml(inline if equals else value)
        return None

    def _dict_to_dataclass(self, cls: Any, data: dict[str, Any]) -> Any:
        if issubclass(cls, stock.JobConfig):
            _check_values(cls, data)
        return super()._dict_to_dataclass(cls, data)


def load_config(args: list[str], config_cls: type = TrainerConfig) -> Config:
    """The config that TorchTitan's command-line arguments give."""
    if not {"", os.getcwd()} & set(
        sys.path
    ):  # where torchrun's `-m` finds a config module, and `tst` would not
        sys.path.insert(0, os.getcwd())
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="tyro")  # it warns of an int where a float is declared
        try:
            return cast(Config, OurManager(config_cls).parse_args(args))
        except (AssertionError, ModuleNotFoundError) as error:
            raise UsageError(f"The config was refused: {error}") from error


def resolve_implied(config: Config, args: list[str]) -> None:
    """Fill in what depends on the config's place, on its dump folder, and on what it and the flags leave unsaid."""
    file = config.job.config_file
    for key in ("job.dump_folder", "model.hf_assets_path"):
        if file and isinstance(value := setting(config, key), str) and value.startswith(HERE):
            change_settings(config, {key: str(Path(file).parent) + value.removeprefix(HERE)})
    flags = {arg.partition("=")[0].replace("_", "-") for arg in args}
    _check_our_sections(config)
    _let_a_flag_replace_the_length(config)
    _choose_steps_or_tokens(config, flags)
    folder, training, validation = run_folder(config), config.training, config.validation
    if (steering := Steering.read(folder)).actions:
        change_settings(config, steering.changes_to(flat_settings(config)))
    if training.tokens is not None:
        earlier, done = last_trained(folder, config.checkpoint)
        training.steps = steps_for_tokens(flat_settings(config), config.superposition, earlier, done)
    if config.data.validation and not validation.enable:
        off_in_file = (
            file and "enable" in read_toml(file).get("validation", {}) and "--data.validation" not in flags
        )
        if off_in_file or "--validation.no-enable" in flags:
            logger.warning("validation.enable is false, so data.validation is not used.")
        else:
            validation.enable, validation.freq = True, training.steps
            validation.local_batch_size, validation.seq_len = training.local_batch_size, training.seq_len
    if config.checkpoint.load_only:
        for key, off in WRITERS.items():
            if setting(config, key):
                logger.warning(f"A launch with checkpoint.load_only writes nothing, so {key} is turned off.")
                change_settings(config, {key: off})


def _choose_steps_or_tokens(config: Config, flags: set[str]) -> None:
    """A flag for one replaces the file's value for the other."""
    if config.training.tokens is None:
        return
    in_file = read_toml(config.job.config_file).get("training", {}) if config.job.config_file else {}
    given = [key for key in ("steps", "tokens") if f"--training.{key}" in flags]
    given = given or [key for key in ("steps", "tokens") if key in in_file]
    if len(given) > 1:
        raise UsageError("training.steps and training.tokens are both set. Keep one of them.")
    if given == ["steps"]:
        config.training.tokens = None


def run_folder(config: Config) -> RunFolder:
    """The run's dump folder. Refuses a URL."""
    for key in ("job.dump_folder", "checkpoint.folder", "checkpoint.initial_load_path"):
        refuse_url(key, setting(config, key))
    return RunFolder(Path(config.job.dump_folder), config.checkpoint.folder)


def flat_settings(config: Config) -> dict[str, Any]:
    """By keys such as `optimizer.lr`, with values that compare with a stored description's."""
    return flatten(as_json_values(as_tables(config)))


def as_tables(config: Config) -> dict[str, Any]:
    """Each section's values. Our keys are there even if a config module has replaced one of our sections."""
    tables = config.to_dict()
    for name, ours in vars(sections.JobConfig()).items():
        section = getattr(config, name)
        tables[name] |= {
            key: getattr(section, key, value) for key, value in vars(ours).items() if key not in tables[name]
        }
    return tables


def setting(config: Config, key: str) -> Any:
    """The value of a key such as `training.steps`."""
    return reduce(getattr, key.split("."), config)


def change_settings(config: Config, changes: Mapping[str, Any]) -> None:
    """Set keys such as `training.steps`, in place."""
    for key, value in changes.items():
        section, _, name = key.rpartition(".")
        setattr(setting(config, section), name, value)


def flag_settings(file: Path, flags: list[str]) -> dict[str, Any]:
    """The keys that these flags set, with their values as TorchTitan reads them."""
    config, settings = load_config([f"--job.config_file={file}", *flags]), {}
    for flag in (flag.partition("=")[0] for flag in flags if flag.startswith("--")):
        name = flag[2:].replace("-", "_")
        for key in (name, name.replace(".no_", ".")):
            with suppress(AttributeError):
                settings[key] = setting(config, key)
                break
        else:
            raise UsageError(f"{flag} must name a setting in full.")
    return settings


def read_toml(path: str) -> dict[str, Any]:
    """Parse a TOML file. Raise `UsageError` if it cannot be read or is not valid."""
    try:
        return tomllib.loads(Path(path).read_text("utf-8-sig"))
    except OSError as error:
        raise UsageError(f"Cannot read the config file {path}: {error.strerror}.") from error
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise UsageError(f"{path} is not valid TOML in UTF-8: {error}") from error


def settle(config: Config) -> None:
    """Check the plugin's sections, which a user's script may have changed, and resolve what depends on others."""
    _check_our_sections(config)
    training, validation, checkpoint = config.training, config.validation, config.checkpoint
    validation.seq_len = min(validation.seq_len, training.seq_len)  # RoPE is built no longer than that
    if checkpoint.create_seed_checkpoint or checkpoint.last_save_in_hf:
        checkpoint.last_save_model_only = True
    # The fused head needs the head's weight as it is.
    for converter in (config.quantize.linear.float8, config.quantize.linear.mx):
        if "output" not in converter.filter_fqns:
            converter.filter_fqns = [*converter.filter_fqns, "output"]


def _check_our_sections(config: Config) -> None:
    for section in fields(sections.JobConfig):
        assert isinstance(section.type, type)
        values = getattr(config, section.name)
        # A config module's own section by one of our names takes the place of ours, whose keys keep their defaults.
        known = {key: vars(values).setdefault(key, default) for key, default in vars(section.type()).items()}
        _check_values(section.type, known, f"{section.name}.")


def _let_a_flag_replace_the_length(config: Config) -> None:
    section = config.superposition
    if section.ratio is None or section.steps is None or not config.job.config_file:
        return
    in_file = read_toml(config.job.config_file).get("superposition", {})
    unchanged = [key for key in ("ratio", "steps") if in_file.get(key) == getattr(section, key)]
    if len(unchanged) == 1 and not {"ratio", "steps"} <= in_file.keys():
        setattr(section, unchanged[0], None)


def _check_values(cls: Any, values: dict[str, Any], prefix: str = "") -> None:
    known = _type_hints(cls)
    for name, value in values.items():
        if name not in known:
            close = difflib.get_close_matches(name, known, n=1)
            advice = f"Did you mean {prefix}{close[0]}?" if close else f"The choices are {', '.join(known)}."
            raise UsageError(f"There is no setting {prefix}{name}. {advice}")
        if is_dataclass(known[name]) and isinstance(value, dict):
            _check_values(known[name], value, f"{prefix}{name}.")
        elif is_dataclass(known[name]):
            raise UsageError(f"{prefix}{name} must be a section, written [{prefix}{name}].")
        elif name in DTYPE_KEYS and prefix == "training." and value in list(TORCH_DTYPE_MAP):
            continue  # TorchTitan trains with any of these, whatever its config declares
        elif not _fits(value, known[name]) and (_is_ours(prefix, name) or isinstance(value, str)):
            raise UsageError(f"{prefix}{name} = {value!r} must be {_describe(known[name])}.")


def _is_ours(prefix: str, name: str) -> bool:
    """In TorchTitan's own settings only misplaced text is refused, as working configs bend the other types."""
    section = _type_hints(sections.JobConfig).get(prefix.removesuffix("."))
    return section is not None and name in section.__dataclass_fields__


def _fits(value: Any, kind: Any) -> bool:
    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    if origin in (typing.Union, types.UnionType):
        return any(_fits(value, part) for part in parts)
    if origin is Literal:
        return value in parts
    if origin is list:
        return isinstance(value, list) and all(_fits(item, parts[0]) for item in value)
    if kind not in SCALARS:  # a user's own section may have any type
        return value is None if kind is type(None) else True
    return type(value) is kind or (kind is float and type(value) is int)


def _describe(kind: Any) -> str:
    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    if origin in (typing.Union, types.UnionType):
        return " or ".join(_describe(part) for part in parts if part is not type(None))
    if origin is Literal:
        return "one of " + ", ".join(f'"{part}"' for part in parts)
    if origin is list:
        return f"a list in brackets, each entry {_describe(parts[0])}"
    return SCALARS.get(kind, str(kind))
