"""Gathers rows of cells into columns, a batch at a time, so that memory follows the text."""

import collections
import datetime
import decimal
import itertools
import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import attrs

from fedra.data.tables import number_cells
from fedra.data.tables.cells import Cells, Run
from fedra.data.tables.chunks import chunk_of
from fedra.data.tables.headings import fold
from fedra.data.tables.readers.options import ReadOptions
from fedra.errors import DataError

_CELLS_AT_ONCE = 2**13
_FEWEST_ROWS_AT_ONCE = 64
_SMALL_CHUNK_BYTES = 2**15


class StoredNumber(str):
    """The text of a number that a workbook or a database held as a number."""

    __slots__ = ()


def columns_of(
    header: Sequence[str], rows: Iterable[Sequence[str]], options: ReadOptions
) -> dict[str, Cells]:
    """The columns of rows that are each as long as the header."""
    names = _names_in(header)
    words = {word.strip() for word in options.missing}
    chunks: list[list[bytes]] = [[] for _ in header]
    has_stored_numbers = [False] * len(header)
    for batch in _batches(rows, max(_CELLS_AT_ONCE // len(header), _FEWEST_ROWS_AT_ONCE)):
        for index, given in enumerate(zip(*batch, strict=True)):
            has_stored_numbers[index] |= StoredNumber in map(type, given)
            cells = list(map(str.strip, given))
            if words and not words.isdisjoint(cells):
                cells = ["" if cell in words else cell for cell in cells]
            _append(chunks[index], chunk_of(cells))
    if not chunks[0]:
        raise DataError("It has no rows below its header.")
    has_commas = any(map(number_cells.COMMA.is_certain_in, chunks))
    columns = {}
    for index, (name, own) in enumerate(zip(names, chunks, strict=True)):
        notation = attrs.evolve(
            options.notation,
            has_decimal_commas=has_commas,
            has_stored_numbers=has_stored_numbers[index],
        )
        if header[index].strip() or any(chunk.strip(b"\0") for chunk in own):
            columns[name] = Cells.of_run(Run(tuple(own), notation))
    return columns


def text_of(value: Any) -> str:
    """A typed value as the text of a cell, from which the same value can be read again."""
    match value:
        case None:
            return ""
        case str():
            return value
        case float():
            return StoredNumber(value)
        case decimal.Decimal():
            return StoredNumber(f"{value:f}")
        case datetime.date() | datetime.time():
            return value.isoformat()
        case datetime.timedelta():
            return StoredNumber(value / datetime.timedelta(days=1))
        case bytes():
            return value.hex()
        case list() | dict():
            return json.dumps(value, default=str)
    return str(value)


def _append(chunks: list[bytes], chunk: bytes) -> None:
    """Joins small chunks, since a batch has only as many rows as fit the processor's cache."""
    if chunks and len(chunks[-1]) < _SMALL_CHUNK_BYTES:
        chunks[-1] += chunk[1:]
    else:
        chunks.append(chunk)


def _batches(rows: Iterable[Sequence[str]], size: int) -> Iterator[list[Sequence[str]]]:
    remaining = iter(rows)
    while batch := list(itertools.islice(remaining, size)):
        yield batch


def _names_in(header: Sequence[str]) -> list[str]:
    """A column without a heading is called by its position, as in column0."""
    digits = len(str(len(header) - 1))
    names = [text.strip() or f"column{index:0{digits}}" for index, text in enumerate(header)]
    counts = collections.Counter(map(fold, names))
    if repeated := [name for name, count in counts.items() if count > 1]:
        raise DataError(
            "Its header has the same name twice. Give each column a name of its own, in the "
            "first row or in the first after those to skip.",
            detail=f"The name is {repeated[0]!r:.80}.",
        )
    return names
