import logging
from pathlib import Path

import pytest
import torch
from hypothesis import settings

pytest.register_assert_rewrite("tests.runs")

from tests import rank_server, runs  # noqa: E402

rank_server.skip_help_text()
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--shared-data", type=Path, help="a folder that holds corpus/ and evals/")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def warnings_are_logged():
    """Commands such as `tst plan` turn them off, and an earlier test may have run one in this process."""
    logging.disable(logging.NOTSET)
    root = logging.getLogger()
    root.setLevel(min(root.level, logging.WARNING))


@pytest.fixture(scope="session")
def shared_data(request):
    return request.config.getoption("--shared-data") or pytest.skip("needs --shared-data")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return torch.device(request.param)


@pytest.fixture(scope="session")
def assets(tmp_path_factory):
    """A 300-token tokenizer, with text and shards for training and validation, from Python's own source."""
    from torchtitan_tst.data.tokenize import tokenize
    from torchtitan_tst.demo.corpus import library_sources, train_tokenizer, write_jsonl

    folder = tmp_path_factory.mktemp("assets")
    text = "".join(library_sources(400_000))
    documents = [text[start : start + 40 + start % 97] for start in range(0, 300_000, 131)]
    train_tokenizer(documents, 300, folder / "tokenizer")
    for name, part in {"train": documents[40:], "held-out": documents[:40]}.items():
        write_jsonl(part, folder / f"{name}-text" / "text.jsonl")
        tokenize([folder / f"{name}-text"], folder / "tokenizer", folder / name)
    return folder


@pytest.fixture(scope="session")
def ranks(tmp_path_factory):
    with runs.shared_torchrun(tmp_path_factory.mktemp("ranks")) as shared:
        yield shared


@pytest.fixture(scope="session")
def tiny_config(assets):
    (assets / "run.toml").write_text(runs.CONFIG.format(assets=assets))
    return assets / "run.toml"


@pytest.fixture(scope="session")
def train(ranks, tiny_config, tmp_path_factory):
    return runs.Trainer(ranks, tiny_config, lambda: tmp_path_factory.mktemp("run"))
