"""Finds the table in a grid of text, which is the lines of a CSV file or the rows of a sheet.

Only blank rows are left out in silence. Any other that is not read as data gets a warning.
"""

import collections
import itertools
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence

from fedra.data.tables import date_cells, number_cells
from fedra.data.tables.cells import Cells
from fedra.data.tables.readers import rows
from fedra.data.tables.readers.options import ReadOptions
from fedra.errors import DataError

# The number of a row's line, from 1, and its cells.
Line = tuple[int, list[str]]

LINES_LOOKED_AT = 200
_MOST_TITLES = 50
_TOTAL = re.compile(r"(?:grand )?totals?:?|sum:?", re.IGNORECASE)


def columns_of(
    lines: Iterable[Line],
    options: ReadOptions,
    where: str,
    *,
    delimiter: str | None = None,
    has_row_names: bool = False,
) -> dict[str, Cells]:
    """The columns below the header. Warnings call the grid `where`.

    Args:
        has_row_names: Whether the header is the first row, and lacks a name for the first column.
    """
    remaining = itertools.dropwhile(lambda line: is_blank(line[1]), lines)
    head = list(itertools.islice(remaining, LINES_LOOKED_AT))
    if not head:
        raise DataError("It is empty: it has no header and no rows.")
    is_told = options.skip_rows is not None
    position = 0 if is_told or has_row_names else _position_of_header([row for _, row in head])
    number, header = head[position]
    if position:
        _warn(
            f"{where}: line {number} is taken for the header, and the lines above it for titles. "
            f"To confirm that, give skip_rows={number - 1} (--skip-rows)."
        )
    if not is_told and _looks_like_data(header):
        _warn(
            f"{where}: line {number} is taken for the header, but looks like data. If the file has "
            f"no header, add one. Otherwise give skip_rows={number - 1} (--skip-rows)."
        )
    words = {"", *map(str.strip, options.missing)}
    if not is_told and _starts_with_header([row for _, row in head[position + 1 :]], words):
        below = head[position + 1][0]
        _warn(
            f"{where}: line {below} is read as data, but looks like a header. If the lines above "
            f"it are titles, give skip_rows={below - 1} (--skip-rows), and otherwise {number - 1}."
        )
    if has_row_names:
        header = ["", *header]
    body = _body(itertools.chain(head[position + 1 :], remaining), header, where)
    if len(header) > 1 and len(words) > 1:  # In a lone column, such a row is a missing value.
        body = _with_a_value(body, words, where)
    return rows.columns_of(header, body, options, delimiter)


def is_blank(row: Sequence[str]) -> bool:
    return not any(map(str.strip, row))


def usual_width(grid: Sequence[Sequence[str]]) -> int:
    """The number of fields that most rows have, or the greatest of several such."""
    widths = collections.Counter(len(row) for row in grid if not is_blank(row))
    return max(widths, key=lambda width: (widths[width], width), default=0)


def _position_of_header(grid: Sequence[Sequence[str]]) -> int:
    """The first row that spans the table, if the rows above it are titles. Otherwise the first."""
    width, used = usual_width(grid), max(map(_extent, grid))

    def spans_table(row: Sequence[str]) -> bool:
        filled = sum(bool(cell.strip()) for cell in row)
        is_full = _extent(row) >= min(used, width) or 2 * filled > min(used, width)
        return len(row) >= min(used, width) and is_full

    position = next((at for at, row in enumerate(grid[:_MOST_TITLES]) if spans_table(row)), 0)
    names = {cell.strip() for cell in grid[position]}

    def is_title(row: Sequence[str]) -> bool:
        cells = [cell.strip() for cell in row if cell.strip()]
        return len(cells) < 2 or not (_is_value(cells[0]) or names.issuperset(cells))

    # A header may have numbers in it, if it starts with a name and no other header is above it.
    is_set_apart = _extent(grid[position - 1]) < 2 and not _is_value(grid[position][0].strip())
    is_header = is_set_apart or not _looks_like_data(grid[position])
    return position if is_header and all(map(is_title, grid[:position])) else 0


def _extent(row: Sequence[str]) -> int:
    return max((number for number, cell in enumerate(row, 1) if cell.strip()), default=0)


def _is_value(cell: str) -> bool:
    is_number = number_cells.NUMBER.matches(cell.replace(",", ".").encode())
    return bool(is_number or date_cells.kind_of_value(cell))


def _looks_like_data(row: Sequence[str]) -> bool:
    """Whether it has numbers or dates, unless they count up as years and positions do."""
    values = [cell for cell in map(str.strip, row) if _is_value(cell)]
    if len(values) > 1 and all(value.isdecimal() and len(value) < 10 for value in values):
        return any(int(b) - int(a) != 1 for a, b in itertools.pairwise(values))
    return bool(values)


def _starts_with_header(grid: Sequence[Sequence[str]], missing: set[str]) -> bool:
    """Whether the first row has only names, of which one stands above nothing but values."""
    first, *others = [list(map(str.strip, row)) for row in grid] or [[]]
    if len(first) < 2 or any(cell in missing or _is_value(cell) for cell in first):
        return False
    below = (set(cells) - missing for cells in zip(*filter(any, others), strict=False))
    return any(cells and all(map(_is_value, cells)) for cells in below)


def _with_a_value(body: Iterable[list[str]], missing: set[str], where: str) -> Iterator[list[str]]:
    left_out = 0
    for row in body:
        if missing.issuperset(map(str.strip, row)):
            left_out += 1
        else:
            yield row
    if left_out:
        _warn(f"{where}: rows with no value at all are left out: {left_out}.")


def _body(lines: Iterable[Line], header: list[str], where: str) -> Iterator[list[str]]:
    width, first_name = len(header), header[0]
    blanks, repeats = 0, []
    last = header
    for number, row in lines:
        if len(row) != width or row[0] == first_name or not row[0].strip():
            if is_blank(row):
                blanks += 1
                continue
            if width > 1 and [cell.lstrip("\ufeff") for cell in row] == header:
                repeats.append(number)
                continue
            if len(row) < _extent(header) or not is_blank(row[width:]):
                raise DataError(
                    f"Line {number} has {len(row)} fields, but the header has {width}. Give each "
                    "row the same number of fields, or give the file's delimiter, decimal mark or "
                    "rows to skip. If two exports are in one file, save each as a file of its own."
                )
        if blanks and width == 1:  # Then a blank row is how a missing value looks.
            yield from [[""]] * blanks
        blanks, last = 0, row
        yield row if len(row) == width else [*row, *[""] * width][:width]
    if repeats:
        _warn(f"{where}: lines {repeats!s:.80} repeat the header, and are not read as data.")
    if last is not header and _TOTAL.fullmatch(next(filter(None, map(str.strip, last)))):
        _warn(f"{where}: the last row looks like a total, but is read as data. Remove it if it is.")


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=1)
