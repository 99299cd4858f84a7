"""With both methods off, a run is unmodified TorchTitan's. The stock runs here never import the plugin."""

import re
import shutil

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.runs import STOCK

CONFIG = """
[model]
hf_assets_path = "{assets}/tokenizer"
[training]
dataset_path = "{assets}/train-text"
steps = 4
seq_len = 16
local_batch_size = 2
mixed_precision_param = "float32"
[lr_scheduler]
warmup_steps = 2
[metrics]
log_freq = 1
enable_tensorboard = true
[checkpoint]
enable = true
interval = 2
last_save_model_only = false
"""
UNMODIFIED = "tests.titan.stock_on_cpu"
PLUGIN = {"job.custom_config_module": "torchtitan_tst.plugin"}


@pytest.fixture(scope="module")
def config(assets):
    (assets / "stock.toml").write_text(CONFIG.format(assets=assets))
    return assets / "stock.toml"


def curve(run, name="loss_metrics/global_avg_loss"):
    events = EventAccumulator(str(max(run.folder.glob("tb/*/events*")))).Reload()
    return [event.value for event in events.Scalars(name)]


def stock_run(train, config, settings, nproc):
    settings = {**settings, "model.flavor": "tiny"}
    seed = train.once(
        {**settings, "checkpoint.create_seed_checkpoint": True}, entry=UNMODIFIED, config=config
    )
    settings["checkpoint.initial_load_path"] = seed.checkpoint(0)
    return settings, train.once(settings, nproc=nproc, entry=UNMODIFIED, config=config)


TINY = {"model.flavor": "debugmodel", "model.dim": 32, "model.n_layers": 2, "model.vocab_size": 300}
CASES = [({}, 1), ({}, 2), ({"model.name": "qwen3"}, 1)]  # the last is tied


def as_plugin(settings):
    return {**settings, **TINY, **PLUGIN}


@pytest.mark.parametrize(("model", "nproc"), CASES)
def test_losses_match(train, config, model, nproc):
    settings, stock = stock_run(train, config, model, nproc)
    ours = train.once(as_plugin(settings), nproc=nproc, entry=STOCK, config=config)
    assert len(curve(stock)) == 4
    assert curve(ours) == pytest.approx(curve(stock), rel=1e-6)
    assert curve(ours, "grad_norm") == pytest.approx(curve(stock, "grad_norm"), rel=1e-5)
    assert ours.state(4).keys() == stock.state(4).keys()


@pytest.mark.parametrize(("model", "nproc"), CASES[1:])
def test_a_stock_run_resumes_under_the_plugin(train, config, tmp_path, model, nproc):
    settings, stock = stock_run(train, config, model, nproc)
    shutil.copytree(stock.checkpoint(2), tmp_path / "checkpoint/step-2")
    resumed = train(as_plugin(settings), nproc=nproc, config=config, folder=tmp_path)
    assert resumed.column("loss") == pytest.approx(curve(stock)[2:], rel=1e-6)
    assert resumed.column("tokens")[-1] == 4 * nproc * 2 * 16


@pytest.mark.parametrize(("model", "nproc"), CASES[1:])
def test_our_checkpoint_loads_in_stock_torchtitan(train, config, tmp_path, model, nproc):
    settings, _ = stock_run(train, config, model, nproc)
    ours = train({**as_plugin(settings), "superposition.bag_size": 2}, nproc=nproc, config=config)
    shutil.copytree(ours.checkpoint(2), tmp_path / "checkpoint/step-2")
    resave = {**settings, "checkpoint.exclude_from_loading": "dataloader"}
    stock = train(
        resave, nproc=nproc, entry=UNMODIFIED, config=config, folder=tmp_path, env={"RESAVE_AS": "7"}
    )
    assert any(re.fullmatch("optimizer.*exp_avg_sq", name) for name in stock.state(7))
    torch.testing.assert_close(stock.state(7), ours.state(2), rtol=0, atol=0)
