"""What a launch does with each change to a run, as a table. Nothing here starts torchrun."""

import json
import os
import pickle
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp

from tests.titan.test_config import plan
from torchtitan_tst import pickles
from torchtitan_tst.errors import UsageError
from torchtitan_tst.hosts.titan_toml.config import flat_settings, load_config
from torchtitan_tst.hosts.titan_toml.data import own_loader
from torchtitan_tst.hosts.titan_toml.describe import description, launch_record
from torchtitan_tst.hosts.titan_toml.registry import extended_spec
from torchtitan_tst.runs.checkpoint import SavedState
from torchtitan_tst.runs.folder import RunFolder
from torchtitan_tst.runs.identity import EFFECTS, Effect
from torchtitan_tst.studies.recipe import differences, recipe_of
from torchtitan_tst.studies.sweep.queue import Job

AT_2 = {"checkpoint.load_step": 2}  # the stored run has steps 2, 3 and 4, and its switch is after step 3
NEW = {"job.dump_folder": "new", "checkpoint.initial_load_path": "run/checkpoint/step-4"}
BRANCH = {**NEW, "checkpoint.initial_load_model_only": False}


def test_every_key_has_one_class():
    assert set(flat_settings(load_config([]))) == set(EFFECTS)


REFUSED = {
    "model.dim": 16,
    "model.n_layers": 2,
    "model.n_heads": 4,
    "model.n_kv_heads": 1,
    "model.vocab_size": 80,
    "model.tie_embeddings": "True",
    "model.norm_eps": 0.1,
    "model.rope_theta": 9,
    "model.rope_scaling_factor": 2,
    "superposition.bag_size": 3,
    "superposition.ratio": 0.7,
    "superposition.steps": 2,
    "superposition.weighting": "first",
    "superposition.sides": "input",
    "superposition.redraw": True,
    "stem.layers": "",
    "stem.mode": "add",
    "stem.init_scale": 2,
    "training.seq_len": 16,
    "training.dataloader.num_workers": 1,
    "data.train": "tokens-val",
    "data.seed": 1,
    "data.dtype": "uint32",
    "debug.seed": 5,
    "checkpoint.initial_load_path": "sweep/elsewhere",
    "checkpoint.initial_load_in_hf": True,
    "optimizer.early_step_in_backward": True,
    "fault_tolerance.enable": True,
}


@pytest.mark.parametrize("key", REFUSED)
def test_a_resume_refuses_by_name(stored, key):
    assert EFFECTS[key] is Effect.REFUSED
    with pytest.raises(UsageError, match=key):
        plan("run.toml", {key: REFUSED[key]})


@pytest.mark.parametrize(
    ("changes", "step", "switch"),
    [
        ({}, 4, 3),
        (
            {
                "optimizer.lr": 0.1,
                "optimizer.beta2": 0.99,
                "stem.lr_scale": 2,
                "training.local_batch_size": 2,
            },
            4,
            3,
        ),
        ({"training.steps": 20}, 4, 3),  # the ratio is the same, so the switch stays
        ({"superposition.steps": 3}, 4, 3),
        ({**AT_2, "superposition.steps": 2}, 2, 2),
        ({**AT_2, "superposition.ratio": 0.8, "superposition.redraw": True}, 2, 5),
        ({"data.train": "tokens-val", "checkpoint.exclude_from_loading": "dataloader"}, 4, 3),
        ({**BRANCH, "superposition.bag_size": 1, "model.rope_theta": 9}, 4, 3),
        ({**NEW, "model.rope_theta": 9, "data.seed": 1}, 0, 3),
    ],
)
def test_a_launch_accepts(stored, changes, step, switch):
    run = plan("run.toml", changes).run
    assert (run.start.step, run.schedule.switch_step) == (step, switch)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({**NEW, "model.tie_embeddings": "True"}, "head of its own.*model.tie_embeddings"),
        ({**NEW, "model.n_heads": 4}, "model.n_heads is 4"),
        ({**BRANCH, "model.n_heads": 4}, "model.n_heads is 4"),
        ({**BRANCH, "superposition.steps": 2}, "Set superposition.steps = 3"),
        ({**AT_2, "superposition.steps": 1}, "or 2 to end superposition now"),
        ({"model.name": "qwen3", "model.n_kv_heads": 2}, "model.(name|rope_theta) is"),
        ({"checkpoint.enable": False}, "holds a run with checkpoints"),
        ({"checkpoint.folder": "other"}, "Set checkpoint.folder = 'checkpoint'"),
        ({"checkpoint.create_seed_checkpoint": True}, "holds a run with checkpoints"),
        ({"job.dump_folder": "s3://bucket/run"}, "is a URL"),
        ({"checkpoint.folder": "gs://bucket/run"}, "is a URL"),
        ({"job.dump_folder": "run.toml"}, "is a file"),
        ({"job.save_config_file": "config.json"}, "Choose another name"),
        (
            {
                "job.dump_folder": "new",
                "stem.layers": "",
                "model.name": "llama4",
                "checkpoint.last_save_in_hf": True,
            },
            "would leave out the load-balancing",
        ),
    ],
)
def test_a_launch_refuses(stored, changes, message):
    with pytest.raises(UsageError, match=message):
        plan("run.toml", changes)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("config.json", "not one that we wrote"),
        ("tokenizer/tokenizer.json", "not this run's"),
        ("STOP", "Remove that file"),
    ],
)
def test_someone_elses_files_are_refused_until_they_are_gone(stored, name, message):
    (path := Path("new", name)).parent.mkdir(parents=True)
    path.write_text("{}")
    with pytest.raises(UsageError, match=message):
        plan("run.toml", {"job.dump_folder": "new"})
    path.unlink()
    assert plan("run.toml", {"job.dump_folder": "new"}).run.start.step == 0


def test_a_rollback_happens_once_whatever_else_changes(stored):
    folder = RunFolder(Path("run"))
    assert plan("run.toml", AT_2).run.origin.rolls_back
    moved = folder.roll_back(2)
    moved[0].rename(folder.checkpoint(3))  # as if the run had gone on
    shutil.rmtree(folder.checkpoints / "rolled-back")
    assert plan("run.toml", {**AT_2, "optimizer.lr": 0.001}).run.start.step == 3
    folder.rollback_mark(2).unlink()
    assert plan("run.toml", AT_2).run.start.step == 2


def test_a_rollback_of_the_first_release_is_not_repeated(stored):
    Path("run/checkpoint/rolled-back/20260101-000000-to-2").mkdir(parents=True)
    Path("run/checkpoint/rolled-back/last-config.sha256").touch()
    assert plan("run.toml", AT_2).run.start.step == 4


def test_leaving_the_loader_out_happens_once_for_each_change_of_data(stored):
    flag = {"checkpoint.exclude_from_loading": "dataloader"}
    assert plan("run.toml", flag).run.origin.not_loaded == ("dataloader",)
    saved_by_that_launch = json.loads(Path("run/config.json").read_text())
    saved_by_that_launch["checkpoint"]["exclude_from_loading"] = ["dataloader"]
    Path("run/checkpoint/step-4/description.json").write_text(json.dumps(saved_by_that_launch))
    assert plan("run.toml", flag).run.origin.not_loaded == ()
    with pytest.raises(UsageError, match=r"data\.seed has changed.*has had its effect"):
        plan("run.toml", {**flag, "data.seed": 1})
    saved_by_that_launch["working_folder"] = "/moved/away"
    Path("run/checkpoint/step-4/description.json").write_text(json.dumps(saved_by_that_launch))
    with pytest.raises(UsageError, match="has had its effect"):
        plan("run.toml", {**flag, "data.seed": 1})
    assert plan("run.toml", {**flag, "data.train": "tokens-val"}).run.origin.not_loaded == ("dataloader",)


def test_validation_can_be_turned_off(stored):
    assert plan("run.toml").run.config.validation.enable
    assert not plan("run.toml", {"validation.enable": False}).run.config.validation.enable
    Path("off.toml").write_text(Path("run.toml").read_text() + "[validation]\nenable = false\n")
    assert not plan("off.toml").run.config.validation.enable
    assert plan("off.toml", {"data.validation": "tokens-val"}).run.config.validation.enable


def test_plan_accepts_and_refuses_what_the_launch_does(stored, monkeypatch):
    monkeypatch.setattr("sys.path", [path for path in os.sys.path if path])
    Path("bf16.toml").write_text(
        Path("run.toml").read_text().replace("[training]", '[training]\nmixed_precision_reduce = "bfloat16"')
    )
    Path("in_this_folder.py").write_text("from torchtitan_tst.plugin import JobConfig")
    assert plan("bf16.toml", {"job.custom_config_module": "in_this_folder"}).run.start.step == 4

    builder = extended_spec(load_config([])).builder
    monkeypatch.setattr(builder, "stock", replace(builder.stock, build_dataloader_fn=print))
    Path("own.toml").write_text(Path("run.toml").read_text().replace('train = ["tokens"]', ""))
    with pytest.raises(UsageError, match="custom build_dataloader_fn"):
        plan("own.toml", {"job.dump_folder": "new"})


def test_runs_differ_by_their_module_their_flavor_and_their_initial_weights(stored, monkeypatch):
    def recipe(changes):
        planned = plan("run.toml", {"job.dump_folder": "new", **changes})
        return recipe_of(description(planned.run, planned.sizes))

    usual = recipe({})
    assert usual == recipe({"job.custom_config_module": "torchtitan_tst.plugin", "metrics.log_freq": 9})
    assert differences(recipe({"job.custom_config_module": "tests.titan.faults"}), usual)
    from_4 = recipe(NEW)
    shutil.copy("run/checkpoint/step-3/.metadata", "run/checkpoint/step-4")
    assert differences(recipe(NEW), from_4) == ["initial_weights"]
    flavors = extended_spec(load_config([])).builder.stock.model_args
    monkeypatch.setitem(flavors, "debugmodel", replace(flavors["debugmodel"], rope_theta=7))
    assert differences(recipe({}), usual) == ["model.definition"]


@pytest.mark.parametrize(
    ("name", "damage"),
    [("__0_0.distcp", "zeroed"), ("__0_0.distcp", "cut"), ("__0_0.distcp", "gone"), (".metadata", "zeroed")],
)
def test_damage_is_named_with_the_way_back(stored, name, damage):
    saved, path = SavedState(Path("run/checkpoint/step-4")), Path("run/checkpoint/step-4", name)
    content = path.read_bytes()
    start = content.find(saved.tensor("output.weight").numpy().tobytes()) + 40 if name != ".metadata" else 500
    path.write_bytes(content[:start] + (bytes(64) + content[start + 64 :] if damage == "zeroed" else b""))
    if damage == "gone":
        path.unlink()
    with pytest.raises(UsageError, match=f"step-4/{name} is damaged.*--checkpoint.load_step 3"):
        SavedState(saved.path).load({"output.weight": torch.empty(64, 8)})
    assert plan("run.toml", {"checkpoint.load_step": 3}).run.start.step == 3


def test_a_run_keeps_the_initial_weights_that_it_began_with(stored):
    began = json.loads(Path("run/config.json").read_text())
    began["checkpoint"]["initial_load_path"] = "a/checkpoint/step-4"
    Path("run/config.json").write_text(json.dumps(began))
    for name in "ab":
        Path(name, "checkpoint/step-4").mkdir(parents=True)
    for same in ({}, {"checkpoint.initial_load_path": stored / "a/checkpoint/step-4"}):
        record = launch_record((planned := plan("run.toml", same)).run, planned.sizes).description
        assert record.settings["checkpoint.initial_load_path"] == "a/checkpoint/step-4"
    with pytest.raises(UsageError, match="would be ignored"):
        plan("run.toml", {"checkpoint.initial_load_path": "b/checkpoint/step-4"})
    with pytest.raises(UsageError, match="initial_load_model_only"):
        plan("run.toml", {**same, "checkpoint.initial_load_model_only": False})
    shutil.rmtree("a")  # moved
    assert plan("run.toml", {"checkpoint.initial_load_path": "b/checkpoint/step-4"}).run.start.step == 4


def test_a_sweeps_branch_goes_on_by_itself(stored):
    job = Job("run", 6, alone="alone", branched="branched", origin="run/checkpoint/step-2")
    assert (job.config(), replace(job, folder="new").config()) == ("alone", "branched")


def test_a_first_release_run_that_lost_its_hidden_files_does_not_start_over(stored):
    for path in Path("run").glob("checkpoint/*/.metadata"):
        path.unlink()
    with pytest.raises(UsageError, match=r"has lost its \.metadata"):
        plan("run.toml")
    Path("run/checkpoint").rename("away")
    assert plan("run.toml").run.start.step == 0


def test_a_users_own_launch_toml_is_left_alone(tmp_path):
    folder = RunFolder(tmp_path)
    assert folder.write_launch_config("a = 1") and folder.write_launch_config("a = 2")
    folder.launch_config.write_text("mine")
    assert not folder.write_launch_config("a = 3") and folder.launch_config.read_text() == "mine"


class Trap:
    def __reduce__(self):
        return os.mkdir, ("sprung",)


def test_a_folders_pickles_are_never_run(stored):
    Path("run/checkpoint/step-4/.metadata").write_bytes(pickle.dumps(Trap()))
    dcp.save({"value": Trap()}, checkpoint_id="trapped", no_dist=True)
    trapped = SavedState(Path("trapped"))
    for read in (lambda: plan("run.toml"), lambda: trapped["value"], lambda: trapped.load({"value": None})):
        with pytest.raises(UsageError, match="mkdir, which is not plain data"):
            read()
    for kind, protocol, stock in ((bytes, 0, True), (bytearray, 4, True), (bytes, 4, False)):
        with pytest.raises(UsageError, match="not plain data"):
            own_loader._harmless("dp_rank_0", kind(pickle.dumps(Trap(), protocol)), stock)
    for key, value, stock in (("dp_rank_0", b'{"at": 3}', False), ("rng", b"\x80\x91raw", True)):
        assert own_loader._harmless(key, value, stock) == value
    assert not Path("sprung").exists()


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int64, torch.bfloat16, torch.float32, torch.bool])
def test_tensors_inside_a_loaders_pickle_are_read(dtype):
    whole = torch.arange(12).view(3, 4).to(dtype)
    tensors = [whole, whole[1:, ::2].T, whole[0, 1], whole.new_empty(0)]
    torch.testing.assert_close(pickles.loads(pickle.dumps(tensors)), tensors)

    class Disguised:
        def __reduce__(self):
            return whole.storage().__reduce__()[0], (pickle.dumps(Trap()),)

    with pytest.raises(UsageError, match="mkdir, which is not plain data"):
        pickles.loads(pickle.dumps(Disguised()))


class Position:
    pass


def test_a_loaders_own_class_can_be_allowed():
    state = pickle.dumps({"where": Position(), "rng": torch.arange(3), "ids": torch.arange(3).numpy()})
    with pytest.raises(UsageError, match="add_safe_globals"):
        pickles.loads(state)
    with torch.serialization.safe_globals([Position]):
        loaded = pickles.loads(state)
    assert isinstance(loaded["where"], Position) and loaded["rng"].tolist() == loaded["ids"].tolist() == [
        0,
        1,
        2,
    ]


@pytest.mark.parametrize("key", ["debug.seed", "stem.init_scale"])
def test_a_branch_refuses_what_its_weights_never_had(stored, key):
    branch = {
        "job.dump_folder": "new",
        "checkpoint.initial_load_path": "run/checkpoint/step-4",
        "checkpoint.initial_load_model_only": False,
    }
    assert plan("run.toml", branch).run.start.step == 4
    with pytest.raises(UsageError, match=key):
        plan("run.toml", {**branch, key: 77})


def test_a_rollback_sets_an_edited_models_scores_aside_too(tmp_path):
    folder = RunFolder(tmp_path)
    (tmp_path / "eval").mkdir()
    for step in (2, 4):
        folder.new_score_file(step, edited=True).write_text("{}")
    folder.set_scores_aside(2)
    assert list(folder.score_files(edited=True)) == [2] and not folder.score_files()
