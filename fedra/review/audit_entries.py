"""Reads the entries of a worker's audit log, one line at a time."""

import datetime
import gzip
import itertools
import json
import warnings
import zlib
from collections.abc import Iterator
from pathlib import Path
from types import NoneType
from typing import IO, Any

import attrs

from fedra.errors import FormatError

_GZIP_START = b"\x1f\x8b"
# This keeps memory flat for a file that is no log, and has no lines.
_LONGEST_LINE = 2**26


@attrs.frozen
class Use:
    """What one entry says about one dataset.

    Attributes:
        columns: The columns that were read, or None for all of them.
        filtered: The columns that filters tested.
    """

    dataset: str
    columns: tuple[str, ...] | None
    filtered: tuple[str, ...]
    rows: int | None


@attrs.frozen
class Entry:
    """One line of the log. The name of its program is the driver's claim."""

    time: datetime.datetime
    event: str
    driver: str | None
    digest: str | None
    program: str | None
    reason: str | None
    kinds: tuple[str, ...]
    uses: tuple[Use, ...]


def entries_in(path: Path) -> Iterator[Entry]:
    """The entries of a log, which may be compressed with gzip.

    A damaged line is a `FormatError`. A last line that is cut off only gives a warning, since a
    worker may be writing it.
    """
    with path.open("rb") as file:
        is_compressed = file.peek(2).startswith(_GZIP_START)
        lines = _lines_of(gzip.GzipFile(fileobj=file) if is_compressed else file, path)
        for number, line in lines:
            if line.isspace():
                continue
            try:
                yield _entry(json.loads(line))
            except (OverflowError, RecursionError, TypeError, ValueError) as error:
                is_unreadable = isinstance(error, json.JSONDecodeError | UnicodeDecodeError)
                if is_unreadable and not line.endswith(b"\n"):
                    warnings.warn(_cut_off(path, number), stacklevel=1)
                else:
                    reason = "it is not JSON" if is_unreadable else f"{error!s:.200}"
                    raise _damaged(path, number, reason) from None


def to_time(text: str) -> datetime.datetime:
    """An ISO 8601 date or time. Without a zone, it is in UTC, as the log is."""
    time = datetime.datetime.fromisoformat(text)
    return time.astimezone(datetime.UTC) if time.tzinfo else time.replace(tzinfo=datetime.UTC)


def _lines_of(file: IO[bytes] | gzip.GzipFile, path: Path) -> Iterator[tuple[int, bytes]]:
    for number in itertools.count(1):
        try:
            line = file.readline(_LONGEST_LINE)
        except EOFError:
            warnings.warn(_cut_off(path, number), stacklevel=1)
            return
        except (gzip.BadGzipFile, zlib.error):
            raise _damaged(path, number, "it cannot be decompressed") from None
        if len(line) == _LONGEST_LINE:
            raise _damaged(path, number, "it is too long")
        if not line:
            return
        yield number, line


def _entry(fields: Any) -> Entry:
    if not isinstance(fields, dict):
        raise TypeError("it is not a JSON object")
    # A result lists its datasets. A request about one dataset has that one's fields in the entry.
    views = _field(fields, "data", list, NoneType) or [fields] * ("dataset" in fields)
    return Entry(
        time=to_time(_field(fields, "time", str)),
        event=_field(fields, "event", str),
        driver=_field(fields, "driver", str, NoneType),
        digest=_field(fields, "digest", str, NoneType),
        program=_field(fields, "program", str, NoneType),
        reason=_field(fields, "reason", str, NoneType),
        kinds=_texts(fields, "kinds"),
        uses=tuple(map(_use, views)),
    )


def _use(view: Any) -> Use:
    if not isinstance(view, dict):
        raise TypeError("its field 'data' is not a list of objects")
    tests = _field(view, "filters", list, NoneType) or []
    if not all(isinstance(test, list) and test for test in tests):
        raise TypeError("its field 'filters' is not a list of filters")
    # A derived column is made from others, which are the ones that the site knows.
    derived = [x for x in _field(view, "derived", list, NoneType) or [] if isinstance(x, dict)]
    columns = (*_texts(view, "columns"), *(name for x in derived for name in _texts(x, "columns")))
    return Use(
        dataset=_field(view, "dataset", str),
        columns=None if view.get("columns", ()) is None else columns,
        filtered=tuple(str(test[0]) for test in tests),
        rows=_field(view, "rows", int, NoneType),
    )


def _field(fields: dict[str, Any], name: str, *kinds: type) -> Any:
    value = fields.get(name)
    if type(value) not in kinds:
        raise TypeError(
            f"its field {name!r} is {'missing' if value is None else 'of a wrong type'}"
        )
    return value


def _texts(fields: dict[str, Any], name: str) -> tuple[str, ...]:
    return tuple(map(str, _field(fields, name, list, NoneType) or ()))


def _cut_off(path: Path, number: int) -> str:
    return f"Line {number} of {path} is cut off, and is left out."


def _damaged(path: Path, number: int, reason: str) -> FormatError:
    return FormatError(f"Line {number} of {path} is not an entry of an audit log: {reason}.")
