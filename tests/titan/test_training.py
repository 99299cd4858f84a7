"""What a run computes and reports, against the papers' recipes written out by hand."""

import json
import os
import shutil

import pytest
import torch
import torch.nn.functional as F
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torchtitan.models.llama3 import Transformer

from tests.runs import STOCK
from tests.titan.test_config import plan
from torchtitan_tst.hosts.titan_toml.data.batches import to_batch
from torchtitan_tst.hosts.titan_toml.data.sequences import survey_of, train_sequences
from torchtitan_tst.hosts.titan_toml.spec import build_model


def papers_recipe(run, weights, sides, s):
    """TST and STEM on stock TorchTitan's model, with full logits, dense tables and one loop over the bag."""
    model = Transformer(run.model_args)
    model.load_state_dict(weights, strict=False)
    tables = {layer: weights[f"stem_tables.{layer}"].requires_grad_() for layer in (1, 3)}
    settings = {"lr": 0.01, "betas": (0.9, 0.95), "eps": 1e-5}
    groups = [
        {"params": model.parameters(), "weight_decay": 0.1},
        {"params": tables.values(), "weight_decay": 0.3},
    ]
    adamw = torch.optim.AdamW(groups, **settings)
    where = {"vocab_size": 333, "dp_rank": 0, "dp_world_size": 1, "step": 0, "saved": None}
    rows = train_sequences(
        run.config,
        run.tokenizer,
        run.read_plan,
        survey_of(run.config, run.tokenizer, 333, None),
        **where,
        stock_builder=None,
    )
    length, losses = 16, []
    for step, (tokens, lr) in enumerate(zip(rows, [0.5, 1, 1, 0.75, 0.5, 0.25], strict=False), 1):
        read = s if step <= 3 and sides != "output" else 1
        predicted = s if step <= 3 and sides != "input" else 1
        bags = tokens[:, : length * read].reshape(-1, length, read)
        x = model.tok_embeddings(bags).mean(2)
        for layer, block in enumerate(model.layers.values()):
            x = x + block.attention(block.attention_norm(x), model.freqs_cis, None)
            h, ffn = block.ffn_norm(x), block.feed_forward
            x = x + (ffn.w2(F.silu(ffn.w1(h)) * tables[layer][bags].mean(2)) if layer in tables else ffn(h))
        logits = model.output(model.norm(x)).flatten(0, 1)
        slots = range(predicted)
        targets = [tokens[:, read + i :: read][:, :length].flatten() for i in slots]
        loss = sum(F.cross_entropy(logits, targets[i]) / (i + 1) for i in slots) / sum(
            1 / (i + 1) for i in slots
        )
        adamw.zero_grad()
        loss.backward()
        for group, scale in zip(adamw.param_groups, (1, 5), strict=True):
            torch.nn.utils.clip_grad_norm_(group["params"], 0.002)
            group["lr"] = 0.01 * lr * scale
        adamw.step()
        losses.append(loss.item())
    rows.close()
    return losses, tables


@pytest.mark.parametrize("sides", ["both", "input", "output"])
def test_a_run_follows_the_papers(train, tiny_config, sides):
    stem = {"stem.layers": "1/2", "stem.lr_scale": 5, "stem.weight_decay": 0.3, "training.max_norm": 0.002}
    start = train.once({**stem, "checkpoint.create_seed_checkpoint": True}).state(0)
    settings = {**stem, "superposition.sides": sides, "checkpoint.last_save_model_only": True}
    run = plan(tiny_config, {**settings, "training.local_batch_size": 8}).run
    before = start["stem_tables.3"].clone()
    losses, tables = papers_recipe(run, start, sides, 3)
    ours = train(settings)
    assert ours.column("loss") == pytest.approx(losses, rel=1e-5)
    assert (ours.state(6)["stem_tables.3"] - tables[3]).norm() < 1e-4 * (tables[3] - before).norm()


def test_a_later_bag_never_changes_an_earlier_position(tiny_config):
    model = build_model(plan(tiny_config).run).to_empty(device="cpu")
    with torch.no_grad():
        model.init_weights()

    def hidden(tokens):
        inputs, _ = to_batch(tokens, 3, "both", None)
        return model(inputs["input"], bags=inputs["bags"])[0][0]

    tokens = torch.randint(300, (1, 17 * 3), generator=torch.Generator().manual_seed(0))
    for index in range(16 * 3):
        changed = tokens.clone()
        changed[0, index] += 1
        same = (hidden(changed) == hidden(tokens)).all(-1)
        assert same[: index // 3].all() and not same[index // 3]


def test_the_dump_folder_describes_the_run(train):
    run = train.once()
    assert run.column("phase") == ["superposition"] * 3 + ["next_token"] * 3
    assert run.column("positions") == [128 * n for n in (1, 2, 3, 4, 5, 6)]
    assert run.column("tokens") == [128 * n for n in (3, 6, 9, 10, 11, 12)]
    assert run.column("seconds") == sorted(run.column("seconds"))
    assert [line["step"] for line in run.lines if "val_loss" in line] == [2, 3, 4, 6]
    assert json.loads((run.folder / "config.json").read_text())["superposition"]["bag_size"] == 3
    assert (run.folder / "tokenizer/tokenizer.json").is_file()


def test_validation_is_next_token_loss_in_both_phases(train):
    first, *others = train({"optimizer.lr": 0}).column("val_loss")
    assert others == [first] * 3


def test_redrawing_replaces_the_embedding_and_the_head_only(train):
    run = train({"optimizer.lr": 0, "superposition.redraw": True}, nproc=2)
    before, after = run.state(3), run.state(6)
    changed = {
        name for name in before if "optimizer" not in name and not torch.equal(before[name], after[name])
    }
    assert changed == {"tok_embeddings.weight", "output.weight"}
    assert len(after["output.weight"].unique(dim=0)) == 333  # no shard is a copy of another
    assert after["optimizer.state.output.weight.step"] == 3 and after["optimizer.state.norm.weight.step"] == 6


def test_tensorboard_and_wandb_keep_the_two_losses_apart_across_a_restart(train, tmp_path):
    settings = {"metrics.enable_tensorboard": True, "metrics.enable_wandb": True}
    env = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    run = train(settings, folder=tmp_path, env=env)
    events = EventAccumulator(str(next(tmp_path.glob("tb/*/events*")))).Reload()
    assert [event.step for event in events.Scalars("loss_metrics/bag_avg_loss")] == [1, 2, 3]
    assert [event.step for event in events.Scalars("loss_metrics/global_avg_loss")] == [4, 5, 6]

    shutil.rmtree(run.checkpoint(6))
    train(settings, folder=tmp_path, env=env)
    files = sorted(tmp_path.glob("tb/*/wandb/offline-run-*/*.wandb"))
    assert len(files) == 2 and files[0].name == files[1].name  # one run id
    logged = [file.read_bytes() for file in files]
    assert [b"loss_metrics/bag_avg_loss" in log for log in logged] == [True, False]
    assert all(b"loss_metrics/global_avg_loss" in log for log in logged)


def test_a_users_own_module_and_model(train):
    settings = {
        "job.custom_config_module": "tests.titan.own_model",
        "model.name": "mine",
        "notes.owner": "me",
    }
    assert train(settings, entry=STOCK).curves == train.once().curves


@pytest.fixture
def without_data(tiny_config, tmp_path):
    text = tiny_config.read_text()
    (tmp_path / "run.toml").write_text(text[: text.index("[data]")])
    return tmp_path / "run.toml"


def test_the_switch_costs_no_more_than_one_recompile(train, assets, without_data):
    settings = {"compile.enable": True, "compile.backend": "aot_eager", "stem.layers": "0,1,2,3"}
    settings |= {"activation_checkpoint.mode": "none", "data.train": assets / "train"}
    assert (
        train(settings, config=without_data, entry="tests.titan.log_recompiles").log.count(
            "Recompiling function"
        )
        == 1
    )


def test_superposition_on_torchtitans_own_dataset(train, assets, without_data):
    settings = {"training.dataset_path": assets / "train-text", "checkpoint.interval": 2}
    run = train(settings, nproc=2, config=without_data)
    curves = run.curves
    for step in (3, 4, 6):
        shutil.rmtree(run.checkpoint(step))
    assert train(settings, nproc=2, config=without_data, folder=run.folder).curves == curves
    assert run.column("phase")[2:4] == ["superposition", "next_token"]


def test_host_tables_get_the_ranks_cores_under_plain_torchrun(train, tmp_path):
    settings = {
        "job.custom_config_module": "tests.titan.faults",
        "stem.layers": "1/2",
        "stem.placement": "host",
    }
    train(settings, env={"RECORD_THREADS": str(tmp_path / "threads")})
    assert int((tmp_path / "threads").read_text()) == len(os.sched_getaffinity(0))
