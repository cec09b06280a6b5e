"""The local training steps that client updates are made of. The driver traces them."""

from collections.abc import Sequence
from typing import Any, Self

import attrs
import tensorflow as tf

from fedra.aggregators.tensors import leaf, widened
from fedra.language.operands import to_traced
from fedra.language.operators import sequence_reduce
from fedra.language.tracing import require_trace
from fedra.learning import draws, gradients, totals
from fedra.learning.gradients import Penalty
from fedra.learning.model import Objective, Weights, size_of
from fedra.learning.optimizers import Optimizer, sgd
from fedra.types.relations import tensors_of


@attrs.frozen
class Update:
    """The result of a client update, as traced values.

    Attributes:
        weights: The weights after training. Their moving statistics are averaged directly.
        change: The change of each trainable weight. It goes to the aggregator.
        totals: The `batches` and `examples` seen, and the sums behind the metrics.
        state: The client's next state, or None to keep the one that it has.
        shared_change: The client's addition to the server's shared state, or None.
    """

    weights: Any
    change: Any
    totals: Any
    state: Any = None
    shared_change: Any = None

    def replace(self, **changes: Any) -> Self:
        """A copy with other values for some attributes."""
        return attrs.evolve(self, **changes)


@attrs.frozen
class Trainer:
    """The model and the client optimizer, at one client. A client update gets one.

    Attributes:
        learning_rate: This round's rate of the client optimizer, as a traced float64.
        shared: The server's shared state.
    """

    _objective: Objective
    _optimizer: Optimizer | None
    learning_rate: Any
    shared: Any

    def train(
        self, weights: Any, data: Any, seed: Any, *, penalty: Penalty | None = None
    ) -> Update:
        """Takes a step for each batch. The optimizer starts afresh.

        Args:
            penalty: TensorFlow code that gives a term to minimize beside the loss, from the
                trainable weights. It may use the client update's arguments. Metrics leave it out.
        """
        objective, optimizer = self._objective, self._optimizer
        if optimizer is None:
            raise ValueError("Local training needs an optimizer. Pass client_optimizer=.")

        @leaf
        def begin(trainable: Any) -> Any:
            slots = tuple(map(optimizer._local_slots, trainable))
            return slots, gradients.first_loss_scale(objective), totals.zero(objective)

        @draws.seeded_step
        def step(seed: Any, number: Any, carried: Any, batch: Any, fixed: Any, rate: Any) -> Any:
            trainable, moving, (slots, scale, seen) = carried
            current = Weights(trainable, objective.with_moving(fixed, moving))
            run = gradients.run_batch(objective, current, batch, seen, seed, scale, penalty)
            if optimizer == sgd(optimizer.learning_rate) and run.gradients_scale_with_loss:
                # Scaling the loss, and not each gradient, saves a pass over the weights.
                trainable = tuple(map(tf.subtract, trainable, run.gradients_times(rate)))
            else:
                grads, count = run.gradients_times(1), number + 1
                with draws.unseeded():
                    trainable, slots = optimizer._step_all(trainable, grads, slots, rate, count)
            seen = totals.after(seen, batch, run.forward)
            progress = slots, run.next_loss_scale, seen
            return objective.constrained(trainable), run.forward.moving, progress

        def advance(carried: Any, batch: Any) -> Any:
            number = _batches_seen(carried)
            return step(seed, number, carried, batch, weights.non_trainable, self.learning_rate)

        weights = _as_weights(weights)
        first = weights.trainable, objective.moving_in(weights), begin(weights.trainable)
        trainable, moving, (_, _, seen) = sequence_reduce(data, first, advance)
        trained = Weights(trainable, objective.with_moving(list(weights.non_trainable), moving))
        return Update(trained, trainable - weights.trainable, seen)

    def descend(self, weights: Any, data: Any, seed: Any) -> Update:
        """Takes no step. The change is minus the gradient of the mean loss over all the data."""
        objective = self._objective

        @leaf
        def begin(trainable: Any) -> Any:
            zeros = tuple(tf.zeros_like(widened(weight)) for weight in trainable)
            return zeros, gradients.first_loss_scale(objective), totals.zero(objective)

        @draws.seeded_step
        def step(seed: Any, number: Any, carried: Any, batch: Any, weights: Weights) -> Any:
            moving, (sums, scale, seen) = carried
            current = Weights(
                weights.trainable, objective.with_moving(weights.non_trainable, moving)
            )
            run = gradients.run_batch(objective, current, batch, seen, seed, scale)
            size = size_of(batch)
            if run.gradients_scale_with_loss:
                parts = list(map(widened, run.gradients_times(size)))
            else:
                parts = [x * tf.cast(size, x.dtype) for x in map(widened, run.gradients_times(1))]
            sums, seen = tuple(map(tf.add, sums, parts)), totals.after(seen, batch, run.forward)
            return run.forward.moving, (sums, run.next_loss_scale, seen)

        @leaf
        def negative_mean(sums: Any, examples: tf.Tensor) -> Any:
            means = (tf.math.divide_no_nan(x, -tf.cast(examples, x.dtype)) for x in sums)
            return tuple(map(tf.cast, means, dtypes))

        def advance(carried: Any, batch: Any) -> Any:
            return step(seed, _batches_seen(carried), carried, batch, weights)

        weights = _as_weights(weights)
        dtypes = [type_.dtype for type_ in tensors_of(weights.trainable.type_signature)]
        first = objective.moving_in(weights), begin(weights.trainable)
        moving, (sums, _, seen) = sequence_reduce(data, first, advance)
        non_trainable = objective.with_moving(list(weights.non_trainable), moving)
        return Update(
            Weights(weights.trainable, non_trainable), negative_mean(sums, seen.examples), seen
        )


def proximal(anchor: Any, strength: float) -> Penalty:
    """The penalty `strength / 2` times the squared distance from the weights `anchor`."""

    def penalty(trainable: Sequence[tf.Tensor]) -> tf.Tensor:
        gaps = (widened(w - a) for w, a in zip(trainable, anchor.trainable, strict=True))
        return tf.add_n([tf.cast(strength * tf.nn.l2_loss(gap), tf.float64) for gap in gaps])

    return penalty


def _batches_seen(carried: Any) -> Any:
    """In both of the trainer's loops, the last part of the carried value ends with the totals."""
    return carried[-1][-1].batches


def _as_weights(weights: Any) -> Any:
    """Combines weights into one traced value. A leaf could too, but would copy the frozen ones."""
    regrouped = Weights(tuple(weights.trainable), tuple(weights.non_trainable))
    return to_traced(require_trace("A trainer"), regrouped)
