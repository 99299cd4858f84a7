"""Mixes and batch sizes that change during a run. Every token is distinct, so a sequence shows where it was read."""

import json
import random
from dataclasses import replace

import pytest
import torch

from tests.data.support import checkpoint, job, open_sequences, run, same
from tests.data.test_loader import PLAN, write_range
from torchtitan_tst.data.loading.skips import Skips, from_one_log
from torchtitan_tst.errors import UsageError


@pytest.fixture
def three(tmp_path):
    return [write_range(tmp_path / name, 330 * n, 330 * (n + 1)) for n, name in enumerate("abc")]


def sources_of(batches):
    return (torch.cat([batch[:, 0] for batch in batches]) // 330).bincount(minlength=3).tolist()


@pytest.mark.parametrize("seed", range(20))
def test_any_course_repeats_no_token_and_survives_restarts_on_other_ranks(
    three, stock_tokenizer, tmp_path, seed
):
    rng = random.Random(seed)

    def weights():
        return rng.sample([rng.randint(1, 3), rng.randint(0, 3), rng.randint(0, 1)], 3)

    steps = rng.sample(range(2, 12), 3)
    changes = [f"{step}: {' '.join(map(str, weights()))}" for step in steps]
    data = {
        "train": three,
        "weights": weights(),
        "weights_from": changes,
        "skip_steps": [str(rng.randint(1, 9))],
    }
    sizes = tuple((step, rng.choice([4, 8])) for step in sorted(rng.sample(range(2, 12), 2)))
    plan = replace(PLAN, steps=12, switch_step=rng.randint(0, 6), span=2, batch_changes=sizes)

    unbroken, end = run(job(4, **data), stock_tokenizer, plan, 12)
    pieces, saved, done = [], None, 0
    for until in (*sorted(rng.sample(range(1, 12), 3)), 12):
        batches, state = run(
            job(1, **data), stock_tokenizer, plan, until, rng.choice([1, 2, 4]), done, saved=saved
        )
        pieces, saved, done = pieces + batches, checkpoint(tmp_path / str(until), state), until
    assert same(pieces, unbroken) and state == end
    assert [len(batch) for batch in unbroken] == [plan.batch_sizes.at(step) for step in range(1, 13)]

    loader = open_sequences(job(4, **data), stock_tokenizer, plan)
    counts, tokens = loader.counts_after(12), torch.cat([batch.flatten() for batch in unbroken])
    assert json.loads(json.dumps(counts.stretches)) == json.loads(end["order"])["stretches"]
    for source in range(3):
        read = tokens[tokens // 330 == source]
        within_an_epoch = (
            4 * (2 * counts.taken(source, superposition=True) + counts.taken(source, superposition=False))
            < 320
        )
        assert not within_an_epoch or len(read.unique()) == len(read)
    step = rng.randint(1, 12)
    assert torch.equal(torch.cat([microbatch.tokens for microbatch in loader.peek(step)]), unbroken[step - 1])


def test_each_mix_holds_from_its_step(three, stock_tokenizer):
    config = job(train=three, weights=[1, 0, 0], weights_from=["decay: 0, 0, 1", "3: 1 1 0", "switch: 1 2 1"])
    batches, _ = run(config, stock_tokenizer, replace(PLAN, decay_step=9), 10)
    stretches = [batches[:2], batches[2:5], batches[5:8], batches[8:]]
    assert list(map(sources_of, stretches)) == [[8, 0, 0], [6, 6, 0], [3, 6, 3], [0, 0, 8]]


def test_superposition_weights_are_a_case_of_it(three, stock_tokenizer):
    short = job(train=three, superposition_weights=[3, 1, 0], weights=[1, 1, 1])
    spelled_out = job(train=three, weights=[3, 1], weights_from=["switch: 1 1 1"])
    assert same(run(short, stock_tokenizer, PLAN, 9)[0], run(spelled_out, stock_tokenizer, PLAN, 9)[0])


@pytest.mark.parametrize("first", [{"train": 1}, {"train": 2, "weights": [2, 1]}])
@pytest.mark.parametrize("step", [3, 7])
def test_a_source_joins_as_if_it_had_been_there(three, stock_tokenizer, tmp_path, first, step):
    before, state = run(job(**first | {"train": three[: first["train"]]}), stock_tokenizer, PLAN, step)
    saved, weights = checkpoint(tmp_path / "saved", state), first.get("weights", [1])
    with pytest.raises(UsageError, match=rf'add "{step + 1}: 1 1 2" to data.weights_from'):
        open_sequences(job(train=three, weights=[1, 1, 2]), stock_tokenizer, PLAN, step=step, saved=saved)
    with pytest.raises(UsageError, match=r"list it last in data\.train"):
        open_sequences(
            job(train=three[::-1], weights=[1, 1, 2]), stock_tokenizer, PLAN, step=step, saved=saved
        )

    joined = job(train=three, weights=weights, weights_from=[f"{step + 1}: 1 1 2"])
    after, _ = run(joined, stock_tokenizer, PLAN, 12, step=step, saved=saved)
    padded = job(train=three, weights=[*weights, 0, 0][:3], weights_from=joined.data.weights_from)
    assert same(before + after, run(padded, stock_tokenizer, PLAN, 12)[0])
    assert sources_of(after[:1]) == [1, 1, 2]


def test_text_goes_on_from_its_place_too(text_folder, three, stock_tokenizer, tmp_path):
    text = {"train": [text_folder], "weights": [1]}
    alone, _ = run(job(**text), stock_tokenizer, PLAN, 9)
    saved = checkpoint(tmp_path / "saved", run(job(**text), stock_tokenizer, PLAN, 6)[1])
    config = job(train=[text_folder, three[0]], weights=[1], weights_from=["7: 0 1", "9: 1 0"])
    batches, _ = run(config, stock_tokenizer, PLAN, 11, step=6, saved=saved)
    assert same(batches[2:], alone[6:])
    assert torch.equal(
        torch.cat([each.tokens for each in open_sequences(config, stock_tokenizer, PLAN).peek(10)]), alone[7]
    )


def test_a_version_2_state_goes_on_with_its_own_dealing(three, stock_tokenizer, tmp_path):
    """The starts are those that the release of that version read at step 8."""
    state = {
        "version": 2,
        "settings": {"weights": [1, 1, 1], "superposition_weights": [2, 1, 0]},
        "superposition_rows": 20,
        "next_token_rows": 8,
        "span": 3,
        "pins": {},
    }
    config = job(train=three, weights=[1, 1, 1], superposition_weights=[2, 1, 0])
    saved = checkpoint(tmp_path / "saved", {"order": json.dumps(state)})
    [batch], _ = run(config, stock_tokenizer, PLAN, 8, step=7, saved=saved)
    assert batch[:, 0].tolist() == [84, 916, 594, 880]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"weights_from": ["5: 1 1 1"]}, "needs data.weights too"),
        ({"weights": [1], "weights_from": ["5: 1 1"]}, "weights_from has 2 values and data.train 3"),
        ({"weights": [1], "weights_from": ["5: 0 0 0"]}, "at least one above 0"),
        ({"weights": [1], "weights_from": ["5: 1 1 1", "5: 1 2 3"]}, "step 5 twice"),
        *(
            ({"weights": [1], "weights_from": [entry]}, "Write it like")
            for entry in ("0: 1 1 1", "end: 1", "5", "5: -1")
        ),
    ],
)
def test_bad_mixes_are_refused(three, stock_tokenizer, data, message):
    with pytest.raises(UsageError, match=message):
        open_sequences(job(train=three, **data), stock_tokenizer, PLAN)


@pytest.mark.parametrize("seed", range(20))
def test_ranges_from_one_log_drop_just_the_batches_that_it_shows(seed):
    rng = random.Random(seed)
    earlier = [f"{(first := rng.randint(1, 30))}-{first + 3}"]
    ranges = [(first := rng.randint(1, 30), first + rng.randint(0, 6)) for _ in range(3)]

    def batches(entries):
        return [step + Skips(entries).between(0, step) for step in range(1, 80)]

    expected = [b for step, b in enumerate(batches(earlier), 1) if not any(a <= step <= z for a, z in ranges)]
    added = from_one_log([f"{first}-{last}" for first, last in ranges])
    assert batches(earlier + [f"{first}-{last}" for first, last in added])[: len(expected)] == expected
