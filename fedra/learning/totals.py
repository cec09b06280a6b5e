"""What clients add up over their batches, and the metrics that follow from it."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from fedra.aggregators import tensors
from fedra.learning.model import Forward, Objective


class Totals(NamedTuple):
    batches: Any
    examples: Any
    loss: Any
    sums: tuple[Any, ...]


def zero(objective: Objective) -> Totals:
    return Totals(np.int32(0), np.float64(0), np.float64(0), objective.zero_sums)


def size_of(batch: Any) -> tf.Tensor:
    return tf.cast(tf.shape(tensors.flatten(batch)[0])[0], tf.float64)


def after(totals: Totals, batch: Any, forward: Forward) -> Totals:
    size = size_of(batch)
    loss = totals.loss + size * tf.cast(forward.loss, tf.float64)
    return Totals(totals.batches + 1, totals.examples + size, loss, forward.sums)


def screened(totals: Totals, products: Any) -> tuple[tf.Tensor, tf.Tensor]:
    """Whether a client counts, and its ledger: all that it adds to the metrics, as one vector.

    It counts if it has examples, and its totals and `products` are finite. One vector takes far
    fewer ops to add up than its entries would apart.
    """
    parts = [totals.examples, totals.loss, *totals.sums]
    entries = tf.concat([tf.cast(tf.reshape(x, [-1]), tf.float64) for x in parts], 0)
    has_examples = totals.examples > 0
    counts = has_examples & tensors.is_finite((entries, products))
    flags = tf.cast(tf.stack([counts, has_examples]), tf.float64)
    return counts, tf.concat([flags, tf.math.multiply_no_nan(entries, flags[0])], 0)


def read(objective: Objective, ledger: tf.Tensor) -> dict[str, Any]:
    """The metrics in a sum of ledgers. Keras's names vary, so the model's go by position."""
    clients, with_examples, examples, loss = tf.unstack(ledger[:4], 4)
    zeros = objective.zero_sums
    parts = tf.split(ledger, [4, *(zero.size for zero in zeros)])[1:]
    sums = [tf.cast(tf.reshape(x, z.shape), z.dtype) for x, z in zip(parts, zeros, strict=True)]
    return {
        "loss": loss / examples,
        "metrics": objective.results(sums, examples),
        "examples": tf.cast(examples, tf.int64),
        "clients": tf.cast(clients, tf.int64),
        "non_finite_clients": tf.cast(with_examples - clients, tf.int64),
    }


def named(objective: Objective, report: Mapping[str, Any], **others: Any) -> dict[str, Any]:
    """What `read` gave as one flat dict, with Python numbers for scalars."""
    counts = {name: value for name, value in report.items() if name not in ("loss", "metrics")}
    own = dict(zip(objective.metric_names, report["metrics"], strict=True))
    if not report["examples"]:
        own = {name: value * np.nan for name, value in own.items()}
    if taken := own.keys() & {"loss", "round", *counts, *others}:
        raise ValueError(f"The name {min(taken)!r} is in use. Give the model's metric another.")
    merged = {"loss": report["loss"], **own, **counts, **others}
    return {name: x.item() if isinstance(x, np.generic) else x for name, x in merged.items()}
