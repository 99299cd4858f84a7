"""Reports on synthetic runs, whose true speed-up is known."""

import base64
import json
import shutil
import subprocess
import sys
from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest

from tests.studies.laws import FLOPS, law
from torchtitan_tst.cli.report import main
from torchtitan_tst.errors import UsageError
from torchtitan_tst.studies.report import compare, tables
from torchtitan_tst.studies.report.outcome import read_outcome, read_outcomes

TABLES = {"layers": [1], "mode": "up"}


@pytest.fixture
def studied(tmp_path):
    return lambda baseline=None: compare.study(read_outcomes([tmp_path / "runs"]), baseline)


@pytest.fixture
def ladder(synthetic):
    return [synthetic(steps, seed) for steps in (500, 1000, 2000, 4000) for seed in range(3)]


def test_the_three_comparisons_recover_the_law(synthetic, ladder, studied):
    for seed in range(3):
        synthetic(1000, seed, bag=4, worth=1.5, flops=0.8 * FLOPS, tables=TABLES)
    group = studied().groups[-1]
    assert group.label.startswith("TST s=4 r=0.25 + STEM")
    assert group.final("loss").spread == pytest.approx(0.02)
    for estimate, truth in [
        (compare.equal_steps(group), law(1500) - law(1000)),
        (compare.equal_cost(group, "flops"), law(1500) - law(800)),
        (compare.equal_cost(group, "tokens"), law(1500) - law(1750)),
        (compare.speed_up(group, "flops"), 1.5 / 0.8),
        (compare.speed_up(group, "seconds"), 1.5 / 1.1),
    ]:
        assert (estimate.mean, estimate.spread) == pytest.approx((truth, 0), abs=1e-6)  # pairing removes it
        assert estimate.paired and len(estimate.samples) == 3 and not estimate.sides


@pytest.mark.parametrize(
    ("change", "text"),
    [
        ({"worth": 9}, "> 4.00× (n=1, beyond the range)"),
        ({"worth": 0.1}, "< 0.50× (n=1, beyond the range)"),
        ({"lr_phases": {"decay": 0}}, "LR not decayed"),
        ({"lr_phases": {"total": 5000}}, "LR not decayed"),
        ({"seed": 7, "worth": 3}, "(n=1, unpaired)"),
    ],
)
def test_a_speed_up_is_not_claimed_beyond_the_evidence(synthetic, ladder, studied, change, text):
    synthetic(1000, bag=4, **change)
    assert tables.summary(studied())[1].rows[0][4].endswith(text)


@pytest.mark.parametrize(
    ("steps", "worths", "said", "not_said"),
    [
        (
            1000,
            [2, 2, 2],
            ["TST s=4 r=0.25", "does best", "more than two", "2.00× the FLOPs", "too short"],
            [],
        ),
        (4000, [1.3, 0.8, 1.0], ["less than two standard errors"], ["too short"]),
        (1000, [0.5], ["No run beats its baseline", "one seed"], ["takes"]),
        (1000, [], ["does not say whether a method pays"], ["too short"]),
    ],
)
def test_a_report_opens_with_its_verdict(synthetic, ladder, tmp_path, capsys, steps, worths, said, not_said):
    for seed, worth in enumerate(worths):
        synthetic(steps, seed, bag=4, worth=worth)
    main([str(tmp_path / "runs")])
    opening = capsys.readouterr().out.partition("Results")[0]
    assert opening.startswith("Verdict") and all(words in opening for words in said)
    assert not any(words in opening for words in not_said)
    assert all(
        words in opening for words in ("width 32, 4 layers", "held-out", "1 × CPU", "torchtitan 0.2.2")
    )


def test_each_held_out_entry_has_its_columns(synthetic, studied):
    metrics = synthetic(1000) / "metrics.jsonl"
    metrics.write_text(metrics.read_text()[:-2] + ', "val_loss/code": 2.5, "val_bits_per_byte/code": 0.75}\n')
    table = tables.summary(studied())[-1]
    assert table.header[2:] == ["code: loss", "code: bits per byte"]
    assert table.rows[0][2:] == ["2.5000 (n=1)", "0.7500 (n=1)"]


def test_baselines_that_have_not_decayed_give_no_speed_up(synthetic, studied):
    for steps in (1000, 2000):
        synthetic(steps, lr_scheduler={"total_steps": 4000}, lr_phases={"total": 4000})
    synthetic(1000, bag=4, worth=1.5)
    assert tables.summary(studied())[1].rows[0][1:] == ["", *["baseline's LR not decayed"] * 4]


def test_time_is_not_compared_across_hardware(synthetic, ladder, studied):
    synthetic(1000, bag=4, worth=2, device="NVIDIA H100")
    assert tables.summary(studied())[1].rows[0][4:] == ["2.00× (n=1)", "other hardware"]


def test_unfinished_repeated_and_data_starved_runs_are_marked(synthetic, studied):
    shutil.copytree(first := synthetic(1000, train_tokens=1_024_000), first.with_name("copy"))
    synthetic(1000, 1, until=500)
    assert tables.summary(studied())[0].rows[0][:3] == [
        "Baseline [1 unfinished]",
        "1,000",
        f"{law(1000):.4f} (n=1)",
    ]
    assert "copy repeats 0" in studied().notes[0] and "2.00 epochs" in studied().notes[1]


def test_a_baseline_must_match_and_a_badly_tuned_one_is_named(synthetic, studied):
    tuned = synthetic(1000, worth=1.2, optimizer={"lr": 0.02})
    synthetic(1000, bag=4, worth=1.5)
    assert "differs in optimizer.lr" in studied().notes[0] and len(tables.summary(studied())) == 1
    synthetic(1000)
    assert "is worse than [Baseline, lr=0.02]" in studied().notes[0]
    assert compare.equal_steps(studied(tuned).groups[-1]).mean == pytest.approx(law(1500) - law(1200))


def test_names_hold_only_what_sets_a_run_apart(synthetic, studied):
    synthetic(1000)
    for stem in {}, {"init_scale": 0.5}, {"lr_scale": 5}:
        synthetic(1000, tables=TABLES, stem=stem)
    names = [group.label for group in studied().groups]
    assert names == ["Baseline", "STEM", "STEM, init_scale=0.5", "STEM, lr_scale=5"]
    assert "stem.lr_scale = 1.0" in studied().notes[-1]


def test_the_heat_map_puts_each_run_in_its_cell(synthetic, studied):
    synthetic(1000)
    for bag, ratio, worth in (2, 0.1, 1), (2, 0.3, 2), (8, 0.3, 0.5):
        synthetic(1000, bag=bag, ratio=ratio, worth=worth)
    (table,) = tables.heat_maps(studied())
    better, worse = (f"{law(steps) - law(1000):+.4f} (n=1)" for steps in (2000, 500))
    assert table.header == ["Bag size", "Ratio 0.1", "Ratio 0.3"]
    assert table.rows == [["2", "+0.0000 (n=1)", better], ["8", "", worse]]
    assert table.shades[0, 2] < table.shades[0, 1] == 0.5 < table.shades[1, 2]


def test_scores_and_roi_come_from_the_last_step(synthetic, studied):
    runs = synthetic(1000), synthetic(1000, flops=0.8 * FLOPS, tables=TABLES)
    for folder, score in zip(runs, (0.4, 0.5), strict=True):
        (folder / "eval").mkdir()
        for name, value in ("1000", 0.1), ("1000-2", score), ("500", 0.9):
            results = {
                "piqa": {"acc,none": 0.0, "acc_norm,none": value, "acc_norm_stderr,none": 0.01},
                "mmlu": {"acc,none": 0.3},
                "mmlu_law": {"acc,none": 0.9},
            }
            content = {"results": results, "group_subtasks": {"mmlu": ["mmlu_law"]}, "n-shot": {"piqa": 0}}
            (folder / f"eval/step-{name}.json").write_text(json.dumps(content))
    table = tables.summary(studied())[2]
    assert table.header == ["Run", "mmlu (acc)", "piqa (acc_norm)", "Mean", "ROI"]
    assert table.rows[1][1:] == ["30.0 (n=1)", "50.0 (n=1)", "40.0 (n=1)", f"{40 / 35 / 0.8:.2f} (n=1)"]


def test_other_validation_rows_or_tokenizers_are_refused(train, synthetic, assets, tmp_path):
    first = train.once().folder
    moved = shutil.copytree(assets / "held-out", tmp_path / "moved")
    same = train({"data.validation": moved, "validation.steps": 6, "validation.local_batch_size": 1}, nproc=2)
    assert len(read_outcomes([first, same.folder])) == 2
    with pytest.raises(UsageError, match="different tokenizers"):
        read_outcomes([first, synthetic(100, fingerprints={"tokenizer": "other"})])

    train({"training.steps": 8, "validation.steps": 4}, folder=same.folder)
    assert [point["step"] for point in read_outcome(same.folder).curve] == [8]
    with pytest.raises(UsageError, match="different validation data"):
        read_outcomes([first, same.folder])


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("config.json", "{", "Cannot read"),
        ("config.json", '{"version": 2}', "newer"),
        ("config.json", '{"model_type": "llama"}', "not a run's dump folder"),
        ("metrics.jsonl", "{oops}\n", "not as the run wrote it"),
        ("eval/step-100.json", "{", "step-100.json does not hold lm-eval's results: Invalid JSON"),
        ("eval/step-100.json", '{"results": {"piqa": 1}}', "step-100.json .*: results: piqa: "),
    ],
)
def test_a_damaged_folder_is_named(synthetic, name, content, message):
    (folder := synthetic(100)).joinpath("eval").mkdir()
    (folder / name).write_text(content)
    with pytest.raises(UsageError, match=message):
        read_outcomes([folder])


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.texts, self.sources = set(), [], []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.sources += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, text):
        self.texts.append(text)


def test_names_stay_text_and_only_untouched_reports_are_replaced(synthetic, tmp_path, capsys):
    odd = r"<script>[bold]$\oops$|&amp;"
    synthetic(1000, name=odd, training={"dataset": odd})
    synthetic(1000, bag=4)
    synthetic(1000, 1, bag=4, until=100)
    html, markdown, png = (tmp_path / f"report.{kind}" for kind in ("html", "md", "png"))
    args = [str(tmp_path / "runs"), f"--out={html}", f"--markdown={markdown}", f"--png={png}"]
    main(args)
    page = Page(html.read_text())
    assert odd in page.texts and "script" not in page.tags and odd in capsys.readouterr().out
    assert r"\<script>\[bold\]\$\\oops\$\|\&amp;" in markdown.read_text()
    assert len(page.sources) == 3
    for source in page.sources:
        svg = ElementTree.fromstring(base64.b64decode(source.removeprefix("data:image/svg+xml;base64,")))
        assert not svg.findall(".//{*}script")

    main(args[:1] + args[2:])
    markdown.write_text(edited := "My notes\n" + markdown.read_text())
    with pytest.raises(UsageError, match="not an unedited report"):
        main(args[:1] + args[2:3])
    assert markdown.read_text() == edited


def test_a_report_needs_no_torch_and_no_finished_run(synthetic, tmp_path):
    code = "import sys; from torchtitan_tst.cli import main; main(); assert 'torch' not in sys.modules"
    args = ["report", synthetic(1000, bag=4, until=1), "--out", tmp_path / "report.html"]
    subprocess.run([sys.executable, "-W", "error", "-c", code, *args], check=True)
    assert "unfinished, at step 0" in (tmp_path / "report.html").read_text()
