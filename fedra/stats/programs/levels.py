"""Finds a column's categories from a sum, so that the driver does not learn which site has which.

The sum is an invertible Bloom lookup table (Goodrich and Mitzenmacher, 2011). Each row adds its
text to a few cells that its hash picks. A cell that got only one category shows it, and taking that
category out of its other cells uncovers the next.
"""

from typing import Any

import attrs
import numpy as np

from fedra.arrays import extensions
from fedra.arrays import namespace as xp
from fedra.arrays.array import Array
from fedra.data.views import Spelled
from fedra.stats.programs.base import Description, one_hot
from fedra.types import TensorType

MOST_LEVELS = 100
_WORDS = Spelled.BYTES // 8
_TABLES, _BITS = 4, 6
_LOW = 2**32 - 1


@attrs.frozen
class LevelSketch(Description):
    """A client with over `MOST_LEVELS` categories adds none, since those may be ids or names."""

    @property
    def rows(self) -> TensorType:
        return TensorType("int64", [None, _WORDS])

    @property
    def arguments(self) -> dict[str, TensorType]:
        return {"salt": TensorType("int64")}

    def sums(self, rows: Array, salt: Array) -> dict[str, Array]:
        keys = _keys_of(rows, salt)
        order = xp.argsort(keys)
        keys = keys[order]
        starts = xp.searchsorted(keys, keys, side="left")
        is_first = starts == extensions.positions(keys)
        has_too_many = xp.count_nonzero(is_first) > MOST_LEVELS
        firsts = starts[is_first & ~has_too_many]
        counts = xp.searchsorted(keys, keys[firsts], side="right") - firsts
        words, keys = rows[order[firsts]], keys[firsts]
        # A cell has a count, a check, and the text in halves of words, so that sums cannot wrap.
        heads = xp.stack([xp.ones_like(keys), (keys >> 32) & _LOW], axis=1)
        entries = xp.concat([heads, words & _LOW, (words >> 32) & _LOW], axis=1) * counts[:, None]
        chosen = (one_hot(cells, 2**_BITS) for cells in _cells_of(keys))
        tables = [
            xp.sum(xp.where(mask[:, :, None], entries[:, None, :], 0), axis=0) for mask in chosen
        ]
        return {"tables": xp.stack(tables), "too_many": xp.astype(has_too_many, xp.int64)}


def levels_in(tables: np.ndarray, salt: int) -> dict[str, int] | None:
    """The count of each category, or None if they cannot be told apart with this salt."""
    tables = tables.copy()
    found: dict[str, int] = {}
    while tables.any():
        before = len(found)
        for cell in tables.reshape(-1, tables.shape[-1]):
            if cell[0] <= 0 or (cell % cell[0]).any():
                continue
            check, (low, high) = cell[1] // cell[0], np.split(cell[2:] // cell[0], 2)
            words = (high << 32 | low)[None]
            key = _keys_of(words, salt)
            if check == (key[0] >> 32) & _LOW:
                text = words.astype("<i8").tobytes().rstrip(b"\0").decode(errors="replace")
                found[text] = int(cell[0])
                tables[np.arange(_TABLES), np.concatenate(_cells_of(key))] -= cell.copy()
        if len(found) == before:
            return None
    return found


def _keys_of(words: Any, salt: Any) -> Any:
    """A hash of each row. It needs only operators, so it takes any kind of array."""
    keys = salt
    for column in range(_WORDS):
        keys = extensions.mixed_bits((words[:, column] ^ keys) + extensions.GOLDEN_GAMMA)
    return keys


def _cells_of(keys: Any) -> list[Any]:
    return [(keys >> (table * _BITS)) & (2**_BITS - 1) for table in range(_TABLES)]
