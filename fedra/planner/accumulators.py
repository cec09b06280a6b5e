"""The arithmetic of the built-in aggregations, and the checks of their inputs.

Integer sums are exact, and float sums get extra precision. For that, an accumulator holds its
running total in one or more *lanes*, which are tensors of a wider dtype. The machine that runs the
clients adds their values to the lanes, and the driver merges and finishes the totals.
"""

import operator
from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np

from fedra.arrays import namespace as xp
from fedra.arrays.extensions import checked, scale
from fedra.errors import InvalidValueError, SumOverflowError
from fedra.planner.exchanges import Combiner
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

    def start(self) -> Lanes:
        return [xp.zeros(self.shape, dtype=dtype) for dtype in self.lanes]

    def to_lanes(self, x: Any) -> Lanes:
        """One client's value, in the form that `combine` takes."""
        return [x]

    def combine(self, left: Lanes, right: Lanes) -> Lanes:
        return list(map(operator.add, left, right))

    def finish(self, lanes: Lanes) -> Any:
        """The result, in the dtype of the tensor."""
        return lanes[0]


class IntegerSum(Accumulator):
    """A sum that is exact for up to 2**31 addends. A 64-bit integer has a lane for each half."""

    @property
    def lanes(self) -> list[np.dtype]:
        return [INT64] * (2 if self.tensor.dtype.itemsize == 8 else 1)

    def to_lanes(self, x: Any) -> Lanes:
        halves = [x] if len(self.lanes) == 1 else _halves(x)
        return [xp.astype(half, INT64) for half in halves]

    def finish(self, lanes: Lanes) -> Any:
        dtype = self.tensor.dtype
        limits = np.iinfo(dtype)
        if len(lanes) == 1:
            return xp.astype(self._checked_range(lanes[0], limits.min, limits.max), dtype)
        carry, low = _halves(lanes[1])
        high = self._checked_range(lanes[0] + carry, limits.min >> 32, limits.max >> 32)
        return xp.astype(high, dtype) * 2**32 + xp.astype(low, dtype)

    def _checked_range(self, x: Any, least: int, most: int) -> Any:
        fits = (x >= least) & (x <= most)
        message = f"A sum does not fit {self.tensor.dtype}. Cast the values to a wider dtype first."
        return checked(x, fits, message, SumOverflowError)


def _halves(x: Any) -> list[Any]:
    """The high and the low 32 bits."""
    return [x >> 32, x & (2**32 - 1)]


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

    def to_lanes(self, x: Any, weight: Any = None) -> Lanes:
        wide = self.lanes[0]
        lanes = [xp.astype(x, wide)]
        if len(self.lanes) == 2:
            lanes.append(x * (1 / self._SCALE))
        if weight is None:
            return lanes
        return [scale(lane, xp.astype(weight, wide)) for lane in lanes]

    def finish(self, lanes: Lanes, divisor: Any = None) -> Any:
        wide = self.lanes[0]
        if divisor is not None:
            lanes = [lane / xp.astype(divisor, wide) for lane in lanes]
        total = lanes[0]
        if len(lanes) == 2:
            total = xp.where(xp.isfinite(total), total, lanes[1] * self._SCALE)
        return xp.astype(total, self.tensor.dtype)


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

    def start(self) -> Lanes:
        dtype = self.tensor.dtype
        least, most = -np.inf, np.inf
        if dtypes.is_integer(dtype):
            least, most = np.iinfo(dtype).min, np.iinfo(dtype).max
        return [xp.full(self.shape, most if self.is_minimum else least, dtype=dtype)]

    def combine(self, left: Lanes, right: Lanes) -> Lanes:
        return list(map(xp.minimum if self.is_minimum else xp.maximum, left, right))


def checked_weight(weight: Any) -> Any:
    weight = xp.astype(weight, FLOAT64)
    is_valid = (weight >= 0) & (weight < np.inf)
    message = "federated_mean: a weight is negative, infinite or NaN. Use 0 to leave a client out."
    return checked(weight, is_valid, message, InvalidValueError)


def checked_total_weight(total: Any) -> Any:
    message = "federated_mean: the total weight is zero, so there is no mean."
    total = checked(total, total > 0, message, InvalidValueError)
    message = "federated_mean: the total weight is too large for float64. Scale the weights down."
    return checked(total, total < np.inf, message, InvalidValueError)


def checked_count(count: Any, name: str) -> Any:
    message = f"{name}: there are no clients, so there is no result."
    return checked(count, count > 0, message, InvalidValueError)


def secure_bound(bound: Any, is_bitwidth: bool) -> Any:
    """The largest input that a secure sum allows, as uint64."""
    bound = xp.reshape(bound, ())
    if not is_bitwidth:
        message = "federated_secure_sum: max_input is negative."
        is_valid = bound >= 0
        return xp.astype(checked(bound, is_valid, message, InvalidValueError), UINT64)
    is_valid = (bound >= 1) & (bound <= 64)
    message = "federated_secure_sum_bitwidth: the bit width must be from 1 to 64."
    bits = xp.astype(checked(bound, is_valid, message, InvalidValueError), UINT64)
    return (2**64 - 1) >> (64 - bits)


def checked_secure_input(x: Any, bound: Any, name: str) -> Any:
    message = f"{name}: an input is negative."
    x = checked(x, x >= 0, message, InvalidValueError)
    message = f"{name}: an input is above the bound. Clip it first, or raise the bound."
    return checked(x, xp.astype(x, UINT64) <= bound, message, InvalidValueError)


def checked_keys(keys: Any, max_key: Any) -> Any:
    in_range = (keys >= 0) & (keys < max_key)
    message = "federated_select: a key is outside 0 <= key < max_key."
    return checked(keys, in_range, message, InvalidValueError)
