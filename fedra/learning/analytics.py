"""Common statistics of the clients' rows, as if the rows were pooled. Only sums leave a site.

Each statistic is a computation that the driver calls with `ClientData` or held data. All but
`count` need numbers, such as `fd.held("visits").select("age")`, and ignore NaN.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from fedra import ranges
from fedra.aggregators import tensors
from fedra.aggregators.tensors import leaf
from fedra.errors import TypeCheckError
from fedra.language.computation import Computation
from fedra.language.decorators import federated_computation
from fedra.language.operators import (
    federated_broadcast,
    federated_map,
    federated_sum,
    federated_value,
)
from fedra.types import SERVER, FederatedType

__all__ = ["count", "histogram", "mean_and_variance", "quantiles"]

_COLUMN = "{float64[?]}@CLIENTS"
_DIGIT_BITS = 8
_DIGITS = 2**_DIGIT_BITS
_SIGN = np.int64(-(2**63))


@federated_computation
def count(data: Any) -> Any:
    """How many `rows` there are, and how many `clients` have any."""

    @leaf
    def tally(data: Any) -> dict[str, tf.Tensor]:
        rows = tf.shape(_columns_in(data)[0], tf.int64)[0]
        return {"rows": rows, "clients": tf.sign(rows)}

    return federated_sum(federated_map(tally, _require_placed(data)))


@federated_computation
def mean_and_variance(data: Any) -> Any:
    """The `count`, `mean` and sample `variance` of a column, or of each column of a matrix.

    It takes two exchanges, so that a large mean costs the variance no precision.
    """

    @leaf
    def add_up(data: Any) -> tuple[tf.Tensor, tf.Tensor]:
        x, is_known = _numbers(data)
        return tf.math.count_nonzero(is_known, 0), tf.reduce_sum(tf.where(is_known, x, 0), 0)

    @leaf
    def add_up_squares(data: Any, mean: tf.Tensor) -> tf.Tensor:
        x, is_known = _numbers(data)
        return tf.reduce_sum(tf.square(tf.where(is_known, x - mean, 0)), 0)

    @leaf
    def divide(total: tf.Tensor, count: tf.Tensor) -> tf.Tensor:
        return total / tf.cast(tf.maximum(count, 0), tf.float64)

    count, total = federated_sum(federated_map(add_up, _require_placed(data)))
    mean = federated_map(divide, (total, count))
    squares = federated_sum(federated_map(add_up_squares, (data, federated_broadcast(mean))))
    return {"count": count, "mean": mean, "variance": federated_map(divide, (squares, count - 1))}


def histogram(edges: Sequence[float]) -> Computation:
    """A computation that gives a column's `counts` between edges, and those `below` and `above`.

    As in NumPy, a bin includes its left edge, and the last one its right edge too.
    """
    bounds = np.array(edges, np.float64)
    if bounds.ndim != 1 or len(bounds) < 2 or not (bounds[1:] > bounds[:-1]).all():
        raise ValueError(f"The edges must be two or more rising numbers, not {edges!r:.80}.")

    @leaf
    def tally(column: tf.Tensor) -> dict[str, tf.Tensor]:
        x = _without_nan(column)
        bins = tf.searchsorted(bounds, x, side="right") - tensors.count_if(x == bounds[-1])
        counts = _bincount(bins, len(bounds) + 1)
        return {"counts": counts[1:-1], "below": counts[0], "above": counts[-1]}

    @federated_computation(_COLUMN)
    def histogram(column: Any) -> Any:
        return federated_sum(federated_map(tally, column))

    return histogram


def quantiles(levels: Sequence[float], *, exchanges: int = 4) -> Computation:
    """A computation that gives a column's quantiles, as NumPy's method `inverted_cdf` does.

    Each exchange is a histogram that determines the next 8 bits of each quantile as a float64, so
    outliers do no harm. Four exchanges give a relative error below 1e-6, and eight are exact. If
    there are no rows, the quantiles are NaN.
    """
    shares = np.array(levels, np.float64)
    if shares.ndim != 1 or not len(shares) or not ((shares >= 0) & (shares <= 1)).all():
        raise ValueError(f"The levels must be a list of numbers from 0 to 1, not {levels!r:.80}.")
    ranges.Range(2, 8, has_most=True, is_whole=True).check("exchanges", exchanges)

    @leaf
    def tally(column: tf.Tensor, prefixes: tf.Tensor, shift: tf.Tensor) -> tf.Tensor:
        """For each quantile, counts the next digits of the keys that start with its prefix."""
        heads = tf.bitwise.right_shift(_keys_of(_without_nan(column)), shift)
        digits = tf.cast(heads & (_DIGITS - 1), tf.int32)
        starts = tf.bitwise.right_shift(heads, _DIGIT_BITS)
        return tf.stack([_bincount(digits[starts == p], _DIGITS) for p in tf.unstack(prefixes)])

    @leaf
    def ranks_among(counts: tf.Tensor) -> tf.Tensor:
        """The rank of each quantile among all the rows, from 1. It is 0 if there are no rows."""
        rows = tf.reduce_sum(counts, 1)
        ranks = tf.cast(tf.math.ceil(shares * tf.cast(rows, tf.float64)), tf.int64)
        return tf.maximum(ranks, tf.sign(rows))

    @leaf
    def refine(counts: tf.Tensor, prefixes: tf.Tensor, ranks: tf.Tensor) -> Any:
        """Extends each prefix by a digit, and gives the rank among the keys that still match."""
        is_before = tf.cast(tf.cumsum(counts, 1) < ranks[:, None], tf.int64)
        digits = tf.cast(tf.reduce_sum(is_before, 1), tf.uint64)
        prefixes = tf.bitwise.left_shift(prefixes, _DIGIT_BITS) | digits
        return prefixes, ranks - tf.reduce_sum(counts * is_before, 1)

    @leaf
    def decode(prefixes: tf.Tensor, ranks: tf.Tensor) -> tf.Tensor:
        return tf.where(ranks > 0, _number_of(prefixes, 64 - _DIGIT_BITS * exchanges), np.nan)

    @federated_computation(_COLUMN)
    def quantiles(column: Any) -> Any:
        prefixes = federated_value(np.zeros(len(shares), np.uint64), SERVER)
        ranks = None
        for settled in range(1, exchanges + 1):
            shift = np.uint64(64 - _DIGIT_BITS * settled)
            counts = federated_sum(
                federated_map(tally, (column, federated_broadcast(prefixes), shift))
            )
            if ranks is None:
                ranks = federated_map(ranks_among, counts)
            prefixes, ranks = federated_map(refine, (counts, prefixes, ranks))
        return federated_map(decode, (prefixes, ranks))

    return quantiles


def _require_placed(data: Any) -> Any:
    if not isinstance(getattr(data, "type_signature", None), FederatedType):
        raise TypeCheckError("A statistic takes fd.ClientData(clients) or fd.held(name).")
    return data


def _columns_in(data: Any) -> list[tf.Tensor]:
    columns = tensors.flatten(data)
    if not all(tf.is_tensor(column) and column.shape.rank for column in columns):
        raise TypeCheckError("A statistic needs rows at each client. Leave out batch().")
    return columns


def _numbers(data: Any) -> tuple[tf.Tensor, tf.Tensor]:
    """The values as float64, and which of them are not NaN."""
    column = _columns_in(data)[0]
    if column is not data or column.dtype == tf.string:
        raise TypeCheckError(
            'This needs numbers in one array. Choose them with .select("a") or .select(["a", "b"]).'
        )
    x = tf.cast(column, tf.float64)
    return x, ~tf.math.is_nan(x)


def _without_nan(column: tf.Tensor) -> tf.Tensor:
    return column[~tf.math.is_nan(column)]


def _bincount(bins: tf.Tensor, size: int) -> tf.Tensor:
    return tf.math.unsorted_segment_sum(tf.ones_like(bins, tf.int64), bins, size)


def _keys_of(x: tf.Tensor) -> tf.Tensor:
    """Sort keys: unsigned integers that are in the same order as the floats.

    The key of a negative float has all its bits flipped. That of any other has only its sign
    flipped.
    """
    bits = tf.bitcast(x, tf.int64)
    return tf.bitcast(bits ^ (tf.bitwise.right_shift(bits, 63) | _SIGN), tf.uint64)


def _number_of(prefixes: tf.Tensor, unknown_bits: int) -> tf.Tensor:
    """The float nearest zero whose key starts with each prefix, so that round numbers are exact."""
    keys = tf.bitcast(tf.bitwise.left_shift(prefixes, unknown_bits), tf.int64)
    bits = tf.where(keys < 0, keys ^ _SIGN, ~(keys | (2**unknown_bits - 1)))
    return tf.bitcast(bits, tf.float64)
