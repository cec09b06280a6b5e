"""Statistics that describe columns and compare groups. They run on the driver."""

from collections.abc import Iterable, Sequence
from typing import Any

import attrs
import numpy as np

from fedra import ranges
from fedra.errors import DataError
from fedra.stats import libraries
from fedra.stats.bases import checked_products
from fedra.stats.cases import Cases, names_in
from fedra.stats.group_statistics import Spread, chi_squared, quantiles_of
from fedra.stats.programs.counts import Frequencies
from fedra.stats.programs.expressions import Design, Expression, constant
from fedra.stats.programs.moments import Products
from fedra.stats.results import ChiSquaredTest, Result, TableResult, note_on_rows

_FEWEST_EXPECTED = 5


@attrs.frozen(eq=False, repr=False)
class Description(Result):
    _frame: Any

    def __getitem__(self, statistic: str) -> Any:
        return self._frame[statistic]

    def to_pandas(self) -> Any:
        return self._frame.copy()

    def _title(self) -> str:
        return "Descriptive statistics"

    def _notes(self) -> list[str]:
        return []


def describe(
    data: Any, columns: str | Iterable[str], *, percentiles: Sequence[float] = ()
) -> Description:
    """For each column of numbers: `nobs`, `missing`, `mean`, `std` and `std_err`.

    `result["mean"]["age"]` is one of them.

    Args:
        percentiles: Shares from 0 to 1, such as 0.5 for a column "50%". Each reveals the values of
            the rows next to it.
    """
    shares = list(map(float, percentiles))
    if not all(0 <= share <= 1 for share in shares):
        raise ValueError(f"The percentiles must be from 0 to 1, not {percentiles!r:.80}.")
    rows = {}
    for column in names_in(columns):
        cases = Cases(data, [column])
        spread = Spread.of(cases, column)
        std = np.sqrt(spread.variances[0])
        rows[column] = {
            "nobs": cases.count,
            "missing": cases.dropped,
            "mean": spread.means[0],
            "std": std,
            "std_err": std / np.sqrt(max(cases.count, 1)),
        }
        if shares:
            (values,) = quantiles_of(cases, column, None, spread.counts, shares)
            rows[column] |= {f"{100 * s:g}%": x for s, x in zip(shares, values, strict=True)}
    return Description(libraries.pandas().DataFrame.from_dict(rows, orient="index"))


@attrs.frozen(eq=False, repr=False, kw_only=True)
class Crosstab(ChiSquaredTest):
    fittedvalues: Any

    @property
    def table(self) -> Any:
        return self.to_pandas()


def crosstab(data: Any, rows: str, columns: str) -> Crosstab:
    """Counts each pair of two columns' categories, and tests their independence.

    The result has the counts as `table`, the expected ones as `fittedvalues`, and Pearson's
    chi-squared `statistic` with its `df` and `pvalue`. There is no continuity correction.
    """
    names = names_in([rows, columns])
    cases, pandas = Cases(data, names), libraries.pandas()
    cases.require_some()
    axes = [pandas.Index(cases.categories(name).levels, name=name) for name in names]
    counts = cases.sums(Frequencies(tuple(map(len, axes))), names)["counts"]
    statistic, freedom, pvalue, expected = chi_squared(counts)
    remark = f"An expected count is below {_FEWEST_EXPECTED}, so the test is rough."
    return Crosstab(
        frame=pandas.DataFrame(counts, *axes),
        heading=f"{rows} by {columns}",
        remarks=[remark] if expected.min() < _FEWEST_EXPECTED else [],
        fittedvalues=pandas.DataFrame(expected, *axes),
        statistic=statistic,
        df=freedom,
        pvalue=pvalue,
        nobs=cases.count,
        n_dropped=cases.dropped,
    )


@attrs.frozen(eq=False, repr=False)
class TTest(Result):
    _heading: str
    groups: Any
    effect: float
    sd: float
    statistic: float
    df: float
    pvalue: float
    nobs: int
    n_dropped: int

    def conf_int(self, alpha: float = 0.05) -> tuple[float, float]:
        ranges.PROPER_FRACTION.check("alpha", alpha)
        margin = float(libraries.special().stdtrit(self.df, 1 - alpha / 2)) * self.sd
        return self.effect - margin, self.effect + margin

    def to_pandas(self) -> Any:
        row = {"effect": self.effect, "std err": self.sd, "t": self.statistic, "df": self.df}
        row |= dict(
            zip(("P>|t|", "[0.025", "0.975]"), (self.pvalue, *self.conf_int()), strict=True)
        )
        return libraries.pandas().DataFrame([row], [self._heading])

    def _title(self) -> str:
        return "t-test"

    def _notes(self) -> list[str]:
        return [note_on_rows(self.nobs, self.n_dropped)]


def t_test(
    data: Any, column: str, *, by: str | None = None, value: float = 0.0, usevar: str = "pooled"
) -> TTest:
    """Tests whether a mean, or the first of two groups' means less the second, is `value`.

    The result has that `effect`, its standard error `sd`, `conf_int()`, and the `statistic` with
    its `df` and two-sided `pvalue`. `groups` has each group's `nobs`, `mean` and `std`.

    Args:
        by: A column with two categories.
        usevar: "pooled" for Student's test, or "unequal" for Welch's.
    """
    if usevar not in ("pooled", "unequal"):
        raise ValueError(f"usevar must be 'pooled' or 'unequal', not {usevar!r:.80}.")
    cases = Cases(data, names_in([column] if by is None else [column, by]))
    cases.require_some()
    levels = (column,) if by is None else cases.categories(by).levels
    if by is not None and len(levels) != 2:
        raise DataError(f"A t-test compares two groups, but {by!r} has {len(levels)}. Filter it.")
    counts, means, squares = spread = Spread.of(cases, column, by)
    freedom = float(counts.sum() - len(counts))
    if counts.min() < (1 if usevar == "pooled" else 2) or not squares.sum():
        raise DataError(f"Column {column!r} has too few rows, or no spread, for a t-test.")
    parts = (squares.sum() / freedom if usevar == "pooled" else spread.variances) / counts
    if usevar == "unequal":
        freedom = float(parts.sum() ** 2 / (parts**2 / (counts - 1)).sum())
    effect, error = float(means[0] - means[1:].sum()), float(np.sqrt(parts.sum()))
    statistic = (effect - value) / error
    pvalue = float(2 * libraries.special().stdtr(freedom, -abs(statistic)))
    summary = {"nobs": counts, "mean": means, "std": np.sqrt(spread.variances)}
    groups = libraries.pandas().DataFrame(summary, list(levels))
    heading = column if by is None else f"{column}: {levels[0]} minus {levels[1]}"
    return TTest(
        heading, groups, effect, error, statistic, freedom, pvalue, cases.count, cases.dropped
    )


@attrs.frozen(eq=False, repr=False, kw_only=True)
class Correlation(TableResult):
    cov: Any
    pvalues: Any

    @property
    def corrcoef(self) -> Any:
        return self.to_pandas()


def correlation(data: Any, columns: Iterable[str]) -> Correlation:
    """Pearson's correlations, over the rows that have a value in all the columns.

    The result has the DataFrames `corrcoef`, `cov` and `pvalues`.
    """
    names = names_in(columns)
    cases, size = Cases(data, names), len(names)
    if cases.count < 3:
        raise DataError(f"Fewer than three rows have a value in each of {names}.")
    design = Design(size, tuple(Expression("column", value=at) for at in range(size)))
    centre = np.zeros(size)
    for _ in range(2):
        sums = checked_products(cases, Products(design, constant(1)), names, names, centre)
        centre = centre + (gaps := sums["sums"] / cases.count)
    covariance = (sums["products"] - cases.count * np.outer(gaps, gaps)) / (cases.count - 1)
    # What is left of a constant column is only the rounding of its mean.
    has_spread = np.diag(covariance) > (1e-15 * centre) ** 2
    deviations = np.sqrt(np.where(has_spread, np.diag(covariance), np.nan))
    r = np.clip(covariance / np.outer(deviations, deviations), -1, 1)
    pvalues = libraries.special().betainc((cases.count - 2) / 2, 0.5, 1 - r**2)
    pandas = libraries.pandas()
    return Correlation(
        frame=pandas.DataFrame(r, names, names),
        heading="Pearson's correlation",
        remarks=[f"{name} has no spread." for name in np.array(names)[~has_spread]],
        cov=pandas.DataFrame(covariance, names, names),
        pvalues=pandas.DataFrame(pvalues, names, names),
        nobs=cases.count,
        n_dropped=cases.dropped,
    )
