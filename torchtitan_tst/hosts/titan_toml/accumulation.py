"""`speed.reduce_once`: spend memory to have FSDP communicate once a step, and not once a microbatch."""

from typing import Any

from torchtitan_tst.hosts.titan_toml.run import Run


def reduce_once(model: Any, run: Run) -> None:
    """Keep whole gradients until a step's last microbatch. Weights that are never resharded stay whole too."""
    keeps_weights = run.config.parallelism.fsdp_reshard_after_forward == "never"

    def before_forward(module: Any, args: Any, kwargs: dict[str, Any]) -> None:
        if (microbatch := kwargs.get("microbatch")) is not None:
            is_last = microbatch == run.microbatches(run.step) - 1
            model.set_requires_gradient_sync(is_last)
            model.set_reshard_after_backward(is_last or not keeps_weights)

    model.register_forward_pre_hook(before_forward, with_kwargs=True)
