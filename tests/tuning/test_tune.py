import tomllib

import pytest

from tests.runs import ROOT
from tests.test_commands import tst
from torchtitan_tst.errors import UsageError
from torchtitan_tst.tuning.config_file import check_destination, write_tuned

SOURCE = "# Mine\r\n[training]\r\nsteps = 5  # enough\r\n\r\n[superposition]\r\nratio = 0.2\r\n"


@pytest.mark.parametrize(
    "source", [SOURCE, "# Mine\ntraining.steps = 5  # enough\nsuperposition = {ratio = 0.2}"]
)
def test_the_tuned_file_is_the_users_with_new_values(tmp_path, source):
    changes = {"training.local_batch_size": 4, "superposition.ratio": None, "superposition.steps": 2}
    changes |= {
        "quantize.linear.mx.recipe_name": 'a "b"\n',
        "speed.reduce_once": True,
        "speed.head_chunk": None,
    }
    for _ in range(2):  # tuning a tuned file
        write_tuned(source, changes, "8 × B200", tmp_path / "tuned.toml")
        source = (tmp_path / "tuned.toml").read_text()
    assert tomllib.loads(source) == {
        "training": {"steps": 5, "local_batch_size": 4},
        "superposition": {"steps": 2},
        "quantize": {"linear": {"mx": {"recipe_name": 'a "b"\n'}}},
        "speed": {"reduce_once": True},
    }
    assert "# Mine" in source and "# enough" in source and source.count("tst tune") == 1


def test_only_an_earlier_result_is_replaced(tmp_path):
    config, other, tuned = (tmp_path / name for name in ("run.toml", "other.toml", "tuned.toml"))
    config.write_text(SOURCE)
    other.write_text(SOURCE)
    write_tuned(SOURCE, {}, "1 × CPU", tuned)
    check_destination(config, tuned)
    check_destination(config, tmp_path / "new.toml")
    for source, out in ((config, other), (config, tmp_path), (tuned, tuned)):
        with pytest.raises(UsageError, match="Name a new one"):
            check_destination(source, out)
    with pytest.raises(UsageError, match="Choose another --out"):
        check_destination(config, config / "tuned.toml")


@pytest.mark.slow
def test_tuning_survives_a_lack_of_memory_and_keeps_the_losses(train, tiny_config, tmp_path):
    real_run = train({"stem.layers": "1/2"})
    files = {path: path.stat().st_mtime_ns for path in real_run.folder.rglob("*")}
    flags = ["--job.custom_config_module=tests.tuning.small_machine", "--stem.layers=1/2"]
    flags += [
        "--training.local_batch_size=1",
        f"--job.dump_folder={real_run.folder}",
        "--compile.backend=none-such",
    ]
    shown = tst("tune", tiny_config, "--out", tmp_path / "tuned.toml", *flags, cwd=ROOT)
    assert ": out of memory" in shown and ": killed" in shown and "Rank-hours" in shown
    assert [path.name for path in tmp_path.iterdir()] == ["tuned.toml"]
    assert files == {path: path.stat().st_mtime_ns for path in real_run.folder.rglob("*")}
    assert tomllib.loads((tmp_path / "tuned.toml").read_text())["training"]["local_batch_size"] == 2
    train(config=tmp_path / "tuned.toml").assert_close_to(real_run)


@pytest.mark.slow
def test_at_the_deadline_the_best_so_far_is_written(tiny_config, tmp_path, monkeypatch, capsys):
    from torchtitan_tst.tuning import trials, tune

    def measure_once(self, settings, measure=trials.Trials.measure):
        outcome, self.deadline = measure(self, settings), 0
        return outcome

    monkeypatch.setattr(trials.Trials, "measure", measure_once)
    tune.tune(
        tiny_config, ["--superposition.ratio=0.5"], tmp_path / "t.toml", minutes=5, nproc=1, precision=None
    )
    shown = capsys.readouterr().out
    assert "More --minutes" in shown and "1.00×" in shown
    expected = tomllib.loads(tiny_config.read_text())
    del expected["superposition"]["steps"]
    expected["superposition"]["ratio"] = 0.5
    assert tomllib.loads((tmp_path / "t.toml").read_text()) == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flag", "message"),
    [("--minutes=0.01", "Raise --minutes"), ("--data.train=nowhere", "as it is: data.train")],
)
def test_what_cannot_be_tuned_is_named(tiny_config, tmp_path, flag, message):
    shown = tst("tune", tiny_config, "--out", tmp_path / "tuned.toml", flag, code=1)
    assert message in shown and "Traceback" not in shown and not any(tmp_path.iterdir())
