"""The arithmetic of the built-in aggregations, and the checks of their inputs.

Integer sums are exact, and float sums get extra precision. For that, an accumulator holds its
running total in one or more *lanes*, which are tensors of a wider dtype. The machine that runs the
clients adds their values to the lanes, and the driver merges and finishes the totals.

`xp` is the array functions of whatever evaluates the step, such as NumPy or TensorFlow.
"""

import operator
from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np

from fedra.errors import InvalidValueError, SumOverflowError
from fedra.planner.exchanges import Combiner
from fedra.planner.steps import Arrays
from fedra.types import TensorType, dtypes

INT64 = np.dtype(np.int64)
UINT64 = np.dtype(np.uint64)
FLOAT32 = np.dtype(np.float32)
FLOAT64 = np.dtype(np.float64)
Lanes = Sequence[Any]

# How many clients are added up in single precision before their sum is added to the total.
RUN_LENGTH = 64


@attrs.frozen
class Accumulator:
    """The rules for aggregating one tensor. By default, it is summed in its own dtype."""

    tensor: TensorType

    @property
    def lanes(self) -> list[np.dtype]:
        """The dtype of each lane. All lanes have the shape of the tensor."""
        return [self.tensor.dtype]

    @property
    def shape(self) -> tuple[int, ...]:
        assert self.tensor.static_shape is not None
        return self.tensor.static_shape

    @property
    def combiner(self) -> Combiner | None:
        """What `combine` does, if it is one of the reductions that a backend may vectorize."""
        return "sum" if type(self).combine is Accumulator.combine else None

    def start(self, xp: Arrays) -> Lanes:
        return [xp.full(self.shape, 0, dtype) for dtype in self.lanes]

    def to_lanes(self, xp: Arrays, x: Any) -> Lanes:
        """One client's value, in the form that `combine` takes."""
        return [x]

    def combine(self, xp: Arrays, left: Lanes, right: Lanes) -> Lanes:
        return list(map(operator.add, left, right))

    def finish(self, xp: Arrays, lanes: Lanes) -> Any:
        """The result, in the dtype of the tensor."""
        return lanes[0]


class IntegerSum(Accumulator):
    """A sum that is exact for up to 2**31 addends. A 64-bit integer has a lane for each half."""

    @property
    def lanes(self) -> list[np.dtype]:
        return [INT64] * (2 if self.tensor.dtype.itemsize == 8 else 1)

    def to_lanes(self, xp: Arrays, x: Any) -> Lanes:
        halves = [x] if len(self.lanes) == 1 else _halves(xp, x, self.tensor.dtype)
        return [xp.cast(half, INT64) for half in halves]

    def finish(self, xp: Arrays, lanes: Lanes) -> Any:
        dtype = self.tensor.dtype
        limits = np.iinfo(dtype)
        if len(lanes) == 1:
            return xp.cast(self._checked_range(xp, lanes[0], limits.min, limits.max), dtype)
        carry, low = _halves(xp, lanes[1], INT64)
        high = self._checked_range(xp, lanes[0] + carry, limits.min >> 32, limits.max >> 32)
        return xp.cast(high, dtype) * xp.full((), 2**32, dtype) + xp.cast(low, dtype)

    def _checked_range(self, xp: Arrays, x: Any, least: int, most: int) -> Any:
        fits = (x >= xp.full((), least, INT64)) & (x <= xp.full((), most, INT64))
        message = f"A sum does not fit {self.tensor.dtype}. Cast the values to a wider dtype first."
        return xp.checked(x, fits, SumOverflowError, message)


def _halves(xp: Arrays, x: Any, dtype: np.dtype) -> list[Any]:
    """The high and the low 32 bits."""
    high = xp.right_shift(x, xp.full((), 32, dtype))
    return [high, x - high * xp.full((), 2**32, dtype)]


class FloatSum(Accumulator):
    """A sum in double precision.

    If the values are doubles already, a second lane adds them scaled down. Its total is used if the
    first lane overflows.
    """

    _SCALE = 2.0**512

    @property
    def lanes(self) -> list[np.dtype]:
        wide = np.dtype(np.complex128) if self.tensor.dtype.kind == "c" else FLOAT64
        return [wide] * (2 if self.tensor.dtype == wide else 1)

    def to_lanes(self, xp: Arrays, x: Any, weight: Any = None) -> Lanes:
        wide = self.lanes[0]
        lanes = [xp.cast(x, wide)]
        if len(self.lanes) == 2:
            lanes.append(x * xp.full((), 1 / self._SCALE, wide))
        if weight is None:
            return lanes
        return [xp.scale(lane, xp.cast(weight, wide)) for lane in lanes]

    def finish(self, xp: Arrays, lanes: Lanes, divisor: Any = None) -> Any:
        wide = self.lanes[0]
        if divisor is not None:
            lanes = [lane / xp.cast(divisor, wide) for lane in lanes]
        total = lanes[0]
        if len(lanes) == 2:
            is_finite = xp.cast(total - total, wide) == xp.full((), 0, wide)
            total = xp.where(is_finite, total, lanes[1] * xp.full((), self._SCALE, wide))
        return xp.cast(total, self.tensor.dtype)


def sum_of(tensor: TensorType, keeps_float32: bool = False) -> Accumulator:
    if keeps_float32 and tensor.dtype == FLOAT32:
        # To limit the rounding error, a device adds up such values in runs of `RUN_LENGTH`.
        return Accumulator(tensor)
    return IntegerSum(tensor) if dtypes.is_integer(tensor.dtype) else FloatSum(tensor)


@attrs.frozen
class MinOrMax(Accumulator):
    is_minimum: bool

    @property
    def combiner(self) -> Combiner:
        return "min" if self.is_minimum else "max"

    def start(self, xp: Arrays) -> Lanes:
        dtype = self.tensor.dtype
        least, most = -np.inf, np.inf
        if dtypes.is_integer(dtype):
            least, most = np.iinfo(dtype).min, np.iinfo(dtype).max
        return [xp.full(self.shape, most if self.is_minimum else least, dtype)]

    def combine(self, xp: Arrays, left: Lanes, right: Lanes) -> Lanes:
        return list(map(xp.minimum if self.is_minimum else xp.maximum, left, right))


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
        is_valid = bound >= xp.full((), 0, dtype)
        return xp.cast(xp.checked(bound, is_valid, InvalidValueError, message), UINT64)
    is_valid = (bound >= xp.full((), 1, dtype)) & (bound <= xp.full((), 64, dtype))
    message = "federated_secure_sum_bitwidth: the bit width must be from 1 to 64."
    bits = xp.cast(xp.checked(bound, is_valid, InvalidValueError, message), UINT64)
    return xp.right_shift(xp.full((), 2**64 - 1, UINT64), xp.full((), 64, UINT64) - bits)


def checked_secure_input(xp: Arrays, x: Any, bound: Any, dtype: np.dtype, name: str) -> Any:
    message = f"{name}: an input is negative."
    x = xp.checked(x, x >= xp.full((), 0, dtype), InvalidValueError, message)
    message = f"{name}: an input is above the bound. Clip it first, or raise the bound."
    return xp.checked(x, xp.cast(x, UINT64) <= bound, InvalidValueError, message)


def checked_keys(xp: Arrays, keys: Any, max_key: Any) -> Any:
    in_range = (keys >= xp.full((), 0, np.dtype(np.int32))) & (keys < max_key)
    message = "federated_select: a key is outside 0 <= key < max_key."
    return xp.checked(keys, in_range, InvalidValueError, message)
