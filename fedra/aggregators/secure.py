"""A mean of floats, built from secure sums, which take only non-negative integers.

Each client encodes its numbers as integers, wherever it runs, and the server decodes the totals.
The masking itself is the executors' work.
"""

from typing import Any

import attrs
import numpy as np

from fedra import ranges
from fedra.aggregators import tensors
from fedra.aggregators.basic import presence
from fedra.aggregators.protocol import Aggregate, Aggregator, Inputs, zipped
from fedra.arrays import namespace as xp
from fedra.arrays.array import Array
from fedra.arrays.extensions import (
    checked,
    divide_or_zero,
    scale,
)
from fedra.language.decorators import array_computation
from fedra.language.operators import federated_map, federated_secure_sum_bitwidth
from fedra.types import TensorType, Type, containers
from fedra.types.relations import least_bytes, map_tensors, member_of, tensors_of

# The clipping norm is divided into this many steps. An int64 then holds a total weight of 2**32.
_STEPS = 2**30
# Other numbers are sent as digits in this base, which leaves room for 2**22 clients.
_BASE = 2**40
# Each digit stands for a power of the base. Small tensors, such as counts and metrics, get enough
# digits for any float32. A tensor as large as a model gets just two.
_SMALL_TENSOR_ENTRIES = 1024
_SMALL_TENSOR_POWERS = (3, 2, 1, 0, -1)
_LARGE_TENSOR_POWERS = (0, -1)


def secure_mean(clip_norm: float, *, weighted: bool = True) -> Aggregator:
    """A mean for which the driver sees no worker's part, only totals.

    Each value is clipped to `clip_norm`, weighted, and rounded to steps of `clip_norm / 2**30`. It
    counts those `clipped`. A process with it also sends its metrics and all else by secure sums.
    """
    return SecureMean(clip_norm, weighted)


@attrs.frozen
class SecureMean(Aggregator):
    clip_norm: float = attrs.field(validator=ranges.POSITIVE)
    weighted: bool

    def upload_bytes(self, value_type: Type) -> int:
        """Each entry becomes a 64-bit integer."""
        return least_bytes(map_tensors(lambda x: TensorType("int64", x.shape), value_type))

    def aggregate(self, state: Any, inputs: Inputs) -> Aggregate:
        step = self.clip_norm / _STEPS

        @array_computation
        def encode(value: Any, weight: Array) -> tuple[Any, Array, Array]:
            parts = [xp.astype(x, xp.float64) for x in tensors.floats_in(value, "secure_mean()")]
            length = xp.where(weight > 0, tensors.norm(parts), 0)
            message = "secure_mean() met a NaN or an infinity. Put drop_non_finite() around it."
            length = checked(length, xp.isfinite(length), message)
            weight = checked(weight, weight < 2.0**32, "A weight is above 2**32.")
            factor = weight * _STEPS / xp.maximum(length, self.clip_norm)
            # The offset keeps each code from being negative. The server subtracts the offsets' sum.
            offset = xp.astype(xp.ceil(weight), xp.int64) * _STEPS
            # Rounding toward zero never lengthens a value, and differential privacy rests on that.
            codes = [xp.astype(scale(x, factor), xp.int64) + offset for x in parts]
            was_clipped = tensors.count_if(length > self.clip_norm)
            return tensors.pack_like(value, codes), offset, was_clipped

        @array_computation
        def decode(codes: Any, offset: Array, weight: Array) -> Any:
            unit = divide_or_zero(step, weight)
            pairs = zip(tensors.flatten(codes), tensors_of(inputs.member), strict=True)
            means = [xp.astype(xp.astype(x - offset, xp.float64) * unit, t.dtype) for x, t in pairs]
            return tensors.pack_like(codes, means)

        weight = inputs.weight if self.weighted else federated_map(presence, inputs.weight)
        codes, offset, clipped = federated_map(encode, (inputs.value, weight))
        sums = _secure_sum(codes), _secure_sum(offset), self.total(weight)
        return Aggregate(state, federated_map(decode, sums), {"clipped": self.total(clipped)})

    def total(self, value: Any) -> Any:
        """Adds up integers or floats by a secure sum, keeping 40 bits after the binary point."""
        value = zipped(value)
        member = member_of(value.type_signature)
        if not member.atoms:
            return super().total(value)

        @array_computation
        def join(digits: Any, offset: Array) -> Any:
            pairs = zip(digits, tensors_of(member), strict=True)
            totals = (_from_digits(own, offset, type_.dtype) for own, type_ in pairs)
            return containers.nest(member, totals)

        return federated_map(join, _secure_sum(federated_map(_split, value)))


def _secure_sum(value: Any) -> Any:
    return federated_secure_sum_bitwidth(value, 63)


@array_computation
def _split(value: Any) -> tuple[Any, Any]:
    """Each tensor's signed digits, plus an offset that keeps them positive, and that offset."""
    return tuple(map(_to_digits, tensors.flatten(value))), np.int64(_BASE)


def _place_values(tensor: Array) -> list[np.float64]:
    """What a 1 is worth in each of a tensor's digits, from the most significant down."""
    is_small = (tensor.size or 0) <= _SMALL_TENSOR_ENTRIES
    powers = _SMALL_TENSOR_POWERS if is_small else _LARGE_TENSOR_POWERS
    return [np.float64(_BASE) ** power for power in powers]


def _to_digits(tensor: Array) -> tuple[Array, ...]:
    rest, place_values = xp.astype(tensor, xp.float64), _place_values(tensor)
    limit = float(place_values[0]) * _BASE
    message = f"A number is NaN, or too large for a secure sum: the limit is {limit:.0e}."
    rest = checked(rest, xp.all(xp.abs(rest) < limit), message)
    digits = []
    for place_value in place_values:
        digit = xp.astype(rest / place_value, xp.int64)
        rest -= xp.astype(digit, xp.float64) * place_value
        digits.append(digit + _BASE)
    return tuple(digits)


def _from_digits(digits: Any, offset: Array, dtype: np.dtype) -> Array:
    """The sum of the clients' tensors, from the sums of their digits and of their offsets."""
    pairs = zip(digits, _place_values(digits[0]), strict=True)
    total: Any = sum(
        xp.astype(digit - offset, xp.float64) * place_value for digit, place_value in pairs
    )
    if np.issubdtype(dtype, np.integer):
        limits = np.iinfo(dtype)
        fits = (total >= max(limits.min, -(2.0**53))) & (total <= min(limits.max, 2.0**53))
        total = checked(total, xp.all(fits), f"A sum does not fit {dtype}.")
    return xp.astype(total, dtype)
