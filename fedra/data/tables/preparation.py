"""Applies a `Preparation` to a table's columns, on the machine that has the table.

It fills and drops missing values, filters rows, encodes categories and converts dtypes.
"""

import difflib
import operator
import unicodedata
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from fedra.data import views
from fedra.data.views import Group, Layout, Preparation, Scalar, Single
from fedra.errors import DataError, TypeCheckError
from fedra.types import StructType, TensorType, Type, containers, dtypes
from fedra.types.tensors import to_tensor
from fedra.values import arrays

_ADVICE_IF_NUMBERS = (
    "If these are numbers, look for decimal commas (read the file with the decimal option), words "
    "that stand for a missing value (the missing option), or units."
)
_BOOLEANS = {"false": False, "true": True}
_ORDERINGS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}


class PreparedColumns:
    """The columns that a layout uses, with only the rows that the steps keep.

    With `no_rows`, the steps after filling see no row, which is enough to find the row's type.

    Attributes:
        kept: A mask of the table's rows that are kept, or None if all are.
    """

    def __init__(
        self,
        table: Mapping[str, np.ndarray],
        steps: Preparation,
        layout: Layout,
        *,
        no_rows: bool = False,
    ) -> None:
        self._table = table
        self._layout = layout
        used = self._names([*views.columns_in(layout), *(test.column for test in steps.filters)])
        named = [*steps.drops, *(fill.column for fill in steps.fills)]
        named += [encoding.column for encoding in steps.encodings]
        needed = used + self._names([column for column in named if column])
        self._columns = {name: table[name] for name in needed}
        self.kept: np.ndarray | None = None
        # A value for one column wins over a value for all.
        for fill in sorted(steps.fills, key=lambda fill: fill.column is None):
            for name in used if fill.column is None else self._names([fill.column]):
                self._columns[name] = _filled(name, self._columns[name], fill.value)
        if no_rows:
            self._columns = {name: column[:0] for name, column in self._columns.items()}
        for drop in steps.drops:
            for name in used if drop is None else self._names([drop]):
                self._keep(~_missing_rows(self._columns[name]))
        for test in steps.filters:
            self._keep(_passes(test, self._without_gaps(test.column)))
        for encoding in steps.encodings:
            if (name := find_column(table, encoding.column)) in used:
                self._columns[name] = _encoded(encoding, self._without_gaps(name))

    def row_type(self, layout: Layout | None = None) -> Type:
        """The type that one row has, with no conversion."""
        layout = layout or self._layout
        if isinstance(layout, Group):
            return StructType(zip(layout.names, map(self.row_type, layout.children), strict=True))
        columns = [self._columns[name] for name in self._names(views.columns_in(layout))]
        if isinstance(layout, Single):
            return TensorType(columns[0].dtype, columns[0].shape[1:])
        width = sum(int(np.prod(column.shape[1:])) for column in columns)
        # Text among numbers is a mistake, which `convert` reports with better advice.
        numbers = [column.dtype for column in columns if not column.dtype.hasobject]
        return TensorType(np.result_type(*numbers) if numbers else dtypes.STRING, [width])

    def convert(self, row: Type, layout: Layout | None = None) -> Iterator[np.ndarray]:
        """An array of all kept rows for each tensor in the type of one row."""
        layout = layout or self._layout
        if isinstance(layout, Group) and isinstance(row, StructType):
            fields = list(zip(layout.names, layout.children, strict=True))
            children = containers.arrange_fields(fields, row, "A row")
            for child, child_type in zip(children, row.children, strict=True):
                yield from self.convert(child_type, child)
            return
        names = ", ".join(map(repr, views.columns_in(layout)))
        if isinstance(layout, Group) or not isinstance(row, TensorType):
            raise TypeCheckError(
                f"A row should be {row}, which is not how the columns {names} are arranged. "
                "Arrange them with select()."
            )
        columns = [self._converted(name, row.dtype) for name in views.columns_in(layout)]
        if isinstance(layout, Single):
            (array,) = columns
        else:
            array = np.hstack([c.reshape(len(c), int(np.prod(c.shape[1:]))) for c in columns])
        if not row.admits_shape(array.shape[1:]):
            actual = TensorType(row.dtype, array.shape[1:])
            raise TypeCheckError(f"A row of {names} should be {row}, but is {actual}.")
        yield arrays.snapshot(array) if array.flags.writeable else array

    def _names(self, columns: list[str]) -> list[str]:
        return [find_column(self._table, column) for column in columns]

    def _keep(self, rows: np.ndarray) -> None:
        if rows.all():
            return
        self._columns = {name: column[rows] for name, column in self._columns.items()}
        if self.kept is None:
            self.kept = rows
        else:
            self.kept[self.kept.copy()] = rows

    def _without_gaps(self, column: str) -> np.ndarray:
        """A column as a plain array. It is an error if any value is still missing."""
        values = self._columns[find_column(self._table, column)]
        if np.ma.is_masked(values):
            raise DataError(
                f"Column {column!r} has missing values. Call drop_missing() or fill_missing().",
                detail=f"Rows without a value: {_missing_rows(values).sum()}.",
            )
        return np.ma.getdata(values)

    def _converted(self, column: str, dtype: np.dtype) -> np.ndarray:
        values = self._without_gaps(column)
        if values.dtype.hasobject and dtype != dtypes.STRING and values.size:
            if dtype == np.bool_ and all(fold(text) in _BOOLEANS for text in values.flat):
                return np.vectorize(lambda text: _BOOLEANS[fold(text)], [bool])(values)
            raise TypeCheckError(
                f"Column {column!r} should be {dtypes.name_of(dtype)}, but holds text. Map "
                f"categories to numbers with encode(). {_ADVICE_IF_NUMBERS}"
            )
        return to_tensor(values, TensorType(dtype, None), f"Column {column!r}")


def find_column(table: Mapping[str, Any], column: str) -> str:
    """The table's own name for a column, which may differ in case and surrounding spaces."""
    if column in table:
        return column
    matches = [name for name in table if fold(name) == fold(column)]
    if len(matches) > 1:
        raise DataError(f"Column {column!r} could be any of {matches}. Give its exact name.")
    if not matches:
        # In a file without a header the names are data, so only the error's detail has them.
        names = difflib.get_close_matches(column, table, n=20, cutoff=0)
        raise DataError(
            f"There is no column {column!r}. Check the name, and that no title or wrong delimiter "
            "hides the file's header.",
            detail=f"The columns include {names}.",
        )
    return matches[0]


def fold(text: str | bytes) -> str:
    """Normalizes text for comparison, so that case, outer spaces and Unicode forms do not count."""
    decoded = text.decode(errors="replace") if isinstance(text, bytes) else text
    return unicodedata.normalize("NFKC", decoded).strip().casefold()


def with_nans_missing(column: np.ndarray) -> np.ndarray:
    is_nan = np.isnan(column) if column.dtype.kind == "f" else np.False_
    return np.ma.masked_where(is_nan, column, copy=False) if is_nan.any() else column


def _missing_rows(column: np.ndarray) -> np.ndarray:
    is_missing = np.ma.getmaskarray(with_nans_missing(column))
    return np.asarray(is_missing.any(axis=tuple(range(1, column.ndim))))


def _require_alike(name: str, column: np.ndarray, values: tuple[Scalar, ...]) -> None:
    is_text = column.dtype.hasobject
    if column.size and any(isinstance(value, str) != is_text for value in values):
        holds, fix = ("text", _ADVICE_IF_NUMBERS) if is_text else ("numbers", "Pass numbers.")
        raise DataError(f"Column {name!r} holds {holds}, unlike {list(values)!r:.80}. {fix}")


def _filled(name: str, column: np.ndarray, value: Scalar) -> np.ndarray:
    missing = np.ma.getmaskarray(with_nans_missing(column))
    if not missing.any():
        return column
    filler = np.array(value.encode(), object) if isinstance(value, str) else np.array(value)
    if missing.all():  # The file gave no hint of what the column holds.
        return np.full(column.shape, filler)
    _require_alike(name, column, (value,))
    if column.dtype.kind == "f":
        filler = filler.astype(column.dtype)
    return np.where(missing, filler, np.ma.getdata(column))


def _comparable(
    name: str, column: np.ndarray, values: tuple[Scalar, ...]
) -> tuple[np.ndarray, list[Any]]:
    """A column and some values, in forms that compare as a user expects."""
    if column.ndim != 1:
        raise DataError(f"Column {name!r} has several values in a row, so it cannot be compared.")
    _require_alike(name, column, values)
    if not column.dtype.hasobject:
        # Round the values as the column was rounded, so that 0.1 equals its stored float32.
        return column, [column.dtype.type(v) if column.dtype.kind == "f" else v for v in values]
    return np.array([fold(text) for text in column], object), [fold(str(v)) for v in values]


def _passes(test: views.Filter, column: np.ndarray) -> np.ndarray:
    if not len(column):
        return np.ones(0, bool)
    column, values = _comparable(test.column, column, test.values)
    if test.comparison in _ORDERINGS:
        return np.asarray(_ORDERINGS[test.comparison](column, values[0]), bool)
    return np.isin(column, values, invert=test.comparison in ("!=", "not in"))


def _encoded(encoding: views.Encoding, column: np.ndarray) -> np.ndarray:
    entries, levels = _comparable(encoding.column, column, encoding.levels)
    if len(set(levels)) < len(levels):  # The levels themselves differ only in case.
        entries, levels = column, [str(level).encode() for level in encoding.levels]
    positions = {level: position for position, level in enumerate(levels)}
    codes = np.fromiter((positions.get(entry, -1) for entry in entries), np.int64, len(entries))
    if (codes < 0).any():
        raise DataError(
            f"Column {encoding.column!r} has a category that is not among the levels "
            f"{list(encoding.levels)!r:.200}. Add it, or filter its rows out.",
            detail=f"The first is {column[codes < 0][0]!r}.",
        )
    return (codes[:, None] == np.arange(len(levels))).astype(np.int8) if encoding.one_hot else codes
