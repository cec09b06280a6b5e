"""Reads a CSV file into columns of cells, on the machine that has the file."""

import csv
import gzip
import itertools
import re
import warnings
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, TextIO

import attrs

from fedra.data.tables.cells import Cells
from fedra.data.tables.chunks import chunk_of
from fedra.data.tables.readers import grids
from fedra.data.tables.readers.options import ReadOptions
from fedra.errors import DataError

# Where two fit equally well, the earlier wins, since a comma may be part of a number or a name.
_DELIMITERS = "\t;,|"
_LONGEST_FIELD = 2**21
_UNIT_SEPARATOR = "\x1f"


@attrs.frozen
class _Dialect:
    """How lines are split.

    Attributes:
        escape: What marks a quote inside quotes, if that is not doubled.
        is_padded: Whether spaces may follow a closing quote.
    """

    delimiter: str
    escape: str | None = None
    is_padded: bool = False

    def split(self, lines: Iterable[str], *, is_strict: bool = True) -> Any:
        delimiter = self.delimiter
        if self.is_padded:
            padding = re.compile(rf'" +(?={re.escape(delimiter)}|[\r\n]|$)')
            lines = (padding.sub('"', line) for line in lines)
        if len(delimiter) > 1:  # Python's reader takes only one character.
            lines = (line.replace(self.delimiter, _UNIT_SEPARATOR) for line in lines)
            delimiter = _UNIT_SEPARATOR
        return csv.reader(
            lines,
            delimiter=delimiter,
            escapechar=self.escape,
            skipinitialspace=delimiter != " ",
            strict=is_strict,
        )


class _BadQuoteError(DataError):
    """A quote is not where the dialect allows one."""


def read_csv(path: Path, options: ReadOptions) -> dict[str, Cells]:
    if options.delimiter in ("", '"', "\r", "\n"):
        raise DataError(f"{options.delimiter!r} cannot be the delimiter.")
    csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_FIELD))
    failures = []
    for quoting in ({}, {"is_padded": True}, {"escape": "\\"}):
        try:
            return _read(path, options, quoting)
        except _BadQuoteError as error:
            failures.append(error)
    raise DataError(failures[0].message, detail=failures[0].detail)


def _read(path: Path, options: ReadOptions, quoting: dict[str, Any]) -> dict[str, Cells]:
    opened: Any = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with opened(path, "rt", encoding=options.encoding, newline="") as file:
            return _columns_in(file, path, options, quoting)
    except (UnicodeError, LookupError) as error:
        name = "UTF-8" if options.encoding == "utf-8" else repr(options.encoding)
        raise DataError(
            f"It is not text in the encoding {name}. Give the one that it has, such as "
            "encoding='cp1252' (--encoding).",
            detail=str(error),
        ) from None
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise DataError("It is not an intact gzip file.", detail=str(error)) from None


def _columns_in(
    file: TextIO, path: Path, options: ReadOptions, quoting: dict[str, Any]
) -> dict[str, Cells]:
    first = file.readline().removeprefix("\ufeff")
    chunk_of([first])  # This refuses UTF-16 that has no byte order mark, before its lines mislead.
    told_by_excel = re.fullmatch(r'"?sep=(.)"?\1*\s*', first, re.IGNORECASE)
    skipped = max(options.skip_rows or 0, int(bool(told_by_excel)))
    lines = itertools.islice(itertools.chain([first], file), skipped, None)
    head = list(itertools.islice(lines, grids.LINES_LOOKED_AT))
    given = options.delimiter or (told_by_excel and told_by_excel[1])
    delimiter = given.replace("\\t", "\t") if given else _likeliest_delimiter(head, options)
    dialect = _Dialect(delimiter, **quoting)
    numbered = _numbered(dialect.split(itertools.chain(head, lines)), skipped, path)
    columns = grids.columns_of(
        numbered,
        options,
        str(path),
        delimiter=delimiter,
        has_row_names=_has_row_names(head, dialect),
    )
    # A name may have a comma in it, so that is a sign of trouble only if it is the one name.
    if (
        not given
        and len(columns) == 1
        and re.search(r"[;\t,]", "".join(columns))
        and '"' not in first
    ):
        raise DataError(
            "Its header does not split into columns. Check that each row has the same number of "
            "fields, or give the file's delimiter, decimal mark or rows to skip.",
            detail=f"The header reads as {list(columns)!r:.200}.",
        )
    return columns


def _likeliest_delimiter(head: list[str], options: ReadOptions) -> str:
    """The one that splits the most lines into the usual number of fields, which is not one.

    A title may happen to split like the rows. So of two that fit equally well, one wins if its
    first row of the usual width has names, and the next row is as wide.
    """

    def fit(delimiter: str) -> tuple[bool, int, bool]:
        try:
            grid = list(_Dialect(delimiter).split(head, is_strict=False))
        except csv.Error:
            return False, 0, False
        filled = [row for row in grid if not grids.is_blank(row)]
        width, widths = grids.usual_width(grid), list(map(len, filled))
        is_split = width > 1 and not (delimiter == "," == options.decimal and widths[0] == 1)
        top = list(itertools.dropwhile(lambda row: len(row) != width, filled))[:2]
        has_header = len(top) == 2 and len(top[1]) == width and _is_all_names(top[0])
        return is_split, widths.count(width) - len(widths), has_header

    return max(_DELIMITERS, key=fit)


def _has_row_names(head: list[str], dialect: _Dialect) -> bool:
    """Whether it is as R writes it: each row starts with a quoted name, which has no heading."""
    lines = [line for line in head if line.strip()]
    if len(lines) < 2 or not all(line.startswith('"') for line in lines[:2]):
        return False
    try:
        header, *rows = dialect.split(lines, is_strict=False)
    except csv.Error:
        return False
    rows = rows[:-1] or rows  # The last may be cut short.
    is_one_short = {len(row) for row in rows} == {len(header) + 1}
    are_named = is_one_short and len({row[0] for row in rows}) == len(rows)
    return are_named and any(row[-1].strip() for row in rows) and not _is_all_names(rows[0])


def _is_all_names(row: list[str]) -> bool:
    """Whether it could be a header, below a title."""
    return all(re.search(r"[^\W\d]", cell) for cell in row)


def _numbered(reader: Any, skipped: int, path: Path) -> Iterator[grids.Line]:
    number, delimiter = skipped + 1, reader.dialect.delimiter
    try:
        for row in reader:
            following = skipped + reader.line_num + 1
            if following > number + 1 and _may_hide_rows(row, delimiter):
                warnings.warn(
                    f"{path}: lines {number} to {following - 1} are read as one row, because a "
                    "quoted field spans them. Check that its quotes are meant as such.",
                    stacklevel=1,
                )
            yield number, row
            number = following
    except csv.Error as error:
        raise _BadQuoteError(
            f"The row that starts on line {number} has a quote that is not closed, or not at the "
            "end of its field. Put the field in quotes, and double each quote inside it.",
            detail=str(error),
        ) from None


def _may_hide_rows(row: list[str], delimiter: str) -> bool:
    """Whether a field has as many delimiters as whole rows would have, if a stray quote took it."""
    between = len(row) - 1
    return between > 0 and any(
        "\n" in cell and cell.count(delimiter) == between * cell.count("\n") for cell in row
    )
