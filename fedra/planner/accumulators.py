"""How the built-in aggregations add up: exactly for integers, and with room to spare for floats.

An accumulator spreads a tensor over one or more wider lanes, which are combined lane by lane.
"""

import abc
import operator
from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np

from fedra.errors import InvalidValueError, SumOverflowError
from fedra.planner.steps import Arrays
from fedra.types import TensorType, dtypes

INT64 = np.dtype(np.int64)
UINT64 = np.dtype(np.uint64)
FLOAT32 = np.dtype(np.float32)
FLOAT64 = np.dtype(np.float64)
Lanes = Sequence[Any]

# How many clients add up in single precision before their sum joins the total.
RUN_LENGTH = 64


@attrs.frozen
class Accumulator(abc.ABC):
    tensor: TensorType

    @property
    @abc.abstractmethod
    def lanes(self) -> list[np.dtype]: ...

    @abc.abstractmethod
    def spread(self, xp: Arrays, x: Any) -> Lanes: ...

    @abc.abstractmethod
    def finish(self, xp: Arrays, lanes: Lanes) -> Any: ...

    def start(self, xp: Arrays) -> Lanes:
        return [xp.full(self.shape, 0, dtype) for dtype in self.lanes]

    def combine(self, xp: Arrays, left: Lanes, right: Lanes) -> Lanes:
        return list(map(operator.add, left, right))

    @property
    def shape(self) -> tuple[int, ...]:
        assert self.tensor.static_shape is not None
        return self.tensor.static_shape


class IntegerSum(Accumulator):
    """Exact for up to 2**31 addends. A 64-bit integer is split into two halves."""

    @property
    def lanes(self) -> list[np.dtype]:
        return [INT64] * (2 if self.tensor.dtype.itemsize == 8 else 1)

    def spread(self, xp: Arrays, x: Any) -> Lanes:
        halves = [x] if len(self.lanes) == 1 else _halves(xp, x, self.tensor.dtype)
        return [xp.cast(half, INT64) for half in halves]

    def finish(self, xp: Arrays, lanes: Lanes) -> Any:
        dtype = self.tensor.dtype
        limits = np.iinfo(dtype)
        if len(lanes) == 1:
            return xp.cast(self._within(xp, lanes[0], limits.min, limits.max), dtype)
        carry, low = _halves(xp, lanes[1], INT64)
        high = self._within(xp, lanes[0] + carry, limits.min >> 32, limits.max >> 32)
        return xp.cast(high, dtype) * xp.full((), 2**32, dtype) + xp.cast(low, dtype)

    def _within(self, xp: Arrays, x: Any, least: int, most: int) -> Any:
        fits = (x >= xp.full((), least, INT64)) & (x <= xp.full((), most, INT64))
        message = f"A sum does not fit {self.tensor.dtype}. Cast the values to a wider dtype first."
        return xp.checked(x, fits, SumOverflowError, message)


def _halves(xp: Arrays, x: Any, dtype: np.dtype) -> list[Any]:
    high = xp.right_shift(x, xp.full((), 32, dtype))
    return [high, x - high * xp.full((), 2**32, dtype)]


class FloatSum(Accumulator):
    """Adds in double precision. Doubles get a second, scaled-down lane, in case they overflow."""

    _SCALE = 2.0**512

    @property
    def lanes(self) -> list[np.dtype]:
        wide = np.dtype(np.complex128) if self.tensor.dtype.kind == "c" else FLOAT64
        return [wide] * (2 if self.tensor.dtype == wide else 1)

    def spread(self, xp: Arrays, x: Any, weight: Any = None) -> Lanes:
        wide = self.lanes[0]
        lanes = [xp.cast(x, wide)]
        if len(self.lanes) == 2:
            lanes.append(x * xp.full((), 1 / self._SCALE, wide))
        return (
            lanes if weight is None else [xp.scale(lane, xp.cast(weight, wide)) for lane in lanes]
        )

    def finish(self, xp: Arrays, lanes: Lanes, divisor: Any = None) -> Any:
        wide = self.lanes[0]
        if divisor is not None:
            lanes = [lane / xp.cast(divisor, wide) for lane in lanes]
        total = lanes[0]
        if len(lanes) == 2:
            is_finite = xp.cast(total - total, wide) == xp.full((), 0, wide)
            total = xp.where(is_finite, total, lanes[1] * xp.full((), self._SCALE, wide))
        return xp.cast(total, self.tensor.dtype)


class Float32Sum(Accumulator):
    """Adds float32 as it is. To limit the rounding, a device adds up clients in short runs."""

    @property
    def lanes(self) -> list[np.dtype]:
        return [FLOAT32]

    def spread(self, xp: Arrays, x: Any) -> Lanes:
        return [x]

    def finish(self, xp: Arrays, lanes: Lanes) -> Any:
        return lanes[0]


def sum_of(tensor: TensorType, keeps_float32: bool = False) -> Accumulator:
    if keeps_float32 and tensor.dtype == FLOAT32:
        return Float32Sum(tensor)
    return IntegerSum(tensor) if dtypes.is_integer(tensor.dtype) else FloatSum(tensor)


@attrs.frozen
class Extreme(Accumulator):
    is_minimum: bool

    @property
    def lanes(self) -> list[np.dtype]:
        return [self.tensor.dtype]

    def start(self, xp: Arrays) -> Lanes:
        dtype = self.tensor.dtype
        least, most = (
            (np.iinfo(dtype).min, np.iinfo(dtype).max)
            if dtypes.is_integer(dtype)
            else (-np.inf, np.inf)
        )
        return [xp.full(self.shape, most if self.is_minimum else least, dtype)]

    def spread(self, xp: Arrays, x: Any) -> Lanes:
        return [x]

    def combine(self, xp: Arrays, left: Lanes, right: Lanes) -> Lanes:
        return list(map(xp.minimum if self.is_minimum else xp.maximum, left, right))

    def finish(self, xp: Arrays, lanes: Lanes) -> Any:
        return lanes[0]


def checked_weight(xp: Arrays, weight: Any) -> Any:
    weight = xp.cast(weight, FLOAT64)
    is_valid = (weight >= xp.full((), 0, FLOAT64)) & (weight < xp.full((), np.inf, FLOAT64))
    message = "federated_mean: a weight is negative, infinite or NaN. Use 0 to leave a client out."
    return xp.checked(weight, is_valid, InvalidValueError, message)


def checked_total_weight(xp: Arrays, total: Any) -> Any:
    message = "federated_mean: the total weight is zero, so there is no mean."
    total = xp.checked(total, total > xp.full((), 0, FLOAT64), InvalidValueError, message)
    message = "federated_mean: the total weight is too large for float64. Scale the weights down."
    return xp.checked(total, total < xp.full((), np.inf, FLOAT64), InvalidValueError, message)


def checked_count(xp: Arrays, count: Any, name: str) -> Any:
    message = f"{name}: there are no clients, so there is no result."
    return xp.checked(count, count > xp.full((), 0, FLOAT64), InvalidValueError, message)


def secure_bound(xp: Arrays, bound: Any, dtype: np.dtype, is_bitwidth: bool) -> Any:
    """The largest input that a secure sum allows, as uint64."""
    bound = xp.reshape(bound, ())
    if not is_bitwidth:
        message = "federated_secure_sum: max_input is negative."
        return xp.cast(
            xp.checked(bound, bound >= xp.full((), 0, dtype), InvalidValueError, message), UINT64
        )
    is_valid = (bound >= xp.full((), 1, dtype)) & (bound <= xp.full((), 64, dtype))
    message = "federated_secure_sum_bitwidth: the bit width must be from 1 to 64."
    bits = xp.cast(xp.checked(bound, is_valid, InvalidValueError, message), UINT64)
    return xp.right_shift(xp.full((), 2**64 - 1, UINT64), xp.full((), 64, UINT64) - bits)


def checked_secure_input(xp: Arrays, x: Any, bound: Any, dtype: np.dtype, name: str) -> Any:
    x = xp.checked(
        x, x >= xp.full((), 0, dtype), InvalidValueError, f"{name}: an input is negative."
    )
    message = f"{name}: an input is above the bound. Clip it first, or raise the bound."
    return xp.checked(x, xp.cast(x, UINT64) <= bound, InvalidValueError, message)


def checked_keys(xp: Arrays, keys: Any, max_key: Any) -> Any:
    in_range = (keys >= xp.full((), 0, np.dtype(np.int32))) & (keys < max_key)
    message = "federated_select: a key is outside 0 <= key < max_key."
    return xp.checked(keys, in_range, InvalidValueError, message)
