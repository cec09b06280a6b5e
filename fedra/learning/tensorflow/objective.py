"""The leaves of a TensorFlow model, which take its gradients with loss scaling if it needs that.

The driver traces this code into a client's steps.
"""

import abc
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from fedra.aggregators import tensors
from fedra.formats.tensorflow.protos import nodes_in
from fedra.language import tensorflow_draws as draws
from fedra.language.computation import Computation
from fedra.language.decorators import array_computation
from fedra.language.front_ends import TENSORFLOW
from fedra.language.tensorflow_leaves import seeded_step, straight_line_computation
from fedra.learning.model import Descent, Forward, Model, Objective, Weights
from fedra.learning.penalties import Penalty
from fedra.types import Type

# As in Keras's LossScaleOptimizer.
FIRST_LOSS_SCALE, _STEPS_TO_DOUBLE = np.float32(2**15), 2000
# If a gradient is not finite even at this scale, a lower one would not help.
_LEAST_LOSS_SCALE = 2.0**-15

# A forward pass, and a function from a factor to the gradients of that factor times the loss.
_Recorded = tuple[Forward, Callable[[Any], tuple[tf.Tensor, ...]]]

_is_finite = array_computation(tensors.is_finite)


class TensorFlowModel(Model):
    """The base class of models that are traced with TensorFlow."""

    framework = TENSORFLOW

    def objective(self, batch: Type) -> Objective:
        # In eager mode, an init_scope would also pause the gradient tapes that the model opens.
        if tf.executing_eagerly():
            return super().objective(batch)
        with tf.init_scope():
            return super().objective(batch)


class TensorFlowObjective(Objective):
    """An objective whose leaves are made from `forward`."""

    framework = TENSORFLOW

    @abc.abstractmethod
    def forward(
        self, weights: Weights, batch: Any, values: Sequence[Any], seed: Any, *, training: bool
    ) -> Forward:
        """Runs a batch. Call it in a `seeded_step`, which seeds random ops that take no seed."""

    def scoring_leaf(self) -> Computation:
        @seeded_step
        def score_batch(seed: Any, number: Any, weights: Any, batch: Any, values: Any) -> Forward:
            own = draws.seed_of_batch(seed, number)
            forward = self.forward(weights, batch, values, own, training=False)
            return Forward(forward.loss, (), forward.metrics)

        return score_batch

    def draws_in(self, scoring: Computation) -> bool:
        return draws.uses_its_seed(scoring)

    def seed_from_contents(self, batch: Any) -> Any:
        return _seed_from_contents(batch)

    def training_leaf(self, penalty: Penalty | None) -> Computation:
        # What the graph showed, for when the function is run again without one, to debug it.
        can_scale = False

        @seeded_step
        def differentiate(
            seed: Any, number: Any, weights: Any, batch: Any, values: Any, scale: Any, factor: Any
        ) -> Descent:
            nonlocal can_scale

            def record(trainable: Sequence[tf.Tensor]) -> _Recorded:
                current = Weights(tuple(trainable), weights.non_trainable)
                return self._record(
                    current, batch, values, draws.seed_of_batch(seed, number), penalty
                )

            if tf.is_tensor(scale):
                like = self._like_forward(weights, values)
                return _with_loss_scaling(record, weights.trainable, like, scale, number)
            forward, gradients_times = record(weights.trainable)
            if tf.is_tensor(factor) and not tf.executing_eagerly():
                can_scale = _gradients_scale_with_loss()
            if tf.is_tensor(factor) and can_scale:
                return Descent(forward, (), scaled=gradients_times(factor))
            return Descent(forward, gradients_times(1))

        return differentiate

    def _like_forward(self, weights: Weights, values: Sequence[tf.Tensor]) -> Forward:
        assigned = tuple(weights.trainable[at] for at in self.assigned)
        return Forward(tf.zeros([], tf.float64), self.moving_in(weights), tuple(values), assigned)

    def _record(
        self, weights: Weights, batch: Any, values: Any, seed: tf.Tensor, penalty: Penalty | None
    ) -> _Recorded:
        others = self.references_of(penalty, weights)
        references = [self.forward(x, batch, values, seed, training=False).outputs for x in others]
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(weights.trainable)
            forward = self.forward(weights, batch, values, seed, training=True)
            loss = forward.loss
            if penalty is not None:
                term = penalty(weights.trainable, batch, forward.outputs, references)
                loss += tf.cast(term, loss.dtype)

        def gradients_times(factor: Any) -> tuple[tf.Tensor, ...]:
            trainable, start = list(weights.trainable), tf.cast(factor, loss.dtype)
            gradients = tape.gradient(loss, trainable, start, unconnected_gradients="zero")
            return tuple(map(_shaped_like, gradients, trainable))

        return forward._replace(outputs=()), gradients_times


@straight_line_computation
def _seed_from_contents(batch: Any) -> tf.Tensor:
    digests = tf.concat([tf.fingerprint(column[None]) for column in tensors.flatten(batch)], 1)
    digest = tf.bitcast(tf.fingerprint(digests)[0], tf.int64)
    return tf.stack([digest, tf.bitwise.right_shift(digest, 32)])


def _with_loss_scaling(
    record: Callable[[Sequence[tf.Tensor]], _Recorded],
    trainable: Sequence[tf.Tensor],
    like: Forward,
    loss_scale: tf.Tensor,
    number: tf.Tensor,
) -> Descent:
    """Takes the gradients of a scaled loss, so that small ones do not vanish in float16.

    Keras skips a batch whose gradients overflow. But a client starts each round at the first scale
    and may have only a few batches, so here the batch is run again at half the scale.
    """

    def attempt(_: tf.Tensor, scale: tf.Tensor, *__: Any) -> Any:
        forward, gradients_times = record(list(map(tf.identity, trainable)))
        gradients = tuple(x / tf.cast(scale, x.dtype) for x in gradients_times(scale))
        can_help = tf.math.is_finite(forward.loss) & (scale > _LEAST_LOSS_SCALE)
        again = can_help & ~_is_finite(gradients)
        forward = forward._replace(loss=tf.cast(forward.loss, tf.float64))
        return again, tf.where(again, scale / 2, scale), forward, gradients

    first = True, loss_scale, like, tuple(trainable)
    _, scale, forward, gradients = tf.while_loop(lambda again, *_: again, attempt, first)
    is_due = (number + 1) % _STEPS_TO_DOUBLE == 0
    return Descent(forward, gradients, loss_scale=tf.where(is_due, 2 * scale, scale))


def with_shape(tensor: tf.Tensor, shape: Any) -> tf.Tensor:
    """Restores a static shape that TensorFlow has lost track of. The next batch needs it."""
    return tensor if tensor.shape == shape else tf.ensure_shape(tensor, shape)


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
