"""Reads cells as dates and times, on the machine that has the table.

A `date` is a count of days since 1970-01-01, a `datetime` one of microseconds since that day began
in UTC, and a `time` one of microseconds since midnight.
"""

import datetime
import re
from collections.abc import Iterator, Sequence

import numpy as np

from fedra.data.tables.chunks import CellPattern, cells_in
from fedra.data.tables.notation import Notation
from fedra.errors import DataError

KINDS = ("date", "datetime", "time")
MICROSECONDS_IN_DAY = 86_400_000_000

_MONTHS = [
    "jan(?:uary)?", "feb(?:ruary)?", "mar(?:ch)?", "apr(?:il)?", "may", "june?", "july?",
    "aug(?:ust)?", "sep(?:t|tember)?", "oct(?:ober)?", "nov(?:ember)?", "dec(?:ember)?",
]  # fmt: skip
_MONTH_NUMBERS = {month[:3].encode(): number for number, month in enumerate(_MONTHS, 1)}
_MONTH = rf"(?:{'|'.join(_MONTHS)})\.?"
_YEAR_LAST = r"(\d\d?)(?:[-/.]|\. )(\d\d?)(?:[-/.]|\. )\d{4}"
_DAY = (
    rf"\d{{4}}[-/.]\d\d?[-/.]\d\d?|{_YEAR_LAST}|\d\d?\.?[-/ ]?{_MONTH}[-/, ]*\d{{4}}"
    rf"|{_MONTH} \d\d?,? \d{{4}}"
)
_CLOCK = (
    r"(?P<hour>\d\d?):(?P<minute>\d\d)(?::(?P<second>\d\d)(?:[.,](?P<fraction>\d{1,9}))?)?"
    r"(?: ?(?P<half>[ap])m)?"
)
_ZONE = r"(?: ?(?:z|utc|(?P<sign>[-+])(?P<zone_hours>\d\d)(?::?(?P<zone_minutes>\d\d))?))?"
_AND_CLOCK = rf"(?:(?:t|,? |:){_CLOCK}{_ZONE})?"
_PATTERNS = {
    "date": CellPattern(_DAY),
    "datetime": CellPattern(f"(?:{_DAY}){_AND_CLOCK}"),
    "time": CellPattern(_CLOCK),
}
ANY_DATE = _PATTERNS["datetime"]
# Eight digits are a date only if they are used as one.
_USABLE = CellPattern(rf"(?P<day>{_DAY}|(?:19|20)\d{{6}}){_AND_CLOCK}")
_DAY_AND_MONTH = re.compile(rb"\0" + _YEAR_LAST.encode())
_EPOCH = datetime.datetime(1970, 1, 1)
_MICROSECOND = datetime.timedelta(microseconds=1)


def kind_of(chunks: Sequence[bytes]) -> str | None:
    """One of `KINDS`, if every cell has that form."""
    return next((kind for kind, form in _PATTERNS.items() if form.fits_all(chunks)), None)


def kind_of_value(text: str) -> str | None:
    return next((kind for kind, form in _PATTERNS.items() if form.matches(text.encode())), None)


def kind_when_used(text: str) -> str | None:
    """`date` or `datetime`, if some text can be used as one. Eight digits can."""
    found = _USABLE.matches(text.encode())
    return None if found is None else "datetime" if found["hour"] else "date"


def possible_orders(chunks: Sequence[bytes]) -> list[str]:
    """The orders of day and month that fit the cells. If the order does not matter, only one."""
    found = {pair for chunk in chunks for pair in _DAY_AND_MONTH.findall(chunk)}
    pairs = [(int(first), int(second)) for first, second in found]
    if all(first == second for first, second in pairs):
        return ["dmy"]
    firsts, seconds = zip(*pairs, strict=True)
    return [order for order, months in (("dmy", seconds), ("mdy", firsts)) if max(months) <= 12]


def parse(
    name: str, chunks: Sequence[bytes], notation: Notation, kind: str
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """For each chunk, its values, and a mask of the cells that are not of that kind."""
    orders = [notation.date_order] if notation.date_order else possible_orders(chunks)
    if len(orders) != 1:
        problem = "could have the day or the month first" if orders else "fit neither order"
        raise DataError(
            f"The dates in column {name!r} {problem}. Read the file with date_order='dmy' or 'mdy' "
            "(--date-order)."
        )
    for cells in map(cells_in, chunks):
        values = {cell: moment_in(cell, kind, orders[0]) if cell else 0 for cell in set(cells)}
        is_invalid = np.array([values[cell] is None for cell in cells])
        yield np.array([values[cell] or 0 for cell in cells], np.int64), is_invalid


def moment_in(cell: bytes, kind: str, order: str) -> int | None:
    """The value of a cell, or None if it is not of that kind.

    The date of a moment is its day in UTC, since Parquet and databases keep no other.
    """
    found = (_PATTERNS["time"] if kind == "time" else _USABLE).matches(cell)
    if found is None:
        return None
    try:
        clock = _clock_of(found)
        if kind == "time":
            return clock // _MICROSECOND
        day = _day_of(found["day"].lower(), order) - _EPOCH
    except ValueError:
        return None
    hours, minutes = (int(found[part] or 0) for part in ("zone_hours", "zone_minutes"))
    zone = datetime.timedelta(hours=hours, minutes=minutes)
    moment = day + clock + (zone if found["sign"] == b"-" else -zone)
    return moment.days if kind == "date" else moment // _MICROSECOND


def iso_text(values: np.ndarray, kind: str) -> np.ndarray:
    """Values of a kind as ISO 8601 text, in an array of bytes objects."""
    distinct, positions = np.unique(values, return_inverse=True)
    moments = distinct.astype("M8[D]" if kind == "date" else "M8[us]").tolist()
    texts = [(each.time() if kind == "time" else each).isoformat().encode() for each in moments]
    return np.array(texts, object)[positions]


def _day_of(text: bytes, order: str) -> datetime.datetime:
    parts = [text[:4], text[4:6], text[6:]] if text.isdigit() else re.findall(rb"\d+|[a-z]+", text)
    if parts[0].isdigit() and len(parts[0]) == 4:
        year, month, day = parts
    elif parts[0].isalpha() or (order == "mdy" and parts[1].isdigit()):
        month, day, year = parts
    else:
        day, month, year = parts
    return datetime.datetime(int(year), _MONTH_NUMBERS.get(month[:3]) or int(month), int(day))


def _clock_of(found: re.Match[bytes]) -> datetime.timedelta:
    hour, minute, second = (int(found[part] or 0) for part in ("hour", "minute", "second"))
    if found["half"]:
        if not 1 <= hour <= 12:
            raise ValueError("A clock with AM and PM has twelve hours.")
        hour = hour % 12 + (12 if found["half"].lower() == b"p" else 0)
    microsecond = int((found["fraction"] or b"")[:6].ljust(6, b"0"))
    return _EPOCH.replace(hour=hour, minute=minute, second=second, microsecond=microsecond) - _EPOCH
