"""Limits on reading a sequence of unknown length, beyond which it is assumed to be endless.

They apply to the arguments of a call on the driver, and to the datasets that a leaf makes wherever
it runs.
"""

from collections.abc import Iterable, Sized
from typing import Any

import numpy as np

from fedra.errors import TypeCheckError

MAX_UNKNOWN_LENGTH = 1_000_000
MAX_UNKNOWN_BYTES = 2**31

LIMITS = f"{MAX_UNKNOWN_LENGTH:,} elements or {MAX_UNKNOWN_BYTES >> 30} GiB"


def read_to_end(elements: Iterable[Any], where: str) -> list[Any]:
    """The elements as a list. `where` names them in the error, if they go on past the limits."""
    if isinstance(elements, Sized):
        return list(elements)
    found, size = [], 0
    for element in elements:
        found.append(element)
        size += _bytes_in(element)
        if len(found) > MAX_UNKNOWN_LENGTH or size > MAX_UNKNOWN_BYTES:
            raise TypeCheckError(
                f"{where} does not tell its length, and goes on past {LIMITS}, so it may be "
                "endless. Limit it, or pass it as a list."
            )
    return found


def _bytes_in(element: Any) -> int:
    if isinstance(element, np.ndarray):
        return element.nbytes
    if isinstance(element, bytes | str):
        return len(element)
    parts = element.values() if isinstance(element, dict) else element
    return sum(map(_bytes_in, parts)) if isinstance(element, dict | list | tuple) else 0
