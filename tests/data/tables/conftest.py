import itertools

import pytest

import fedra as fd


@pytest.fixture
def read(tmp_path):
    """Saves some text as a new file, and reads it."""
    numbers = itertools.count()

    def read(text, suffix=".csv", **options):
        path = tmp_path / f"site{next(numbers)}{suffix}"
        path.write_text(text, "utf-8")
        return fd.ClientData.from_file(path, **options)

    return read


@pytest.fixture
def column(read):
    """Reads some cells as the column `x`, beside `n`, which numbers the rows."""

    def column(cells, **options):
        return read("x;n\n" + "".join(f"{cell};{n}\n" for n, cell in enumerate(cells)), **options)

    return column
