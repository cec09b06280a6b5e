"""How the driver gets the count, mean, variance and quantiles of a column in each group."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from fedra.errors import DataError
from fedra.stats import libraries
from fedra.stats.cases import Cases
from fedra.stats.programs.counts import DIGIT_BITS, SIGN, Digits
from fedra.stats.programs.moments import Moments


class Spread(NamedTuple):
    """For each group: its rows, their mean, and the sum of their squared distances from that."""

    counts: np.ndarray
    means: np.ndarray
    squares: np.ndarray

    @classmethod
    def of(cls, cases: Cases, column: str, by: str | None = None) -> Self:
        """It takes two calls, so that a large mean costs the variance no precision."""
        groups, columns = _grouping(cases, column, by)
        means = np.zeros(groups)
        for _ in range(2):
            sums = cases.sums(Moments(groups), columns, centres=means)
            if not np.isfinite(sums["squares"]).all():
                raise DataError(f"Column {column!r} has infinite or huge values. Filter them out.")
            counts, gaps = sums["counts"], sums["sums"] / np.maximum(sums["counts"], 1)
            means = means + gaps
        squares = np.maximum(sums["squares"] - counts * gaps**2, 0)
        return cls(counts, np.where(counts > 0, means, np.nan), squares)

    @property
    def variances(self) -> np.ndarray:
        return self.squares / np.where(self.counts > 1, self.counts - 1, np.nan)

    def pooled(self) -> "Spread":
        """The groups as one."""
        counts, means, squares = (part[self.counts > 0] for part in self)
        if not len(counts):
            return Spread(*(part[:1] for part in self))
        mean = means[0] + counts @ (means - means[0]) / counts.sum()
        total = squares.sum() + counts @ (means - mean) ** 2
        return Spread(np.array([counts.sum()]), np.array([mean]), np.array([total]))

    def anova(self) -> float:
        """The p-value of a one-way analysis of variance."""
        groups, within = np.count_nonzero(self.counts), self.squares.sum()
        freedom = self.counts.sum() - groups
        if groups < 2 or not within:
            return np.nan
        between = max(self.pooled().squares[0] - within, 0)
        ratio = between / (groups - 1) / (within / freedom)
        return float(libraries.special().fdtrc(groups - 1, freedom, ratio))


def quantiles_of(
    cases: Cases, column: str, by: str | None, counts: np.ndarray, shares: Sequence[float]
) -> np.ndarray:
    """For each group, exact quantiles that are interpolated as in pandas.

    Each of eight calls is a histogram, which settles eight more bits of the values around them.
    """
    groups, columns = _grouping(cases, column, by)
    places = np.maximum(counts - 1, 0)[:, None] * np.array(shares)
    ranks = 1 + np.hstack([np.floor(places), np.ceil(places)]).astype(np.int64)
    prefixes = np.zeros(ranks.shape, np.uint64)
    for shift in range(64 - DIGIT_BITS, -1, -DIGIT_BITS):
        program = Digits(groups, ranks.shape[1])
        found = cases.sums(program, columns, prefixes=prefixes, shift=shift)["counts"]
        is_before = found.cumsum(axis=2) < ranks[..., None]
        prefixes = prefixes << np.uint64(DIGIT_BITS) | is_before.sum(axis=2).astype(np.uint64)
        ranks = ranks - (found * is_before).sum(axis=2)
    keys = prefixes.view(np.int64)
    values = np.where(
        counts[:, None] > 0, np.where(keys < 0, keys ^ SIGN, ~keys).view(float), np.nan
    )
    low, high = np.hsplit(values, 2)
    return low + (high - low) * (places % 1)


def chi_squared(counts: np.ndarray) -> tuple[float, int, float, np.ndarray]:
    """Pearson's statistic, its degrees of freedom and its p-value, and the expected counts."""
    expected = np.outer(counts.sum(axis=1), counts.sum(axis=0)) / max(counts.sum(), 1)
    statistic = float(((counts - expected)[expected > 0] ** 2 / expected[expected > 0]).sum())
    rows, columns = (int(np.count_nonzero(counts.sum(axis=axis))) for axis in (1, 0))
    freedom = max(rows - 1, 0) * max(columns - 1, 0)
    pvalue = float(libraries.special().chdtrc(freedom, statistic)) if freedom else np.nan
    return statistic, freedom, pvalue, expected


def _grouping(cases: Cases, column: str, by: str | None) -> tuple[int, list[str]]:
    """The number of groups, and the columns that a program takes."""
    groups = 1 if by is None else max(len(cases.categories(by)), 1)
    cases.require_numbers([column])
    return groups, [column] if by is None or groups == 1 else [column, by]
