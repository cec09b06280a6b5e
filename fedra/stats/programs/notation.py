"""Writes a program's description as text on the driver, and reads it at a worker."""

import functools
import json
from typing import Any

import cattrs
import cattrs.preconf.json

from fedra.stats.programs import PROGRAMS
from fedra.stats.programs.base import Description

_MOST_CHARACTERS = 2**18
# No table, grid or model has more entries along one axis.
_LARGEST_SIZE = 10_000


@functools.lru_cache(maxsize=256)
def to_text(description: Description, *, is_secure: bool) -> str:
    (kind,) = (name for name, class_ in PROGRAMS.items() if class_ is type(description))
    return json.dumps([kind, is_secure, _converter().unstructure(description)])


def from_text(text: str) -> tuple[Description, bool] | None:
    """The description and whether its sums are secure, or None if the text is not one."""
    if len(text) > _MOST_CHARACTERS:
        return None
    try:
        kind, is_secure, fields = json.loads(text)
        return _converter().structure(fields, PROGRAMS[kind]), bool(is_secure)
    except (KeyError, ValueError, TypeError, RecursionError, cattrs.BaseValidationError):
        return None


@functools.cache
def _converter() -> cattrs.Converter:
    converter = cattrs.preconf.json.make_converter()
    converter.register_structure_hook(int, _size)
    return converter


def _size(value: Any, _: type) -> int:
    if not (isinstance(value, int) and 0 <= value <= _LARGEST_SIZE):
        raise ValueError(f"{value!r:.80} is not a size.")
    return value
