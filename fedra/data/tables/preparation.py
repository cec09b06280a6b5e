"""Applies a `Preparation` to a table's columns, on the machine that has the table.

It fills and drops missing values, filters rows, encodes categories, converts dtypes and pads.
"""

import difflib
import operator
import unicodedata
from collections.abc import Iterator, Mapping
from typing import Any

import attrs
import numpy as np

from fedra.data import views
from fedra.data.tables.ragged import Ragged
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

    Args:
        rows: A mask of the only rows to use.
        no_rows: Has the steps after filling see no row, which is enough to find the row's type.

    Attributes:
        kept: A mask of the table's rows that are kept, or None if all are.
    """

    def __init__(
        self,
        table: Mapping[str, Any],
        steps: Preparation,
        layout: Layout,
        *,
        rows: np.ndarray | None = None,
        no_rows: bool = False,
    ) -> None:
        self._paddings = {find_column(table, each.column): each for each in steps.paddings}
        self._table = table = {**table, **_masks_for(table, self._paddings)}
        self._paddings |= {each.mask: each for each in steps.paddings if each.mask}
        self._layout = layout
        used = self._names([*views.columns_in(layout), *(test.column for test in steps.filters)])
        named = [*steps.drops, *(fill.column for fill in steps.fills)]
        named += [encoding.column for encoding in steps.encodings]
        needed = used + self._names([column for column in named if column])
        self._columns: dict[str, Any] = {name: table[name] for name in needed}
        self.kept: np.ndarray | None = None
        if rows is not None:
            self._keep(rows)
        for name in self._paddings.keys() & self._columns.keys():
            self._columns[name] = Ragged.of_column(name, self._columns[name])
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
        names = self._names(views.columns_in(layout))
        columns = [self._columns[name] for name in names]
        if isinstance(layout, Single):
            shape = columns[0].shape[1:]
            if padding := self._paddings.get(names[0]):
                shape = (padding.length, *shape[1:])
            return TensorType(columns[0].dtype, shape)
        self._require_no_lists(names)
        width = sum(int(np.prod(column.shape[1:])) for column in columns)
        # Text among numbers is a mistake, which `convert` reports with better advice.
        numbers = [column.dtype for column in columns if not column.dtype.hasobject]
        return TensorType(np.result_type(*numbers) if numbers else dtypes.STRING, [width])

    def convert(self, row: Type, layout: Layout | None = None) -> Iterator[Any]:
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
        array: Any
        if isinstance(layout, Single):
            is_ragged = isinstance(self._columns[self._names([layout.column])[0]], Ragged)
            array = (self._padded if is_ragged else self._converted)(layout.column, row.dtype)
        else:
            self._require_no_lists(self._names(views.columns_in(layout)))
            columns = [self._converted(name, row.dtype) for name in views.columns_in(layout)]
            array = np.hstack([c.reshape(len(c), int(np.prod(c.shape[1:]))) for c in columns])
        if not row.admits_shape(array.shape[1:]):
            actual = TensorType(row.dtype, array.shape[1:])
            raise TypeCheckError(f"A row of {names} should be {row}, but is {actual}.")
        is_writeable = isinstance(array, np.ndarray) and array.flags.writeable
        yield arrays.snapshot(array) if is_writeable else array

    def _names(self, columns: list[str]) -> list[str]:
        return [find_column(self._table, column) for column in columns]

    def _keep(self, rows: np.ndarray) -> None:
        if rows.all():
            return
        positions = np.flatnonzero(rows)
        self._columns = {name: column[positions] for name, column in self._columns.items()}
        if self.kept is None:
            self.kept = rows.copy()
        else:
            self.kept[self.kept.copy()] = rows

    def _require_no_lists(self, names: list[str]) -> None:
        if ragged := [name for name in names if isinstance(self._columns[name], Ragged)]:
            raise DataError(
                f"The rows of column {ragged[0]!r} are lists of any length, so it cannot be "
                "compared or go into a matrix. Select it by itself."
            )

    def _padded(self, column: str, dtype: np.dtype) -> Any:
        """A ragged column in a dtype. If it is padded to a fixed length, it becomes an array."""
        name = find_column(self._table, column)
        if name not in self._paddings:
            raise DataError(
                f"The rows of column {column!r} differ in length. Call pad({column!r}), which can "
                "also give a mask."
            )
        rows, padding, where = self._columns[name], self._paddings[name], f"Column {column!r}"
        values = to_tensor(rows.entries(), TensorType(dtype, None), where)
        filler: Any = False if name == padding.mask else padding.value
        filler = to_tensor(filler, TensorType(dtype), f"The padding of {column!r}")
        rows = attrs.evolve(Ragged.of_lengths(values, rows.lengths), filler=filler)
        if padding.length is None:
            return rows
        if (longest := rows.lengths.max(initial=0)) > padding.length:
            raise DataError(
                f"{where} has a row that is longer than {padding.length}. Cut the rows, or pad to "
                "a greater length.",
                detail=f"The longest has {longest} entries.",
            )
        flat = rows.padded(np.full(len(rows), padding.length))
        return flat.reshape(len(rows), padding.length, *flat.shape[1:])

    def _without_gaps(self, column: str) -> np.ndarray:
        """A column as a plain array. It is an error if any value is still missing."""
        self._require_no_lists(self._names([column]))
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


def with_nans_missing(column: Any) -> Any:
    has_floats = column.dtype.kind == "f" and not isinstance(column, Ragged)
    is_nan = np.isnan(column) if has_floats else np.False_
    return np.ma.masked_where(is_nan, column, copy=False) if is_nan.any() else column


def _masks_for(table: Mapping[str, Any], paddings: Mapping[str, views.Padding]) -> dict[str, Any]:
    masks: dict[str, Any] = {}
    for name, padding in paddings.items():
        if padding.mask is not None:
            if fold(padding.mask) in map(fold, [*table, *masks]):
                raise DataError(f"There is a column {padding.mask!r} already. Rename the mask.")
            masks[padding.mask] = Ragged.of_column(name, table[name]).mask()
    return masks


def _missing_rows(column: Any) -> np.ndarray:
    if isinstance(column, Ragged):
        return np.zeros(len(column), bool)
    is_missing = np.ma.getmaskarray(with_nans_missing(column))
    return np.asarray(is_missing.any(axis=tuple(range(1, column.ndim))))


def _require_alike(name: str, column: np.ndarray, values: tuple[Scalar, ...]) -> None:
    is_text = column.dtype.hasobject
    if column.size and any(isinstance(value, str) != is_text for value in values):
        holds, fix = ("text", _ADVICE_IF_NUMBERS) if is_text else ("numbers", "Pass numbers.")
        raise DataError(f"Column {name!r} holds {holds}, unlike {list(values)!r:.80}. {fix}")


def _filled(name: str, column: Any, value: Scalar) -> Any:
    if isinstance(column, Ragged):
        return column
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
