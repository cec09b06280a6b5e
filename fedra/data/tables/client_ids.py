"""Reads the ids in a client column, on the machine that has the table.

No two clients may become one, and each must keep the id under which its state is stored.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np

from fedra.data.tables import number_cells
from fedra.data.tables.cells import Cells, Run
from fedra.data.tables.chunks import CellPattern, cells_in
from fedra.data.tables.column_types import as_cells, spelled
from fedra.data.tables.headings import fold
from fedra.data.tables.notation import Notation
from fedra.errors import DataError
from fedra.types import TensorType
from fedra.types.tensors import to_tensor

# How pandas and R write an integer that they hold as a float: 7.0, and 1e+05.
_INTEGER_ID = CellPattern(r"(?:0|-?[1-9]\d{0,18})(?:\.0*)?|(?-i:[1-9](?:\.\d+)?e\+(?:0\d|1[0-4]))")
_WITH_EXPONENT = CellPattern(r"\d[.,]\d+e\+\d\d|\de\+[1-9]\d")
_LONG_FLOAT = CellPattern(r"-?\d{16,}[.,]0*")
_SWAPPED_MARKS = bytes.maketrans(b".,", b",.")
# A smaller number that has an exponent is a measurement, since a spreadsheet shows it in full.
_LEAST_ROUNDED = 1e6


def owners_of_rows(name: str, column: Any) -> np.ndarray:
    """The id of each row's client, from the client column."""
    is_cells = isinstance(column, Cells)
    if column.ndim != 1 or (column.missing.any() if is_cells else np.ma.is_masked(column)):
        raise DataError(f"The client column {name!r} must have one value in every row.")
    if is_cells:
        return _ids_in(name, column)
    ids = np.ma.getdata(column)
    if ids.dtype.hasobject:
        return ids
    if ids.dtype.kind == "f":
        _refuse_rounded(name, _beyond_exact_integers(ids))
    return to_tensor(ids, TensorType("int64", [None]), f"The client column {name!r}")


def require_not_from_rounded(name: str, ids: Any, sources: Iterable[Any]) -> None:
    """Checks a query's client column against the columns that it may have been made from."""
    rounded = {number for column in sources for number in _rounded_numbers_in(column)}
    if rounded and ids.ndim == 1:
        texts = as_cells(ids, Notation()).read(name, "str")
        _refuse_rounded(name, (id_.decode() for id_ in texts if _number_in(id_) in rounded))


def _ids_in(name: str, cells: Cells) -> np.ndarray:
    """Ids are integers only if each is written as one."""
    if cells.declared == "str":
        return cells.read(name, "str")
    chunks = [chunk for run in cells.runs for chunk in run.chunks]
    rounded = _rounded_in(chunks)
    are_integers_but_for_mark = _INTEGER_ID.fits_all(c.replace(b",", b".") for c in chunks)
    if are_integers_but_for_mark:
        rounded = [cell for cell in rounded if not _is_integer(cell)]
    _refuse_rounded(name, map(bytes.decode, rounded))
    if are_integers_but_for_mark:
        plain = cells.with_each_run(_with_decimal_points)
        if all(_INTEGER_ID.fits_all(run.chunks) for run in plain.runs):
            integers, is_invalid = plain.parsed(name, "int64")
            if not is_invalid.any():
                return integers
    texts = cells.read(name, "str")
    _require_distinct_when_folded(name, texts)
    return texts


def _with_decimal_points(run: Run) -> Run:
    """A run in which only the file's own decimal mark is a point."""
    notation, chunks = run.notation, run.chunks
    if not notation.has_stored_numbers and (notation.decimal == "," or notation.thousands == "."):
        chunks = tuple(chunk.translate(_SWAPPED_MARKS) for chunk in chunks)
    return Run(chunks, Notation(has_stored_numbers=True))


def _beyond_exact_integers(floats: np.ndarray) -> np.ndarray:
    return np.asarray(floats[np.abs(floats) >= 2.0 ** (np.finfo(floats.dtype).nmant + 1)])


def _rounded_numbers_in(column: Any) -> list[float]:
    if isinstance(column, Cells) and column.declared != "str":
        cells = (cell for run in column.runs for cell in _rounded_in(run.chunks))
        numbers = (_number_in(cell) for cell in cells if not _is_integer(cell))
        return [number for number in numbers if number >= _LEAST_ROUNDED]
    if isinstance(column, np.ndarray) and column.ndim == 1 and column.dtype.kind == "f":
        return list(map(_number_in, spelled(_beyond_exact_integers(np.ma.compressed(column)))))
    return []


def _rounded_in(chunks: Iterable[bytes]) -> list[bytes]:
    """The cells that were written from a float which may have had too few digits."""
    return [
        cell
        for chunk in chunks
        if _WITH_EXPONENT.fits_any([chunk]) or _LONG_FLOAT.fits_any([chunk])
        for cell in cells_in(chunk)
        if _WITH_EXPONENT.matches(cell) or (_LONG_FLOAT.matches(cell) and _number_in(cell) >= 2**53)
    ]


def _is_integer(cell: bytes) -> bool:
    """Whether it is an integer with all its digits, as R writes one."""
    plain = cell.replace(b",", b".")
    has_form = b"e" in plain and _INTEGER_ID.matches(plain)
    return bool(has_form) and number_cells.number_in(plain, "int64") is not None


def _number_in(cell: bytes) -> float:
    return abs(number_cells.number_in(cell.replace(b",", b".")) or 0)


def _refuse_rounded(name: str, rounded: Iterable[Any]) -> None:
    for example in rounded:
        raise DataError(
            f"The client column {name!r} has ids that a spreadsheet has rounded, or that are too "
            "long for their floats, so two clients may have become one. Export them as text or, if "
            "they are right, declare them as int64 or str (--type).",
            detail=f"One is {str(example)!r}.",
        )


def _require_distinct_when_folded(name: str, ids: np.ndarray) -> None:
    distinct = set(ids)
    # Hashes take far less memory than the folded ids would.
    hashes = np.sort(np.fromiter((hash(fold(id_)) for id_ in distinct), np.int64, len(distinct)))
    shared = set(hashes[1:][hashes[1:] == hashes[:-1]].tolist())
    spellings: dict[str, bytes] = {}
    for id_ in sorted(id_ for id_ in distinct if shared and hash(fold(id_)) in shared):
        if (other := spellings.setdefault(fold(id_), id_)) != id_:
            raise DataError(
                f"The client column {name!r} has ids that differ only in case or Unicode form. "
                "Spell each client one way or, if they really differ, declare the column as str.",
                detail=f"Two are {other.decode()!r} and {id_.decode()!r}.",
            )
