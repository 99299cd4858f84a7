"""What `job.custom_config_module` names. Importing it registers the extended train specs."""

from torchtitan_tst.hosts.titan_toml import entry, registry
from torchtitan_tst.hosts.titan_toml.spec import extend
from torchtitan_tst.hosts.titan_toml.switch import on_switch
from torchtitan_tst.runs.sections import JobConfig, Loss, OptimizerKeys, TrainingKeys

__all__ = ["JobConfig", "Loss", "OptimizerKeys", "TrainingKeys", "extend", "on_switch"]

registry.install()
entry.install()
