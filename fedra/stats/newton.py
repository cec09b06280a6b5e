"""Newton's method for a concave log-likelihood, on the driver. Each evaluation is a call."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fedra.errors import RefusedError

_MOST_CALLS = 100
_MOST_REFUSALS = 5
# A step is measured in the root mean square of what it adds to the linear predictor.
_SETTLED, _SAFE = 1e-9, 1e-4
_FLAT = 1e-10


class Point(NamedTuple):
    likelihood: float
    score: np.ndarray
    information: np.ndarray


class NoMaximumError(Exception):
    """The likelihood has no maximum, because it rises for ever or is flat in some direction."""

    def __init__(self, direction: np.ndarray, *, is_flat: bool) -> None:
        self.direction, self.is_flat = direction, is_flat


def step_at(point: Point) -> np.ndarray:
    values, vectors = np.linalg.eigh(point.information)
    if not values[0] > 1e-14 * values[-1] > 0:
        raise NoMaximumError(vectors[:, 0], is_flat=True)
    return np.linalg.solve(point.information, point.score)


def maximum(evaluate: Callable[[np.ndarray], Point], start: np.ndarray) -> tuple[np.ndarray, Point]:
    """The coefficients at the maximum, and the last point, which is within rounding of them."""
    at, point = start, evaluate(start)
    first, step, refusals = point.information, step_at(point), 0
    for _ in range(_MOST_CALLS):
        length = np.linalg.norm(step)
        if length <= _SETTLED:
            return at + step, point
        try:
            trial = evaluate(at + step)
        except RefusedError:
            # A step that overshoots may put more weight on a few rows than a site allows.
            refusals += 1
            if refusals > _MOST_REFUSALS or length < _SAFE:
                raise
            step = step / 2
            continue
        is_finite = all(np.isfinite(part).all() for part in trial)
        # Close to the maximum, rounding outweighs what the likelihood still gains.
        if not (is_finite and (trial.likelihood >= point.likelihood or length < _SAFE)):
            step = step / 2
            if length < _SAFE:
                break
            continue
        # Under separation the steps stay long, while the curvature along them dies away.
        if step @ trial.information @ step < _FLAT * (step @ first @ step):
            break
        at, point = at + step, trial
        try:
            step = step_at(point)
        except NoMaximumError:
            break
    raise NoMaximumError(step, is_flat=False)
