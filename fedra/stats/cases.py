"""The rows that a statistic rests on, and the calls by which the driver gets sums over them."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from fedra.data import views
from fedra.data.tables.headings import fold
from fedra.data.viewable import Viewable
from fedra.data.views import Layout, Scalar
from fedra.errors import DataError, TooFewWorkersError
from fedra.language.held import HeldData
from fedra.stats import categories
from fedra.stats.categories import Categories
from fedra.stats.programs import notation, program_of
from fedra.stats.programs.base import Description
from fedra.stats.programs.counts import Completeness
from fedra.stats.programs.levels import MOST_LEVELS, LevelSketch, levels_in
from fedra.types import TensorType, dtypes

Sums = Mapping[str, Any]

# With one salt, the most levels fail to come apart about once in 3,000 times.
_SALTS = 3


class Cases:
    """The rows that have a value in each of some columns.

    The others are dropped by the view, and not by a program, so that a site's `--min-rows` counts
    only the rows that a sum really has.

    Attributes:
        count: How many rows there are.
        dropped: How many were left out for a missing value.
    """

    def __init__(self, data: Any, columns: Sequence[str]) -> None:
        _require_plain_rows(data)
        self._steps = steps = data._view.preparation
        # A value for all the columns must fill the same ones in each call, whatever that selects.
        for fill in (fill for fill in steps.fills if fill.column is None):
            data = data.fill_missing(dict.fromkeys(columns, fill.value))
        self._columns = columns
        self._is_secure = isinstance(data, HeldData)
        self._categories: dict[str, Categories] = {}
        counts = self._call(
            Completeness(), data._prepared(layout=views.Complete(tuple(columns))), {}
        )
        self.count, self.dropped = int(counts["complete"]), int(counts["rows"] - counts["complete"])
        self._without_codes: Viewable = data.drop_missing(*columns)
        self._view = self._without_codes

    def require_some(self) -> None:
        if not self.count:
            raise DataError(f"No row has a value in each of {list(self._columns)}.")

    def sums(self, description: Description, columns: Sequence[str], **arguments: Any) -> Sums:
        """Runs a program on a matrix of columns, in which categories have become their codes."""
        return self._sums(description, views.Matrix(tuple(columns)), arguments)

    def is_encoded(self, column: str) -> bool:
        return any(fold(each.column) == fold(column) for each in self._steps.encodings)

    def holds_categories(self, column: str) -> bool:
        """Whether a column is text or truth values at the sites taken together."""
        row = self._without_codes._prepared(layout=views.Single(column))._row_type()
        if not isinstance(row, TensorType) or row.shape:
            raise DataError(f"Column {column!r} has several values in a row. Use one with one.")
        return row.dtype in (dtypes.STRING, np.bool_)

    def categories(
        self, column: str, *, is_asked: bool = True, levels: Iterable[Scalar] | None = None
    ) -> Categories:
        """The levels of a column, which later calls then get as codes.

        Args:
            is_asked: Whether the user has said that it is categorical, so that it may have numbers.
            levels: The levels, if they need not be found.
        """
        if fold(column) not in self._categories:
            encodings = [
                each for each in self._steps.encodings if fold(each.column) == fold(column)
            ]
            if encodings:
                if levels is not None or len(encodings) > 1 or encodings[0].one_hot:
                    raise DataError(f"List the levels of {column!r} once, and without one_hot.")
                found = Categories(encodings[0].levels)
            else:
                found = (
                    self._found(column, is_asked) if levels is None else Categories(tuple(levels))
                )
                if found.levels:
                    self._view = self._view.encode(column, found.levels)
            self._categories[fold(column)] = found
        return self._categories[fold(column)]

    def require_numbers(self, columns: Iterable[str]) -> None:
        """Refuses columns that are used as numbers, but of which the calls would get codes."""
        for column in columns:
            if fold(column) in self._categories and not self.is_encoded(column):
                raise DataError(
                    f"Column {column!r} is used both as numbers and as categories. For one of the "
                    "two, derive() a copy."
                )

    def _found(self, column: str, is_asked: bool) -> Categories:
        declared = [
            each for each in self._steps.declarations if fold(each.column or "") == fold(column)
        ]
        is_text = bool(declared) and declared[-1].type == "str"
        for salt in range(_SALTS):
            sums = self._sums(LevelSketch(), views.Spelled(column), {"salt": salt})
            counts = None if sums["too_many"] else levels_in(sums["tables"], salt)
            if counts is not None and len(counts) <= MOST_LEVELS:
                return categories.of_spellings(
                    column,
                    counts,
                    is_text=is_text,
                    is_asked=is_asked,
                    is_text_at_a_site=lambda: self.holds_categories(column),
                )
            if counts is not None or sums["too_many"]:
                break
        raise DataError(
            f"Column {column!r} has over {MOST_LEVELS} categories. If it does hold categories, "
            f"list them with encode(). {categories.ADVICE}"
        )

    def _sums(self, description: Description, layout: Layout, arguments: Sums) -> Sums:
        sums = self._call(description, self._view._prepared(layout=layout), arguments)
        if sums["rows"] != self.count:
            raise DataError(
                "The rows changed while the statistic was computed, because a site came, went or "
                "read its data again. Call it again."
            )
        return sums

    def _call(self, description: Description, view: Viewable, arguments: Sums) -> Sums:
        """Held data gets secure sums, unless there are too few workers and all allow plain ones."""
        try:
            return _run(description, view, arguments, self._is_secure)
        except TooFewWorkersError:
            if not isinstance(view, HeldData) or view._needs_secure_sums():
                raise
        self._is_secure = False
        return _run(description, view, arguments, is_secure=False)


def _run(description: Description, view: Viewable, arguments: Sums, is_secure: bool) -> Sums:
    if isinstance(view, HeldData):  # With the description, a site can build the program itself.
        text = notation.to_text(description, is_secure=is_secure)
        view = view._with_view(attrs.evolve(view._view, statistic=text))
    return program_of(description, is_secure=is_secure)(view, dict(arguments))


def names_in(columns: str | Iterable[str]) -> list[str]:
    names = [columns] if isinstance(columns, str) else list(map(str, columns))
    if not names or len(set(map(fold, names))) < len(names):
        raise DataError(f"Name at least one column, and each only once, unlike {names!r:.200}.")
    return names


def require_follow_up(sums: Sums, duration: str, event: str) -> None:
    if sums["bad_durations"]:
        raise DataError(f"Column {duration!r} has durations that are negative or infinite.")
    if sums["bad_events"]:
        raise DataError(
            f"Column {event!r} should be 1 for an event and 0 for a censored row, but has other "
            "values. Recode it with encode() or derive()."
        )


def _require_plain_rows(data: Any) -> None:
    if not isinstance(data, Viewable):
        raise DataError(f"A statistic takes fd.ClientData or fd.held(name), not {data!r:.80}.")
    view = data._view
    is_arranged = view.arrangement.batch_size is not None or view.arrangement.epochs > 1
    if view.preparation.layout is not None or is_arranged or data._maps:
        raise DataError(
            "A statistic names its own columns, and takes each row once. Pass the data without "
            "select(), batch(), repeat() or map()."
        )
