"""What clients add up over their batches, and the metrics that follow from it.

A client sends all of it as one float64 vector, its ledger, which takes far fewer ops to add up than
the entries would apart. A ledger is always finite, since a secure sum takes nothing else. It holds:

- whether the client counts, whether it is not finite, its examples and its batches,
- its loss and its metrics' sums, with 0 in the place of any that is not finite,
- for each of those, a mark that says whether it is infinite or NaN.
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

_COUNTS = 4
# The most that a secure sum takes. It is far above any sum of float32, and more counts as infinite.
_LARGEST = 2.0**160
# The mark of minus infinity. That of plus infinity is 1, and NaN has both. Sums keep them apart.
_MINUS_INFINITY = 2.0**26


class Totals(NamedTuple):
    batches: Any
    examples: Any
    loss: Any
    sums: tuple[Any, ...]


def zero(objective: Objective) -> Totals:
    return Totals(np.int32(0), np.float64(0), np.float64(0), objective.tallies.zero_sums)


def after(totals: Totals, batch: Any, forward: Forward) -> Totals:
    size = size_of(batch)
    loss = totals.loss + size * tf.cast(forward.loss, tf.float64)
    return Totals(totals.batches + 1, totals.examples + size, loss, forward.sums)


def screened(totals: Totals, products: Any) -> tuple[tf.Tensor, tf.Tensor]:
    """Whether a client counts in a round of training, and its ledger.

    It counts if it has examples, and its loss and `products` are finite. Its metrics have no say.
    """
    has_examples = totals.examples > 0
    is_finite = tensors.is_finite((totals.loss, products))
    counts = has_examples & is_finite
    return counts, _ledger(totals, counts, has_examples & ~is_finite)


def ledger_of(totals: Totals) -> tf.Tensor:
    """A client's ledger in an evaluation, where every client with examples counts."""
    return _ledger(totals, totals.examples > 0, ~tf.math.is_finite(totals.loss))


def _ledger(totals: Totals, counts: tf.Tensor, is_non_finite: tf.Tensor) -> tf.Tensor:
    flags = tf.cast(tf.stack([counts, is_non_finite]), tf.float64)
    parts = [totals.examples, tf.cast(totals.batches, tf.float64), totals.loss, *totals.sums]
    entries = tf.math.multiply_no_nan(tf.concat([tf.reshape(x, [-1]) for x in parts], 0), flags[0])
    is_below, is_above = entries < _LARGEST, entries > -_LARGEST
    marks = tf.cast(~is_below, tf.float64) + _MINUS_INFINITY * tf.cast(~is_above, tf.float64)
    return tf.concat([flags, tf.where(is_below & is_above, entries, 0), marks[2:]], 0)


def read(objective: Objective, ledger: tf.Tensor) -> dict[str, Any]:
    """The metrics in a sum of ledgers. Keras's names vary, so the model's go by position."""
    clients, non_finite, examples, batches = tf.unstack(ledger[:_COUNTS], _COUNTS)
    finite, marks = tf.split(ledger[_COUNTS:], 2)
    infinity = np.float64(np.inf)
    entries = finite + tf.where(marks % _MINUS_INFINITY > 0, infinity, 0)
    entries -= tf.where(marks >= _MINUS_INFINITY, infinity, 0)
    tallies = objective.tallies
    loss, *parts = tf.split(entries, [1, *(start.size for start in tallies.starts)])
    sums = [tf.reshape(x, start.shape) for x, start in zip(parts, tallies.starts, strict=True)]
    results = objective.results(tallies.pooled(sums), loss[0], examples)
    exceeded = [limit.is_exceeded(sums, clients, batches) for limit in tallies.limits]
    for limit, is_exceeded in zip(tallies.limits, exceeded, strict=True):
        if not limit.is_of_loss:
            results[limit.name] = _nan_if(is_exceeded, results[limit.name])
    report = {
        "loss": results["loss"],
        "metrics": tuple(results[name] for name in objective.metric_names),
        "examples": tf.cast(examples, tf.int64),
        "clients": tf.cast(clients, tf.int64),
        "non_finite_clients": tf.cast(non_finite, tf.int64),
    }
    return {**report, "limits_exceeded": tf.stack(exceeded)} if exceeded else report


def _nan_if(condition: tf.Tensor, x: tf.Tensor) -> tf.Tensor:
    x = x if x.dtype.is_floating else tf.cast(x, tf.float64)
    return tf.where(condition, tf.constant(np.nan, x.dtype), x)


def named(objective: Objective, report: Mapping[str, Any], /, **others: Any) -> dict[str, Any]:
    """What `read` gave as one flat dict, with Python numbers for scalars.

    It refuses a metric that would differ from that of the pooled rows.
    """
    counts = dict(report)
    loss, metrics = counts.pop("loss"), counts.pop("metrics")
    exceeded = counts.pop("limits_exceeded", ())
    for limit, is_exceeded in zip(objective.tallies.limits, exceeded, strict=True):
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
