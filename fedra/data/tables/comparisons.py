"""Compares a column with the values of a filter or an encoding, where the table is.

The values say how to compare: as numbers, as dates or as text. So a test means the same at every
site, however that site's cells look.
"""

import operator
import re
from typing import Any

import numpy as np

from fedra.data import views
from fedra.data.tables import date_cells
from fedra.data.tables.cells import ADVICE_IF_NUMBERS, NUMBER_KINDS, Cells
from fedra.data.tables.chunks import CellPattern, chunk_of
from fedra.data.tables.column_types import as_cells, each_distinct, is_text, read_as
from fedra.data.tables.headings import fold
from fedra.data.tables.notation import Notation
from fedra.data.views import Scalar
from fedra.errors import DataError, TypeCheckError

_ORDERINGS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_LIKE_A_DATE = CellPattern(r"\d\d?[-/.]\w{1,3}[-/.]\d\d(?:\d\d)?(?: .*)?")
_YEAR_OR_MONTH = re.compile(r"\d{4}(?:-\d\d)?")
_DIGIT = re.compile(r"\d")
_INTEGER = re.compile(r"0|-?[1-9]\d*")

Comparable = tuple[np.ndarray, list[Any]]


def passes(test: views.Filter, column: Any, declared: str | None, notation: Notation) -> np.ndarray:
    """A mask of the rows that pass a test. No value may be missing."""
    is_negated = test.comparison in ("!=", "not in")
    if not len(column) or not test.values:
        return np.full(len(column), is_negated)
    name, is_ordering = test.column, test.comparison in _ORDERINGS
    is_free = declared is None and getattr(column, "declared", None) is None
    is_of_text = _is_one_text(column, test.values)
    words = tuple(value for value in test.values if not _DIGIT.search(str(value)))
    if is_of_text and 0 < len(words) < len(test.values):
        parts = words, tuple(value for value in test.values if value not in words)
        masks = [passes(views.Filter(name, "in", own), column, declared, notation) for own in parts]
        return (masks[0] | masks[1]) != is_negated
    if is_of_text and words and not is_ordering:
        # A word such as "unknown" can be filtered out of a column of numbers or dates.
        entries, values = _comparable(name, column, test.values, "str", notation)
    elif is_of_text and is_free:
        entries, values = _as_its_values_suggest(name, column, test.values, notation, is_ordering)
    else:
        entries, values = _comparable(name, column, test.values, declared, notation)
    if is_ordering:
        return np.asarray(_ORDERINGS[test.comparison](entries, values[0]), bool)
    if entries.dtype.hasobject:
        return each_distinct(set(values).__contains__, entries).astype(bool) != is_negated
    return np.isin(entries, values, invert=is_negated)


def encoded(
    encoding: views.Encoding, column: Any, declared: str | None, notation: Notation
) -> np.ndarray:
    """The position of each row's category among the levels, or a one-hot row."""
    name, codes = encoding.column, np.zeros(0, np.int64)
    if len(column) or column.ndim != 1:
        entries, levels = _comparable(name, column, encoding.levels, declared, notation)
        if len(set(levels)) < len(levels) and entries.dtype.hasobject:  # They differ only in case.
            entries = read_as(name, column, "str", notation)
            levels = [str(level).encode() for level in encoding.levels]
        positions = {level: position for position, level in enumerate(levels)}
        codes = np.array([positions.get(entry, -1) for entry in entries.tolist()], np.int64)
    if (codes < 0).any():
        raise DataError(
            f"Column {name!r} has a category that is not among the levels "
            f"{list(encoding.levels)!r:.200}. Add it, or filter its rows out.",
            detail=f"The first is {entries[codes < 0][:1].tolist()[0]!r}.",
        )
    if encoding.one_hot:
        return (codes[:, None] == np.arange(len(encoding.levels))).astype(np.int8)
    return codes


def compares_dates(test: views.Filter) -> bool:
    """Whether its values make a test one of dates or times, unless its column is declared."""
    return any(isinstance(v, str) and date_cells.kind_of_value(v.strip()) for v in test.values)


def require_alike(name: str, column: np.ndarray, values: tuple[Scalar, ...]) -> None:
    holds_text = column.dtype.hasobject
    if column.size and any(isinstance(value, str) != holds_text for value in values):
        raise _unlike(name, values, holds_text)


def _unlike(name: str, values: tuple[Scalar, ...], holds_text: bool, detail: str = "") -> DataError:
    holds, fix = ("text", ADVICE_IF_NUMBERS) if holds_text else ("numbers", "Pass numbers.")
    message = f"Column {name!r} holds {holds}, unlike {list(values)!r:.80}. {fix}"
    return DataError(message, detail=detail)


def _is_one_text(column: Any, values: tuple[Scalar, ...]) -> bool:
    return column.ndim == 1 and is_text(column) and all(isinstance(v, str) for v in values)


def _comparable(
    name: str, column: Any, values: tuple[Scalar, ...], declared: str | None, notation: Notation
) -> Comparable:
    """A column and some values, in forms that compare as a user expects."""
    if column.ndim != 1:
        raise DataError(f"Column {name!r} has several values in a row, so it cannot be compared.")
    if declared is None and isinstance(column, Cells) and column.declared in date_cells.KINDS:
        declared = column.declared
    if declared in date_cells.KINDS:
        return _as_moments(name, as_cells(column, notation), values, declared)
    texts = [value for value in values if isinstance(value, str)]
    if declared:
        column = read_as(name, column, declared, notation)
    elif texts and (is_text(column) or _are_digits_of_integers(column, texts)):
        column = read_as(name, column, "str", notation)
    elif is_text(column):
        column = _as_numbers(name, column, values, notation)
    require_alike(name, column, values)
    if column.dtype.hasobject:
        return each_distinct(fold, column), list(map(fold, texts))
    # Round the values as the column was rounded, so that 0.1 equals its stored float32.
    return column, [column.dtype.type(v) if column.dtype.kind == "f" else v for v in values]


def _are_digits_of_integers(column: np.ndarray, texts: list[str]) -> bool:
    return column.dtype.kind in "iu" and any(map(_INTEGER.fullmatch, texts))


def _as_numbers(
    name: str, column: Any, values: tuple[Scalar, ...], notation: Notation
) -> np.ndarray:
    are_large = any(isinstance(value, int) and abs(value) >= 2**53 for value in values)
    try:
        return read_as(name, column, "int64" if are_large else "float64", notation)
    except TypeCheckError as error:
        raise _unlike(name, values, True, error.detail) from None


def _as_its_values_suggest(
    name: str, column: Any, values: tuple[Scalar, ...], notation: Notation, is_ordering: bool
) -> Comparable:
    """For a column of text that nobody has declared, and values that are text too."""
    cells = as_cells(column, notation)
    if compares_dates(views.Filter(name, "in", values)):
        kind = "time" if date_cells.kind_of_value(str(values[0]).strip()) == "time" else "datetime"
        # A titre such as 1:20 looks like a time.
        if kind != "time" or is_ordering or cells.kind == "time":
            return _as_moments(name, cells, values, kind, allows_words=not is_ordering)
    are_dates = all(date_cells.kind_when_used(str(value).strip()) for value in values)
    holds_dates = cells.kind in ("date", "datetime")
    # No other value can equal a date, so that is an error and not a test that no row passes.
    if (are_dates and cells.has(date_cells.ANY_DATE)) or (holds_dates and not is_ordering):
        return _as_moments(name, cells, values, "datetime", allows_words=not is_ordering)
    texts = read_as(name, column, "str", notation)
    if is_ordering and holds_dates and _YEAR_OR_MONTH.fullmatch(str(values[0])):
        texts = date_cells.iso_text(cells.read(name, "date"), "date")
    elif is_ordering:
        _require_order_of_text(name, cells if cells is column else None, texts, str(values[0]))
    elif cells is column and cells.kind == "float64":
        _require_one_spelling(name, texts, values)
    return _comparable(name, texts, values, None, notation)


def _require_one_spelling(name: str, texts: np.ndarray, values: tuple[Scalar, ...]) -> None:
    """Refuses to call 7.0 unequal to "7" in a column of numbers, where it may be an artefact."""
    wanted = {str(value).strip().encode() for value in values}
    if any(re.sub(rb"[.,]0+$", b"", text) in wanted for text in set(texts) - wanted):
        raise DataError(
            f"Column {name!r} holds numbers with zero decimals, unlike {list(values)!r:.80}. Pass "
            "numbers or, if they are codes that differ, declare it as str."
        )


def _require_order_of_text(name: str, cells: Cells | None, texts: np.ndarray, value: str) -> None:
    """Refuses to order numbers and dates as text, in which 10 comes before 9."""
    distinct = set(texts.tolist())
    kind = cells.kind if cells is not None else "str"
    is_misordered = kind in NUMBER_KINDS and not all(
        text.isdigit() and value.isdigit() and len(text) == len(value) for text in distinct
    )
    if is_misordered or kind in date_cells.KINDS or any(map(_LIKE_A_DATE.matches, distinct)):
        raise DataError(
            f"Column {name!r} holds numbers or dates, unlike {value!r:.80}. Pass a number, or a "
            "date such as '2020-01-31'. To order it as text, declare it as str."
        )


def _as_moments(
    name: str, cells: Cells, values: tuple[Scalar, ...], kind: str, *, allows_words: bool = False
) -> Comparable:
    """A value without a time of day is compared with each row's day.

    Args:
        allows_words: Whether cells without any digit are merely unequal, and not an error.
    """
    texts = [str(value).strip() for value in values]
    if kind != "time" and set(map(date_cells.kind_when_used, texts)) == {"date"}:
        kind = "date"
    as_kind, factor = ("datetime", date_cells.MICROSECONDS_IN_DAY) if kind == "date" else (kind, 1)
    orders = date_cells.possible_orders([chunk_of(texts)])
    moments = [date_cells.moment_in(text.encode(), as_kind, "".join(orders)) for text in texts]
    if len(orders) != 1 or None in moments or not all(isinstance(v, str) for v in values):
        raise DataError(
            f"Column {name!r} is compared as {kind}, but {list(values)!r:.80} is not clearly "
            "one. Write it as in '2020-01-31' or '14:30'. To compare text, declare it as str."
        )
    entries, is_invalid = cells.parsed(name, kind)
    if allows_words and is_invalid.any():
        has_digit = each_distinct(lambda text: _DIGIT.search(fold(text)), cells.read(name, "str"))
        cells[has_digit.astype(bool)].read(name, kind)
    else:
        cells.read(name, kind)
    return np.where(is_invalid, np.iinfo(np.int64).min, entries * factor), moments
