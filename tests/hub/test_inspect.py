import copy
from statistics import NormalDist

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from torchtitan_tst.cli import inspect as command
from torchtitan_tst.errors import UsageError
from torchtitan_tst.hub.geometry import distinct_rows, geometry, neighbours
from torchtitan_tst.hub.load import load
from torchtitan_tst.hub.options import Loading


def test_geometry_tells_aligned_frequent_rows_from_random_ones(stem):
    planted = copy.deepcopy(stem)
    table = planted.model.model.stem_tables["3"].weight.data
    table.copy_(torch.randn(table.shape, generator=torch.Generator().manual_seed(1)))
    table[100:130] = 1
    found = geometry(planted, torch.arange(100, 130))
    assert found.random == pytest.approx(NormalDist().inv_cdf(0.975) / 48**0.5, rel=0.02)
    assert found.bands["most frequent 10%"][3] == pytest.approx(1)
    assert found.bands["rarest 50%"][3] == pytest.approx(found.random, rel=0.05)


def test_neighbours_are_the_largest_cosines(stem, stem_export):
    table = torch.nn.functional.normalize(stem.model.model.stem_tables["1"].weight.data[:300], dim=1)
    cosines, tokens = (table @ table[stem.tokenizer.convert_tokens_to_ids("e")]).topk(4)
    words, values = zip(*neighbours(load(stem_export, Loading(tables="disk")), "e", 3)[1], strict=True)
    assert list(words) == [stem.tokenizer.decode(token) for token in tokens[1:]]
    assert values == pytest.approx(cosines[1:].tolist(), abs=1e-5)
    with pytest.raises(UsageError, match=r"not one token, but \['Q', 'Z'\]"):
        neighbours(stem, "QZ", 3)


@given(st.lists(st.lists(st.integers(0, 5), min_size=11, max_size=11), min_size=1, max_size=4))
def test_distinct_rows_are_the_sizes_of_sets(texts):
    expected = {n: sum(len(set(text[:n])) for text in texts) / len(texts) for n in (1, 2, 4, 8, 11)}
    assert distinct_rows(torch.tensor(texts)) == pytest.approx(expected)


def test_the_command_plots_under_any_name(stem_run, stem_export, assets, tmp_path, capsys):
    (odd := tmp_path / "$\\frac$").symlink_to(stem_run)
    command.main([str(odd), "--out", str(tmp_path / "plot.png")])
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
    from_run = capsys.readouterr().out.splitlines()[1:-1]
    command.main([str(stem_export), "--text", str(assets / "train")])
    assert capsys.readouterr().out.splitlines()[1:] == from_run
    with pytest.raises(UsageError, match="Give --text"):
        command.main([str(stem_export)])
    with pytest.raises(UsageError, match="must be a new"):
        command.main([str(odd), "--out", str(tmp_path / "plot.png")])
