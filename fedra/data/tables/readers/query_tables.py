"""Works out which files and sheets each table of a site's query stands for."""

import collections
from collections.abc import Mapping, Sequence
from pathlib import Path

from fedra.data.tables.headings import fold
from fedra.data.tables.readers import queries
from fedra.errors import DataError

# What a query calls the rows of all the files together.
ALL_FILES = "data"

# A file, and one of its sheets unless it is the only one that has rows.
Part = tuple[Path, str | None]


def parts_of_tables(query: str, sheets: Mapping[Path, Sequence[str]]) -> dict[str, list[Part]]:
    """The parts of each table that a query names, given each file and the sheets that it has.

    A sheet goes by its name, and a file by its name with or without the extension.
    """
    named: dict[str, list[Part]] = collections.defaultdict(list)
    for path, own in sheets.items():
        for sheet in own:
            named[fold(sheet)].append((path, sheet))
        stem = Path(path.name.removesuffix(".gz")).stem
        for name in {fold(stem), fold(path.name)} - set(map(fold, own)):
            named[name].append((path, None))
    used = queries.tables_in(query, [*named, ALL_FILES])
    parts = {name: named[fold(name)] for name in used}
    for name in used:
        if fold(name) == ALL_FILES:
            parts[name] = _all_files(list(sheets), parts[name], parts)
    return parts


def _all_files(paths: list[Path], own: list[Part], used: Mapping[str, list[Part]]) -> list[Part]:
    """What `data` stands for, where `own` are the files and sheets that have this name too."""
    if not own or len(used) == 1:
        return [(path, dict(own).get(path)) for path in paths]
    unread = set(paths) - {path for parts in used.values() for path, _ in parts}
    if unread:
        raise DataError(
            f"The query's table {ALL_FILES} could be all the files together, or only "
            f"{own[0][0].name}, which would leave out {min(unread).name}. Rename that file or its "
            "sheet, or name a file with its extension and between double quotes."
        )
    return own
