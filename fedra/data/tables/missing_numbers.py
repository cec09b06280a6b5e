"""Finds the numbers that a site uses for a missing value, such as 999, however they are written."""

import decimal
import functools
import re
from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np

from fedra.data.tables import number_cells
from fedra.data.tables.cells import Cells, Run
from fedra.data.tables.chunks import CellPattern, cells_in, chunk_of
from fedra.data.tables.column_types import as_cells
from fedra.data.tables.notation import Notation


def numbers_among(words: Sequence[str], notation: Notation) -> list[decimal.Decimal]:
    """The finite numbers that some of the words clearly are. A code such as 099 is not one."""
    numbers = []
    for chunk in (chunk_of([word.strip()]) for word in words):
        (cell,) = cells_in(next(number_cells.with_points([chunk], notation)))
        is_clear = number_cells.doubtful_mark([chunk], notation) != ","
        if is_clear and number_cells.PLAIN_NUMBER.matches(cell):
            numbers.append(decimal.Decimal(cell.decode()))
    return [number for number in numbers if number.is_finite()]


def without(column: Any, numbers: Sequence[decimal.Decimal], notation: Notation) -> Any:
    """A column in which those numbers are missing. One that has lists stays as it is."""
    if not numbers or column.ndim != 1:
        return column
    if isinstance(column, Cells):
        return column.with_each_run(functools.partial(_blanked, _spellings_of(numbers)))
    if column.dtype.hasobject:
        cells = as_cells(column, notation)
        is_missing = without(cells, numbers, notation).missing & ~cells.missing
    elif column.dtype.kind == "f":  # They are rounded as the column was.
        with np.errstate(over="ignore"):
            rounded = np.array(list(map(float, numbers))).astype(column.dtype)
        is_missing = np.isin(np.ma.getdata(column), rounded[np.isfinite(rounded)])
    elif column.dtype.kind in "iu":
        limits = np.iinfo(column.dtype)
        whole = [int(x) for x in numbers if limits.min <= x <= limits.max and x == int(x)]
        is_missing = np.isin(np.ma.getdata(column), np.array(whole, column.dtype))
    else:
        return column
    return np.ma.masked_where(is_missing, column) if is_missing.any() else column


def _spellings_of(numbers: Sequence[decimal.Decimal]) -> CellPattern:
    """Each number with any count of zeros at the end of its decimals, or with an exponent."""

    def with_zeros(digits: str) -> str:
        whole, _, decimals = digits.partition(".")
        if not (decimals := decimals.rstrip("0")):
            return rf"{whole}(?:\.0*)?"
        return re.sub(r"^(-?)0$", r"\g<1>0?", whole) + rf"\.{decimals}0*"

    forms = []
    for number in numbers:
        significand, exponent = f"{number:e}".split("e")
        sign = "-" if int(exponent) < 0 else r"\+?"
        forms += [
            with_zeros(f"{number:f}"),
            f"{with_zeros(significand)}e{sign}0*{abs(int(exponent))}",
        ]
    return CellPattern("|".join(forms))


def _blanked(spellings: CellPattern, run: Run) -> Run:
    # Whether 999,000 is 999 is left to the error that names the options.
    is_doubtful = number_cells.doubtful_mark(run.chunks, run.notation) is not None

    def is_missing(cell: bytes, plain: bytes) -> bool:
        is_clear = not (is_doubtful and number_cells.LIKE_THOUSANDS.matches(cell))
        return is_clear and bool(spellings.matches(plain))

    chunks = list(run.chunks)
    for index, plain in enumerate(number_cells.with_points(run.chunks, run.notation)):
        if spellings.fits_any([plain]):
            pairs = zip(cells_in(chunks[index]), cells_in(plain), strict=True)
            left = (b"" if is_missing(cell, number) else cell for cell, number in pairs)
            chunks[index] = b"\0".join([b"", *left, b""])
    return attrs.evolve(run, chunks=tuple(chunks))
