"""Common statistics of the clients' rows, as if the rows were pooled. Only sums leave a site.

Each statistic is a computation that the driver calls with `ClientData` or held data. All but
`count` need numbers, such as `fd.held("visits").select("age")`, and ignore NaN.

If a site releases only secure sums, a call on its data runs the statistic's `secure` twin instead.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fedra import ranges
from fedra.aggregators import tensors
from fedra.arrays import extensions
from fedra.arrays import namespace as xp
from fedra.arrays.array import Array
from fedra.arrays.extensions import bincount, bitcast
from fedra.errors import TypeCheckError
from fedra.language.computation import Computation
from fedra.language.decorators import array_computation
from fedra.language.operators import federated_broadcast, federated_map, federated_value
from fedra.stats.programs.counts import DIGIT_BITS, DIGITS, SIGN, sort_keys
from fedra.stats.twins import Sum, with_secure_twin
from fedra.types import SERVER, FederatedType, TensorType, dtypes

__all__ = ["count", "histogram", "mean_and_variance", "quantiles"]

_COLUMN = "{float64[?]}@CLIENTS"


@with_secure_twin()
def count(data: Any, *, add: Sum) -> Any:
    """How many `rows` there are, and how many `clients` have any."""

    @array_computation
    def tally(data: Any) -> dict[str, Array]:
        rows = extensions.count(tensors.flatten(data)[0], 0)
        return {"rows": rows, "clients": xp.sign(rows)}

    return add(federated_map(tally, _require_rows(data)))


@with_secure_twin()
def mean_and_variance(data: Any, *, add: Sum) -> Any:
    """The `count`, `mean` and sample `variance` of a column, or of each column of a matrix.

    It takes two exchanges, so that a large mean costs the variance no precision.
    """

    @array_computation
    def add_up(data: Any) -> tuple[Array, Array]:
        x, is_known = _numbers(data)
        return xp.count_nonzero(is_known, axis=0), xp.sum(xp.where(is_known, x, 0), axis=0)

    @array_computation
    def add_up_squares(data: Any, mean: Array) -> Array:
        x, is_known = _numbers(data)
        return xp.sum(xp.square(xp.where(is_known, x - mean, 0)), axis=0)

    @array_computation
    def divide(total: Array, count: Array) -> Array:
        return total / xp.astype(xp.maximum(count, 0), xp.float64)

    count, total = add(federated_map(add_up, _require_rows(data)))
    mean = federated_map(divide, (total, count))
    squares = add(federated_map(add_up_squares, (data, federated_broadcast(mean))))
    return {"count": count, "mean": mean, "variance": federated_map(divide, (squares, count - 1))}


def histogram(edges: Sequence[float]) -> Computation:
    """A computation that gives a column's `counts` between edges, and those `below` and `above`.

    As in NumPy, a bin includes its left edge, and the last one its right edge too.
    """
    bounds = np.array(edges, np.float64)
    if bounds.ndim != 1 or len(bounds) < 2 or not (bounds[1:] > bounds[:-1]).all():
        raise ValueError(f"The edges must be two or more rising numbers, not {edges!r:.80}.")

    @array_computation
    def tally(column: Array) -> dict[str, Array]:
        x = _without_nan(column)
        bins = xp.searchsorted(bounds, x, side="right") - tensors.count_if(x == bounds[-1])
        counts = bincount(bins, len(bounds) + 1)
        return {"counts": counts[1:-1], "below": counts[0], "above": counts[-1]}

    @with_secure_twin(_COLUMN)
    def histogram(column: Any, *, add: Sum) -> Any:
        return add(federated_map(tally, column))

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

    @array_computation
    def tally(column: Array, prefixes: Array, shift: Array) -> Array:
        """For each quantile, counts the next digits of the keys that start with its prefix."""
        heads = sort_keys(_without_nan(column)) >> shift
        digits, starts = heads & (DIGITS - 1), heads >> DIGIT_BITS
        return xp.stack([bincount(digits[starts == prefix], DIGITS) for prefix in prefixes])

    @array_computation
    def ranks_among(counts: Array) -> Array:
        """The rank of each quantile among all the rows, from 1. It is 0 if there are no rows."""
        rows = xp.sum(counts, axis=1)
        ranks = xp.astype(xp.ceil(shares * xp.astype(rows, xp.float64)), xp.int64)
        return xp.maximum(ranks, xp.sign(rows))

    @array_computation
    def refine(counts: Array, prefixes: Array, ranks: Array) -> Any:
        """Extends each prefix by a digit, and gives the rank among the keys that still match."""
        is_before = xp.astype(xp.cumulative_sum(counts, axis=1) < ranks[:, None], xp.int64)
        digits = xp.astype(xp.sum(is_before, axis=1), xp.uint64)
        prefixes = (prefixes << DIGIT_BITS) | digits
        return prefixes, ranks - xp.sum(counts * is_before, axis=1)

    @array_computation
    def decode(prefixes: Array, ranks: Array) -> Array:
        return xp.where(ranks > 0, _number_of(prefixes, 64 - DIGIT_BITS * exchanges), np.nan)

    @with_secure_twin(_COLUMN)
    def quantiles(column: Any, *, add: Sum) -> Any:
        prefixes = federated_value(np.zeros(len(shares), np.uint64), SERVER)
        ranks = None
        for settled in range(1, exchanges + 1):
            shift = np.uint64(64 - DIGIT_BITS * settled)
            counts = add(federated_map(tally, (column, federated_broadcast(prefixes), shift)))
            if ranks is None:
                ranks = federated_map(ranks_among, counts)
            prefixes, ranks = federated_map(refine, (counts, prefixes, ranks))
        return federated_map(decode, (prefixes, ranks))

    return quantiles


def _require_rows(data: Any) -> Any:
    if not isinstance(getattr(data, "type_signature", None), FederatedType):
        raise TypeCheckError("A statistic takes fd.ClientData(clients) or fd.held(name).")
    if not all(isinstance(atom, TensorType) and atom.shape for atom in data.type_signature.atoms):
        raise TypeCheckError("A statistic needs rows at each client. Leave out batch().")
    return data


def _numbers(data: Any) -> tuple[Array, Array]:
    """The values as float64, and which of them are not NaN."""
    column = tensors.flatten(data)[0]
    if column is not data or column.dtype == dtypes.STRING:
        raise TypeCheckError(
            'This needs numbers in one array. Choose them with .select("a") or '
            '.select(["a", "b"]), and if a file has them as text, .declare("float64").'
        )
    x = xp.astype(column, xp.float64)
    return x, ~xp.isnan(x)


def _without_nan(column: Array) -> Array:
    return column[~xp.isnan(column)]


def _number_of(prefixes: Array, unknown_bits: int) -> Array:
    """The float nearest zero whose key starts with each prefix, so that round numbers are exact."""
    keys = bitcast(prefixes << unknown_bits, xp.int64)
    bits = xp.where(keys < 0, keys ^ SIGN, ~(keys | (2**unknown_bits - 1)))
    return bitcast(bits, xp.float64)
