"""TorchTitan's float8 converter and our MXFP8 one, emulated, on a model with bags and tables."""

import pytest

STEM = {"stem.layers": "1/2", "model.vocab_size": 336, "model.ffn_dim": 48}
FLOAT8 = {"model.converters": "quantize.linear.float8", "quantize.linear.float8.emulate": True}


@pytest.mark.parametrize("tied", ["False", "True"])
def test_float8_converts_the_blocks_and_not_the_head(train, tied):
    model = {**STEM, "model.tie_embeddings": tied}
    run = train({**model, **FLOAT8, "model.print_after_conversion": True}, nproc=2)
    assert "(w1): Float8Linear" in run.log and "(output): Head" in run.log
    assert run.column("loss") == pytest.approx(train(model).column("loss"), rel=0.02)


MX = {"model.converters": "quantize.linear.mx", "training.mixed_precision_param": "bfloat16"}
MX_MODEL = {"stem.layers": "1/2", "model.ffn_dim": 64, "training.seq_len": 32, "model.n_layers": 2}


def test_mxfp8_stays_near_full_precision(train):
    assert "mxfp8_emulated" in train.error({**MX_MODEL, **MX})
    emulated = {
        **MX,
        "quantize.linear.mx.recipe_name": "mxfp8_emulated",
        "model.print_after_conversion": True,
    }
    run, exact = train({**MX_MODEL, **emulated}, nproc=2), train(MX_MODEL)
    assert "13 linear layers use MXFP8" in run.log and "(output): Head" in run.log
    run.assert_close_to(exact, rel=0.1)
    assert run.column("loss") == pytest.approx(exact.column("loss"), rel=0.01)


def test_a_converter_that_this_torchao_lacks_is_refused(train):
    assert "Remove it from model.converters" in train.error({"model.converters": "quantize.grouped_mm.mx"})
