"""Kinds of parameter, and options, that several commands take."""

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
SECONDS = click.FloatRange(0, 10**6, min_open=True)

_UNITS = {
    "": 1,
    **{
        prefix + suffix: base**power
        for power, prefix in enumerate("kmgt", 1)
        for suffix, base in (("", 1000), ("i", 1024))
    },
}


def listed(text: str) -> list[str]:
    """The distinct items of a list with commas."""
    return list(dict.fromkeys(item.strip() for item in text.split(",") if item.strip()))


def size(text: str) -> int:
    """The bytes in a size such as 500MB or 4GiB."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?([kmgt]i?|)b?", text.lower())
    if match is None:
        raise ValueError(
            f"{text!r} is not a size. Write a number of bytes, or as in 500MB or 4GiB."
        )
    return int(float(match[1]) * _UNITS[match[2]])


def bundled(name: str, kind: type[attrs.AttrsInstance], *options: Decorator) -> Decorator:
    """Adds options to a command, which gets them together as `name`: the fields of a `kind`."""

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def with_bundle(**given: Any) -> None:
            bundle = kind(**{field: given.pop(field) for field in attrs.fields_dict(kind)})
            command(**given, **{name: bundle})

        for option in reversed(options):
            option(with_bundle)
        return with_bundle

    return decorate


csv_options = bundled(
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
