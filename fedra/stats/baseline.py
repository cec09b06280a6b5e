"""The table of baseline characteristics with which a paper begins. It is made on the driver."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import attrs
import numpy as np

from fedra.data.tables.headings import fold
from fedra.data.views import Scalar
from fedra.errors import DataError
from fedra.stats import libraries
from fedra.stats.cases import Cases, names_in
from fedra.stats.group_statistics import Spread, chi_squared, quantiles_of
from fedra.stats.programs.counts import Frequencies
from fedra.stats.results import TableResult

_OVERALL = "Overall"
_QUARTILES = {"25%": 0.25, "50%": 0.5, "75%": 0.75}


class _Line(NamedTuple):
    """A line of the table.

    Attributes:
        level: As text, since pandas would take the level True of one column for another's 1.
        numbers: For each statistic, its value overall and then in each group.
        form: How a cell shows the statistics.
    """

    level: str
    numbers: dict[str, np.ndarray]
    form: str
    caption: str = ""


class _Variable(NamedTuple):
    name: str
    rows: int
    lines: list[_Line]
    pvalue: float


@attrs.frozen(eq=False, repr=False, kw_only=True)
class Table1(TableResult):
    numbers: Any
    missing: Any
    pvalues: Any


def table1(
    data: Any,
    columns: str | Iterable[str],
    *,
    by: str | None = None,
    categorical: Iterable[str] = (),
    nonnormal: Iterable[str] = (),
    pvalues: bool = False,
) -> Table1:
    """A baseline table: mean (SD) for numbers, and n (%) for each level of text or truth values.

    Each line rests on the rows that have its column, and the table says how many do not. The
    result also has the unrounded `numbers`, as in `numbers.loc[("age", "", "mean"), "Overall"]`,
    and for each column `missing` and `pvalues`.

    Args:
        by: A column whose categories each get a column of the table.
        categorical: Columns of numbers to count by level.
        nonnormal: Columns to show as median [Q1, Q3]. That reveals some rows' values.
        pvalues: Whether to print those of a chi-squared test or an analysis of variance. A
            `nonnormal` column has none.
    """
    names, pandas = names_in(columns), libraries.pandas()
    counted, skewed = (_among(given, names) for given in (categorical, nonnormal))
    if by is None:
        everyone = Cases(data, names[:1])
        levels, sizes, dropped = [], np.array([everyone.count + everyone.dropped]), 0
    else:
        names_in([*names, by])
        everyone = Cases(data, [by])
        everyone.require_some()
        levels, dropped = list(everyone.categories(by).levels), everyone.dropped
        sizes = _with_total(everyone.sums(Frequencies((len(levels),)), [by])["counts"])
    variables = [
        _variable(data, name, by, levels, name in counted, name in skewed) for name in names
    ]
    missing = {each.name: int(sizes[0]) - each.rows for each in variables}
    first = _Variable("n", int(sizes[0]), [_Line("", {"count": sizes}, "{count:.0f}")], np.nan)
    headings = [_OVERALL, *levels]
    return Table1(
        frame=_shown([first, *variables], headings, pvalues and by is not None),
        heading="Baseline characteristics" + ("" if by is None else f" by {by}"),
        numbers=_numbers([first, *variables], headings),
        missing=pandas.Series(missing),
        pvalues=pandas.Series({each.name: each.pvalue for each in variables}),
        nobs=int(sizes[0]),
        n_dropped=dropped,
    )


def _variable(
    data: Any, name: str, by: str | None, levels: list[Scalar], is_counted: bool, is_skewed: bool
) -> _Variable:
    cases = Cases(data, [name] if by is None else [name, by])
    if by is not None:
        cases.categories(by, levels=None if cases.is_encoded(by) else levels)
    is_counted = is_counted or cases.is_encoded(name)
    if not is_skewed and (is_counted or cases.holds_categories(name)):
        return _Variable(name, cases.count, *_of_categories(cases, name, by, is_counted))
    return _Variable(name, cases.count, *_of_numbers(cases, name, by, is_skewed))


def _among(given: Iterable[str], names: list[str]) -> list[str]:
    folded = set(map(fold, [given] if isinstance(given, str) else given))
    if strangers := folded - set(map(fold, names)):
        raise DataError(f"{sorted(strangers)} should also be among the table's columns.")
    return [name for name in names if fold(name) in folded]


def _with_total(counts: np.ndarray) -> np.ndarray:
    return np.concatenate([counts.sum(axis=-1, keepdims=True), counts], axis=-1)


def _of_categories(
    cases: Cases, name: str, by: str | None, is_asked: bool
) -> tuple[list[_Line], float]:
    levels = cases.categories(name, is_asked=is_asked).levels
    if not levels:
        return [_Line("", {}, "-")], np.nan
    columns = [name] if by is None else [name, by]
    shape = tuple(len(cases.categories(column)) for column in columns)
    found = cases.sums(Frequencies(shape), columns)["counts"].reshape(len(levels), -1)
    counts = found if by is None else _with_total(found)
    percents = 100 * counts / np.where(counts.any(axis=0), counts.sum(axis=0), np.nan)
    lines = [
        _Line(str(level), {"count": count, "percent": percent}, "{count:.0f} ({percent:.1f}%)")
        for level, count, percent in zip(levels, counts, percents, strict=True)
    ]
    return lines, chi_squared(found)[2]


def _of_numbers(
    cases: Cases, name: str, by: str | None, is_skewed: bool
) -> tuple[list[_Line], float]:
    groups = Spread.of(cases, name, by)
    parts = [(None, groups.pooled()), *([] if by is None else [(by, groups)])]
    numbers = {
        "count": np.concatenate([spread.counts for _, spread in parts]),
        "mean": np.concatenate([spread.means for _, spread in parts]),
        "std": np.sqrt(np.concatenate([spread.variances for _, spread in parts])),
    }
    # Enough decimals for two digits of the standard deviation, and at least one.
    scale = numbers["std"][0]
    form = f".{max(1, 1 - int(np.floor(np.log10(scale)))) if scale > 0 else 1}f"
    if not is_skewed:
        return [
            _Line("", numbers, f"{{mean:{form}}} ({{std:{form}}})", "mean (SD)")
        ], groups.anova()
    shares = list(_QUARTILES.values())
    quartiles = np.vstack(
        [quantiles_of(cases, name, key, own.counts, shares) for key, own in parts]
    )
    numbers |= dict(zip(_QUARTILES, quartiles.T, strict=True))
    cell = f"{{50%:{form}}} [{{25%:{form}}}, {{75%:{form}}}]"
    return [_Line("", numbers, cell, "median [Q1, Q3]")], np.nan


def _shown(variables: list[_Variable], headings: list[Any], has_pvalues: bool) -> Any:
    pandas, labels, rows = libraries.pandas(), [], []
    for variable in variables:
        for line in variable.lines:
            values = (
                {key: x[at] for key, x in line.numbers.items()} for at in range(len(headings))
            )
            cells = [line.form.format(**own).replace("nan", "-") for own in values]
            notes = [str(variables[0].rows - variable.rows), _as_pvalue(variable.pvalue)]
            has_notes = variable is not variables[0] and line is variable.lines[0]
            labels.append((variable.name, line.caption or line.level))
            rows.append([*cells, *(notes if has_notes else ["", ""])])
    index = pandas.MultiIndex.from_tuples(labels, names=["variable", "level"])
    frame = pandas.DataFrame(rows, index, [*headings, "Missing", "p"])
    return frame if has_pvalues else frame.iloc[:, :-1]


def _numbers(variables: list[_Variable], headings: list[Any]) -> Any:
    pandas, labels = libraries.pandas(), []
    rows: list[np.ndarray] = []
    for variable in variables:
        for line in variable.lines:
            labels += [(variable.name, line.level, statistic) for statistic in line.numbers]
            rows += line.numbers.values()
    index = pandas.MultiIndex.from_tuples(labels, names=["variable", "level", "statistic"])
    return pandas.DataFrame(rows, index, headings, float)


def _as_pvalue(pvalue: float) -> str:
    if np.isnan(pvalue):
        return ""
    return "<0.001" if pvalue < 0.001 else f"{pvalue:.3f}"
