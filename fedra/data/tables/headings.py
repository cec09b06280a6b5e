"""Matches the names that users give with a table's headings, which may be any text."""

import difflib
import re
import unicodedata
from collections.abc import Collection, Sequence

from fedra.errors import DataError
from fedra.types.core import NAME_PATTERN


def fold(text: str | bytes) -> str:
    """Normalizes text for comparison, so that case, outer spaces and Unicode forms do not count."""
    decoded = text.decode(errors="replace") if isinstance(text, bytes) else text
    return unicodedata.normalize("NFKC", decoded).strip().casefold()


def find_column(table: Collection[str], column: str) -> str:
    """The table's own name for a column, which may differ in case and spaces, or be its field's."""
    if column in table:
        return column
    matches = matching_columns(table, column)
    if len(matches) > 1:
        raise DataError(f"Column {column!r} could be any of {matches}. Give its exact name.")
    if not matches:
        # In a file without a header the names are data, so only the error's detail has them.
        names = difflib.get_close_matches(column, table, n=20, cutoff=0)
        raise DataError(
            f"There is no column {column!r}. Check the name, and that no title or wrong delimiter "
            "hides the file's header.",
            detail=f"The columns include {names}.",
        )
    return matches[0]


def matching_columns(table: Collection[str], column: str) -> list[str]:
    wanted = fold(column)
    if matches := [name for name in table if fold(name) == wanted]:
        return matches
    return [
        name
        for name, field in zip(table, field_names(list(table)), strict=True)
        if fold(name).split() == wanted.split() or fold(field) == wanted
    ]


def field_names(headings: Sequence[str]) -> list[str]:
    """A distinct name for each heading that a struct's field can have, such as Height_cm."""
    taken, names = set(headings), []
    for heading in headings:
        name = heading
        if not (heading.isprintable() and re.fullmatch(NAME_PATTERN, heading)):
            name = "_".join(re.findall(r"\w+", heading)) or "column"
            while name in taken:
                name += "_"
            taken.add(name)
        names.append(name)
    return names
