"""The local training steps that client updates are made of. The driver traces them."""

from collections.abc import Sequence
from typing import Any, Self

import attrs

from fedra.aggregators.tensors import as_float64, widened
from fedra.arrays import namespace as xp
from fedra.arrays.array import Array
from fedra.arrays.extensions import divide_or_zero
from fedra.language import front_ends
from fedra.language.computation import Computation
from fedra.language.decorators import array_computation
from fedra.language.operands import to_traced
from fedra.language.operators import sequence_reduce
from fedra.language.tracing import require_trace
from fedra.learning import totals
from fedra.learning.model import Objective, Penalty, Weights
from fedra.learning.optimizers import Optimizer, sgd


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
        shared: The server's shared state.
    """

    _objective: Objective
    _optimizer: Optimizer | None
    _rate: Any = attrs.field(alias="learning_rate")
    shared: Any

    @property
    def learning_rate(self) -> Any:
        """This round's rate of the client optimizer, as a traced float64."""
        if self._optimizer is not None and not self._optimizer._knows_its_rate:
            raise ValueError(
                "A PyTorch or Optax optimizer keeps its learning rate to itself. Use the number "
                "that you gave it, or one of Fedra's optimizers, such as fd.learning.sgd(...)."
            )
        return self._rate

    def train(
        self, weights: Any, data: Any, seed: Any, *, penalty: Penalty | None = None
    ) -> Update:
        """Takes a step for each batch. The optimizer starts afresh.

        Args:
            penalty: Gives a term to minimize beside the loss, from the trainable weights. It is
                array code, or code of the model's framework, and may use the client update's
                arguments. Metrics leave it out.
        """
        objective, optimizer = self._objective, self._optimizer
        if optimizer is None:
            raise ValueError("Local training needs an optimizer. Pass client_optimizer=.")
        weights, framework = _as_weights(weights), objective.framework
        differentiate = objective.training_leaf(_for_any_leaf(penalty, weights))
        # Scaling the loss, and not each gradient, may save a pass over the weights.
        factor = self._rate if optimizer == sgd(optimizer.learning_rate) else ()

        def train_on_batch(carried: Any, batch: Any) -> Any:
            trainable, moving, slots, scale, seen = carried
            current = Weights(trainable, objective.with_moving(weights.non_trainable, moving))
            values = totals.before_batch(objective, seen)
            run = differentiate(seed, seen.batches, current, batch, values, scale, factor)
            seen = totals.after_batch(objective, seen, batch, run.forward)
            if len(run.scaled):
                trainable -= run.scaled
            else:
                step = trainable, run.gradients, slots, self._rate, seen.batches
                trainable, slots = optimizer._stepped(framework, *step)
            return objective.constrained(trainable), run.forward.moving, slots, run.loss_scale, seen

        slots = optimizer._started(framework, weights.trainable)
        first = weights.trainable, objective.moving_in(weights), slots, *self._nothing_seen
        trainable, moving, _, _, seen = sequence_reduce(data, first, train_on_batch)
        trained = Weights(trainable, objective.with_moving(list(weights.non_trainable), moving))
        return Update(trained, trainable - weights.trainable, seen)

    def descend(self, weights: Any, data: Any, seed: Any) -> Update:
        """Takes no step. The change is minus the gradient of the mean loss over all the data."""
        objective, weights = self._objective, _as_weights(weights)
        differentiate = objective.training_leaf(None)

        def add_gradients(carried: Any, batch: Any) -> Any:
            sums, moving, scale, seen = carried
            non_trainable = objective.with_moving(weights.non_trainable, moving)
            current, rows = Weights(weights.trainable, non_trainable), totals.count_rows(batch)
            values = totals.before_batch(objective, seen)
            run = differentiate(seed, seen.batches, current, batch, values, scale, rows)
            if len(run.scaled):
                sums = _add_weighted(sums, run.scaled, ())
            else:
                sums = _add_weighted(sums, run.gradients, rows)
            seen = totals.after_batch(objective, seen, batch, run.forward)
            return sums, run.forward.moving, run.loss_scale, seen

        first = _zero_sums(weights.trainable), objective.moving_in(weights), *self._nothing_seen
        sums, moving, _, seen = sequence_reduce(data, first, add_gradients)
        non_trainable = objective.with_moving(list(weights.non_trainable), moving)
        change = _negative_mean(sums, seen.examples, weights.trainable)
        return Update(Weights(weights.trainable, non_trainable), change, seen)

    @property
    def _nothing_seen(self) -> tuple[Any, totals.Totals]:
        """The loss scale and the totals before the first batch."""
        return self._objective.first_loss_scale, totals.zero(self._objective)


def proximal(anchor: Any, strength: float) -> Penalty:
    """The penalty `strength / 2` times the squared distance from the weights `anchor`."""

    @array_computation
    def proximal_term(trainable: Sequence[Array]) -> Any:
        gaps = (widened(w - a) for w, a in zip(trainable, anchor.trainable, strict=True))
        return strength / 2 * sum(as_float64(xp.sum(xp.square(gap))) for gap in gaps)

    return proximal_term


def _for_any_leaf(penalty: Penalty | None, weights: Any) -> Penalty | None:
    """A penalty that is array code, as a computation, which the model's leaf can call."""
    if penalty is None or isinstance(penalty, Computation):
        return penalty
    frameworks = front_ends.frameworks_for([penalty], default=None)
    if frameworks[0] != front_ends.ARRAYS:
        return penalty
    try:
        return array_computation(lambda own: penalty(own), weights.trainable.type_signature)  # noqa: PLW0108 - it has one parameter
    except Exception:
        if front_ends.is_array_code(penalty):
            raise
        return penalty  # It uses methods that only the model's own tensors have.


@array_computation
def _zero_sums(trainable: Any) -> Any:
    return tuple(xp.zeros_like(widened(weight)) for weight in trainable)


@array_computation
def _add_weighted(sums: Any, gradients: Any, rows: Any) -> Any:
    """Adds each gradient that there is, times `rows` unless that is `()`."""

    def added(total: Array, gradient: Any) -> Array:
        if isinstance(gradient, tuple):
            return total
        part = widened(gradient)
        return total + (part if isinstance(rows, tuple) else part * rows.astype(part.dtype))

    return tuple(map(added, sums, gradients))


@array_computation
def _negative_mean(sums: Any, examples: Array, trainable: Any) -> Any:
    means = (divide_or_zero(x, -examples.astype(x.dtype)) for x in sums)
    return tuple(mean.astype(weight.dtype) for mean, weight in zip(means, trainable, strict=True))


def _as_weights(weights: Any) -> Any:
    """Combines weights into one traced value. A leaf could too, but would copy the frozen ones."""
    regrouped = Weights(tuple(weights.trainable), tuple(weights.non_trainable))
    return to_traced(require_trace("A trainer"), regrouped)
