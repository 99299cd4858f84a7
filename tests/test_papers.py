"""Every run in docs/papers.md builds at full size on its real number of ranks, with the counts given there."""

import re
import shlex

import pytest

from tests.runs import ROOT
from torchtitan_tst import plugin  # noqa: F401
from torchtitan_tst.hosts.titan_toml.dry_run import dry_run
from torchtitan_tst.hosts.titan_toml.model.memory import on_device

PAGE = (ROOT / "docs/papers.md").read_text()
MODELS = {
    name: rest for name, *rest in re.findall(r"^\| `([\w-]+)` \| (\d+) \| ([\d.]+)B \| ([\d.]+)B", PAGE, re.M)
}
VARIATIONS = re.findall(r"^\|[^|]+\| `([\w-]+)` \| `(--.*)` \|$", PAGE, re.M)
GIB = 2**30


@pytest.fixture
def build(assets):
    def build(name, flags="", gpus=None, gpu_gib=178):
        data = [str(assets / "train"), *[str(assets / "train-text")] * (name == "tst-10b-a1b")]
        args = [
            f"--job.config_file={ROOT}/train_configs/{name}.toml",
            f"--model.hf_assets_path={assets}/tokenizer",
        ]
        args += [
            f"--data.train={','.join(data)}",
            "--validation.seq_len=64",
            f"--data.validation={assets}/held-out",
        ]
        plan = dry_run([*args, *shlex.split(flags)], gpus or int(MODELS[name][0]), gpu_gib * GIB)
        return plan

    return build


def on_gpu(plan):
    return on_device(plan.memory) / GIB


def test_the_page_lists_every_file():
    assert set(MODELS) == {path.stem for path in ROOT.glob("train_configs/*.toml")}
    assert len(VARIATIONS) == 17


@pytest.mark.parametrize("name", MODELS)
def test_models(build, name):
    plan = build(name)
    assert not plan.problems and on_gpu(plan) < 160
    assert [f"{count / 1e9:.2f}" for count in (plan.sizes.total, plan.sizes.active)] == MODELS[name][1:]


@pytest.mark.parametrize("name", [name for name in MODELS if name != "tst-10b-a1b"])
def test_a_dense_models_microbatch_is_the_largest_that_fits(build, name):
    run = build(name).run
    double = f"--training.local_batch_size {2 * run.config.training.local_batch_size}"
    assert run.most_microbatches == 1 or on_gpu(build(name, double)) > 160


@pytest.mark.parametrize(("name", "flags"), VARIATIONS)
def test_variations(build, name, flags):
    plan = build(name, flags)
    assert not plan.problems and on_gpu(plan) < 160


def test_tables_count_as_parameters_but_not_as_flops(build):
    stem, dense = build("stem-1b").sizes, build("stem-1b", '--stem.layers ""').sizes
    replaced = 5 * 2048 * 8192
    assert (stem.active, stem.total) == (dense.total - replaced, dense.total - replaced + 5 * 128_256 * 8192)
    assert stem.flops_per_position == dense.flops_per_position - 6 * replaced
    assert build("stem-1b", '--stem.layers "" --model.tie_embeddings True').sizes.flops_per_position == (
        dense.flops_per_position
    )


def test_stem_1b_fits_one_80_gb_gpu_only_with_host_or_rowwise_tables(build):
    one = {"gpus": 1, "gpu_gib": 74}
    assert "placement" in build("stem-1b", "--training.local_batch_size 2", **one).problems[0]
    plan = build("stem-1b", "--training.local_batch_size 2 --stem.placement host", **one)
    assert not plan.problems and on_gpu(plan) < 74
    plan = build("stem-1b", "--training.local_batch_size 1 --stem.optimizer rowwise", **one)
    assert not plan.problems and on_gpu(plan) < 74
    assert plan.memory["tables"] / GIB == pytest.approx(19.6, abs=0.05)
