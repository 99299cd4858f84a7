import tomllib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from torchtitan_tst.errors import UsageError
from torchtitan_tst.runs.description import flatten
from torchtitan_tst.studies.sweep.file import read_sweep, to_toml

SCALARS = st.booleans() | st.integers(-(2**63), 2**63 - 1) | st.floats(allow_nan=False) | st.text()
VALUES = SCALARS | st.lists(SCALARS | st.lists(SCALARS) | st.dictionaries(st.text(), SCALARS), max_size=3)
NAMES = st.text(min_size=1).filter(lambda name: "." not in name)


@given(st.dictionaries(st.tuples(NAMES, NAMES).map(".".join), VALUES, max_size=4))
def test_settings_survive_being_written(settings):
    assert flatten(tomllib.loads(to_toml(settings))) == settings


def test_a_grids_value_that_is_a_table_stays_under_its_key():
    assert tomllib.loads(to_toml({"a.b": {"c": 1}, "a.d": 2})) == {"a": {"b": {"c": 1}, "d": 2}}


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
        ("baseline = 1", "baseline must be true or false"),
        ("seeds = [true]", "whole numbers"),
        ("version = 2\nnew_key = 1", "Upgrade"),
        ("settings = 1", r"written \[settings\]"),
        ("[variants.a]\ngrid = 1", "variants.a.grid must hold settings"),
        ("[grid]\njob.description = [2024-01-02]", "2024-01-02 is not a setting's value"),
        ("baseline = false\nbaseline_steps = [4]", "Remove one"),
        ("[grid]\n" + "".join(f"a.k{n} = [1, 2, 3]\n" for n in range(40)), "over 2,000 runs"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(sweep_file, text, message):
    with pytest.raises(UsageError, match=message):
        read_sweep(sweep_file(text))


def test_a_file_without_its_config_is_told_what_to_write(tmp_path):
    (tmp_path / "run.toml").write_text("[training]\nsteps = 4")
    for text, message in ("", 'config = "run.toml"'), ('confg = "run.toml"', "no key 'confg'"):
        (path := tmp_path / "sweep.toml").write_text(text)
        with pytest.raises(UsageError, match=message):
            read_sweep(path)
    path.write_text('config = "run.toml"')
    assert read_sweep(path).base == {"training.steps": 4}
