"""Gathers histograms of a model's tensors over the clients' data.

The driver builds the computation and workers run it. Only extremes and sums leave a site.
"""

from collections.abc import Mapping
from typing import Any

import attrs
import numpy as np
import tensorflow as tf

from fedra.compiler.calibration.feeding import at_clients
from fedra.language.computation import Computation
from fedra.language.decorators import federated_computation
from fedra.language.operators import (
    federated_broadcast,
    federated_map,
    federated_max,
    federated_min,
    federated_sum,
    sequence_reduce,
)
from fedra.language.tensorflow_leaves import straight_line_computation


@attrs.frozen(eq=False)
class Histogram:
    """A histogram of a tensor's finite values, as `np.histogram` would give on the pooled data.

    Attributes:
        zeros: How many of the values are exactly zero.
    """

    counts: np.ndarray = attrs.field(repr=False)
    minimum: float
    maximum: float
    zeros: int

    @property
    def edges(self) -> np.ndarray:
        ends = (self.minimum, self.maximum) if self.counts.any() else (0, 1)
        return np.histogram_bin_edges([], len(self.counts), ends)

    @property
    def counts_without_zeros(self) -> np.ndarray:
        counts = self.counts.copy()
        counts[np.searchsorted(self.edges[1:-1], 0, "right")] -= self.zeros
        return counts


def histograms_of(probe: Computation, bins: int) -> Computation:
    """A federated computation of a histogram for each tensor that `probe` returns.

    `probe` takes a batch and returns a tuple of float32 tensors. The computation takes two
    exchanges: one for each tensor's extremes, and one for the counts between them.
    """
    count = len(probe.type_signature.result.atoms)

    @straight_line_computation
    def widen(ends: Any, batch: Any) -> Any:
        lows, highs = zip(*map(_extremes, probe(batch)), strict=True)
        return tf.minimum(ends[0], tf.stack(lows)), tf.maximum(ends[1], tf.stack(highs))

    @straight_line_computation
    def tally(counts: tf.Tensor, batch: Any, ends: Any) -> tf.Tensor:
        rows = zip(probe(batch), *map(tf.unstack, ends), strict=True)
        return counts + tf.stack([_counts(x, low, high, bins) for x, low, high in rows])

    def extremes_at_client(batches: Any) -> Any:
        return sequence_reduce(
            batches, (np.full(count, np.inf, "f"), np.full(count, -np.inf, "f")), widen
        )

    def counts_at_client(batches: Any, ends: Any) -> Any:
        zero = np.zeros((count, bins + 1), np.int64)
        return sequence_reduce(batches, zero, lambda counts, batch: tally(counts, batch, ends))

    @federated_computation(at_clients(probe))
    def histograms(data: Any) -> Any:
        """The extremes of each tensor, and its counts in each bin and then of zeros."""
        lows, highs = federated_map(extremes_at_client, data)
        ends = federated_min(lows), federated_max(highs)
        counts = federated_sum(federated_map(counts_at_client, (data, federated_broadcast(ends))))
        return {"minimum": ends[0], "maximum": ends[1], "counts": counts}

    return histograms


def read(result: Mapping[str, np.ndarray]) -> list[Histogram]:
    rows = zip(result["counts"], result["minimum"], result["maximum"], strict=True)
    return [Histogram(row[:-1], float(low), float(high), int(row[-1])) for row, low, high in rows]


def _extremes(tensor: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    is_finite = tf.math.is_finite(tensor)
    return (
        tf.reduce_min(tf.where(is_finite, tensor, np.inf)),
        tf.reduce_max(tf.where(is_finite, tensor, -np.inf)),
    )


def _counts(tensor: tf.Tensor, low: tf.Tensor, high: tf.Tensor, bins: int) -> tf.Tensor:
    flat = tf.reshape(tensor, [-1])
    is_finite = tf.math.is_finite(flat)
    x = tf.cast(tf.where(is_finite, flat, 0), tf.float64)
    low, high = (tf.cast(tf.where(low <= high, end, 0), tf.float64) for end in (low, high))
    margin = tf.cast(low == high, tf.float64) / 2
    low, high = low - margin, high + margin
    step = (high - low) / bins
    # Rounding can put the first guess one bin off, so it is checked against the edges, as in NumPy.
    index = tf.floor(tf.math.divide_no_nan(x - low, step))
    index += tf.cast(x >= (index + 1) * step + low, tf.float64)
    index -= tf.cast(x < index * step + low, tf.float64)
    index = tf.where(is_finite, tf.cast(tf.clip_by_value(index, 0, bins - 1), tf.int32), -1)
    counts = tf.math.unsorted_segment_sum(tf.ones_like(index, tf.int64), index, bins)
    return tf.concat([counts, [tf.math.count_nonzero(flat == 0)]], 0)
