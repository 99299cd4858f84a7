"""Register an extended spec under each stock family's name."""

import sys
from dataclasses import replace
from importlib import import_module

from torchtitan.components.optimizer import build_optimizers_with_moe_load_balancing
from torchtitan.protocols import train_spec as registry

from torchtitan_tst.errors import UsageError, exit_with
from torchtitan_tst.titan import cpu, low_precision, sections, staging
from torchtitan_tst.titan.config import Config
from torchtitan_tst.titan.flavors import FLAVORS
from torchtitan_tst.titan.spec import ExtendedSpec, extend

FAMILIES = ("llama3", "qwen3", "llama4", "deepseek_v3", "gpt_oss")

_look_up = registry.get_train_spec


def install() -> None:
    cpu.install()
    staging.install()
    low_precision.install()
    for name in FAMILIES:
        if name not in registry._extra_train_specs:
            stock = _look_up(name)
            stock = replace(stock, model_args={**stock.model_args, **FLAVORS.get(name, {})})
            if name == "qwen3":  # the only MoE family that is built without it
                stock = replace(stock, build_optimizers_fn=build_optimizers_with_moe_load_balancing)
            registry.register_train_spec(name, extend(stock))
    registry.get_train_spec = _look_up_and_check


def extended_spec(config: Config) -> ExtendedSpec:
    name = config.model.name
    if config.experimental.custom_import:
        import_module(config.experimental.custom_import)
    try:
        spec = _look_up(name)
    except ValueError as error:
        raise UsageError(
            f"model.name = {name!r} is not registered. Choose from {', '.join(FAMILIES)}."
        ) from error
    if not isinstance(spec, ExtendedSpec):
        raise _not_extended(name)
    return spec


def _look_up_and_check(name: str) -> registry.TrainSpec:
    """No code of ours runs for a spec that was not extended, so this is the one place to notice that."""
    spec = _look_up(name)
    config = sys._getframe(1).f_locals.get("job_config")  # TorchTitan's trainer passes only the name
    if config is not None and config.model.name == name and not isinstance(spec, ExtendedSpec):
        unset = sections.JobConfig()
        if any(
            vars(getattr(config, key, value)) != vars(value)
            for key, value in vars(unset).items()
            if key != "model"
        ):
            exit_with(_not_extended(name))
    return spec


def _not_extended(name: str) -> UsageError:
    return UsageError(
        f"The train spec of model.name = {name!r} would ignore the plugin's settings. Register it as "
        "register_train_spec(name, torchtitan_tst.plugin.extend(spec))."
    )
