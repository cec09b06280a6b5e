"""Quicker forms of the cross-entropy, for lockstep on a driver or a worker.

On a CPU, TensorFlow's kernel for whole-number labels goes through the logits one at a time. That
takes a tenth of a small language model's step, and as much of a group's step with a linear model.

Like that kernel, each form gives the loss of each row and its gradient, and fails on a label that
is out of range.
"""

from collections.abc import Callable

import numpy as np
import tensorflow as tf

OP = "SparseSoftmaxCrossEntropyWithLogits"
_MANY_CLASSES = 200


def quicker_form(logits: tf.Tensor, is_for_group: bool) -> Callable[..., list[tf.Tensor]] | None:
    """A function of the logits and the labels, or None where the kernel is as quick."""
    classes = logits.shape[1] if logits.shape.rank == 2 else None
    if logits.dtype != tf.float32 or not classes:
        return None
    if classes >= _MANY_CLASSES:
        return _of_many_classes
    return _of_many_rows if is_for_group else None


def _of_many_classes(logits: tf.Tensor, labels: tf.Tensor) -> list[tf.Tensor]:
    places = tf.stack([tf.range(tf.shape(logits, labels.dtype)[0]), labels], axis=1)
    shifted = logits - tf.reduce_max(logits, 1, keepdims=True)
    powers = tf.exp(shifted)
    totals = tf.reduce_sum(powers, 1)
    losses = tf.math.log(totals) - tf.gather_nd(shifted, places)
    probabilities = powers * tf.math.reciprocal(totals)[:, None]
    return [losses, tf.tensor_scatter_nd_sub(probabilities, places, tf.ones_like(totals))]


def _of_many_rows(logits: tf.Tensor, labels: tf.Tensor) -> list[tf.Tensor]:
    """With the classes along the first axis, each op works on many rows at once."""
    classes, by_class = logits.shape[1], tf.transpose(logits)
    # `one_hot` would take a label that is out of range for no class at all, but `gather` fails.
    is_label = tf.one_hot(tf.gather(np.arange(classes), labels), classes, axis=0)
    shifted = by_class - tf.reduce_max(by_class, 0)
    powers = tf.exp(shifted)
    totals = tf.reduce_sum(powers, 0)
    losses = tf.math.log(totals) - tf.reduce_sum(tf.math.multiply_no_nan(shifted, is_label), 0)
    return [losses, tf.transpose(powers / totals - is_label)]
