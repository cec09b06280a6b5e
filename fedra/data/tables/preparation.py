"""Applies a `Preparation` to a table's columns, on the machine that has the table.

It fills and drops missing values, filters rows, derives columns, encodes categories, converts
dtypes and pads.
"""

import functools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import attrs
import numpy as np

from fedra.data import views
from fedra.data.tables import column_types, comparisons, date_cells, derivations
from fedra.data.tables.cells import EMPTY, NUMBER_KINDS, Cells, Run
from fedra.data.tables.column_types import is_text, missing_rows, read_as, with_nans_missing
from fedra.data.tables.exact_moments import Moments
from fedra.data.tables.headings import find_column, fold
from fedra.data.tables.notation import Notation
from fedra.data.tables.ragged import Ragged
from fedra.data.views import Complete, Group, Layout, Preparation, Scalar, Single, Spelled
from fedra.errors import DataError, TypeCheckError
from fedra.types import StructType, TensorType, Type, containers, dtypes
from fedra.types.tensors import to_tensor
from fedra.values import arrays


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
        notation: Notation,
        steps: Preparation,
        layout: Layout,
        *,
        rows: np.ndarray | None = None,
        no_rows: bool = False,
    ) -> None:
        self._paddings = {find_column(table, each.column): each for each in steps.paddings}
        self._table = {**table, **_masks_for(table, self._paddings)}
        self._paddings |= {each.mask: each for each in steps.paddings if each.mask}
        self._notation, self._steps, self._layout = notation, steps, layout
        self._inputs = self._add_derived_names()
        self._encoded_names = set(self._names(each.column for each in steps.encodings))
        selected = self._names(views.columns_in(layout))
        self._used = dict.fromkeys(selected + self._names(test.column for test in steps.filters))
        self._declared = self._declarations(selected)
        filled = self._names(filter(None, (fill.column for fill in steps.fills)))
        self._filled_by_all = self._with_inputs([*self._used, *filled])
        needed = self._with_inputs([*self._used, *self._names(filter(None, steps.drops)), *filled])
        self._columns = {name: self._table[name] for name in needed if name not in self._inputs}
        self._empty: set[str] = set()
        self._time_units: dict[str, float | None] = {}
        self.kept: np.ndarray | None = None
        if rows is not None:
            self._keep(rows)
        for name in self._paddings.keys() & self._columns.keys():
            self._columns[name] = Ragged.of_column(name, self._columns[name])
        self._clean(list(self._columns), no_rows)
        # Rows that a filter leaves out need not be fit to derive anything from.
        for derivation in (each for each in steps.derivations if each.name in needed):
            self._columns[derivation.name] = self._derived(derivation)
            self._clean([derivation.name], no_rows)
        for name in self._used:
            if name in self._encoded_names and not isinstance(layout, Complete):
                self._columns[name] = self._encoded(name, self._without_gaps(name), steps.encodings)
                self._declared.pop(name, None)

    def row_type(self, empty: np.dtype, layout: Layout | None = None) -> Type:
        """The type that one row has, with no conversion. A column with no value gets `empty`."""
        layout = layout or self._layout
        if isinstance(layout, Group):
            children = (self.row_type(empty, child) for child in layout.children)
            return StructType(zip(layout.names, children, strict=True))
        if isinstance(layout, Spelled | Complete):
            return layout.row_type
        names = self._names(views.columns_in(layout))
        columns = [self._columns[name] for name in names]
        own = [self._dtype_of(name, empty) for name in names]
        if isinstance(layout, Single):
            shape = columns[0].shape[1:]
            if padding := self._paddings.get(names[0]):
                shape = (padding.length, *shape[1:])
            return TensorType(own[0], shape)
        self._require_no_lists(names)
        width = sum(int(np.prod(column.shape[1:])) for column in columns)
        # Text among numbers is a mistake, which `convert` reports with better advice.
        numbers = [dtype for dtype in own if not dtype.hasobject and dtype != dtypes.STRING]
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
            is_ragged = isinstance(self._columns[self._name(layout.column)], Ragged)
            array = (self._padded if is_ragged else self._converted)(layout.column, row.dtype)
        elif isinstance(layout, Spelled | Complete):
            array = to_tensor(self._described(layout), TensorType(row.dtype, None), names)
        else:
            self._require_no_lists(self._names(layout.columns))
            columns = [self._converted(name, row.dtype) for name in layout.columns]
            array = np.hstack([c.reshape(len(c), int(np.prod(c.shape[1:]))) for c in columns])
        if not row.admits_shape(array.shape[1:]):
            actual = TensorType(row.dtype, array.shape[1:])
            raise TypeCheckError(f"A row of {names} should be {row}, but is {actual}.")
        is_writeable = isinstance(array, np.ndarray) and array.flags.writeable
        yield arrays.snapshot(array) if is_writeable else array

    def _name(self, column: str) -> str:
        return find_column(self._table, column)

    def _names(self, columns: Iterable[str]) -> list[str]:
        return list(map(self._name, columns))

    def _add_derived_names(self) -> dict[str, list[str]]:
        """Makes the derived columns known by name, and gives the inputs of each."""
        inputs = {}
        for derivation in self._steps.derivations:
            inputs[derivation.name] = self._names(derivation.columns)
            if fold(derivation.name) in map(fold, self._table):
                raise DataError(
                    f"There is a column {derivation.name!r} already. Derive one of another name."
                )
            self._table[derivation.name] = None
        return inputs

    def _declarations(self, selected: list[str]) -> dict[str, str]:
        declared = {}
        # A type for one column wins over a type for all.
        for each in sorted(self._steps.declarations, key=lambda each: each.column is not None):
            plain = (name for name in selected if name not in self._encoded_names)
            for name in plain if each.column is None else [self._name(each.column)]:
                declared[name] = column_types.type_named(each.type)
        return declared

    def _with_inputs(self, names: Iterable[str]) -> dict[str, None]:
        """Some columns, and all those that they are derived from."""
        needed = dict.fromkeys(names)
        for name, inputs in reversed(self._inputs.items()):
            if name in needed:
                needed |= dict.fromkeys(inputs)
        return needed

    def _clean(self, names: list[str], no_rows: bool) -> None:
        """Applies the fills, drops and filters that are about some of the columns."""
        own = set(names)

        def meant_by(column: str | None, every: Iterable[str] = self._used) -> list[str]:
            return [n for n in (every if column is None else [self._name(column)]) if n in own]

        # A value for one column wins over a value for all.
        for fill in sorted(self._steps.fills, key=lambda fill: fill.column is None):
            for name in meant_by(fill.column, self._filled_by_all):
                self._columns[name] = self._filled(name, fill.value)
        if no_rows:
            self._empty.update(name for name in names if _says_nothing(self._columns[name]))
            self._columns |= {name: self._columns[name][:0] for name in names}
        dropped = {name for drop in self._steps.drops for name in meant_by(drop)}
        if isinstance(self._layout, Complete):  # Its rows without a value are there to be counted.
            tested = self._names(test.column for test in self._steps.filters)
            dropped &= {*tested, *self._names(filter(None, self._steps.drops))}
        if dropped:
            self._keep(~self._missing_in(dropped))
        for test in self._steps.filters:
            for name in meant_by(test.column):
                column, declared = self._without_gaps(test.column), self._declared.get(name)
                self._keep(comparisons.passes(test, column, declared, self._notation))

    def _keep(self, rows: np.ndarray) -> None:
        if rows.all():
            return
        positions = np.flatnonzero(rows)
        self._columns = {name: column[positions] for name, column in self._columns.items()}
        if self.kept is None:
            self.kept = rows.copy()
        else:
            self.kept[self.kept.copy()] = rows

    def _dtype_of(self, name: str, empty: np.dtype) -> np.dtype:
        if name in self._declared:
            return column_types.dtype_of(self._declared[name])
        return empty if name in self._empty else self._columns[name].dtype

    def _filled(self, name: str, value: Scalar) -> Any:
        column = self._columns[name]
        if isinstance(column, Cells):
            return column.filled(value)
        if isinstance(column, Ragged):
            return column
        missing = np.ma.getmaskarray(with_nans_missing(column))
        filler = np.array(value.encode(), object) if isinstance(value, str) else np.array(value)
        if name in self._inputs:  # Its dtype is that of its leaf, whatever rows it has.
            filler = to_tensor(value, TensorType(column.dtype), f"The filler of {name!r}")
        if not missing.any():
            return column
        if missing.all():  # The file gave no hint of what the column holds.
            return np.full(column.shape, filler)
        if column.dtype.hasobject and column.ndim == 1 and not isinstance(value, str):
            return column_types.as_cells(column, self._notation).filled(value)
        comparisons.require_alike(name, column, (value,))
        if column.dtype.kind == "f":
            filler = filler.astype(column.dtype)
        return np.where(missing, filler, np.ma.getdata(column))

    def _derived(self, derivation: views.Derivation) -> np.ndarray:
        """It is missing wherever an input is, and wherever the leaf gives NaN."""
        names = self._inputs[derivation.name]
        self._require_no_lists(names)
        inputs, wanted = [], derivations.leaves().input_dtypes(derivation)
        missing = self._missing_in(names)
        for name, dtype in zip(names, wanted, strict=True):
            column = _unmasked(self._columns[name][~missing])
            codes = self._encoded(name, column, derivation.encodings)
            if codes.ndim != 1:
                raise DataError(f"derive() takes columns with one value in a row, unlike {name!r}.")
            declared = self._declared.get(name) if codes is column else None
            values = self._in_dtype(name, codes, dtype, declared)
            if declared in ("datetime", "time"):
                values = Moments.of(values)
            elif codes is column:
                values = Moments.of(values, self._time_units.get(name))
            inputs.append(values)
        present = derivations.leaves().computed(derivation, inputs)
        self._time_units[derivation.name] = present.unit if isinstance(present, Moments) else None
        values = np.zeros(len(missing), present.dtype)
        values[~missing] = present
        return with_nans_missing(np.ma.MaskedArray(values, missing))

    def _encoded(self, name: str, column: Any, encodings: Iterable[views.Encoding]) -> Any:
        declared = self._declared.get(name)
        for encoding in (each for each in encodings if self._name(each.column) == name):
            column, declared = comparisons.encoded(encoding, column, declared, self._notation), None
        return column

    def _missing_in(self, names: Iterable[str]) -> np.ndarray:
        return functools.reduce(np.logical_or, (missing_rows(self._columns[n]) for n in names))

    def _described(self, layout: Spelled | Complete) -> np.ndarray:
        if isinstance(layout, Complete):
            return ~self._missing_in(self._names(layout.complete))
        name, column = self._name(layout.spelled), self._without_gaps(layout.spelled)
        if column.ndim != 1:
            raise DataError(f"Column {name!r} has several values in a row, so it is no category.")
        declared = self._declared.get(name)
        if declared in date_cells.KINDS:
            moments = column_types.as_cells(column, self._notation).read(name, declared)
            column = date_cells.iso_text(moments, declared)
        elif declared:
            column = read_as(name, column, declared, self._notation)
        texts = read_as(name, _with_plain_numbers(name, column), "str", self._notation)
        texts = column_types.each_distinct(bytes.strip, texts)
        if max(map(len, texts), default=0) > Spelled.BYTES:
            raise DataError(
                f"Column {name!r} has a value of over {Spelled.BYTES} bytes, so its categories "
                "cannot be found. List them with encode()."
            )
        return texts.astype(f"S{Spelled.BYTES}").view("<i8").reshape(-1, Spelled.BYTES // 8)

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

    def _without_gaps(self, column: str) -> Any:
        """A column as a plain array or `Cells`. It is an error if any value is still missing."""
        self._require_no_lists([name := self._name(column)])
        values = self._columns[name]
        if values.missing.any() if isinstance(values, Cells) else np.ma.is_masked(values):
            raise DataError(
                f"Column {column!r} has missing values. Call drop_missing() or fill_missing().",
                detail=f"Rows without a value: {missing_rows(values).sum()}.",
            )
        return _unmasked(values)

    def _converted(self, column: str, dtype: np.dtype) -> np.ndarray:
        declared = self._declared.get(self._name(column))
        return self._in_dtype(column, self._without_gaps(column), dtype, declared)

    def _in_dtype(
        self, name: str, values: Any, dtype: np.dtype, declared: str | None
    ) -> np.ndarray:
        if declared in date_cells.KINDS and dtype == dtypes.STRING:
            moments = column_types.as_cells(values, self._notation).read(name, declared)
            return date_cells.iso_text(moments, declared)
        if declared:
            values = read_as(name, values, declared, self._notation)
        # Only an integer has one right spelling.
        has_spelling = dtype == dtypes.STRING and (is_text(values) or values.dtype.kind in "iu")
        if has_spelling or (is_text(values) and declared != "str"):
            return read_as(name, values, dtypes.name_of(dtype), self._notation)
        return to_tensor(values, TensorType(dtype, None), f"Column {name!r}")


def _says_nothing(column: Any) -> bool:
    """Whether a column has no value, and is text only for lack of one."""
    if isinstance(column, Cells):
        return column.kind == EMPTY
    return is_text(column) and np.ma.is_masked(column) and bool(column.mask.all())


def _unmasked(column: Any) -> Any:
    return column if isinstance(column, Cells) else np.ma.getdata(column)


def _with_plain_numbers(name: str, column: Any) -> Any:
    """A column of numbers without decimal commas or marks between thousands.

    Each keeps its digits, so that the driver can see that 1,1 and 1,10 may be two categories.
    """
    if not isinstance(column, Cells) or column.kind not in NUMBER_KINDS:
        return column
    column.read(name, column.kind)  # This refuses a mark that is ambiguous.
    filler = None if column.filler is None else str(column.filler)
    return attrs.evolve(column.with_each_run(Run.with_points), filler=filler)


def _masks_for(table: Mapping[str, Any], paddings: Mapping[str, views.Padding]) -> dict[str, Any]:
    masks: dict[str, Any] = {}
    for name, padding in paddings.items():
        if padding.mask is not None:
            if fold(padding.mask) in map(fold, [*table, *masks]):
                raise DataError(f"There is a column {padding.mask!r} already. Rename the mask.")
            masks[padding.mask] = Ragged.of_column(name, table[name]).mask()
    return masks
