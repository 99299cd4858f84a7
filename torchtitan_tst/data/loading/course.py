"""How far a run has read each source after any step, worked out without reading anything."""

from dataclasses import dataclass, replace
from itertools import pairwise

from torchtitan_tst.data.config import Data
from torchtitan_tst.data.loading.plan import ReadPlan
from torchtitan_tst.data.loading.skips import Skips
from torchtitan_tst.data.loading.state import NEW_STAGE, LoaderState, Stretch
from torchtitan_tst.data.loading.weights import lowest_terms, weights_by_step
from torchtitan_tst.errors import UsageError


@dataclass
class Course:
    """Each step's phase, mix and batch size, and the batches that are dropped before it."""

    data: Data
    plan: ReadPlan

    def __post_init__(self) -> None:
        self.weights, self.skips = weights_by_step(self.data, self.plan), Skips(self.data.skip_steps)

    def before(self, state: LoaderState, step: int) -> LoaderState:
        """The state with the stretch that this step reads in as its last."""
        superposition, weights = self.plan.in_superposition(step), self.weights.at(step)
        last = state.stretches[-1] if state.stretches else None
        if last and (last.superposition, lowest_terms(last.weights)) == (superposition, weights):
            return state
        return replace(state, stretches=(*state.stretches, Stretch(step, superposition, weights)))

    def after(self, state: LoaderState, done: int, last: int) -> LoaderState:
        """The counts after step `last`, from those after step `done`. A place in text is not moved."""
        changes = [step - 1 for step, _ in (*self.weights.changes, *self.plan.batch_sizes.changes)]
        ends = {step for step in (done, self.plan.switch_step, *changes, last) if done <= step <= last}
        for start, end in pairwise(sorted(ends)):
            batches = end - start + self.skips.between(start, end)
            state = self.before(state, start + 1).counting(batches * self.plan.batch_sizes.at(end))
        return state

    def continuing(self, saved: LoaderState, step: int) -> LoaderState:
        """The state of the checkpoint of `step`. Refuses a config under which its steps would have read otherwise."""
        self.skips.check_resume(step, saved.skips)
        saved = replace(saved, stretches=saved.stretches or self._one_stretch_a_phase(saved))
        ends = [stretch.first_step - 1 for stretch in saved.stretches[1:]] + [step]
        for stretch, end in zip(saved.stretches, ends, strict=False):
            for steps, weights in self.weights.spans(stretch.first_step - 1, end):
                if weights != lowest_terms(stretch.weights):
                    raise UsageError(
                        f"{self._setting(stretch)} has changed since the checkpoint: step {steps[0]} read the mix "
                        f"{list(stretch.weights)}, and would now read {list(weights)}. {NEW_STAGE} To change only the "
                        f'mix, restore it and add "{step + 1}: {" ".join(map(str, weights))}" to data.weights_from.'
                    )
        return saved

    def _setting(self, stretch: Stretch) -> str:
        is_own = stretch.superposition and self.data.superposition_weights
        name = "data.superposition_weights" if is_own else "data.weights"
        return f"{name} or data.weights_from" if self.data.weights_from else name

    def _one_stretch_a_phase(self, saved: LoaderState) -> tuple[Stretch, ...]:
        """Versions 1 and 2 of the state stored only each phase's count, with its weights among the settings."""
        phases = [
            (1, True, "superposition_weights", saved.superposition_rows),
            (self.plan.switch_step + 1, False, "weights", saved.next_token_rows),
        ]
        return tuple(
            Stretch(step, superposition, tuple(saved.settings.get(key, self.weights.at(step))), sequences)
            for step, superposition, key, sequences in phases
            if sequences
        )
