"""The types of parameter, and the options, that several commands share."""

import functools
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import attrs
import click

from fedra.data.tables.files import CsvOptions

Command = Callable[..., None]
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
        def with_group(**given: Any) -> None:
            group = kind(**{field: given.pop(field) for field in attrs.fields_dict(kind)})
            command(**given, **{name: group})

        for option in reversed(options):
            option(with_group)
        return with_group

    return decorate


json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON instead of a table.")
driver_credentials_option = click.option(
    "--credentials", type=FOLDER, help="A folder that `fedra certs` made for a driver."
)
csv_options = option_group(
    "csv",
    CsvOptions,
    click.option(
        "--delimiter",
        metavar="TEXT",
        help="What separates CSV fields, if it is not found by itself.",
    ),
    click.option(
        "--decimal", type=click.Choice([".", ","]), default=".", help="The decimal mark in CSV."
    ),
    click.option(
        "--skip-rows",
        type=click.IntRange(0),
        help="The lines above a CSV header, if they are not found by themselves.",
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
        help="A word, such as NA, for a missing value in CSV. Repeatable.",
    ),
)
