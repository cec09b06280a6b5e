"""Runs a batch in training mode and takes its gradients, with loss scaling where that is needed.

The driver traces this code into a client's training step.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from fedra.aggregators.tensors import is_finite
from fedra.formats.tensorflow.protos import nodes_in
from fedra.learning.draws import seed_of_batch
from fedra.learning.model import Forward, Objective, Weights
from fedra.learning.pooling import with_shape
from fedra.learning.totals import Totals

Penalty = Callable[[Sequence[tf.Tensor]], tf.Tensor]

# As in Keras's LossScaleOptimizer.
_FIRST_LOSS_SCALE, _STEPS_TO_DOUBLE = 2.0**15, 2000
# If a gradient is not finite even at this scale, a lower one would not help.
_LEAST_LOSS_SCALE = 2.0**-15


class BatchRun(NamedTuple):
    """The forward pass of one batch, and the means to get its gradients.

    Attributes:
        gradients_times: Takes a factor, and gives the gradients of that factor times the sum of
            the loss and the penalty. It can be called only once.
        gradients_scale_with_loss: Whether the factor may be other than 1.
        next_loss_scale: The loss scale to pass with the next batch.
    """

    forward: Forward
    gradients_times: Callable[[Any], list[tf.Tensor]]
    gradients_scale_with_loss: bool
    next_loss_scale: Any


def first_loss_scale(objective: Objective) -> Any:
    """The loss scale for a client's first batch, or `()` if the model needs none."""
    return np.float32(_FIRST_LOSS_SCALE) if objective.needs_loss_scaling else ()


def run_batch(
    objective: Objective,
    weights: Weights,
    batch: Any,
    seen: Totals,
    seed: tf.Tensor,
    loss_scale: Any,
    penalty: Penalty | None = None,
) -> BatchRun:
    def record(trainable: Sequence[tf.Tensor]) -> tuple[Forward, Callable[[Any], list[tf.Tensor]]]:
        current = Weights(tuple(trainable), weights.non_trainable)
        own_seed = seed_of_batch(seed, seen.batches)
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(current.trainable)
            forward = objective.forward(current, batch, seen.sums, own_seed, training=True)
            loss = forward.loss
            if penalty is not None:
                loss += tf.cast(penalty(current.trainable), loss.dtype)

        def gradients_times(scale: Any) -> list[tf.Tensor]:
            gradients = tape.gradient(
                loss, list(trainable), tf.cast(scale, loss.dtype), unconnected_gradients="zero"
            )
            return list(map(_shaped_like, gradients, trainable))

        return forward, gradients_times

    if not objective.needs_loss_scaling:
        return BatchRun(*record(weights.trainable), _gradients_scale_with_loss(), loss_scale)

    # Keras skips a batch whose gradients overflow. But a client starts each round at the first
    # scale and may have only a few batches, so here the batch is run again at half the scale.
    def attempt(_: tf.Tensor, scale: tf.Tensor, *__: Any) -> Any:
        forward, gradients_times = record(list(map(tf.identity, weights.trainable)))
        gradients = [x / tf.cast(scale, x.dtype) for x in gradients_times(scale)]
        can_help = tf.math.is_finite(forward.loss) & (scale > _LEAST_LOSS_SCALE)
        again = can_help & ~is_finite(gradients)
        forward = forward._replace(loss=tf.cast(forward.loss, tf.float64))
        return again, tf.where(again, scale / 2, scale), forward, gradients

    no_forward = Forward(seen.loss, objective.moving_in(weights), tuple(seen.sums))
    _, scale, forward, gradients = tf.while_loop(
        lambda again, *_: again, attempt, (True, loss_scale, no_forward, list(weights.trainable))
    )
    is_due = (seen.batches + 1) % _STEPS_TO_DOUBLE == 0
    return BatchRun(forward, lambda _: gradients, False, tf.where(is_due, 2 * scale, scale))


def _shaped_like(gradient: Any, weight: tf.Tensor) -> tf.Tensor:
    # An embedding's gradient is sparse.
    if isinstance(gradient, tf.IndexedSlices):
        return tf.reshape(gradient, weight.shape)
    return with_shape(gradient, weight.shape)


def _gradients_scale_with_loss() -> bool:
    """Whether scaling the loss just scales the gradients, in the graph traced so far.

    That is not so if the graph has a custom gradient, which need not be linear, or has float16,
    which would underflow.
    """
    return not any(
        value.type == tf.float16.as_datatype_enum or value.s.startswith(b"CustomGradient")
        for node in nodes_in(tf.compat.v1.get_default_graph().as_graph_def())
        for value in node.attr.values()
    )
