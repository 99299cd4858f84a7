import pytest
from hypothesis import given
from hypothesis import strategies as st

from torchtitan_tst.studies.report.estimates import BaselineCurve, Bounded, Estimate

COSTS = st.lists(st.integers(1, 60), min_size=3, max_size=6, unique=True).map(lambda n: [1e15 * k for k in n])


@given(COSTS, st.floats(0.05, 1.5), st.floats(0.001, 0.999))
def test_a_power_law_is_recovered_between_any_rungs(costs, alpha, share):
    def loss(cost):
        return 2 + 3 * (cost / 1e15) ** -alpha

    ladder, cost = (
        BaselineCurve([(c, loss(c)) for c in costs]),
        min(costs) + share * (max(costs) - min(costs)),
    )
    assert ladder.loss_at(cost) == (pytest.approx(loss(cost), rel=1e-8), 0)
    assert ladder.cost_of(loss(cost)) == (pytest.approx(cost, rel=1e-6), 0)


@given(COSTS, st.lists(st.floats(2, 5), min_size=6, max_size=6), st.floats(1, 6))
def test_no_noise_takes_a_cost_outside_the_range(costs, losses, target):
    losses = losses[: len(costs)]
    cost, side = BaselineCurve(list(zip(costs, losses, strict=True))).cost_of(target)
    assert min(costs) * (1 - 1e-6) <= cost <= max(costs) * (1 + 1e-6)
    assert (side == 1) == (target < min(losses))


def test_two_rungs_give_a_straight_line_in_log_cost():
    ladder = BaselineCurve([(1, 4.0), (100, 3.0)])
    assert ladder.loss_at(10).value == pytest.approx(3.5, abs=1e-5)
    assert (ladder.loss_at(0.5), ladder.loss_at(200)) == ((4.0, 1), (3.0, -1))
    assert (ladder.cost_of(4.5), ladder.cost_of(2.5)) == ((1, -1), (100, 1))


@pytest.mark.parametrize(
    ("samples", "text"),
    [
        ([(1, 0)], "1.0× (n=1)"),
        ([(1, 0), (2, 0), (3, 0)], "2.0× ± 1.0 (n=3)"),
        ([(1, 0), (2, 1)], "> 1.5× (n=2, beyond the range)"),
        ([(1, -1), (2, 1)], "unknown (n=2, beyond the range)"),
    ],
)
def test_a_figure_states_its_seeds_and_its_bounds(samples, text):
    assert Estimate([Bounded(*sample) for sample in samples]).text(".1f", "×") == text
