"""The types of parameter, and the options, that several commands share."""

import functools
import math
import re
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any

import attrs
import click

from fedra.data.tables.notation import DATE_ORDERS, DECIMAL_MARKS, THOUSANDS_MARKS
from fedra.data.tables.readers.options import ReadOptions

Command = Callable[..., Any]
Decorator = Callable[[Command], Command]

FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
FOLDER = click.Path(exists=True, file_okay=False, path_type=Path)
# These two need not exist yet.
OUTPUT_FILE = click.Path(dir_okay=False, path_type=Path)
OUTPUT_FOLDER = click.Path(file_okay=False, path_type=Path)

_POWERS = {"": 0, "k": 1, "m": 2, "g": 3, "t": 4}


def split_commas(text: str) -> list[str]:
    """The distinct items of a comma-separated list, in order."""
    return list(dict.fromkeys(item.strip() for item in text.split(",") if item.strip()))


class _List(click.ParamType):  # type: ignore[type-arg]  # It is generic only in newer releases.
    """Items with commas between them. A configuration file may give a list instead."""

    name = "list"

    def convert(self, value: Any, param: Any, ctx: Any) -> tuple[str, ...]:
        return tuple(split_commas(value) if isinstance(value, str) else value)


class _Finite(click.FloatRange):
    """NaN would pass the check of any range."""

    def convert(self, value: Any, param: Any, ctx: Any) -> Any:
        if not math.isfinite(number := super().convert(value, param, ctx)):
            self.fail(f"{value} is not a finite number.", param, ctx)
        return number


LIST = _List()
POSITIVE = _Finite(0, min_open=True)
FRACTION = _Finite(0, 1, min_open=True, max_open=True)


def size(text: str) -> int:
    """The number of bytes in a size such as 500MB or 4GiB."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?([kmgt]i?|)b?", text.lower())
    if match is None:
        raise ValueError(
            f"{text!r} is not a size. Write a number of bytes, or as in 500MB or 4GiB."
        )
    number, unit = match.groups()
    base = 1024 if unit.endswith("i") else 1000
    return int(float(number) * base ** _POWERS[unit[:1]])


def seconds_option(flag: str, default: float, text: str) -> Decorator:
    seconds = click.FloatRange(0, 10**6, min_open=True)
    return click.option(flag, type=seconds, metavar="SECONDS", default=default, help=text)


def output_option(text: str) -> Decorator:
    return click.option("-o", "--output", type=OUTPUT_FILE, required=True, help=text)


def option_group(name: str, kind: type[attrs.AttrsInstance], *options: Decorator) -> Decorator:
    """Adds options to a command, which gets them as one argument `name`, an instance of `kind`."""

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def with_group(**given: Any) -> Any:
            group = kind(**{field: given.pop(field) for field in attrs.fields_dict(kind)})
            return command(**given, **{name: group})

        for option in reversed(options):
            option(with_group)
        return with_group

    return decorate


json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON instead of a table.")
driver_credentials_option = click.option(
    "--credentials", type=FOLDER, help="A folder that `fedra certs` made for a driver."
)


@attrs.frozen
class ReadFlags:
    """The flags that say how to read datasets. Some may start with a dataset's name and =."""

    delimiter: str | None
    decimal: str
    thousands: str | None
    date_order: str | None
    skip_rows: int | None
    encoding: str
    missing: tuple[str, ...]
    types: Sequence[str]
    table: Sequence[str]
    query: Sequence[str]

    def options_for(self, dataset: str = "", datasets: Collection[str] = ()) -> ReadOptions:
        """The options of one among some datasets."""
        shared, own = _shared_and_own(self.types, dataset, datasets)
        particular: dict[str, Any] = {
            "types": dict(map(_column_and_type, [*shared, *own])),
            "table": value_for(self.table, dataset, datasets, "--table"),
            "query": value_for(self.query, dataset, datasets, "--query"),
        }
        return ReadOptions(**attrs.asdict(self, recurse=False) | particular)


def value_for(
    entries: Sequence[str], dataset: str, datasets: Collection[str], flag: str
) -> str | None:
    """What a flag of the form [NAME=]VALUE says for one dataset."""
    shared, own = _shared_and_own(entries, dataset, datasets)
    if len(set(shared)) > 1 or len(set(own)) > 1:
        raise click.BadParameter(
            "A dataset can have only one. Write NAME=VALUE for each.", param_hint=flag
        )
    return next(iter(own or shared), None)


def _shared_and_own(
    entries: Sequence[str], dataset: str, datasets: Collection[str]
) -> tuple[list[str], list[str]]:
    """The values that are for every dataset, and those that are for this one."""
    shared, own = [], []
    for entry in entries:
        name, _, value = entry.partition("=")
        if not value or name not in datasets:
            shared.append(entry)
        elif name == dataset:
            own.append(value)
    return shared, own


def _column_and_type(entry: str) -> tuple[str, str]:
    match = re.fullmatch(r"(.+?):(\w+|(?:date|datetime|time)\(.+\))", entry, re.DOTALL)
    if match is None:
        raise click.BadParameter(f"{entry!r} should be COLUMN:TYPE.", param_hint="--type")
    return match[1], match[2]


read_options = option_group(
    "reading",
    ReadFlags,
    click.option(
        "--delimiter",
        metavar="TEXT",
        help="What separates CSV fields, if it is not found by itself.",
    ),
    click.option(
        "--decimal",
        type=click.Choice(DECIMAL_MARKS),
        default=".",
        help="The decimal mark in a number such as 1,234.",
    ),
    click.option(
        "--thousands", type=click.Choice(THOUSANDS_MARKS), help="The mark between thousands."
    ),
    click.option(
        "--date-order",
        type=click.Choice(DATE_ORDERS),
        help="Whether the day or the month comes first in a date such as 01/02/2020.",
    ),
    click.option(
        "--skip-rows",
        type=click.IntRange(0),
        help="The lines above a header, if they are not found by themselves.",
    ),
    click.option(
        "--encoding",
        metavar="NAME",
        default="utf-8",
        help="The encoding of CSV, such as cp1252 or utf-16.",
    ),
    click.option(
        "--missing",
        metavar="WORD",
        multiple=True,
        help="A word, such as NA, for a missing value. Repeatable.",
    ),
    click.option(
        "--type",
        "types",
        metavar="[NAME=]COLUMN:TYPE",
        multiple=True,
        help="A column's type, such as str, float64, date or date(%d.%m.%y). Repeatable.",
    ),
    click.option(
        "--table",
        metavar="[NAME=]TABLE",
        multiple=True,
        help="The sheet of a workbook, or the table of a database, to read.",
    ),
    click.option(
        "--query",
        metavar="[NAME=]SQL",
        multiple=True,
        help="A SELECT that makes the dataset from its files, sheets or database.",
    ),
)
