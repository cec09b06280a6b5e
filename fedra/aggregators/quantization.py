"""An aggregator that has each client round its value to a few bits for each entry.

The driver traces it, and the rounding runs wherever the clients are.
"""

import math
from typing import Any

import attrs

from fedra import ranges
from fedra.aggregators import philox, tensors
from fedra.aggregators.basic import inner_or_mean
from fedra.aggregators.protocol import (
    Aggregate,
    Aggregator,
    Inputs,
    Wrapper,
    apply,
    with_measurements,
)
from fedra.arrays import namespace as xp
from fedra.arrays.array import Array
from fedra.arrays.extensions import (
    divide_or_zero,
)
from fedra.errors import TypeCheckError
from fedra.language.decorators import array_computation
from fedra.language.operators import federated_map
from fedra.types import TensorType, Type
from fedra.types.relations import least_bytes, tensors_of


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

        @array_computation
        def quantize(value: Any, weight: Array, seed: Array) -> tuple[Any, Any]:
            parts = tensors.floats_in(value, "quantized()")
            size = sum(self._packed_size(x.type_signature) for x in parts)
            rounded = list(map(self._round, parts, philox.streams(seed, len(parts))))
            return tensors.pack_like(value, rounded), size * xp.astype(weight > 0, xp.int64)

        value, size = federated_map(quantize, (inputs.value, inputs.weight, inputs.seeds))
        aggregate = apply(self.inner, state, attrs.evolve(inputs, value=value))
        return with_measurements(aggregate, uplink_bytes=self.total(size))

    def upload_bytes(self, value_type: Type) -> int:
        own = sum(map(self._packed_size, tensors_of(value_type)))
        inner = self.inner.upload_bytes(value_type)
        return own if inner == least_bytes(value_type) else inner

    def _round(self, tensor: Array, stream: Array) -> Array:
        if not tensor.size:
            return tensor
        x, top_code = tensors.widened(tensor), 2**self.bits - 1
        least = xp.min(x)
        spacing = (xp.max(x) - least) / top_code
        dither = philox.uniform(stream, x.shape, x.dtype)
        code = xp.minimum(xp.floor(divide_or_zero(x - least, spacing) + dither), top_code)
        # x - x is NaN wherever x is not finite, so an inner drop_non_finite still sees that.
        return xp.astype(least + code * spacing + (x - x), tensor.dtype)

    def _packed_size(self, type_: TensorType) -> int:
        """The bytes of a tensor's codes, and of its least and greatest entry."""
        if type_.static_shape is None:
            raise TypeCheckError(f"quantized() needs fixed shapes, but got {type_}.")
        return math.ceil(math.prod(type_.static_shape) * self.bits / 8) + 2 * type_.dtype.itemsize
