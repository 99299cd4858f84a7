"""What AdamW does to a row during steps in which it has no gradient, in closed form.

Such a row still decays, and still moves on its fading moments. After its last update at step `c`, with
`σ = √v`, the `j`-th idle step moves it by `−m·qⱼ / (σ + eⱼ)`, where `qⱼ` and `eⱼ` depend on the step and not on
the element. The terms fade by β₁/√β₂ each, so a few hundred count. Dropping `eps` would make their sum a single
factor, but is 8% off for small gradients. Instead a Gauss quadrature over `log eⱼ`, with weights `qⱼ`, replaces
them by up to seven or so terms of the same form, whose sum is the same to fp32 rounding for every `σ`.
"""

import math

import numpy as np

from torchtitan_tst.errors import UsageError

NEGLIGIBLE = 1e-9  # of the first idle step
TOLERANCE = 1e-6
MAX_RATIO = 0.998
MAX_NODES = 24

# The columns of `IdleSteps.coefficients`, which the nodes' weights and then their offsets follow.
DECAY, FIRST_MOMENT, SECOND_MOMENT, NODES = range(4)


class IdleSteps:
    """The learning rates and decay of all steps so far, and from them, the effect of sitting some out."""

    def __init__(self, betas: tuple[float, float], eps: float) -> None:
        self.betas, self.eps = betas, eps
        if not (eps > 0 and betas[1] > 0 and 0 <= betas[0] <= MAX_RATIO * math.sqrt(betas[1])):
            raise UsageError(
                f"STEM's tables need optimizer.eps above 0, and optimizer.beta1 at most {MAX_RATIO} times the "
                "square root of optimizer.beta2. Otherwise idle rows never come to rest."
            )
        ratio = max(betas[0] / math.sqrt(betas[1]), NEGLIGIBLE)
        self.horizon = math.ceil(math.log(NEGLIGIBLE) / math.log(ratio))
        self.nodes = self._nodes_needed()
        self.restore(np.zeros((1, 2)))

    @property
    def history(self) -> np.ndarray:
        """Row `t`: the learning rate of step `t`, and the log of all decay up to it. Row 0 is zeros."""
        return self._history[: self.step + 1]

    def restore(self, history: np.ndarray) -> None:
        """Replace all recorded steps with a saved `history`."""
        self.step, self._history = len(history) - 1, history.copy()
        self._settled = np.full((len(history), 2 * self.nodes), np.nan)  # rules that no later step changes

    def advance(self, lr: float, weight_decay: float) -> None:
        """Record one more optimizer step, with its learning rate and weight decay."""
        if self.step + 1 == len(self._history):
            self._history, self._settled = (
                np.concatenate([array, np.full_like(array, np.nan)])
                for array in (self._history, self._settled)
            )
        self._history[self.step + 1] = lr, self._history[self.step, 1] + math.log1p(-lr * weight_decay)
        self.step += 1

    def coefficients(self, clocks: np.ndarray) -> np.ndarray:
        """For rows last updated at these steps: `w ← decay·(w − m·Σ weight / (σ + offset))`, and `m`, `v` scale."""
        distinct, inverse = np.unique(clocks, return_inverse=True)
        rules = self._settled[distinct]
        if (unknown := np.isnan(rules[:, 0])).any():
            rules[unknown] = _gauss_rule(*self._terms(distinct[unknown], self.history), self.nodes)
            at_rest = distinct + self.horizon <= self.step
            self._settled[distinct[at_rest]] = rules[at_rest]
        idle = self.step - distinct
        decay = np.exp(self.history[-1, 1] - self.history[distinct, 1])
        columns = [decay, self.betas[0] ** idle, self.betas[1] ** idle, rules]
        return np.column_stack(columns).astype(np.float32)[inverse]

    def _terms(self, clocks: np.ndarray, history: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """`q` and `log e`, each `(clocks, horizon)`."""
        (beta1, beta2), j = self.betas, np.arange(1, self.horizon + 1)
        steps = clocks[:, None] + j
        taken = np.minimum(steps, len(history) - 1)
        lr = np.where(steps == taken, history[taken, 0], 0)
        undecayed = np.exp(history[clocks, 1, None] - history[taken, 1])
        log_beta1 = math.log(max(beta1, NEGLIGIBLE**2))
        log_growth = (np.log(-np.expm1(steps * math.log(beta2))) - j * math.log(beta2)) / 2
        q = lr * undecayed * np.exp(j * log_beta1 + log_growth) / -np.expm1(steps * log_beta1)
        return q, math.log(self.eps) + log_growth

    def _nodes_needed(self) -> int:
        """Try the rule on a row hit at the start of a warm-up, which is the hardest, and on one hit later."""
        clocks = np.array([1, 10 * self.horizon])
        warm_up = np.arange(11 * self.horizon + 1.0)
        q, log_e = self._terms(clocks, np.column_stack([warm_up, np.zeros_like(warm_up)]))
        sigma = self.eps * np.logspace(-3, 6, 19)[:, None, None]
        exact = (q / (sigma + np.exp(log_e))).sum(-1)
        for nodes in range(1, MAX_NODES):
            weights, offsets = np.hsplit(_gauss_rule(q, log_e, nodes), 2)
            if np.allclose((weights / (sigma + offsets)).sum(-1), exact, rtol=TOLERANCE, atol=0):
                return nodes
        return MAX_NODES


def _gauss_rule(q: np.ndarray, log_e: np.ndarray, nodes: int) -> np.ndarray:
    """Golub–Welsch for each row's measure, through Lanczos. Returns the weights, then the offsets."""
    mass, origin = q.sum(1, keepdims=True), log_e[:, :1]
    x = log_e - origin
    jacobi = np.zeros((len(q), nodes, nodes))
    previous, current, norm = np.zeros_like(q), np.sqrt(q / np.where(mass > 0, mass, 1)), np.zeros_like(mass)
    error = np.full_like(mass, 5.0)
    for k in range(nodes):
        mean = (x * current * current).sum(1, keepdims=True)
        jacobi[:, k, k] = mean[:, 0]
        if k + 1 < nodes:
            residual = (x - mean) * current - norm * previous
            norm = np.sqrt((residual * residual).sum(1, keepdims=True))
            # A rule's relative error is about this product. Rows that have not idled long need few nodes.
            error *= norm * norm / 10
            norm[error < TOLERANCE / 10] = 0
            previous, current = current, residual / np.where(norm > 0, norm, np.inf)
            jacobi[:, k + 1, k] = norm[:, 0]
    points, vectors = np.linalg.eigh(jacobi)
    weights, offsets = mass * vectors[:, 0] ** 2, np.exp(np.minimum(origin + points, 80))
    heaviest_first = np.argsort(-weights, axis=1, kind="stable")
    return np.hstack([np.take_along_axis(column, heaviest_first, 1) for column in (weights, offsets)])
