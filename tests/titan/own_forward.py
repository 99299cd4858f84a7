"""A user's config module that calls the model itself at the switch."""

import torch

from torchtitan_tst.plugin import JobConfig, on_switch  # noqa: F401


@on_switch
@torch.no_grad()
def compare(step, model_parts, optimizers):
    [model], tokens = model_parts, torch.arange(32).view(2, 16)
    plain, as_the_trainer_does = model(tokens)[0], model(tokens, **model.table_inputs(tokens))[0]
    print("The two calls agree:", torch.equal(plain, as_the_trainer_does))
