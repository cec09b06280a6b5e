"""Gathers rows of cells into columns, a batch at a time, so that memory follows the text."""

import collections
import datetime
import decimal
import itertools
import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import attrs
import numpy as np

from fedra.data.tables import decimal_marks
from fedra.data.tables.cells import Cells, Run
from fedra.data.tables.chunks import cells_in, chunk_of
from fedra.data.tables.headings import fold
from fedra.data.tables.notation import Notation
from fedra.data.tables.readers.options import ReadOptions
from fedra.errors import DataError

_CELLS_AT_ONCE = 2**13
_FEWEST_ROWS_AT_ONCE = 64
_SMALL_CHUNK_BYTES = 2**15


class StoredNumber(str):
    """The text of a number that a workbook or a database held as a number."""

    __slots__ = ()


@attrs.frozen
class _Column:
    """A column's chunks. Stored numbers are apart, since their points say nothing about the text's.

    Attributes:
        is_stored: A mask of the rows that are in `numbers`, if both parts have some.
    """

    text: tuple[bytes, ...] = ()
    numbers: tuple[bytes, ...] = ()
    is_stored: np.ndarray | None = None

    def cells(self, notation: Notation) -> Cells:
        text = Run(self.text, notation)
        numbers = Run(self.numbers, attrs.evolve(notation, has_stored_numbers=True))
        if self.is_stored is None:
            return Cells.of_run(text if self.text else numbers)
        return Cells.interleaved([text, numbers], self.is_stored)


def columns_of(
    header: Sequence[str],
    rows: Iterable[Sequence[str]],
    options: ReadOptions,
    delimiter: str | None = None,
) -> dict[str, Cells]:
    """The columns of rows that are each as long as the header."""
    names = _names_in(header)
    words = {word.strip() for word in options.missing}
    chunks: list[list[bytes]] = [[] for _ in header]
    stored_rows: list[list[np.ndarray]] = [[] for _ in header]
    start = 0
    for batch in _batches(rows, max(_CELLS_AT_ONCE // len(header), _FEWEST_ROWS_AT_ONCE)):
        for index, given in enumerate(zip(*batch, strict=True)):
            if StoredNumber in map(type, given):
                is_stored = [isinstance(cell, StoredNumber) for cell in given]
                stored_rows[index].append(start + np.flatnonzero(is_stored))
            cells = list(map(str.strip, given))
            if words and not words.isdisjoint(cells):
                cells = ["" if cell in words else cell for cell in cells]
            _append(chunks[index], chunk_of(cells))
        start += len(batch)
    if not chunks[0]:
        raise DataError("It has no rows below its header.")
    parts = list(map(_text_and_numbers, chunks, stored_rows))
    notation = decimal_marks.notation_of_file(options.notation, [x.text for x in parts], delimiter)
    return {
        name: part.cells(notation)
        for name, heading, own, part in zip(names, header, chunks, parts, strict=True)
        if heading.strip() or any(chunk.strip(b"\0") for chunk in own)
    }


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


def _text_and_numbers(chunks: list[bytes], stored_rows: list[np.ndarray]) -> _Column:
    if not stored_rows:
        return _Column(text=tuple(chunks))
    lengths = [chunk.count(0) - 1 for chunk in chunks]
    is_stored = np.zeros(sum(lengths), bool)
    is_stored[np.concatenate(stored_rows)] = True

    def chunks_of(rows: np.ndarray) -> tuple[bytes, ...]:
        pairs = zip(chunks, np.split(rows, np.cumsum(lengths)), strict=False)
        chosen = (itertools.compress(cells_in(c), own.tolist()) for c, own in pairs if own.any())
        return tuple(b"\0".join([b"", *cells, b""]) for cells in chosen)

    text = chunks_of(~is_stored)
    if not any(b"." in chunk or b"," in chunk for chunk in text):
        return _Column(numbers=tuple(chunks))
    return _Column(text, chunks_of(is_stored), is_stored)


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
