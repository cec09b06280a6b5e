"""The programs that fit a generalized linear model with its family's canonical link."""

import math
from typing import NamedTuple

import attrs

from fedra.arrays import namespace as xp
from fedra.arrays.array import Array
from fedra.arrays.extensions import scale
from fedra.stats.programs.base import Description, floats
from fedra.stats.programs.expressions import Design, Expression
from fedra.types import TensorType

FAMILIES = ("gaussian", "binomial", "poisson")
# The coefficients of Stirling's series, for 1/x, 1/x**3 and so on.
_STIRLING = (1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188, -691 / 360360)
_STIRLING_FROM = 10


@attrs.frozen
class Model:
    family: str = attrs.field(validator=attrs.validators.in_(FAMILIES))
    design: Design
    outcome: Expression
    offset: Expression
    weights: Expression
    frequencies: Expression


class _Rows(NamedTuple):
    """What each row has at some linear predictor."""

    residuals: Array
    variances: Array
    deviances: Array


@attrs.frozen
class _OfModel(Description):
    """The coefficients are those of the columns `(design - centre) @ transform + shift`."""

    model: Model

    @property
    def rows(self) -> TensorType:
        return floats(None, self.model.design.width)

    @property
    def arguments(self) -> dict[str, TensorType]:
        size = len(self.model.design)
        vectors = dict.fromkeys(["centre", "shift", "coefficients"], floats(size))
        return {"transform": floats(size, size), **vectors}

    def _predictors(
        self, rows: Array, transform: Array, centre: Array, shift: Array, coefficients: Array
    ) -> tuple[Array, Array]:
        """The transformed design, and the linear predictor."""
        z = (self.model.design.of(rows) - centre) @ transform + shift
        return z, z @ coefficients + self.model.offset.of(rows)


@attrs.frozen
class GlmStep(_OfModel):
    """The deviance, and the score and the information for a step of Newton's method.

    Attributes:
        is_first: Whether to start from each row's own outcome, as reweighted least squares does.
    """

    is_first: bool = False

    def sums(self, rows: Array, **arguments: Array) -> dict[str, Array]:
        model, (z, linear) = self.model, self._predictors(rows, **arguments)
        y, weights = model.outcome.of(rows), model.weights.of(rows) * model.frequencies.of(rows)
        start = _start(model.family, y) if self.is_first else linear
        at = _rows_at(model.family, y, start)
        sums = {
            "deviance": xp.sum(scale(at.deviances, weights)),
            "score": scale(at.residuals + at.variances * (start - linear), weights) @ z,
            "information": (z.T * scale(at.variances, weights)) @ z,
        }
        if not self.is_first:
            return sums
        most = 1 if model.family == "binomial" else math.inf
        is_valid = xp.isfinite(y) & ((y >= 0) & (y <= most) | (model.family == "gaussian"))
        return sums | {
            "bad_outcomes": xp.count_nonzero(~is_valid),
            "bad_offsets": xp.count_nonzero(~xp.isfinite(linear)),
            "bad_weights": xp.count_nonzero(model.weights.of(rows) < 0),
        }


@attrs.frozen
class GlmFit(_OfModel):
    """The measures of a fit. A robust one also has the products of the rows' scores."""

    is_robust: bool = False

    def sums(self, rows: Array, **arguments: Array) -> dict[str, Array]:
        model, (z, linear) = self.model, self._predictors(rows, **arguments)
        y, weights = model.outcome.of(rows), model.weights.of(rows)
        # A row with no weight is no observation, and so adds no degree of freedom.
        frequencies = xp.where(weights > 0, model.frequencies.of(rows), 0)
        at = _rows_at(model.family, y, linear)
        pearson = scale(at.residuals / at.variances, at.residuals)
        sums = {
            "frequency": xp.sum(frequencies),
            "deviance": xp.sum(scale(at.deviances, weights * frequencies)),
            "pearson": xp.sum(scale(pearson, weights * frequencies)),
            "saturated": xp.sum(scale(_saturated(model.family, y, weights), frequencies)),
        }
        if self.is_robust:
            squares = scale(xp.square(weights * at.residuals), frequencies)
            sums["score_products"] = (z.T * squares) @ z
        return sums


def _start(family: str, y: Array) -> Array:
    if family == "binomial":
        return xp.log((y + 0.5) / (1.5 - y))
    return xp.log(y + 0.1) if family == "poisson" else y


def _rows_at(family: str, y: Array, linear: Array) -> _Rows:
    if family == "gaussian":
        return _Rows(y - linear, xp.ones_like(y), xp.square(y - linear))
    if family == "poisson":
        means = xp.exp(linear)
        return _Rows(y - means, means, 2 * (_times_log(y) - y * linear - y + means))
    # Each chance is found by itself, since one minus the other would lose a small one.
    log_yes, log_no = -_softplus(-linear), -_softplus(linear)
    yes, no = xp.exp(log_yes), xp.exp(log_no)
    deviances = 2 * (_times_log(y) + _times_log(1 - y) - y * log_yes - (1 - y) * log_no)
    return _Rows(y * no - (1 - y) * yes, yes * no, deviances)


def _saturated(family: str, y: Array, weights: Array) -> Array:
    """Each row's log-likelihood if it were fitted exactly, apart from a gaussian model's scale."""
    if family == "gaussian":
        return xp.log(weights) / 2
    own = _times_log(y) - _log_factorial(y)
    other = -y if family == "poisson" else _times_log(1 - y) - _log_factorial(1 - y)
    return weights * (own + other)


def _softplus(x: Array) -> Array:
    return xp.maximum(x, 0) + xp.log1p(xp.exp(-xp.abs(x)))


def _times_log(x: Array) -> Array:
    return scale(xp.log(x), x)


def _log_factorial(x: Array) -> Array:
    """The logarithm of Γ(x + 1), by Stirling's series at a point far enough up for it."""
    far = x + _STIRLING_FROM
    series = sum(term / far ** (2 * power + 1) for power, term in enumerate(_STIRLING))
    steps = sum(xp.log(x + step) for step in range(1, _STIRLING_FROM))
    return (far - 0.5) * xp.log(far) - far + math.log(2 * math.pi) / 2 + series - steps
