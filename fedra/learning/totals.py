"""The totals that a client adds up over its batches, and the metrics that follow from them.

A client packs its totals into one float64 vector, which takes far fewer ops to add up than separate
tensors would. The vector is always finite, as a secure sum requires. It holds, in order:

- whether the client is counted, whether it is not finite, and its numbers of examples and batches,
- its loss and its metrics' sums, with 0 in place of any that is not finite,
- for the loss and each of those sums, a code that says whether it is infinite or NaN.

The driver traces this code into client and server steps. `named` then reads a step's result.
"""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from fedra.aggregators import tensors
from fedra.arrays import namespace as xp
from fedra.arrays.array import Array
from fedra.arrays.extensions import (
    count,
    scale,
)
from fedra.errors import MetricError
from fedra.language.decorators import array_computation
from fedra.learning.csv_log import require_distinct
from fedra.learning.model import Objective

# How many counts the vector starts with, and the positions of two of them.
_COUNTS = 4
IS_COUNTED, EXAMPLES = 0, 2
# The limit of a secure sum, far above any sum of float32. A larger value is treated as infinite.
_LARGEST = 2.0**160
# The code for minus infinity. Plus infinity has the code 1, and NaN has the sum of both. The two
# codes are so far apart that they can still be told from each other in a sum over clients.
_MINUS_INFINITY = 2.0**26


class Totals(NamedTuple):
    """A client's running totals. `loss` is summed over rows, and `sums` are the metrics' sums."""

    batches: Any
    examples: Any
    loss: Any
    sums: tuple[Any, ...]


def zero(objective: Objective) -> Totals:
    return Totals(np.int32(0), np.float64(0), np.float64(0), objective.metric_sums.zero_sums)


def before_batch(objective: Objective, totals: Any) -> Any:
    """The values of the metrics' variables that the next batch is to update, as traced values."""

    @array_computation
    def reset_metrics(sums: Any) -> Any:
        return tuple(objective.metric_sums.before_batch(sums))

    return reset_metrics(totals.sums)


def after_batch(objective: Objective, totals: Any, batch: Any, forward: Any) -> Any:
    """The totals after one more batch, as a traced value."""

    @array_computation
    def add_batch(totals: Totals, rows: Array, loss: Array, metrics: Any) -> Totals:
        sums = objective.metric_sums.after_batch(
            totals.sums, objective.updated(metrics, rows), rows
        )
        own, loss = objective.own_count(metrics), tensors.as_float64(loss)
        loss = totals.loss + (rows * loss if own is None else scale(loss, tensors.as_float64(own)))
        return Totals(totals.batches + 1, totals.examples + rows, loss, sums)

    return add_batch(totals, count_rows(batch), forward.loss, forward.metrics)


@array_computation
def count_rows(batch: Any) -> Array:
    """The number of rows in a batch, as a float64."""
    return tensors.as_float64(count(tensors.flatten(batch)[0], 0))


def pack_for_training(totals: Totals, results: Any) -> tuple[Array, Array]:
    """Whether a client is counted in a round of training, and its packed totals.

    It is counted if it has examples, and its loss and other `results` are finite. Its metrics do
    not affect that.
    """
    has_examples = totals.examples > 0
    is_finite = tensors.is_finite((totals.loss, results))
    is_counted = has_examples & is_finite
    return is_counted, _pack(totals, is_counted, has_examples & ~is_finite)


def pack_for_evaluation(totals: Totals) -> Array:
    """A client's packed totals in an evaluation, where every client with examples is counted."""
    return _pack(totals, totals.examples > 0, ~xp.isfinite(totals.loss))


def _pack(totals: Totals, is_counted: Array, is_non_finite: Array) -> Array:
    flags = tensors.as_float64(xp.stack([is_counted, is_non_finite]))
    parts = [totals.examples, tensors.as_float64(totals.batches), totals.loss, *totals.sums]
    entries = scale(xp.concat(parts, axis=None), tensors.as_float64(is_counted))
    is_below, is_above = entries < _LARGEST, entries > -_LARGEST
    codes = tensors.as_float64(~is_below) + _MINUS_INFINITY * tensors.as_float64(~is_above)
    return xp.concat([flags, xp.where(is_below & is_above, entries, 0), codes[2:]])


def to_report(objective: Objective, packed: Any) -> Any:
    """Computes the metrics from a sum of packed totals, which is a traced value.

    The names that Keras gives to metrics vary, so the model's metrics are reported by position.
    """
    metric_sums = objective.metric_sums

    @array_computation
    def unpack(packed: Array) -> dict[str, Any]:
        finite, codes = xp.reshape(packed[_COUNTS:], (2, -1))
        infinity = np.float64(np.inf)
        entries = finite + xp.where(codes % _MINUS_INFINITY > 0, infinity, 0)
        entries -= xp.where(codes >= _MINUS_INFINITY, infinity, 0)
        sums, start = [], 1
        for like in metric_sums.initial_values:
            sums.append(xp.reshape(entries[start : start + like.size], like.shape))
            start += like.size
        scored = tuple(metric_sums.pooled(sums)), entries[0], packed[EXAMPLES]
        return {"scored": scored, "sums": tuple(sums)}

    @objective.leaf_for_results
    def compute_metrics(values: Any, loss: Any, examples: Any) -> tuple[Any, ...]:
        results = objective.results(values, loss, examples)
        return tuple(results[name] for name in ("loss", *objective.metric_names))

    @array_computation
    def make_report(packed: Array, sums: Any, computed: Any) -> dict[str, Any]:
        clients, non_finite, examples, batches = packed[:_COUNTS]
        results = dict(zip(("loss", *objective.metric_names), computed, strict=True))
        exceeded = [limit.is_exceeded(sums, clients, batches) for limit in metric_sums.limits]
        for limit, is_exceeded in zip(metric_sums.limits, exceeded, strict=True):
            if not limit.is_of_loss:
                results[limit.name] = _nan_if(is_exceeded, results[limit.name])
        report = {
            "loss": results["loss"],
            "metrics": tuple(results[name] for name in objective.metric_names),
            "examples": xp.round(examples).astype(xp.int64),
            "clients": clients.astype(xp.int64),
            "non_finite_clients": non_finite.astype(xp.int64),
        }
        if exceeded:
            report["limits_exceeded"] = xp.stack(exceeded)
        return report

    unpacked = unpack(packed)
    return make_report(packed, unpacked.sums, compute_metrics(*unpacked.scored))


def _nan_if(condition: Array, x: Array) -> Array:
    return xp.where(condition, np.nan, x if tensors.is_floating(x) else tensors.as_float64(x))


def named(
    objective: Objective, report: Mapping[str, Any], others: Sequence[tuple[str, Any]] = ()
) -> dict[str, Any]:
    """Turns what `to_report` gave into one flat dict, with Python numbers for scalars.

    It raises an error for a metric that would differ from that of the pooled rows.
    """
    counts = dict(report)
    loss, metrics = counts.pop("loss"), counts.pop("metrics")
    exceeded = counts.pop("limits_exceeded", ())
    for limit, is_exceeded in zip(objective.metric_sums.limits, exceeded, strict=True):
        if is_exceeded and not limit.is_of_loss:
            raise MetricError(limit.message)
        if is_exceeded:
            warnings.warn(limit.message, stacklevel=3)
    own = dict(zip(objective.metric_names, metrics, strict=True))
    if not report["examples"]:
        own = {name: value * np.nan for name, value in own.items()}
    require_distinct(["round", "loss", *counts, *(name for name, _ in others), *own])
    merged = {"loss": loss, **own, **counts, **dict(others)}
    return {name: x.item() if isinstance(x, np.generic) else x for name, x in merged.items()}


def unknown(objective: Objective, others: Sequence[tuple[str, Any]]) -> dict[str, Any]:
    """Like `named`, for a round whose totals a site may have clipped and added noise to."""
    counts = ("examples", "clients", "non_finite_clients")
    names = ("loss", *objective.metric_names, *counts, *(name for name, _ in others))
    exact = {name: x for name, x in others if name == "skipped" or name.startswith("bytes_")}
    return dict.fromkeys(names, np.nan) | {name: np.asarray(x).item() for name, x in exact.items()}
