"""Register an extended spec under each stock family's name."""

from dataclasses import replace
from importlib import import_module

from torchtitan.components.optimizer import build_optimizers_with_moe_load_balancing
from torchtitan.protocols import train_spec as registry

from torchtitan_tst.errors import UsageError
from torchtitan_tst.hosts.titan_toml import low_precision, trainer
from torchtitan_tst.hosts.titan_toml.config import Config
from torchtitan_tst.hosts.titan_toml.fixes import cpu
from torchtitan_tst.hosts.titan_toml.model.flavors import FLAVORS
from torchtitan_tst.hosts.titan_toml.spec import ExtendedSpec, extend
from torchtitan_tst.runs import sections
from torchtitan_tst.runs.families import FAMILIES


def install() -> None:
    """Install the plugin's changes to TorchTitan, and extend each family that has no registered spec yet."""
    cpu.install()
    trainer.install()
    low_precision.install()
    for name, family in FAMILIES.items():
        if name not in registry._extra_train_specs:
            stock = registry.get_train_spec(name)
            stock = replace(stock, model_args={**stock.model_args, **FLAVORS.get(family, {})})
            if family.stock_spec_lacks_balancing:
                stock = replace(stock, build_optimizers_fn=build_optimizers_with_moe_load_balancing)
            registry.register_train_spec(name, extend(stock))


def extended_spec(config: Config) -> ExtendedSpec:
    """The train spec that `model.name` names, after any custom import. Refuse one that is not extended."""
    name = config.model.name
    if config.experimental.custom_import:
        import_module(config.experimental.custom_import)
    spec = _find(name)
    if not isinstance(spec, ExtendedSpec):
        raise _not_extended(name)
    return spec


def is_plain_torchtitan(config: Config) -> bool:
    """Whether the config's spec was not extended. Refuses one that would then ignore our sections."""
    if config.experimental.custom_import:
        import_module(config.experimental.custom_import)
    if isinstance(_find(config.model.name), ExtendedSpec):
        return False
    unset = {key: section for key, section in vars(sections.JobConfig()).items() if key != "model"}
    changed = (
        getattr(getattr(config, name), key, default) != default
        for name, section in unset.items()
        for key, default in vars(section).items()
    )
    if any(changed):
        raise _not_extended(config.model.name)
    return True


def _find(name: str) -> registry.TrainSpec:
    try:
        return registry.get_train_spec(name)
    except ValueError as error:
        raise UsageError(
            f"model.name = {name!r} is not registered. Choose from {', '.join(FAMILIES)}."
        ) from error


def _not_extended(name: str) -> UsageError:
    return UsageError(
        f"The train spec of model.name = {name!r} would ignore the plugin's settings. Register it as "
        "register_train_spec(name, torchtitan_tst.plugin.extend(spec))."
    )
