"""A mean of floats, out of secure sums of integers."""

from typing import Any

import attrs
import numpy as np
import tensorflow as tf

from fedra.aggregators import ranges, tensors
from fedra.aggregators.basic import presence
from fedra.aggregators.protocol import Aggregate, Aggregator, Inputs
from fedra.aggregators.tensors import leaf
from fedra.language.operators import federated_map, federated_secure_sum_bitwidth, federated_zip
from fedra.types.relations import tensors_of

# Steps to the clipping norm. That leaves an int64 room for a total weight of 2**32.
_STEPS = 2**30
# Other numbers are sent as a whole part below this size, and a fraction in steps of its inverse.
# That leaves room for 2**22 clients.
_REACH = 2**40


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

    def aggregate(self, state: Any, inputs: Inputs) -> Aggregate:
        step = self.clip_norm / _STEPS

        @leaf
        def encode(value: Any, weight: tf.Tensor) -> tuple[Any, tf.Tensor, tf.Tensor]:
            parts = [tf.cast(x, tf.float64) for x in tensors.floats_in(value, "secure_mean()")]
            length = tf.where(weight > 0, tensors.norm(parts), 0)
            message = "secure_mean() met a NaN or an infinity. Put drop_non_finite() around it."
            length = tensors.checked(length, tf.math.is_finite(length), message)
            weight = tensors.checked(weight, weight < 2.0**32, "A weight is above 2**32.")
            scale = weight * _STEPS / tf.maximum(length, self.clip_norm)
            offset = tf.cast(tf.math.ceil(weight), tf.int64) * _STEPS
            # Rounding toward zero never lengthens a value, and differential privacy rests on that.
            codes = [tf.cast(tf.math.multiply_no_nan(x, scale), tf.int64) + offset for x in parts]
            return (
                tensors.pack_like(value, codes),
                offset,
                tensors.count_if(length > self.clip_norm),
            )

        @leaf
        def decode(codes: Any, offset: tf.Tensor, weight: tf.Tensor) -> Any:
            scale = tf.math.divide_no_nan(np.float64(step), weight)
            pairs = zip(tensors.flatten(codes), tensors_of(inputs.member), strict=True)
            means = [tf.cast(tf.cast(x - offset, tf.float64) * scale, t.dtype) for x, t in pairs]
            return tensors.pack_like(codes, means)

        weight = inputs.weight if self.weighted else federated_map(presence, inputs.weight)
        codes, offset, clipped = federated_map(encode, (inputs.value, weight))
        sums = _secure_sum(codes), _secure_sum(offset), self.total(weight)
        return Aggregate(state, federated_map(decode, sums), {"clipped": self.total(clipped)})

    def total(self, value: Any) -> Any:
        """Takes integers and floats below 2**40, and keeps 40 bits after the point."""
        value = value if hasattr(value, "type_signature") else federated_zip(value)
        types = tensors_of(value.type_signature)
        if not types:
            return super().total(value)

        @leaf
        def join(wholes: Any, fractions: Any, offset: tf.Tensor) -> Any:
            sums = [
                tf.cast(whole - offset, tf.float64) + tf.cast(fraction, tf.float64) / _REACH
                for whole, fraction in zip(tensors.flatten(wholes), fractions, strict=True)
            ]
            pairs = zip(sums, types, strict=True)
            return tensors.pack_like(wholes, [_narrowed(x, type_.dtype) for x, type_ in pairs])

        return federated_map(join, _secure_sum(federated_map(_split, value)))


def _secure_sum(value: Any) -> Any:
    return federated_secure_sum_bitwidth(value, 63)


@leaf
def _split(value: Any) -> tuple[Any, Any, tf.Tensor]:
    """Whole parts with an offset that keeps them positive, fractions, and that offset."""
    wholes, fractions = [], []
    for part in tensors.flatten(value):
        x = tf.cast(part, tf.float64)
        message = "A count or metric is NaN, or too large for a secure sum: the limit is 2**40."
        whole = tf.floor(tensors.checked(x, tf.reduce_all(tf.abs(x) < _REACH), message))
        wholes.append(tf.cast(whole, tf.int64) + _REACH)
        fractions.append(tf.cast(tf.round((x - whole) * _REACH), tf.int64))
    return tensors.pack_like(value, wholes), tuple(fractions), tf.constant(_REACH, tf.int64)


def _narrowed(total: tf.Tensor, dtype: np.dtype) -> tf.Tensor:
    if np.issubdtype(dtype, np.integer):
        limits = np.iinfo(dtype)
        fits = (total >= max(limits.min, -(2.0**53))) & (total <= min(limits.max, 2.0**53))
        total = tensors.checked(total, tf.reduce_all(fits), f"A sum does not fit {dtype}.")
    return tf.cast(total, dtype)
