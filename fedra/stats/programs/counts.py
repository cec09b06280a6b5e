"""The programs that only count rows."""

import math

import attrs
import numpy as np

from fedra.arrays import namespace as xp
from fedra.arrays.array import Array
from fedra.arrays.extensions import bincount, bitcast
from fedra.stats.programs.base import Description, codes_in, floats, invalid_follow_up
from fedra.types import TensorType

DIGIT_BITS = 8
DIGITS = 2**DIGIT_BITS
SIGN = np.int64(-(2**63))


@attrs.frozen
class Completeness(Description):
    """Counts the rows that have all the values needed."""

    @property
    def rows(self) -> TensorType:
        return TensorType("bool", [None])

    def sums(self, rows: Array) -> dict[str, Array]:
        return {"complete": xp.count_nonzero(rows)}


@attrs.frozen
class Frequencies(Description):
    """Counts each combination of some categories, which have these numbers of levels."""

    levels: tuple[int, ...]

    @property
    def rows(self) -> TensorType:
        return floats(None, len(self.levels))

    def sums(self, rows: Array) -> dict[str, Array]:
        cells = xp.zeros_like(rows[:, 0], dtype=xp.int64)
        for column, count in enumerate(self.levels):
            cells = cells * count + xp.astype(rows[:, column], xp.int64)
        return {"counts": xp.reshape(bincount(cells, math.prod(self.levels)), self.levels)}


@attrs.frozen
class Digits(Description):
    """For each group and each of some prefixes of a sort key, counts the digits that follow."""

    groups: int
    prefixes: int

    @property
    def rows(self) -> TensorType:
        return floats(None, 1 + (self.groups > 1))

    @property
    def arguments(self) -> dict[str, TensorType]:
        prefixes = TensorType("uint64", [self.groups, self.prefixes])
        return {"prefixes": prefixes, "shift": TensorType("uint64")}

    def sums(self, rows: Array, prefixes: Array, shift: Array) -> dict[str, Array]:
        heads, codes = sort_keys(rows[:, 0]) >> shift, codes_in(rows, 1, self.groups)
        cells = codes * DIGITS + xp.astype(heads & (DIGITS - 1), xp.int64)
        is_below = [heads >> DIGIT_BITS == own[codes] for own in xp.unstack(prefixes, axis=1)]
        counts = [bincount(cells[mask], self.groups * DIGITS) for mask in is_below]
        by_group = [xp.reshape(each, (self.groups, DIGITS)) for each in counts]
        return {"counts": xp.stack(by_group, axis=1)}


@attrs.frozen
class GridCounts(Description):
    """For each group and interval of a grid, counts the censored rows and the events."""

    groups: int
    points: int

    @property
    def rows(self) -> TensorType:
        return floats(None, 2 + (self.groups > 1))

    @property
    def arguments(self) -> dict[str, TensorType]:
        return {"times": floats(self.points)}

    def sums(self, rows: Array, times: Array) -> dict[str, Array]:
        durations, events, shape = rows[:, 0], rows[:, 1], (self.groups, self.points + 1, 2)
        slots = xp.searchsorted(times, durations, side="left")
        # What happens after the grid ends is not asked for, so it is not told.
        has_event = xp.astype((events == 1) & (slots < self.points), xp.int64)
        cells = (codes_in(rows, 2, self.groups) * shape[1] + slots) * 2 + has_event
        counts = xp.reshape(bincount(cells, math.prod(shape)), shape)
        return {"counts": counts, **invalid_follow_up(durations, events)}


def sort_keys(x: Array) -> Array:
    """Unsigned integers that are in the same order as the floats.

    The key of a negative float has all its bits flipped. That of any other has only its sign
    flipped.
    """
    bits = bitcast(x, xp.int64)
    return bitcast(bits ^ ((bits >> 63) | SIGN), xp.uint64)
