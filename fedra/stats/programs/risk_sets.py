"""The programs that compare each event with the rows that were still at risk at its own client.

Each adds over all of a client's events, so no sum over any one risk set leaves.
"""

import attrs

from fedra.arrays import namespace as xp
from fedra.arrays.array import Array
from fedra.stats.programs.base import (
    Description,
    as_floats,
    codes_in,
    floats,
    invalid_follow_up,
    one_hot,
)
from fedra.stats.programs.expressions import Design, Expression
from fedra.stats.programs.moments import around_own_mean
from fedra.types import TensorType


class _Timeline:
    """A client's rows in the order of their durations. Rows with the same duration are tied."""

    def __init__(self, durations: Array, events: Array) -> None:
        self.order = xp.argsort(durations)
        times = durations[self.order]
        self.has_event = events[self.order] == 1
        self.events = as_floats(self.has_event)
        self._first = xp.searchsorted(times, times, side="left")
        self._after = xp.searchsorted(times, times, side="right")

    def at_risk(self, x: Array) -> Array:
        """For each row, the sum of `x` over the rows that last at least as long."""
        return _from_the_end(x)[self._first]

    def tied(self, x: Array) -> Array:
        """For each row, the sum of `x` over its ties, to the precision of `at_risk`."""
        tails = _from_the_end(x)
        return tails[self._first] - tails[self._after]

    def so_far(self, x: Array) -> tuple[Array, Array]:
        """For each row, the sums of `x` over the rows before its ties, and up to their end."""
        heads = xp.cumulative_sum(x, include_initial=True)
        return heads[self._first], heads[self._after]


def _from_the_end(x: Array) -> Array:
    return xp.flip(xp.cumulative_sum(xp.flip(x, axis=0), axis=0, include_initial=True), axis=0)


@attrs.frozen
class CoxStep(Description):
    """Efron's partial log-likelihood with each client as a stratum, and its two derivatives.

    The coefficients are those of the columns `design @ transform`.
    """

    design: Design
    duration: Expression
    event: Expression

    @property
    def rows(self) -> TensorType:
        return floats(None, self.design.width)

    @property
    def arguments(self) -> dict[str, TensorType]:
        size = len(self.design)
        return {"transform": floats(size, size), "coefficients": floats(size)}

    def sums(self, rows: Array, transform: Array, coefficients: Array) -> dict[str, Array]:
        durations, events = self.duration.of(rows), self.event.of(rows)
        line = _Timeline(durations, events)
        z = (around_own_mean(self.design.of(rows)) @ transform)[line.order]
        linear = z @ coefficients
        linear = linear - xp.max(xp.concat([linear, xp.zeros(1, dtype=xp.float64)]))
        risks = xp.exp(linear)
        # The k-th of d tied events, from 0, has k/d of the tied events' risk taken out.
        before, through = line.so_far(line.events)
        ranks = xp.cumulative_sum(line.events) - 1 - before
        shares = xp.where(line.has_event, ranks / (through - before), 0)
        totals = line.at_risk(risks) - shares * line.tied(line.events * risks)
        inverses = xp.where(line.has_event, 1 / totals, 0)
        weighted = z * risks[:, None]
        tied = line.tied(line.events[:, None] * weighted)
        means = (line.at_risk(weighted) - shares[:, None] * tied) * inverses[:, None]
        # A row's expected events weigh its own products, so no matrix is needed for each event.
        taken_before, taken_through = line.so_far(shares * inverses)
        hazards = line.so_far(inverses)[1] - line.events * (taken_through - taken_before)
        expected = risks * hazards
        return {
            "events": xp.count_nonzero(line.has_event),
            "likelihood": xp.sum(xp.where(line.has_event, linear - xp.log(totals), 0)),
            "score": (line.events - expected) @ z,
            "information": (z.T * expected) @ z - means.T @ means,
            **invalid_follow_up(durations, events),
        }


@attrs.frozen
class LogRank(Description):
    """Each group's rows, its observed and expected events, and the covariance of those."""

    groups: int

    @property
    def rows(self) -> TensorType:
        return floats(None, 3)

    def sums(self, rows: Array) -> dict[str, Array]:
        line = _Timeline(rows[:, 0], rows[:, 1])
        is_member = one_hot(codes_in(rows, 2, self.groups)[line.order], self.groups)
        at_risk = line.at_risk(as_floats(is_member))
        totals = xp.sum(at_risk, axis=1)
        shares = at_risk / totals[:, None]
        spreads = line.events * (totals - line.tied(line.events)) / xp.maximum(totals - 1, 1)
        diagonal = xp.eye(self.groups, dtype=xp.float64) * (spreads @ shares)
        return {
            "counts": xp.count_nonzero(is_member, axis=0),
            "observed": xp.count_nonzero(is_member & line.has_event[:, None], axis=0),
            "expected": line.events @ shares,
            "covariance": diagonal - (shares.T * spreads) @ shares,
            **invalid_follow_up(rows[:, 0], rows[:, 1]),
        }
