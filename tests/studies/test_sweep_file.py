import tomllib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from torchtitan_tst.errors import UsageError
from torchtitan_tst.runs.description import flatten
from torchtitan_tst.studies.sweep.file import read_sweep, to_toml

SCALARS = st.booleans() | st.integers(-(2**63), 2**63 - 1) | st.floats(allow_nan=False) | st.text()
NAMES = st.text(min_size=1).filter(lambda name: "." not in name)


@given(st.dictionaries(st.tuples(NAMES, NAMES).map(".".join), SCALARS | st.lists(SCALARS), max_size=4))
def test_settings_survive_being_written(settings):
    assert flatten(tomllib.loads(to_toml(settings))) == settings


def test_variants_cross_with_the_grid_unless_they_set_its_key(sweep_file):
    text = """
    [settings]
    superposition.ratio = 0.5
    [grid]
    "optimizer.lr" = [1, 2]
    [variants.a]
    grid.stem.layers = [[1], "all"]
    [variants.b]
    optimizer.lr = 3
    """
    sweep = read_sweep(sweep_file(text))
    assert [(point.variant, *point.changes.values()) for point in sweep.points] == [
        *(("a", lr, layers) for lr in (1, 2) for layers in ([1], "all")),
        ("b", 3),
    ]
    assert sweep.base["superposition.ratio"] == 0.5 and "superposition.steps" not in sweep.base


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("version = 2", "Upgrade"),
        ("seed = [1]", "no key 'seed'"),
        ("seeds = 3", "must be a list"),
        ("seeds = [-1]", "whole numbers"),
        ("[grid]\nseeds = [1]", "above its first section"),
        ("[grid]\ndebug.seed = [1]", "seeds = "),
        ("[grid]\noptimizer.lr = 0.1", "list of one or more"),
        ("[grid]\noptimizer.lr = []", "list of one or more"),
        ("[settings]\njob.dump_folder = 'a'", "sets job.dump_folder itself"),
        ("[variants]\na = 1", "section of its own"),
        ("baseline = false\nbaseline_steps = [4]", "Remove one"),
        ("[grid]\n" + "".join(f"a.k{n} = [1, 2, 3]\n" for n in range(40)), "over 2,000 runs"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(sweep_file, text, message):
    with pytest.raises(UsageError, match=message):
        read_sweep(sweep_file(text))
