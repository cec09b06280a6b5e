"""Chunks: many cells of one column in one bytes object, on the machine that has the table.

A chunk has a NUL before, between and after its cells, so it takes as much memory as the cells did
in their file, and one regular expression can look through all of them.
"""

import re
from collections.abc import Iterable, Sequence

import numpy as np

from fedra.errors import DataError


def chunk_of(cells: Sequence[str]) -> bytes:
    chunk = "\0".join(["", *cells, ""]).encode()
    if chunk.count(0) != len(cells) + 1:
        raise DataError("It has NUL characters. If it is text, give its encoding (--encoding).")
    return chunk


def cells_in(chunk: bytes) -> list[bytes]:
    return chunk.split(b"\0")[1:-1]


def empty_in(chunk: bytes) -> np.ndarray:
    """A mask of the cells that have no text."""
    return np.diff(np.flatnonzero(np.frombuffer(chunk, np.uint8) == 0)) == 1


class CellPattern:
    """A regular expression for a whole cell, which ignores case."""

    def __init__(self, pattern: str) -> None:
        self.matches = re.compile(pattern.encode(), re.IGNORECASE).fullmatch
        self._find = re.compile(rf"\0(?:{pattern})\0".encode(), re.IGNORECASE).search
        self._find_other = re.compile(rf"\0(?!(?:{pattern})?\0|\Z)".encode(), re.IGNORECASE).search

    def fits_all(self, chunks: Iterable[bytes]) -> bool:
        """Whether each cell matches, or is empty."""
        return not any(map(self._find_other, chunks))

    def fits_any(self, chunks: Iterable[bytes]) -> bool:
        return any(map(self._find, chunks))
