"""What `job.custom_config_module` names. Importing it registers the extended train specs."""

from torchtitan_tst.titan import registry
from torchtitan_tst.titan.sections import JobConfig
from torchtitan_tst.titan.spec import extend
from torchtitan_tst.titan.switch import on_switch

__all__ = ["JobConfig", "extend", "on_switch"]

registry.install()
