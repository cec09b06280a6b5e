"""The median and the trimmed mean, which a minority of outlying clients cannot move far.

They cannot be computed from partial sums, so every client's value travels to the driver, which
holds them all at once. A site must allow that with `--release custom`.
"""

from typing import Any

import attrs
import numpy as np
import tensorflow as tf

from fedra import ranges
from fedra.aggregators import tensors
from fedra.aggregators.protocol import Aggregate, Aggregator, Inputs
from fedra.aggregators.tensors import leaf
from fedra.errors import TypeCheckError
from fedra.language.operators import federated_aggregate
from fedra.types import containers
from fedra.types.relations import tensors_of


def median() -> Aggregator:
    """The median of each entry, over the clients whose weight is not 0 and whose value is finite.

    It needs every client's value in one place.
    """
    return TrimmedMean(0.5)


def trimmed_mean(fraction: float = 0.1) -> Aggregator:
    """Like `median`, but the mean of each entry without the `fraction` of clients at each end."""
    return TrimmedMean(ranges.Range(0, 0.5).check("fraction", fraction))


@attrs.frozen
class TrimmedMean(Aggregator):
    fraction: float

    def aggregate(self, state: Any, inputs: Inputs) -> Aggregate:
        types = tensors_of(inputs.member)
        if any(type_.static_shape is None for type_ in types):
            raise TypeCheckError(f"An order statistic needs fixed shapes, but got {inputs.member}.")

        @leaf
        def report(gathered: Any) -> Any:
            return containers.nest(inputs.member, map(self._middle, _stacked(*gathered)))

        empty = tuple(np.zeros((0, *(type_.static_shape or ())), type_.dtype) for type_ in types)
        result = federated_aggregate(
            (inputs.value, inputs.weight), (empty, empty), _append, _join, report
        )
        return Aggregate(state, result, {})

    def _middle(self, stack: tf.Tensor) -> tf.Tensor:
        """The mean of the sorted rows without those at each end. At least one row is kept."""
        count = tf.shape(stack)[0]
        cut = tf.cast(self.fraction * tf.cast(count, tf.float64), tf.int32)
        cut = tf.maximum(0, tf.minimum(cut, (count - 1) // 2))
        kept = tf.sort(tensors.widened(stack), axis=0)[cut : count - cut]
        mean = tf.reduce_sum(kept / tf.cast(count - 2 * cut, kept.dtype), axis=0)
        return tf.ensure_shape(tf.cast(mean, stack.dtype), stack.shape[1:])


@leaf
def _append(gathered: Any, client: Any) -> Any:
    """Adds a client's value, if it counts, to the rows that have been gathered.

    The rows are kept in a long stack and a short one, which is moved to the long one now and then.
    Adding each row to the long stack would make the copying quadratic.
    """
    (long, short), (value, weight) = gathered, client
    # This is 1 or 0, so that slicing by it keeps or drops the client's row.
    rows = tensors.count_if(tensors.is_finite(value) & (weight > 0))
    parts = tensors.floats_in(value, "An order statistic")
    short = _stacked(short, [x[None][:rows] for x in parts])
    return tf.cond(
        tf.shape(short[0])[0] ** 2 > 2 * tf.shape(long[0])[0],
        lambda: (_stacked(long, short), tuple(stack[:0] for stack in short)),
        lambda: (long, short),
    )


@leaf
def _join(left: Any, right: Any) -> Any:
    long, short = left
    return _stacked(long, *right), short


def _stacked(*groups: Any) -> tuple[tf.Tensor, ...]:
    return tuple(tf.concat(stacks, axis=0) for stacks in zip(*groups, strict=True))
