import json
import os
import shutil
import subprocess
import sys

import pytest
import torch
from lm_eval import simple_evaluate
from lm_eval.api.instance import Instance
from lm_eval.tasks._yaml_loader import load_yaml

from tests.hub.support import BASE, STEPS, export_of, run_of, write_split
from torchtitan_tst.cli import eval as command
from torchtitan_tst.errors import UsageError
from torchtitan_tst.evaluation.evaluate import evaluate, scores
from torchtitan_tst.evaluation.scorer import Scorer
from torchtitan_tst.evaluation.tasks import SUITES, expand, task_manager
from torchtitan_tst.hub.generate import generate
from torchtitan_tst.hub.load import load
from torchtitan_tst.hub.options import Loading, Scoring


def plain_lm_eval(model_args, files, **options):
    """lm-eval's own loader and tasks, pointed at local files."""
    tasks = [
        load_yaml(task_manager().task_index[name].yaml_path, resolve_func=True)
        | {"dataset_path": "json", "dataset_name": None, "dataset_kwargs": {"data_files": {split: str(path)}}}
        | {"training_split": None, "validation_split": None, "test_split": split}
        for name, (split, path) in files.items()
    ]
    return simple_evaluate(
        "hf", model_args, tasks, batch_size=8, device="cpu", task_manager=task_manager(), **options
    )


@pytest.mark.parametrize("kind", ["dense", "stem-up"])
def test_scores_are_plain_lm_evals(train, evals, kind, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    folder, out = export_of(train, kind), tmp_path / "scores.json"
    command.main([str(folder), "--tasks", "piqa", "--data-dir", str(evals), "--out", str(out)])
    files = {"piqa": ("validation", evals / "piqa/validation.jsonl.gz")}
    plain = plain_lm_eval({"pretrained": str(folder), "trust_remote_code": kind != "dense"}, files)
    assert list(scores(json.loads(out.read_text()))) == list(scores(plain)) != []
    printed = capsys.readouterr().out
    assert all(f"{score.value:.4f}  ± {score.stderr:.4f}" in printed for score in scores(plain))


def test_a_text_begins_as_in_training(stem, stem_export):
    assert stem.tokenizer.decode(stem.tokenizer("x").input_ids) == "<|begin|>x"
    assert load(stem_export, Loading(bos=False)).tokenizer("x").input_ids == stem.tokenizer("x").input_ids[1:]


@pytest.mark.parametrize(("marker", "before"), [("<|end|>", "<|end|>"), (None, "\n")])
def test_a_whole_text_is_scored_after_a_token_that_training_put_before_one(
    train, evals, tmp_path, marker, before
):
    """The first model's documents only ended with EOS. The second's tokenizer has no special tokens at all."""
    run = shutil.copytree(run_of(train, "dense").folder, tmp_path / "run")
    checkpoint = run / f"checkpoint/step-{STEPS}"
    values = json.loads((checkpoint / "description.json").read_text())
    values["document_markers"] = {"start": [], "end": marker and 1}
    (checkpoint / "description.json").write_text(json.dumps(values))
    if not marker:
        (checkpoint / "tokenizer/tokenizer_config.json").unlink()
    loaded = load(run, Loading(device="cpu"))
    ids = torch.tensor([loaded.tokenizer(before + "def f").input_ids])
    expected = -loaded.model(ids, labels=ids).loss.item() * (ids.shape[1] - 1)
    scorer = Scorer(loaded, Scoring())
    assert scorer.loglikelihood_rolling([Instance("loglikelihood_rolling", {}, ("def f",), 0)]) == [
        pytest.approx(expected, abs=1e-4)
    ]
    options = {"until": ["never"], "max_gen_toks": 3}
    requests = [Instance("generate_until", {}, (text, options), 0) for text in ("a", "def f(x)")]
    assert scorer.generate_until(requests)[0] == generate(loaded, "a", max_new_tokens=3)


WITHOUT_TORCHTITAN = """
import sys
sys.modules["torchtitan"] = None
from torchtitan_tst.cli import main
main()
"""


@pytest.mark.slow
def test_a_run_is_scored_where_torchtitan_cannot_be_imported(stem_run, evals, tmp_path):
    run = shutil.copytree(stem_run, tmp_path / "run")
    flags = ["--tasks", "piqa", "--data-dir", evals]
    subprocess.run([sys.executable, "-c", WITHOUT_TORCHTITAN, "eval", run, *flags], check=True)
    without = json.loads((run / f"eval/step-{STEPS}.json").read_text())
    assert list(scores(without)) == list(scores(evaluate(run, ["piqa"], data_dir=evals))) != []


def test_nested_few_shot_and_generating_tasks_run_on_served_tables(stem_export, evals):
    options = {"data_dir": evals, "limit": 2, "num_fewshot": 1, "max_length": 300}
    resident, served = (
        evaluate(stem_export, ["mmlu_anatomy,gsm8k"], Loading(tables=t), **options)
        for t in ("device", "host")
    )
    assert list(scores(resident)) == list(scores(served))
    assert served["n-shot"] == {"mmlu_anatomy": 1, "gsm8k": 1}


def test_every_suite_names_real_tasks():
    assert set(expand(list(SUITES))) <= set(task_manager().all_tasks)
    assert [len(expand([name])) for name in ("tst", "stem", "tst, stem,")] == [8, 8, 9]


@pytest.mark.parametrize(
    ("tasks", "options", "message"),
    [
        ("piqaa", {}, "Did you mean piqa"),
        ("boolq", {}, "has no data for boolq"),
        ("piqa", {"num_fewshot": 2}, "piqa needs a train.jsonl.gz"),
        ("gsm8k", {}, "Raise --max-length"),
        ("piqa", {"limit": 0}, "--limit must be"),
        ("piqa", {"wandb": True}, "--wandb needs"),
    ],
)
def test_bad_requests_are_named(stem_export, evals, tasks, options, message):
    with pytest.raises(UsageError, match=message):
        evaluate(stem_export, [tasks], data_dir=evals, **options)


GOOD = {"goal": "a", "sol1": "b", "sol2": "c", "label": 0}


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([{"question": "other columns"}], r"'goal'.*Check the files"),
        ([GOOD, GOOD | {"goal": None}], "Example 2 of piqa has no goal"),
        ([GOOD | {"label": "1"}], "answer '1', which is not a choice"),
        ([GOOD, GOOD | {"label": -1}], "answer -1, which is not a choice"),
        ([], "is empty|at least one example"),
    ],
)
def test_bad_data_is_named(stem_export, tmp_path, rows, message):
    write_split(tmp_path / "piqa/validation.jsonl.gz", rows)
    with pytest.raises(UsageError, match=message):
        evaluate(stem_export, ["piqa"], data_dir=tmp_path)


def test_a_runs_results_are_kept_beside_earlier_ones(stem_run, evals, tmp_path):
    run = shutil.copytree(stem_run, tmp_path / "run")
    for limit in (2, 3):
        evaluate(run, ["piqa"], data_dir=evals, limit=limit)
    paths = [run / f"eval/step-{STEPS}{ending}.json" for ending in ("", "-2")]
    assert [json.loads(path.read_text())["config"]["limit"] for path in paths] == [2, 3]
    with pytest.raises(UsageError, match="exists already"):
        evaluate(run, ["piqa"], data_dir=evals, out=paths[0])


@pytest.mark.slow
def test_a_run_is_scored_when_it_ends_and_logged_to_its_wandb_run(train, evals, monkeypatch):
    settings = {"evaluation.tasks": "piqa", "evaluation.data_dir": evals, "metrics.enable_wandb": True}
    run = train(
        {**BASE, **settings, "stem.layers": "1", "stem.placement": "host"},
        nproc=1,
        env={"WANDB_MODE": "offline", "WANDB_PROJECT": "where-it-trained"},
    )
    saved = json.loads((run.folder / f"eval/step-{STEPS}.json").read_text())
    assert saved["n-samples"]["piqa"]["effective"] == 24 and len(os.listdir(run.folder / "eval")) == 1
    run_id = (run.folder / "wandb_run_id").read_text().strip()
    (log,) = run.folder.glob(f"wandb/offline-run-*/run-{run_id}.wandb")
    assert b"eval/piqa/acc_norm" in log.read_bytes()

    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_PROJECT", "elsewhere")
    evaluate(run.folder, ["piqa"], data_dir=evals, limit=2, wandb=True)
    (later,) = set(run.folder.glob(f"wandb/offline-run-*/run-{run_id}.wandb")) - {log}
    assert b"where-it-trained" in later.read_bytes() and b"elsewhere" not in later.read_bytes()


@pytest.mark.slow
def test_bbh_and_musr_run_from_a_folder(stem_export, tmp_path):
    write_split(tmp_path / "bbh_cot_fewshot/snarks/test.jsonl.gz", [{"input": "Which?", "target": "(A)"}])
    story = {"narrative": "A tale.", "question": "Who?", "choices": "['Al', 'Bo']", "answer_choice": "Bo"}
    for part in ("murder_mysteries", "object_placements", "team_allocation"):
        write_split(tmp_path / f"leaderboard_musr/{part}/{part}.jsonl.gz", [story])
    results = evaluate(stem_export, ["bbh_cot_fewshot_snarks", "musr"], data_dir=tmp_path, max_length=1100)
    assert {"bbh_cot_fewshot_snarks", "leaderboard_musr"} <= {score.task for score in scores(results)}


@pytest.mark.slow
def test_a_misspelled_task_stops_the_run_before_it_starts(train):
    assert "Did you mean piqa" in train.error({"evaluation.tasks": "piqaa"})


@pytest.mark.slow
def test_every_real_task_runs(stem_export, shared_data):
    results = evaluate(stem_export, ["tst", "gsm8k"], data_dir=shared_data / "evals", limit=1, max_length=400)
    on_disk = {path.name for path in (shared_data / "evals").iterdir() if path.is_dir()}
    assert on_disk <= {score.task for score in scores(results)}
    sizes = {name: count["original"] for name, count in results["n-samples"].items()}
    assert sum(size for name, size in sizes.items() if name.startswith("mmlu")) == 14_042


@pytest.mark.slow
def test_smollm2_scores_as_in_plain_lm_eval(shared_data):
    name, folder = "HuggingFaceTB/SmolLM2-135M", shared_data / "evals"
    files = {
        task: (split, folder / task / f"{split}.jsonl.gz")
        for task, split in (("arc_easy", "test"), ("piqa", "validation"))
    }
    ours = evaluate(name, list(files), Loading(dtype="float32"), data_dir=folder, limit=25)
    assert list(scores(ours)) == list(
        scores(plain_lm_eval({"pretrained": name, "dtype": "float32"}, files, limit=25))
    )
