"""Start a run from a Hugging Face model."""

from typing import Any

from torchtitan.protocols import BaseStateDictAdapter

from torchtitan_tst.titan.flavors import is_tied
from torchtitan_tst.titan.model import mix_in


class _Tied(BaseStateDictAdapter):
    """A mixin. Hugging Face stores a tied weight once."""

    def to_hf(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        return super().to_hf({key: value for key, value in state_dict.items() if key != "output.weight"})


def adapt(adapter: BaseStateDictAdapter, model_args: Any) -> BaseStateDictAdapter:
    return mix_in(adapter, _Tied) if is_tied(model_args) else adapter
