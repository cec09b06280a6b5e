"""An aggregator that has each client round its value to a few bits for each entry.

The driver traces it, and the rounding runs wherever the clients are.
"""

import math
from typing import Any

import attrs
import numpy as np
import tensorflow as tf

from fedra import ranges
from fedra.aggregators import tensors
from fedra.aggregators.basic import inner_or_mean
from fedra.aggregators.protocol import (
    Aggregate,
    Aggregator,
    Inputs,
    Wrapper,
    apply,
    with_measurements,
)
from fedra.aggregators.tensors import leaf
from fedra.errors import TypeCheckError
from fedra.language.operators import federated_map


def quantized(bits: int = 8, inner: Aggregator | None = None) -> Aggregator:
    """Rounds each tensor to `2**bits` even levels between its least and greatest entry.

    The rounding is random, so that it has no bias, and so the call needs `seeds`. It measures
    `uplink_bytes`: the size of all the clients' packed codes and ranges.
    """
    return Quantized(bits, inner_or_mean(inner))


@attrs.frozen
class Quantized(Wrapper):
    bits: int = attrs.field(validator=ranges.Range(1, 16, has_most=True, is_whole=True))
    inner: Aggregator

    def aggregate(self, state: Any, inputs: Inputs) -> Aggregate:
        if inputs.seeds is None:
            raise TypeCheckError(
                "quantized() rounds at random. Call it with seeds=, a {int64[2]}@CLIENTS "
                "parameter for which you pass fd.client_seeds(...)."
            )

        @leaf
        def quantize(value: Any, weight: tf.Tensor, seed: tf.Tensor) -> tuple[Any, tf.Tensor]:
            parts = tensors.floats_in(value, "quantized()")
            seeds = tf.unstack(tf.random.split(seed, len(parts)))
            rounded = list(map(self._round, parts, seeds))
            size = np.int64(sum(map(self._packed_size, parts)))
            return tensors.pack_like(value, rounded), size * tf.cast(weight > 0, tf.int64)

        value, size = federated_map(quantize, (inputs.value, inputs.weight, inputs.seeds))
        aggregate = apply(self.inner, state, attrs.evolve(inputs, value=value))
        return with_measurements(aggregate, uplink_bytes=self.total(size))

    def _round(self, tensor: tf.Tensor, seed: tf.Tensor) -> tf.Tensor:
        x, top_code = tensors.widened(tensor), 2**self.bits - 1
        least = tf.reduce_min(x)
        spacing = (tf.reduce_max(x) - least) / top_code
        dither = tf.random.stateless_uniform(tf.shape(x), seed, dtype=x.dtype)
        code = tf.minimum(tf.floor(tf.math.divide_no_nan(x - least, spacing) + dither), top_code)
        # x - x is NaN wherever x is not finite, so an inner drop_non_finite still sees that.
        return tf.cast(least + code * spacing + (x - x), tensor.dtype)

    def _packed_size(self, tensor: tf.Tensor) -> int:
        """The bytes of a tensor's codes, and of its least and greatest entry."""
        if not tensor.shape.is_fully_defined():
            raise TypeCheckError(f"quantized() needs fixed shapes, but got {tensor.shape}.")
        return int(math.ceil(tensor.shape.num_elements() * self.bits / 8) + 2 * tensor.dtype.size)
