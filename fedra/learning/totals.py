"""The totals that a client adds up over its batches, and the metrics that follow from them.

A client packs its totals into one float64 vector, which takes far fewer ops to add up than separate
tensors would. The vector is always finite, as a secure sum requires. It holds, in order:

- whether the client is counted, whether it is not finite, and its numbers of examples and batches,
- its loss and its metrics' sums, with 0 in place of any that is not finite,
- for the loss and each of those sums, a code that says whether it is infinite or NaN.

The driver traces this code into client and server steps. `named` then reads a step's result.
"""

import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from fedra.aggregators import tensors
from fedra.errors import MetricError
from fedra.learning.csv_log import require_distinct
from fedra.learning.model import Forward, Objective, size_of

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


def after(totals: Totals, batch: Any, forward: Forward) -> Totals:
    """The totals after one more batch."""
    size = size_of(batch)
    loss = totals.loss + size * tf.cast(forward.loss, tf.float64)
    return Totals(totals.batches + 1, totals.examples + size, loss, forward.sums)


def pack_for_training(totals: Totals, results: Any) -> tuple[tf.Tensor, tf.Tensor]:
    """Whether a client is counted in a round of training, and its packed totals.

    It is counted if it has examples, and its loss and other `results` are finite. Its metrics do
    not affect that.
    """
    has_examples = totals.examples > 0
    is_finite = tensors.is_finite((totals.loss, results))
    is_counted = has_examples & is_finite
    return is_counted, _pack(totals, is_counted, has_examples & ~is_finite)


def pack_for_evaluation(totals: Totals) -> tf.Tensor:
    """A client's packed totals in an evaluation, where every client with examples is counted."""
    return _pack(totals, totals.examples > 0, ~tf.math.is_finite(totals.loss))


def _pack(totals: Totals, is_counted: tf.Tensor, is_non_finite: tf.Tensor) -> tf.Tensor:
    flags = tf.cast(tf.stack([is_counted, is_non_finite]), tf.float64)
    parts = [totals.examples, tf.cast(totals.batches, tf.float64), totals.loss, *totals.sums]
    entries = tf.math.multiply_no_nan(tf.concat([tf.reshape(x, [-1]) for x in parts], 0), flags[0])
    is_below, is_above = entries < _LARGEST, entries > -_LARGEST
    codes = tf.cast(~is_below, tf.float64) + _MINUS_INFINITY * tf.cast(~is_above, tf.float64)
    return tf.concat([flags, tf.where(is_below & is_above, entries, 0), codes[2:]], 0)


def to_report(objective: Objective, packed: tf.Tensor) -> dict[str, Any]:
    """Computes the metrics from a sum of packed totals.

    The names that Keras gives to metrics vary, so the model's metrics are reported by position.
    """
    clients, non_finite, examples, batches = tf.unstack(packed[:_COUNTS], _COUNTS)
    finite, codes = tf.split(packed[_COUNTS:], 2)
    infinity = np.float64(np.inf)
    entries = finite + tf.where(codes % _MINUS_INFINITY > 0, infinity, 0)
    entries -= tf.where(codes >= _MINUS_INFINITY, infinity, 0)
    metric_sums = objective.metric_sums
    like = metric_sums.initial_values
    loss, *parts = tf.split(entries, [1, *(value.size for value in like)])
    sums = [tf.reshape(part, value.shape) for part, value in zip(parts, like, strict=True)]
    results = objective.results(metric_sums.pooled(sums), loss[0], examples)
    exceeded = [limit.is_exceeded(sums, clients, batches) for limit in metric_sums.limits]
    for limit, is_exceeded in zip(metric_sums.limits, exceeded, strict=True):
        if not limit.is_of_loss:
            results[limit.name] = _nan_if(is_exceeded, results[limit.name])
    report = {
        "loss": results["loss"],
        "metrics": tuple(results[name] for name in objective.metric_names),
        "examples": tf.cast(examples, tf.int64),
        "clients": tf.cast(clients, tf.int64),
        "non_finite_clients": tf.cast(non_finite, tf.int64),
    }
    if exceeded:
        report["limits_exceeded"] = tf.stack(exceeded)
    return report


def _nan_if(condition: tf.Tensor, x: tf.Tensor) -> tf.Tensor:
    x = x if x.dtype.is_floating else tf.cast(x, tf.float64)
    return tf.where(condition, tf.constant(np.nan, x.dtype), x)


def named(objective: Objective, report: Mapping[str, Any], /, **others: Any) -> dict[str, Any]:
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
    require_distinct(["round", "loss", *counts, *others, *own])
    merged = {"loss": loss, **own, **counts, **others}
    return {name: x.item() if isinstance(x, np.generic) else x for name, x in merged.items()}
