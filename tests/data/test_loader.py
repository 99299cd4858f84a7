"""Training sequences over shards. Every token here is distinct, so a sequence shows where it was read."""

import json
import random
import resource
import shutil
import threading
import time
from dataclasses import replace

import numpy as np
import pytest
import torch

from tests.data.support import checkpoint, job, open_sequences, run, same
from torchtitan_tst.data.loading.plan import ReadPlan
from torchtitan_tst.errors import UsageError

PLAN = ReadPlan(seq_len=3, sequences_per_step=4, steps=20, switch_step=5, span=3)


def write_range(folder, start, stop, cuts=()):
    folder.mkdir()
    for number, tokens in enumerate(np.split(np.arange(start, stop, dtype=np.uint16), sorted(cuts))):
        np.save(folder / f"shard-{number}.npy", tokens)
    return folder


@pytest.fixture
def shards(tmp_path):
    return write_range(tmp_path / "all", 0, 997, [100, 101, 500])


@pytest.fixture
def two(tmp_path):
    return [write_range(tmp_path / "a", 0, 500), write_range(tmp_path / "b", 500, 997)]


@pytest.mark.parametrize("seed", range(25))
def test_each_token_is_read_once_an_epoch_through_any_resume(tmp_path, stock_tokenizer, seed):
    rng = random.Random(seed)
    size, bag = rng.randint(20, 1000), rng.randint(1, 16)
    folder = write_range(tmp_path / "tokens", 0, size, rng.choices(range(size), k=rng.randint(0, 12)))
    span, lookahead = rng.choice([(bag, 0), (bag, 0), (1, bag - 1)])
    plan = ReadPlan(rng.randint(1, 7), 12, 1, rng.randint(0, 4), span, lookahead)
    steps = plan.switch_step + 2 + 2 * size // (12 * plan.seq_len + 12)
    stop, options = rng.randint(1, min(steps - 1, 6)), {"train": [folder], "seed": seed}

    unbroken, _ = run(job(12, **options), stock_tokenizer, plan, steps)
    first, state = run(
        job(rng.choice([1, 2]), **options), stock_tokenizer, plan, stop, rng.choice([1, 2, 3, 6])
    )
    saved = checkpoint(tmp_path / "saved", state)
    rest, _ = run(
        job(rng.choice([1, 3]), **options),
        stock_tokenizer,
        plan,
        steps,
        rng.choice([1, 2, 4]),
        stop,
        saved=saved,
    )
    assert same(first + rest, unbroken)

    consumed = []
    for step, batch in enumerate(unbroken, 1):
        width, ahead = (
            ((plan.seq_len + 1) * span, lookahead) if step <= plan.switch_step else (plan.seq_len + 1, 0)
        )
        assert (batch.shape, batch.dtype) == ((12, width + ahead), torch.int64)
        assert torch.equal(batch[:, 1:], (batch[:, :-1] + 1) % size)
        consumed += batch[:, :width].flatten().tolist()
    assert len(consumed) >= 2 * size
    for start in range(0, len(consumed) - size + 1, size):
        assert sorted(consumed[start : start + size]) == list(range(size))


def test_a_batch_comes_from_all_over_in_both_phases(shards, stock_tokenizer):
    plan = ReadPlan(seq_len=1, sequences_per_step=16, steps=3, switch_step=1, span=8)
    for batch in run(job(16, train=[shards]), stock_tokenizer, plan, 3)[0]:
        assert len(set((batch[:, 0] // 250).tolist())) == 4
        assert len(set((batch[:, 0] // 16).tolist())) >= 11


def test_the_seed_decides_the_order_and_the_length_does_not(shards, stock_tokenizer):
    def batches(seed, steps):
        return run(job(train=[shards], seed=seed), stock_tokenizer, replace(PLAN, steps=steps), 8)[0]

    assert same(batches(0, 10), batches(0, 1000))
    assert not same(batches(0, 10), batches(1, 10))


@pytest.mark.parametrize("switch_step", [3, 4, 9])
def test_a_branch_with_another_switch_equals_a_separate_run(two, stock_tokenizer, tmp_path, switch_step):
    saved = checkpoint(tmp_path / "trunk", run(job(train=two, weights=[1, 2]), stock_tokenizer, PLAN, 3)[1])
    config = job(train=two, weights=[3, 1], superposition_weights=[1, 2])
    plan = replace(PLAN, switch_step=switch_step)
    branch, _ = run(config, stock_tokenizer, plan, 12, step=3, saved=saved)
    assert same(branch, run(config, stock_tokenizer, plan, 12)[0][3:])


def test_a_mix_is_exact_in_each_phase_and_repeats_nothing(two, stock_tokenizer):
    config = job(train=two, weights=[0.25, 0.75], superposition_weights=[4, 1])
    batches, _ = run(config, stock_tokenizer, PLAN, 20, ranks=2)
    before, after = torch.cat(batches[:5]), torch.cat(batches[5:])
    assert [(sequences[:, 0] < 500).sum().item() for sequences in (before, after)] == [16, 15]
    assert len(torch.cat([before.flatten(), after.flatten()]).unique()) == 480
    assert same(batches, run(config, stock_tokenizer, PLAN, 20)[0])
    assert open_sequences(config, stock_tokenizer, PLAN).describe() == [
        f"{two[0]}: 0.504 epochs of its 500 tokens",
        f"{two[1]}: 0.4588 epochs of its 497 tokens",
    ]


def test_skipped_batches_are_dropped_once_however_often_the_run_restarts(shards, stock_tokenizer, tmp_path):
    plan = replace(PLAN, switch_step=50)
    plain, _ = run(job(train=[shards]), stock_tokenizer, plan, 12)
    config = job(train=[shards], skip_steps=["4-6"])
    step, saved, read = (
        2,
        checkpoint(tmp_path / "2", run(job(train=[shards]), stock_tokenizer, plan, 2)[1]),
        [],
    )
    for until in (3, 4, 5, 9):
        batches, state = run(config, stock_tokenizer, plan, until, step=step, saved=saved)
        step, saved, read = until, checkpoint(tmp_path / str(until), state), read + batches
    assert same(read, plain[2:3] + plain[6:])
    with pytest.raises(UsageError, match=r"names 8-8.*checkpoint\.load_step"):
        open_sequences(
            job(train=[shards], skip_steps=["4-6", "8"]), stock_tokenizer, plan, step=9, saved=saved
        )


def test_a_new_stage_reads_from_the_start_and_resumes(shards, stock_tokenizer, tmp_path):
    config = job(train=[shards])
    stage, _ = run(config, stock_tokenizer, PLAN, 9, step=3)
    assert same(stage, run(config, stock_tokenizer, replace(PLAN, switch_step=2), 6)[0])
    saved = checkpoint(tmp_path / "saved", run(config, stock_tokenizer, PLAN, 4, step=3)[1])
    assert same(run(config, stock_tokenizer, PLAN, 9, step=4, saved=saved)[0], stage[1:])


@pytest.mark.parametrize(
    ("step", "data", "plan", "named"),
    [
        (7, {"seed": 1}, {}, "data.seed"),
        (7, {"weights": [1, 2], "superposition_weights": [1, 1]}, {}, "data.weights has"),
        (3, {"superposition_weights": [1, 2]}, {}, "data.superposition_weights"),
        (7, {}, {"seq_len": 4}, "training.seq_len"),
        (3, {}, {"span": 2}, "superposition.bag_size"),
        (7, {}, {"switch_step": 9}, "past the switch"),
    ],
)
def test_a_changed_setting_is_refused_by_name(two, stock_tokenizer, tmp_path, step, data, plan, named):
    saved = checkpoint(
        tmp_path / "saved", run(job(train=two, weights=[1, 1]), stock_tokenizer, PLAN, step)[1]
    )
    changed = job(train=two, **{"weights": [2, 2], **data})
    with pytest.raises(UsageError, match=f"{named}.*exclude_from_loading"):
        open_sequences(changed, stock_tokenizer, replace(PLAN, **plan), step=step, saved=saved)


def test_moved_data_resumes_but_changed_data_or_tokenizer_does_not(
    shards, stock_tokenizer, other_bpe_folder, tmp_path
):
    expected, _ = run(job(train=[shards]), stock_tokenizer, PLAN, 8)
    saved = checkpoint(tmp_path / "saved", run(job(train=[shards]), stock_tokenizer, PLAN, 6)[1])
    moved = job(train=[shutil.move(shards, tmp_path / "moved")])
    assert same(run(moved, stock_tokenizer, PLAN, 8, step=6, saved=saved)[0], expected[6:])
    with pytest.raises(UsageError, match="The tokenizer"):
        open_sequences(moved, type(stock_tokenizer)(str(other_bpe_folder)), PLAN, step=6, saved=saved)
    np.save(tmp_path / "moved" / "shard-1.npy", np.array([7], np.uint16))
    with pytest.raises(UsageError, match=r"content of data\.train"):
        open_sequences(moved, stock_tokenizer, PLAN, step=6, saved=saved)


def test_a_larger_batch_continues_the_same_rows(shards, stock_tokenizer, tmp_path):
    config = job(train=[shards])
    saved = checkpoint(tmp_path / "saved", run(config, stock_tokenizer, PLAN, 6)[1])
    (larger,), _ = run(config, stock_tokenizer, replace(PLAN, sequences_per_step=8), 7, step=6, saved=saved)
    assert torch.equal(larger, torch.cat(run(config, stock_tokenizer, PLAN, 8)[0][6:]))


def test_a_version_1_state_opens_and_a_later_one_is_refused(shards, stock_tokenizer, tmp_path):
    state = {
        "version": 1,
        "settings": {
            "kind": "data.train",
            "files": ["aca789a76c920014"],
            "weights": [1],
            "seed": 0,
            "seq_len": 3,
        },
        "skips": [],
        "superposition_rows": 20,
        "next_token_rows": 4,
        "span": 3,
    }
    config = job(train=[shards])
    saved = checkpoint(tmp_path / "1", {"order": json.dumps(state)})
    assert same(
        run(config, stock_tokenizer, PLAN, 8, step=6, saved=saved)[0],
        run(config, stock_tokenizer, PLAN, 8)[0][6:],
    )
    saved = checkpoint(tmp_path / "2", {"order": json.dumps(state | {"version": 4})})
    with pytest.raises(UsageError, match="Upgrade"):
        open_sequences(config, stock_tokenizer, PLAN, step=6, saved=saved)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"weights": [1]}, "has 1 values"),
        ({"weights": [1, -1]}, "0 or more"),
        ({"weights": [0, 0]}, "above 0"),
        ({"weights": [1, float("nan")]}, "0 or more"),
        ({"superposition_weights": [1, 1]}, "needs data.weights"),
        ({"train": ["./no/such/folder"]}, "data.train: './no/such/folder' matches no file"),
        ({"train": [""]}, "matches no file"),
    ],
)
def test_bad_settings_are_refused(two, stock_tokenizer, data, message):
    with pytest.raises(UsageError, match=message):
        open_sequences(job(**{"train": two, **data}), stock_tokenizer, PLAN)


def test_overlapping_sources_are_refused(two, stock_tokenizer, tmp_path):
    with pytest.raises(UsageError, match="twice"):
        open_sequences(job(train=[tmp_path, two[0]]), stock_tokenizer, PLAN)
    with pytest.raises(UsageError, match=r"data\.validation holds out"):
        open_sequences(job(train=[tmp_path], validation=[two[0]]), stock_tokenizer, PLAN)


def test_a_tokenizer_larger_than_the_model_is_refused(shards, stock_tokenizer):
    with pytest.raises(UsageError, match=r"1,000 tokens.*only 999"):
        open_sequences(job(train=[shards]), stock_tokenizer, PLAN, vocab=999)


@pytest.mark.parametrize("bad", [5000, -1])
def test_an_id_outside_the_vocabulary_stops_the_run_when_it_is_met(tmp_path, stock_tokenizer, bad):
    tokens = np.zeros(8000, np.int32)
    tokens[2000] = bad
    np.save(tmp_path / "late.npy", tokens)
    sequences = open_sequences(job(train=[tmp_path]), stock_tokenizer, ReadPlan(99, 2, 1))
    with pytest.raises(UsageError, match=rf"^\S+late\.npy has the token id {bad:,} at position 2,000"):
        list(sequences)
    sequences.close()


def test_the_state_leaves_out_what_was_read_ahead_and_close_ends_the_thread(shards, stock_tokenizer):
    others = set(threading.enumerate())
    sequences = open_sequences(job(4, train=[shards]), stock_tokenizer, PLAN)
    next(iter(sequences))
    time.sleep(0.05)
    assert json.loads(sequences.state_dict()["order"])["superposition_rows"] == 4
    sequences.close()
    assert set(threading.enumerate()) <= others
    assert json.loads(sequences.state_dict()["order"])["superposition_rows"] == 4


def test_two_trillion_tokens_resume_at_once_under_1024_open_files(tmp_path, stock_tokenizer):
    for number in range(2000):
        with (tmp_path / f"{number}.bin").open("wb") as file:
            file.truncate(2 * 10**9)
    state = {"version": 1, "superposition_rows": 10**10, "span": 3}
    saved = checkpoint(tmp_path / ".saved", {"order": json.dumps(state)})
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, limits[1]))
    try:
        config, plan = job(4000, train=[tmp_path], dtype="uint16"), replace(PLAN, sequences_per_step=4000)
        (batch,), after = run(config, stock_tokenizer, plan, 6, step=5, saved=saved)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        shutil.rmtree(tmp_path)
    assert batch.shape == (4000, 4)
    assert json.loads(after["order"])["superposition_rows"] == 10**10
