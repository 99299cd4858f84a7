"""The shuffle, the mix and the skips, as pure functions."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from torchtitan_tst.data.loading.mix import Mix
from torchtitan_tst.data.loading.order import SequenceOrder, permute
from torchtitan_tst.data.loading.skips import Skips
from torchtitan_tst.errors import UsageError


@given(st.integers(1, 300), st.integers())
def test_permute_is_a_permutation(size, seed):
    assert sorted(permute(index, size, (seed,)) for index in range(size)) == list(range(size))


@pytest.mark.parametrize("size", [5, 20])
def test_every_item_is_as_likely_in_every_place(size):
    counts = Counter((i, permute(i, size, (seed,))) for seed in range(200 * size) for i in range(size))
    assert len(counts) == size**2
    assert all(130 < count < 270 for count in counts.values())  # Five standard deviations.


def test_neighbours_land_far_apart_in_a_huge_range():
    places = np.array([permute(index, 10**12, (0,)) for index in range(4000)]) / 10**12
    assert np.histogram(places, 10, (0, 1))[0].min() > 320
    assert abs(np.corrcoef(places[:-1], places[1:])[0, 1]) < 0.06


def test_the_order_that_checkpoints_rely_on_has_not_changed():
    order = SequenceOrder(tokens=10**6, width=129, span=6, key=(0, 0))
    assert [order.superposition_start(sequence) for sequence in (0, 1, 2000)] == [548766, 896292, 956672]
    assert [order.next_token_start(sequence, 100) for sequence in (0, 1, 20000)] == [806895, 757101, 96250]


@given(st.integers(1, 600), st.integers(2, 9), st.integers(1, 16), st.integers(0, 40), st.integers(0, 9))
def test_no_token_is_read_again_before_all_have_been(tokens, width, span, before, seed):
    order = SequenceOrder(tokens, width, span, (seed,))
    sequences = [(order.superposition_start(sequence), width * span) for sequence in range(before)]
    sequences += [
        (order.next_token_start(sequence, before), width) for sequence in range(2 * tokens // width + 2)
    ]
    read = np.concatenate([(start + np.arange(length)) % tokens for start, length in sequences])
    epochs = read[: len(read) // tokens * tokens].reshape(-1, tokens)
    assert (np.sort(epochs) == np.arange(tokens)).all()


def test_each_epoch_has_its_own_order():
    order = SequenceOrder(tokens=1000, width=10, span=1, key=(0,))
    first, second = (
        [order.next_token_start(sequence, 0) for sequence in range(at, at + 100)] for at in (0, 100)
    )
    assert sorted(first) == sorted(second)
    assert np.mean(np.array(first) == second) < 0.1


@given(st.lists(st.sampled_from([0, 0.001, 0.1, 0.25, 1 / 3, 1, 7]), min_size=1, max_size=8).filter(any))
def test_a_mix_numbers_each_sources_rows_and_keeps_to_its_share(weights):
    mix, counts = Mix(weights), [0] * len(weights)
    for sequence in range(60):
        source, index = mix.locate(sequence)
        assert weights[source] > 0
        assert index == counts[source]
        counts[source] += 1
        assert counts == [mix.count(number, sequence + 1) for number in range(len(weights))]
    for sequences in (1, 59, 10**12 + 7):
        for number, weight in enumerate(weights):
            assert abs(mix.count(number, sequences) - sequences * weight / sum(weights)) <= 1.501


@given(st.lists(st.tuples(st.integers(1, 30), st.integers(0, 5)), max_size=4))
def test_skips_delete_from_the_batches_that_earlier_skips_left(ranges):
    batches = list(range(1, 100))
    for first, more in ranges:
        del batches[first - 1 : first + more]
    skips = Skips([f"{first}-{first + more}" for first, more in ranges])
    assert [step + skips.between(0, step) for step in range(1, 50)] == batches[:49]


@pytest.mark.parametrize("entry", ["0", "9-3", "a", "", "-4", "1.5"])
def test_a_bad_skip_is_refused(entry):
    with pytest.raises(UsageError, match=r"data\.skip_steps"):
        Skips([entry])
