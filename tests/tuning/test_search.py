"""The search, on made-up machines whose best settings are known."""

from hypothesis import given
from hypothesis import strategies as st

from torchtitan_tst.tuning.search import (
    CHUNK,
    COMPILE,
    CONVERTERS,
    KEYS,
    MICROBATCH,
    MODE,
    OPTION,
    PLACEMENT,
    REDUCE_ONCE,
    RESHARD,
    Search,
    Space,
)

START = {MICROBATCH: 2, COMPILE: False, MODE: "selective", OPTION: "2", RESHARD: "default"}
START |= {REDUCE_ONCE: False, CHUNK: None, PLACEMENT: "device", CONVERTERS: []}


class Machine:
    """Memory grows with the microbatch, and each microbatch has a fixed cost."""

    def __init__(self, memory, tables=0):
        self.memory, self.tables, self.trials = memory, tables, []

    def may_fit(self, settings):
        return True  # the estimate knows nothing, so the search has to survive the failures

    def seconds(self, settings):
        self.trials.append(settings)
        kept, redone = {"none": (1, 0), "selective": (0.5, 0.15), "full": (0.1, 0.3)}[settings[MODE]]
        on_host = settings[PLACEMENT] == "host"
        if settings[MICROBATCH] * kept + (0 if on_host else self.tables) > self.memory:
            return None
        overhead = 24 / settings[MICROBATCH] * (0.05 if settings[REDUCE_ONCE] else 0.1)
        compute = (1 + redone + 0.2 * on_host) * (0.7 if settings[COMPILE] else 1)
        return compute * (0.8 if settings[CONVERTERS] else 1) + overhead


def search(machine, start=START, converter=None):
    space = Space(start, 24, 4096, 4096, has_fsdp=True, has_tables=bool(machine.tables), converter=converter)
    found = Search(space, machine, machine.seconds(start))
    found.run()
    return found.best


def test_it_takes_the_largest_microbatch_that_fits():
    best = search(Machine(memory=13))
    assert (best[MICROBATCH], best[MODE], best[COMPILE], best[REDUCE_ONCE]) == (12, "none", True, True)
    assert best[CHUNK] is None and best[CONVERTERS] == []


def test_it_recomputes_where_that_pays_for_a_larger_microbatch():
    best = search(Machine(memory=1.3))
    assert (best[MICROBATCH], best[MODE]) == (12, "full")


def test_a_config_that_does_not_fit_is_brought_to_one_that_does():
    assert search(Machine(memory=13, tables=20))[PLACEMENT] == "host"
    assert search(Machine(memory=0.01)) is None


def test_low_precision_is_tried_when_asked():
    assert search(Machine(memory=13), converter="float8")[CONVERTERS] == ["float8"]


@given(st.floats(0.1, 30), st.sampled_from([0, 3, 40]), st.sampled_from([1, 4, 24]))
def test_trials_keep_the_global_batch_never_repeat_and_never_lose(memory, tables, microbatch):
    machine, start = Machine(memory, tables), START | {MICROBATCH: microbatch}
    best = search(machine, start)
    trials = list(machine.trials)
    assert all(set(trial) == set(KEYS) and 24 % trial[MICROBATCH] == 0 for trial in trials)
    assert len({repr(trial) for trial in trials}) == len(trials)
    assert not any(trial[CONVERTERS] for trial in trials)
    assert machine.seconds(best) <= (machine.seconds(start) or float("inf"))
