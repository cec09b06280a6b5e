"""Survival curves on a grid of times, and the log-rank test. They are made on the driver."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple, Self

import attrs
import numpy as np

from fedra import extras
from fedra.data.views import Scalar
from fedra.errors import DataError
from fedra.paths import FilePath
from fedra.stats import libraries
from fedra.stats.cases import Cases, names_in, require_follow_up
from fedra.stats.programs.counts import GridCounts
from fedra.stats.programs.risk_sets import LogRank
from fedra.stats.results import ChiSquaredTest, TableResult

_EVERYONE = "Overall"


class _LifeTable(NamedTuple):
    """For each group and time: the rows that last beyond the time before, and those that end."""

    at_risk: np.ndarray
    events: np.ndarray
    censored: np.ndarray

    @classmethod
    def of(cls, cases: Cases, columns: list[str], groups: int, times: np.ndarray) -> Self:
        used = columns if groups > 1 else columns[:2]
        sums = cases.sums(GridCounts(groups, len(times)), used, times=times.astype(float))
        require_follow_up(sums, *columns[:2])
        counts = sums["counts"]
        at_risk = counts.sum(axis=2)[:, ::-1].cumsum(axis=1)[:, ::-1]
        return cls(at_risk[:, :-1], counts[:, :-1, 1], counts[:, :-1, 0])


@attrs.frozen(eq=False, repr=False, kw_only=True)
class Curves(TableResult):
    _duration: str
    _by: str | None

    @property
    def surv_prob(self) -> Any:
        return self._by_time("surv_prob")

    @property
    def surv_prob_se(self) -> Any:
        return self._by_time("surv_prob_se")

    @property
    def n_risk(self) -> Any:
        return self._by_time("n_risk")

    @property
    def n_events(self) -> Any:
        return self._by_time("n_events")

    def plot(self, path: FilePath | None = None, *, ax: Any = None) -> Any:
        """Draws each curve with its 95% band, and gives the Matplotlib figure."""
        if ax is None:
            pyplot = extras.require("matplotlib.pyplot", extra="plot", purpose="Plotting")
            _, ax = pyplot.subplots(figsize=(6, 4), layout="constrained")
        lines, labels = [], []
        for level, group in self._groups().items():
            followed = group[group["n_risk"] > 0]
            times = [0, *followed.index]
            values, low, high = ([1, *followed[name]] for name in ("surv_prob", "[0.025", "0.975]"))
            lines += ax.step(times, values, where="post")
            ax.fill_between(
                times, low, high, step="post", alpha=0.2, color=lines[-1].get_color(), lw=0
            )
            labels.append(f"{level} (n = {group['n_risk'].iloc[0]:,})")
        ax.set_xlabel(self._duration, parse_math=False)
        ax.set(ylabel="Probability of no event", ylim=(0, 1.02), xlim=(0, None))
        legend = ax.legend(lines, labels, title=self._by, loc="lower left")
        for text in (legend.get_title(), *legend.get_texts()):
            text.set_parse_math(False)
        if path is not None:
            ax.figure.savefig(Path(path).expanduser())
        return ax.figure

    def _groups(self) -> dict[Scalar, Any]:
        if self._by is None:
            return {_EVERYONE: self._frame}
        return {level: own.droplevel(0) for level, own in self._frame.groupby(level=0, sort=False)}

    def _by_time(self, name: str) -> Any:
        if self._by is None:
            return self._frame[name].copy()
        return libraries.pandas().DataFrame({key: own[name] for key, own in self._groups().items()})


def kaplan_meier(
    data: Any, *, duration: str, event: str, times: Iterable[float], by: str | None = None
) -> Curves:
    """The Kaplan-Meier estimate at some times, from counts of what happened between them.

    It is that of the pooled rows, with each duration rounded up to the next of the times. So a grid
    that has every duration gives the exact curve, and a coarser one reveals less.

    The result has `surv_prob`, Greenwood's `surv_prob_se`, `n_risk` and `n_events`. Each is a
    Series by time, or with `by` a DataFrame that has a column for each group. `plot(path=None,
    ax=None)` draws the curves with 95% bands, and gives the Matplotlib figure.
    """
    grid, pandas = _grid_of(times), libraries.pandas()
    cases, columns, levels = _cases_for(data, duration, event, by)
    at_risk, events, censored = _LifeTable.of(cases, columns, len(levels), grid)
    survival = np.cumprod(1 - events / np.maximum(at_risk, 1), axis=1)
    with np.errstate(divide="ignore", invalid="ignore"):
        terms = np.where(events > 0, events / (at_risk * (at_risk - events.astype(float))), 0)
        deviations = np.sqrt(terms.cumsum(axis=1))
        # The band is symmetric in log(-log S), so that it stays between 0 and 1.
        widths = libraries.special().ndtri(0.975) * deviations / -np.log(survival)
        is_inside = (survival > 0) & (survival < 1)
        low, high = (
            np.where(is_inside, survival ** np.exp(w), survival) for w in (widths, -widths)
        )
        errors = survival * deviations
    table = {"n_risk": at_risk, "n_events": events, "n_censored": censored, "surv_prob": survival}
    table |= {"surv_prob_se": errors, "[0.025": low, "0.975]": high}
    index = pandas.MultiIndex.from_product([list(levels), grid], names=[by, duration])
    frame = pandas.DataFrame({name: values.ravel() for name, values in table.items()}, index)
    return Curves(
        frame=frame.droplevel(0) if by is None else frame,
        heading="Kaplan-Meier estimate, with each duration rounded up to the grid",
        duration=duration,
        by=by,
        nobs=cases.count,
        n_dropped=cases.dropped,
    )


def logrank(
    data: Any, *, duration: str, event: str, by: str, times: Iterable[float] | None = None
) -> ChiSquaredTest:
    """Tests whether some groups have the same survival.

    The result has the chi-squared `statistic` with its `df` and `pvalue`. Its table has each
    group's rows, and its observed and expected events.

    Args:
        times: A grid as for `kaplan_meier`, to compare the rows of all the clients with each other.
            Without one, the test is exact and stratified by client, as `cox` is.
    """
    grid = None if times is None else _grid_of(times)
    cases, columns, levels = _cases_for(data, duration, event, by)
    if len(levels) < 2:
        raise DataError(f"Column {by!r} has only one level in these rows, so there is no test.")
    if grid is None:
        sums = cases.sums(LogRank(len(levels)), columns)
        require_follow_up(sums, duration, event)
        sizes, observed, expected = sums["counts"], sums["observed"], sums["expected"]
        covariance = sums["covariance"]
    else:
        at_risk, events, _ = _LifeTable.of(cases, columns, len(levels), grid)
        totals, ties = at_risk.sum(axis=0), events.sum(axis=0)
        shares = at_risk / np.maximum(totals, 1)
        spreads = ties * (totals - ties) / np.maximum(totals - 1, 1)
        sizes, observed, expected = at_risk[:, 0], events.sum(axis=1), shares @ ties
        covariance = np.diag(shares @ spreads) - (shares * spreads) @ shares.T
    values, vectors = np.linalg.eigh(covariance)
    is_informed = values > 1e-10 * max(observed.sum(), 1)
    if not (freedom := int(is_informed.sum())):
        raise DataError(
            f"No event happened while two groups of {by!r} were at risk"
            + (" at one client. To compare clients, give times=." if grid is None else ".")
        )
    statistic = float(
        ((observed - expected) @ vectors[:, is_informed]) ** 2 @ (1 / values[is_informed])
    )
    pandas = libraries.pandas()
    table = {"nobs": sizes, "observed": observed, "expected": expected}
    return ChiSquaredTest(
        frame=pandas.DataFrame(table, pandas.Index(levels, name=by)),
        heading="Log-rank test, " + ("stratified by client" if grid is None else "on a grid"),
        statistic=statistic,
        df=freedom,
        pvalue=float(libraries.special().chdtrc(freedom, statistic)),
        nobs=cases.count,
        n_dropped=cases.dropped,
    )


def _cases_for(
    data: Any, duration: str, event: str, by: str | None
) -> tuple[Cases, list[str], tuple[Scalar, ...]]:
    columns = names_in([duration, event, *([] if by is None else [by])])
    cases = Cases(data, columns)
    cases.require_some()
    return cases, columns, (_EVERYONE,) if by is None else cases.categories(by).levels


def _grid_of(times: Iterable[float]) -> np.ndarray:
    grid = np.array(list(times) if isinstance(times, Iterable) else [])
    is_numbers = (
        grid.ndim == 1 and len(grid) and grid.dtype.kind in "iuf" and np.isfinite(grid).all()
    )
    if not (is_numbers and grid[0] >= 0 and (grid[1:] > grid[:-1]).all()):
        raise ValueError(f"The times must be rising numbers from 0 up, not {times!r:.80}.")
    return grid
