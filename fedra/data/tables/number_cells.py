"""Reads cells as numbers, on the machine that has the table. It never guesses what 1,234 means."""

import decimal
import re
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from fedra.data.tables.chunks import CellPattern, cells_in, empty_in
from fedra.data.tables.notation import Notation
from fedra.errors import DataError

_EXPONENT = r"(?:e[-+]?\d{1,4})?"
_WHOLE = r"-?(?:0|[1-9]\d*)"
# A leading zero or a plus makes a cell look like a code, though it can be used as a number.
PLAIN_NUMBER = CellPattern(rf"(?:{_WHOLE}(?:\.\d*)?|-?\.\d+){_EXPONENT}|-?(?:inf|infinity|nan)")
NUMBER = CellPattern(rf"[-+]?(?:(?:\d+(?:\.\d*)?|\.\d+){_EXPONENT}|inf|infinity)")
NAN = CellPattern("-?nan")
TRUTH = CellPattern("true|false")
_SHORT_INTEGER = CellPattern(r"-?(?:0|[1-9]\d{0,17})")
_INTEGER_OR_NAN = CellPattern(f"{_WHOLE}|nan")
BEYOND_FLOATS = CellPattern(r"-?\d{16,}")
_ANY_SHORT_INTEGER = CellPattern(r"[-+]?\d{1,18}")
LIKE_THOUSANDS = CellPattern(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
_GROUPED_BY_POINTS = CellPattern(r"[-+]?[1-9]\d{0,2}(?:(?:\.\d{3})+,\d+|(?:\.\d{3}){2,})")
_NUMBER_IN_ANY_NOTATION = re.compile(rb"\0[-+]?[\d.,]+(?:[eE][-+]?\d+)?(?=\0)")
_SPELLINGS_OF_MARK = {" ": " |\u00a0|\u202f", "'": "'|\u2019", ".": r"\.", ",": ","}


class _Mark:
    """The numbers in which a comma, or a point, must or only may be the decimal mark."""

    def __init__(self, mark: str) -> None:
        like_thousands = rf"[-+]?[1-9]\d{{0,2}}[{mark}]\d{{3}}"
        self._mark = mark.encode()
        self._doubtful = CellPattern(like_thousands)
        self._certain = CellPattern(rf"(?!{like_thousands}\0)[-+]?\d*[{mark}]\d+{_EXPONENT}")

    def is_certain_in(self, chunks: Iterable[bytes]) -> bool:
        return self._certain.fits_any(chunk for chunk in chunks if self._mark in chunk)

    def is_doubtful_in(self, chunks: Sequence[bytes]) -> bool:
        marked = [chunk for chunk in chunks if self._mark in chunk]
        return not self._certain.fits_any(marked) and self._doubtful.fits_any(marked)


_COMMA, _POINT = _Mark(","), _Mark(".")


def kind_of(chunks: Sequence[bytes], notation: Notation) -> str | None:
    """int64 or float64, if every cell is plainly a number that this type holds."""
    if _SHORT_INTEGER.fits_all(with_points(chunks, notation)):
        return "int64"
    if _INTEGER_OR_NAN.fits_all(chunks) and BEYOND_FLOATS.fits_any(chunks):
        is_exact = not any(_parsed(chunk, "int64")[1].any() for chunk in chunks)
        return "int64" if is_exact else None
    if PLAIN_NUMBER.fits_all(with_points(chunks, notation)):
        return None if doubtful_mark(chunks, notation) == "," else "float64"
    return None


def parse(
    name: str, chunks: Sequence[bytes], notation: Notation, dtype: str, *, are_valid: bool
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """For each chunk, its int64 or float64 values, and a mask of the cells that are not such.

    Args:
        are_valid: Whether each cell is known to be one that Python reads as that dtype.
    """
    if mark := doubtful_mark(chunks, notation):
        other_fix = (
            "decimal=',' (--decimal ,)" if mark == "," else "thousands=' ' (--thousands ' ')"
        )
        raise DataError(
            f"Column {name!r} has numbers of the form 1{mark}234, which are ambiguous here. If the "
            f"mark separates thousands, read the file with thousands={mark!r} (--thousands {mark})"
            f". If it is the decimal mark, read it with {other_fix}."
        )
    return (_parsed(chunk, dtype, is_valid=are_valid) for chunk in with_points(chunks, notation))


def number_in(cell: bytes, dtype: str = "float64") -> float | int | None:
    """The value of a cell that has a decimal point if any mark, or None if the dtype has none."""
    if TRUTH.matches(cell):
        return int(cell.lower() == b"true")
    if not NUMBER.matches(cell):
        return None
    if dtype == "float64":
        return float(cell)
    exact = decimal.Decimal(cell.decode())
    return int(exact) if -(2**63) <= exact < 2**63 and exact == int(exact) else None


def has_decimal_commas(chunks: Sequence[bytes]) -> bool:
    """Whether some cell, such as 1,5 or 1.234.567, is a number only where those are used."""
    return _COMMA.is_certain_in(chunks) or _GROUPED_BY_POINTS.fits_any(
        chunk for chunk in chunks if b"." in chunk
    )


def is_written_with_commas(chunks: Sequence[bytes]) -> bool:
    return has_decimal_commas(chunks) and _is_mostly_numbers(chunks)


def is_written_with_points(chunks: Sequence[bytes]) -> bool:
    return _POINT.is_certain_in(chunks) and _is_mostly_numbers(chunks)


def doubtful_mark(chunks: Sequence[bytes], notation: Notation) -> str | None:
    """The mark that could be either a decimal one or one between thousands, if any."""
    if notation.thousands or notation.has_stored_numbers:
        return None
    is_told = notation.decimal == ","
    if not is_told and _COMMA.is_doubtful_in(chunks):
        if not notation.has_decimal_commas or _POINT.is_certain_in(chunks):
            return ","
        is_told = True
    if not _POINT.is_doubtful_in(chunks):
        return None
    has_commas = is_told or notation.may_have_decimal_commas or has_decimal_commas(chunks)
    return "." if has_commas else None


def with_points(chunks: Iterable[bytes], notation: Notation) -> Iterator[bytes]:
    """The chunks, with their numbers written as Python writes them."""
    mark = notation.thousands
    if mark == "." and notation.has_stored_numbers:
        mark = None
    for chunk in chunks:
        plain = chunk.replace("\u2212".encode(), b"-")
        if mark:
            plain = _ungrouped(plain, _SPELLINGS_OF_MARK[mark].encode())
        yield plain if mark == "," else plain.replace(b",", b".")


def _is_mostly_numbers(chunks: Sequence[bytes]) -> bool:
    numbers = sum(len(_NUMBER_IN_ANY_NOTATION.findall(chunk)) for chunk in chunks)
    return 2 * numbers > sum(int((~empty_in(chunk)).sum()) for chunk in chunks)


def _ungrouped(chunk: bytes, mark: bytes) -> bytes:
    grouped = rb"(?<=\0)[-+]?[1-9]\d{0,2}(?:(?:%b)\d{3})+(?=[.,\0])" % mark
    return re.sub(grouped, lambda found: re.sub(mark, b"", found[0]), chunk)


def _parsed(chunk: bytes, dtype: str, *, is_valid: bool = False) -> tuple[np.ndarray, np.ndarray]:
    cells = cells_in(chunk)
    simple, convert = (NUMBER, float) if dtype == "float64" else (_ANY_SHORT_INTEGER, int)
    if is_valid or simple.fits_all([chunk]):
        filled = [cell or b"0" for cell in cells] if b"\0\0" in chunk else cells
        return np.fromiter(map(convert, filled), dtype, len(cells)), np.zeros(len(cells), bool)
    values = {cell: number_in(cell, dtype) if cell else 0 for cell in set(cells)}
    is_invalid = np.array([values[cell] is None for cell in cells])
    return np.array([values[cell] or 0 for cell in cells], dtype), is_invalid
