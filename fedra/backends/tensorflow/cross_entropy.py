"""A quicker cross-entropy for many classes, for lockstep on a driver or a worker.

On a CPU, TensorFlow's kernel for whole-number labels goes through the classes one at a time. With a
thousand of them, that takes a tenth of a small language model's step.
"""

import tensorflow as tf

OP = "SparseSoftmaxCrossEntropyWithLogits"
_LEAST_CLASSES = 200


def pays_for(logits: tf.Tensor) -> bool:
    classes = logits.shape[1] if logits.shape.rank == 2 else None
    return logits.dtype == tf.float32 and (classes or 0) >= _LEAST_CLASSES


def with_gradient(logits: tf.Tensor, labels: tf.Tensor) -> list[tf.Tensor]:
    """The loss of each row, and its gradient. On a CPU, a label that is out of range fails."""
    places = tf.stack([tf.range(tf.shape(logits, labels.dtype)[0]), labels], axis=1)
    shifted = logits - tf.reduce_max(logits, 1, keepdims=True)
    powers = tf.exp(shifted)
    totals = tf.reduce_sum(powers, 1)
    losses = tf.math.log(totals) - tf.gather_nd(shifted, places)
    probabilities = powers * tf.math.reciprocal(totals)[:, None]
    return [losses, tf.tensor_scatter_nd_sub(probabilities, places, tf.ones_like(totals))]
