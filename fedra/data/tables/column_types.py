"""Gives a column the type that a declaration or a use asks for, where the table is.

A column is an array, a `Ragged` or `Cells`. A type is the name of a dtype, or a kind of date.
"""

import datetime
import functools
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from fedra.data.tables import date_cells
from fedra.data.tables.cells import EMPTY, NUMBER_KINDS, Cells, Run
from fedra.data.tables.notation import Notation
from fedra.data.tables.ragged import Ragged
from fedra.errors import DataError, TypeCheckError
from fedra.types import TensorType, dtypes
from fedra.types.tensors import to_tensor
from fedra.values import arrays

_WITH_FORMAT = re.compile(r"(date|datetime|time)\((.+)\)")


def type_named(given: Any) -> str:
    """The name of a type that a column can be declared to have."""
    if isinstance(given, str) and given in date_cells.KINDS:
        return given
    try:
        return dtypes.name_of(dtypes.to_dtype(given))
    except TypeCheckError:
        raise DataError(
            f"{given!r:.80} is not a type of column. Use a dtype such as int64, float32 or bool, "
            "or one of str, date, datetime and time."
        ) from None


def dtype_of(type_: str) -> np.dtype:
    """The dtype in which a computation gets a type. Dates and times come as numbers of days."""
    if type_ in date_cells.KINDS:
        return np.dtype(np.int64 if type_ == "date" else np.float64)
    return dtypes.to_dtype(type_)


def is_text(column: Any) -> bool:
    return isinstance(column, Cells) or column.dtype.hasobject


def missing_rows(column: Any) -> np.ndarray:
    if isinstance(column, Cells):
        return column.missing
    if isinstance(column, Ragged):
        return np.zeros(len(column), bool)
    is_missing = np.ma.getmaskarray(with_nans_missing(column))
    return np.asarray(is_missing.any(axis=tuple(range(1, column.ndim))))


def with_nans_missing(column: Any) -> Any:
    has_floats = isinstance(column, np.ndarray) and column.dtype.kind == "f"
    is_nan = np.isnan(column) if has_floats else np.False_
    return np.ma.masked_where(is_nan, column, copy=False) if is_nan.any() else column


def kind_of(column: Any) -> str:
    """A column's type in a schema: that of one entry, a kind of date, or `EMPTY`."""
    if isinstance(column, Cells):
        return column.kind
    if column.ndim == 1 and len(column) and (missing := missing_rows(column)).all():
        return EMPTY
    if column.ndim == 1 and len(column) and column.dtype.hasobject:
        first = column[np.argmin(missing)][:100].decode(errors="replace")
        kind = date_cells.kind_of_value(first) and as_cells(column, Notation()).kind
        if kind in date_cells.KINDS:
            return kind
    return str(TensorType(column.dtype, column.shape[1:]))


def each_distinct(function: Callable[[Any], Any], values: np.ndarray) -> np.ndarray:
    """An object array of a function's result for each value, which equal values mostly share."""
    return np.fromiter(map(functools.lru_cache(2**14)(function), values), object, len(values))


def as_cells(column: Any, notation: Notation) -> Cells:
    """The text of a column that has one value in a row."""
    if isinstance(column, Cells):
        return column
    data = np.ma.getdata(column)
    if data.dtype.hasobject:
        texts = each_distinct(bytes.strip, np.where(np.ma.getmaskarray(column), b"", data))
    else:
        texts = np.where(missing_rows(column), b"", spelled(data))
        notation = Notation(has_stored_numbers=True)
    return Cells.of_run(Run.of_texts(texts, notation))


def spelled(numbers: np.ndarray) -> np.ndarray:
    """Numbers as bytes objects, each with the fewest digits that tell it from the others."""
    distinct, positions = np.unique(numbers, return_inverse=True)
    texts = [str(number).removesuffix(".0").encode() for number in distinct]
    return np.array(texts, object)[positions].reshape(numbers.shape)


def read_as(name: str, column: Any, type_: str, notation: Notation) -> np.ndarray:
    """The values of an array or `Cells` in the dtype of a type. None may be missing."""
    if type_ == "str":
        if isinstance(column, Cells):
            return column.read(name, "str")
        return column if column.dtype.hasobject else spelled(column)
    if column.ndim != 1 and (type_ in date_cells.KINDS or is_text(column)):
        return read_as(name, column.reshape(-1), type_, notation).reshape(column.shape)
    if type_ in date_cells.KINDS:
        moments = _without_blanks(name, column, notation).read(name, type_)
        return moments if type_ == "date" else moments / date_cells.MICROSECONDS_IN_DAY
    dtype = dtypes.to_dtype(type_)
    if is_text(column):
        kind = "float64" if dtypes.is_inexact(dtype) else "int64"
        column = _without_blanks(name, column, notation).read(name, kind, type_)
    return to_tensor(column, TensorType(dtype, None), f"Column {name!r}")


def as_array(name: str, column: Any) -> Any:
    """A column in the dtype that it has by itself, with its missing values masked."""
    if not isinstance(column, Cells):
        return column
    values = column.read(name, column.kind if column.kind in NUMBER_KINDS else "str")
    return np.ma.MaskedArray(values, column.missing) if column.missing.any() else values


def declared_by_site(name: str, column: Any, declaration: str, notation: Notation) -> Any:
    """A whole column in the type that its site declares. A date may have a `strptime` format."""
    with_format = _WITH_FORMAT.fullmatch(declaration) if isinstance(declaration, str) else None
    type_ = with_format[1] if with_format else type_named(declaration)
    if isinstance(column, Ragged):
        return Ragged.of_lengths(read_as(name, column.entries(), type_, notation), column.lengths)
    if column.ndim == 1 and type_ == "str":
        return as_cells(column, notation).declared_as_text()
    if column.ndim == 1 and (is_text(column) or type_ in date_cells.KINDS):
        column = as_cells(column, notation)
    if isinstance(column, Cells) and type_ in date_cells.KINDS:
        if with_format:
            to_iso = functools.partial(_to_iso, name, type_, with_format[2])
            texts = each_distinct(to_iso, np.where(column.missing, b"", column.read(name, "str")))
        else:
            texts = date_cells.iso_text(column.read(name, type_), type_)
        return Cells.of_run(Run.of_texts(np.where(column.missing, b"", texts), Notation(), type_))
    return read_where_present(name, column, type_, notation)


def read_where_present(name: str, column: Any, type_: str, notation: Notation) -> np.ndarray:
    """Like `read_as`, but missing values are masked."""
    is_cells = isinstance(column, Cells)
    missing = column.missing if is_cells else np.ma.getmaskarray(column)
    present = read_as(
        name, (column if is_cells else np.ma.getdata(column))[~missing], type_, notation
    )
    values = np.zeros(missing.shape, present.dtype)
    values[~missing] = present
    return np.ma.MaskedArray(arrays.freeze(values), missing) if missing.any() else values


def without_words(column: Any, words: tuple[str, ...]) -> Any:
    """An array in which the text that stands for a missing value is masked."""
    if not words or not isinstance(column, np.ndarray) or not column.dtype.hasobject:
        return column
    encoded = {word.strip().encode() for word in words}
    texts = np.where(np.ma.getmaskarray(column), b"", np.ma.getdata(column)).reshape(-1)
    is_word = each_distinct(lambda text: text.strip() in encoded, texts).astype(bool)
    return np.ma.masked_where(is_word.reshape(column.shape), column) if is_word.any() else column


def _without_blanks(name: str, column: Any, notation: Notation) -> Cells:
    """The cells of a column that has no missing values. In an array, empty text is not one."""
    cells = as_cells(column, notation)
    if cells is not column and cells.missing.any():
        raise TypeCheckError(
            f"Column {name!r} has empty text or NaN where it should have a number or a date. Read "
            "the file with those in the missing option, and call drop_missing()."
        )
    return cells


def _to_iso(name: str, kind: str, format_: str, text: bytes) -> bytes:
    if not text:
        return text
    try:
        moment = datetime.datetime.strptime(text.decode(), format_)
    except (ValueError, re.error) as error:
        message = f"Column {name!r} has a value that does not fit the format {format_!r}."
        raise DataError(message, detail=str(error)) from None
    parts: dict[str, Any] = {"date": moment.date(), "time": moment.time(), "datetime": moment}
    return parts[kind].isoformat().encode()
