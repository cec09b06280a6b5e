"""An aggregator that has each client send only the largest entries of its value.

The driver traces it, and the choice is made wherever the clients are.
"""

import itertools
import math
from typing import Any

import attrs

from fedra import ranges
from fedra.aggregators import tensors
from fedra.aggregators.basic import inner_or_mean
from fedra.aggregators.protocol import Aggregate, Aggregator, Inputs, Wrapper, apply
from fedra.aggregators.quantization import Quantized
from fedra.arrays import namespace as xp
from fedra.arrays.array import Array
from fedra.errors import TypeCheckError
from fedra.language.decorators import array_computation
from fedra.language.operators import federated_map
from fedra.types import TensorType, Type
from fedra.types.relations import least_bytes, tensors_of


def top_k(
    fraction: float, inner: Aggregator | None = None, *, error_feedback: bool = True
) -> Aggregator:
    """Keeps the `fraction` of a value's entries that are largest in size, rounded up.

    With `error_feedback` (Stich, Cordonnier and Jaggi, 2018), a client keeps what it has left out,
    and adds that to its next value. Only a learning process can keep it, and only if this is its
    outermost aggregator.
    """
    inner = inner_or_mean(inner)
    part = inner
    while isinstance(part, Wrapper):
        if isinstance(part, Quantized):
            raise ValueError(
                "quantized() would turn the zeros that top_k() leaves into noise, so the value "
                "would not be sparse. Use only one of the two."
            )
        part = part.inner
    if error_feedback and inner.sampling is not None:
        raise ValueError(
            "With error feedback, what a client sends depends on the rounds that it was drawn for, "
            "which the privacy accountant does not allow for. Pass error_feedback=False."
        )
    return TopK(fraction, inner, bool(error_feedback))


@attrs.frozen
class TopK(Wrapper):
    fraction: float = attrs.field(validator=ranges.Range(0, 1, has_least=False, has_most=True))
    inner: Aggregator
    error_feedback: bool

    def aggregate(self, state: Any, inputs: Inputs) -> Aggregate:
        if self.error_feedback:
            raise TypeCheckError(
                "top_k() keeps its errors at the clients, which it can do only as the outermost "
                "aggregator of a learning process. Put it there, or pass error_feedback=False."
            )

        @array_computation
        def sparsify(value: Any) -> Any:
            return self.largest_of(value)

        value = federated_map(sparsify, inputs.value)
        return apply(self.inner, state, attrs.evolve(inputs, value=value))

    def upload_bytes(self, value_type: Type) -> int:
        """The kept entries, and either their positions or a bit for each entry."""
        if (masked := self.inner.upload_bytes(value_type)) != least_bytes(value_type):
            return masked  # A secure sum masks the zeros too.
        types = tensors_of(value_type)
        entries = sum(map(_size_of, types))
        kept, widest = self._count_of(entries), max(types, key=lambda x: x.dtype.itemsize)
        bits = min(kept * max(entries - 1, 1).bit_length(), entries)
        return kept * widest.dtype.itemsize + math.ceil(bits / 8)

    def largest_of(self, value: Any) -> Any:
        """Array code that gives a value with zeros in place of the rest. Ties go to the first."""
        parts = tensors.floats_in(value, "top_k()")
        bounds = [0, *itertools.accumulate(_size_of(x.type_signature) for x in parts)]
        sizes = xp.abs(xp.concat(list(map(tensors.widened, parts)), axis=None))
        # A NaN is kept, so that an inner drop_non_finite still sees it.
        sizes = xp.where(xp.isnan(sizes), math.inf, sizes)
        count = self._count_of(bounds[-1])
        least = xp.sort(sizes)[-count]
        is_above, is_tied = sizes > least, sizes == least
        room = count - xp.count_nonzero(is_above)
        is_kept = is_above | (is_tied & (xp.cumulative_sum(is_tied.astype(xp.int64)) <= room))

        def kept(x: Array, span: tuple[int, int]) -> Array:
            return xp.where(xp.reshape(is_kept[slice(*span)], x.shape), x, xp.zeros_like(x))

        return tensors.pack_like(value, map(kept, parts, itertools.pairwise(bounds)))

    def _count_of(self, entries: int) -> int:
        return max(1, math.ceil(round(self.fraction * entries, 6)))  # 0.07 * 100 is above 7.


def _size_of(type_: TensorType) -> int:
    if type_.static_shape is None:
        raise TypeCheckError(f"top_k() needs fixed shapes, but got {type_}.")
    return math.prod(type_.static_shape)
