"""What the descriptions of all the programs have in common."""

import abc
from typing import Any

from fedra.arrays import namespace as xp
from fedra.arrays.array import Array
from fedra.types import TensorType


class Description(abc.ABC):
    """Each kind is a frozen attrs class, whose fields say all that its program depends on."""

    @property
    @abc.abstractmethod
    def rows(self) -> TensorType:
        """The type of a client's rows."""

    @property
    def arguments(self) -> dict[str, TensorType]:
        """The types of what the driver passes, by name."""
        return {}

    @abc.abstractmethod
    def sums(self, rows: Array, *args: Any, **kwargs: Any) -> dict[str, Array]:
        """Traces one client's part of the sums, which are float64, or int64 and not negative."""


def floats(*shape: int | None) -> TensorType:
    return TensorType("float64", shape)


def as_floats(x: Array) -> Array:
    return xp.astype(x, xp.float64)


def codes_in(rows: Array, column: int, groups: int) -> Array:
    """The group of each row. If there is only one, the rows have no column for it."""
    if groups == 1:
        return xp.zeros_like(rows[:, 0], dtype=xp.int64)
    return xp.astype(rows[:, column], xp.int64)


def one_hot(codes: Array, count: int) -> Array:
    return codes[:, None] == xp.arange(count)


def invalid_follow_up(durations: Array, events: Array) -> dict[str, Array]:
    return {
        "bad_durations": xp.count_nonzero(~(xp.isfinite(durations) & (durations >= 0))),
        "bad_events": xp.count_nonzero((events != 0) & (events != 1)),
    }
