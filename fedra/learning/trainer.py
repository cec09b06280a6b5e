"""The local steps of which client updates are made."""

from collections.abc import Callable, Sequence
from typing import Any, Self

import attrs
import tensorflow as tf

from fedra.aggregators.tensors import leaf
from fedra.graph.graph_defs import nodes_in
from fedra.language.operators import sequence_reduce
from fedra.learning import totals
from fedra.learning.model import Forward, Objective, Weights
from fedra.learning.optimizers import Optimizer, sgd

Penalty = Callable[[Sequence[tf.Tensor]], tf.Tensor]


@attrs.frozen
class Update:
    """What a client update gives, as traced values.

    Attributes:
        weights: Where training ended. The statistics that move in it are averaged directly.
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
        def begin(weights: Weights) -> Any:
            slots = tuple(map(optimizer.slots, weights.trainable))
            return weights.trainable, objective.moving_in(weights), slots, totals.zero(objective)

        @leaf
        def step(carried: Any, batch: Any, fixed: Any, seed: tf.Tensor, rate: tf.Tensor) -> Any:
            trainable, moving, slots, seen = carried
            current = Weights(trainable, objective.with_moving(fixed, moving))
            forward, gradients_times = _record(objective, current, batch, seen, seed, penalty)
            if optimizer == sgd(optimizer.learning_rate) and _gradients_scale_with_loss():
                # Scaling the loss, and not each gradient, saves a pass over the weights.
                trainable = tuple(map(tf.subtract, trainable, gradients_times(rate)))
            else:
                gradients, count = gradients_times(1), seen.batches + 1
                trainable, slots = optimizer._step_all(trainable, gradients, slots, rate, count)
            seen = totals.after(seen, batch, forward)
            return objective.constrained(trainable), forward.moving, slots, seen

        weights = _as_weights(weights)
        trainable, moving, _, seen = sequence_reduce(
            data,
            begin(weights),
            lambda carried, batch: step(
                carried, batch, weights.non_trainable, seed, self.learning_rate
            ),
        )
        trained = Weights(trainable, objective.with_moving(list(weights.non_trainable), moving))
        return Update(trained, trainable - weights.trainable, seen)

    def descend(self, weights: Any, data: Any, seed: Any) -> Update:
        """Takes no step. The change is minus the gradient of the mean loss over all the data."""
        objective = self._objective

        @leaf
        def begin(weights: Weights) -> Any:
            zeros = tuple(map(tf.zeros_like, weights.trainable))
            return zeros, objective.moving_in(weights), totals.zero(objective)

        @leaf
        def step(carried: Any, batch: Any, weights: Weights, seed: tf.Tensor) -> Any:
            sums, moving, seen = carried
            current = Weights(
                weights.trainable, objective.with_moving(weights.non_trainable, moving)
            )
            forward, gradients_times = _record(objective, current, batch, seen, seed)
            sums = tuple(map(tf.add, sums, gradients_times(totals.size_of(batch))))
            return sums, forward.moving, totals.after(seen, batch, forward)

        @leaf
        def negative_mean(sums: Any, examples: tf.Tensor) -> Any:
            return tuple(tf.math.divide_no_nan(x, -tf.cast(examples, x.dtype)) for x in sums)

        weights = _as_weights(weights)
        sums, moving, seen = sequence_reduce(
            data, begin(weights), lambda carried, batch: step(carried, batch, weights, seed)
        )
        non_trainable = objective.with_moving(list(weights.non_trainable), moving)
        return Update(
            Weights(weights.trainable, non_trainable), negative_mean(sums, seen.examples), seen
        )


def proximal(anchor: Any, strength: float) -> Penalty:
    """The penalty `strength / 2` times the squared distance from the weights `anchor`."""

    def penalty(trainable: Sequence[tf.Tensor]) -> tf.Tensor:
        pairs = zip(trainable, anchor.trainable, strict=True)
        return tf.add_n([tf.cast(strength * tf.nn.l2_loss(w - a), tf.float64) for w, a in pairs])

    return penalty


@leaf
def _as_weights(weights: Any) -> Weights:
    return Weights(tuple(weights.trainable), tuple(weights.non_trainable))


def _record(
    objective: Objective,
    weights: Weights,
    batch: Any,
    seen: totals.Totals,
    seed: tf.Tensor,
    penalty: Penalty | None = None,
) -> tuple[Forward, Callable[[Any], list[tf.Tensor]]]:
    """Runs a batch. The function gives the gradients of a multiple of the penalized loss."""
    step_seed = seed + tf.stack([tf.cast(seen.batches, tf.int64), 0])
    with tf.GradientTape(watch_accessed_variables=False) as tape:
        tape.watch(weights.trainable)
        forward = objective.forward(weights, batch, seen.sums, step_seed)
        loss = forward.loss
        if penalty is not None:
            loss += tf.cast(penalty(weights.trainable), loss.dtype)

    def gradients_times(scale: Any) -> list[tf.Tensor]:
        gradients = tape.gradient(
            loss, list(weights.trainable), tf.cast(scale, loss.dtype), unconnected_gradients="zero"
        )
        # An embedding's gradient is sparse, and its shape is not known.
        return [
            tf.reshape(g, w.shape) if isinstance(g, tf.IndexedSlices) else g
            for g, w in zip(gradients, weights.trainable, strict=True)
        ]

    return forward, gradients_times


def _gradients_scale_with_loss() -> bool:
    """In the graph so far, a custom gradient need not be linear, and float16 would underflow."""
    return not any(
        value.type == tf.float16.as_datatype_enum or value.s.startswith(b"CustomGradient")
        for node in nodes_in(tf.compat.v1.get_default_graph().as_graph_def())
        for value in node.attr.values()
    )
