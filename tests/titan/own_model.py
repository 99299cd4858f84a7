"""A user's custom_config_module, with a section and a model of their own."""

from dataclasses import dataclass, field, replace

from torchtitan.models import llama3
from torchtitan.protocols.train_spec import register_train_spec

from torchtitan_tst import plugin


@dataclass
class Notes:
    owner: str = ""


@dataclass
class JobConfig(plugin.JobConfig):
    notes: Notes = field(default_factory=Notes)


class MyModel(llama3.Transformer):
    pass


register_train_spec("mine", plugin.extend(replace(llama3.get_train_spec(), model_cls=MyModel)))
