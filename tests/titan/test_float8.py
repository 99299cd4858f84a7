"""TorchTitan's float8 converter, emulated, on a model with bags and tables."""

import pytest

STEM = {"stem.layers": "1/2", "model.vocab_size": 336, "model.ffn_dim": 48}
FLOAT8 = {"model.converters": "quantize.linear.float8", "quantize.linear.float8.emulate": True}


@pytest.mark.parametrize("tied", ["False", "True"])
def test_float8_converts_the_blocks_and_not_the_head(train, tied):
    model = {**STEM, "model.tie_embeddings": tied}
    run = train({**model, **FLOAT8, "model.print_after_conversion": True}, nproc=2)
    assert "(w1): Float8Linear" in run.log and "(output): Head" in run.log
    assert run.column("loss") == pytest.approx(train(model).column("loss"), rel=0.02)
