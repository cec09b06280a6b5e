"""Gathers histograms of a model's tensors over the clients' data.

The driver builds the computation and workers run it. Only extremes and sums leave a site.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from fedra.arrays import namespace as xp
from fedra.arrays.array import Array
from fedra.arrays.extensions import bincount, divide_or_zero
from fedra.compiler.calibration.feeding import at_clients
from fedra.compiler.graphs import ModelGraph
from fedra.language.computation import Computation
from fedra.language.decorators import array_computation, federated_computation
from fedra.language.operators import (
    federated_broadcast,
    federated_map,
    federated_max,
    federated_min,
    federated_sum,
    sequence_reduce,
)

_INFINITY = np.full(1, np.inf, np.float32)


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


def histograms_of(graph: ModelGraph, tensors: Sequence[str], bins: int) -> Computation:
    """A federated computation of a histogram for each of some float32 tensors of a model.

    It takes two exchanges: one for each tensor's extremes, and one for the counts between them.
    """
    count, program_input, probe = len(tensors), at_clients(graph), graph.probe(tensors)

    @array_computation
    def widened(ends: Any, values: Any) -> Any:
        lows, highs = zip(*map(_extremes, values), strict=True)
        return xp.minimum(ends[0], xp.stack(lows)), xp.maximum(ends[1], xp.stack(highs))

    @array_computation
    def tallied(counts: Array, values: Any, ends: Any) -> Array:
        rows = zip(values, *map(xp.unstack, ends), strict=True)
        return counts + xp.stack([_counts(x, low, high, bins) for x, low, high in rows])

    @graph.as_step
    def widen(ends: Any, batch: Any) -> Any:
        return widened(ends, probe(batch))

    @graph.as_step
    def tally(counts: Any, batch: Any, ends: Any) -> Any:
        return tallied(counts, probe(batch), ends)

    def extremes_at_client(batches: Any) -> Any:
        return sequence_reduce(
            batches, (np.full(count, np.inf, "f"), np.full(count, -np.inf, "f")), widen
        )

    def counts_at_client(batches: Any, ends: Any) -> Any:
        zero = np.zeros((count, bins + 1), np.int64)
        return sequence_reduce(batches, zero, lambda counts, batch: tally(counts, batch, ends))

    @federated_computation(program_input)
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


def _extremes(tensor: Array) -> tuple[Array, Array]:
    flat = xp.reshape(tensor, (-1,))
    is_finite = xp.isfinite(flat)
    # The added infinities stand for a batch that has no values.
    low = xp.min(xp.concat([xp.where(is_finite, flat, np.inf), _INFINITY]))
    high = xp.max(xp.concat([xp.where(is_finite, flat, -np.inf), -_INFINITY]))
    return low, high


def _counts(tensor: Array, low: Array, high: Array, bins: int) -> Array:
    flat = xp.reshape(tensor, (-1,))
    is_finite = xp.isfinite(flat)
    x = xp.astype(xp.where(is_finite, flat, 0), xp.float64)
    low, high = (xp.astype(xp.where(low <= high, end, 0), xp.float64) for end in (low, high))
    margin = xp.astype(low == high, xp.float64) / 2
    low, high = low - margin, high + margin
    step = (high - low) / bins
    # Rounding can put the first guess one bin off, so it is checked against the edges, as in NumPy.
    index = xp.floor(divide_or_zero(x - low, step))
    index = index + xp.astype(x >= (index + 1) * step + low, xp.float64)
    index = index - xp.astype(x < index * step + low, xp.float64)
    index = xp.where(is_finite, xp.astype(xp.clip(index, 0, bins - 1), xp.int64), bins)
    zeros = xp.reshape(xp.count_nonzero(flat == 0), (1,))
    return xp.concat([bincount(index, bins + 1)[:bins], zeros])
