"""The local training steps that client updates are made of. The driver traces them."""

import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import attrs
import numpy as np

from fedra.aggregators.tensors import as_float64, widened
from fedra.arrays import namespace as xp
from fedra.arrays.array import Array
from fedra.arrays.extensions import checked, divide_or_zero
from fedra.errors import TypeCheckError
from fedra.language.decorators import array_computation
from fedra.language.operands import to_traced
from fedra.language.operators import cycled, sequence_reduce
from fedra.language.precision import in_precision_of
from fedra.language.tracing import Traced, require_trace
from fedra.learning import totals, weight_names
from fedra.learning.constructors import to_optimizer
from fedra.learning.example_privacy import PRIVATE_BATCHES, ExamplePrivacy
from fedra.learning.model import Descent, Forward, Model, Objective, Weights
from fedra.learning.optimizers import Optimizer, is_absent
from fedra.learning.penalties import Penalty
from fedra.learning.scoring import Scorer
from fedra.types import SequenceType, TensorType, Type, dtypes

# Takes the weights, a batch, the loss scale and the totals. Gives a `Descent` and the next totals.
_Differentiate = Callable[[Weights, Any, Any, Any], tuple[Any, Any]]


@attrs.frozen
class Update:
    """The result of a client update, as traced values.

    Attributes:
        weights: The weights after training. Their moving statistics are averaged directly.
        change: The change of each trainable weight, which goes to the aggregator. With None, the
            client sends no change.
        totals: The `batches` and `examples` seen, and the sums behind the metrics.
        state: The client's next state, or None to keep the one that it has.
        shared_change: The client's addition to the server's shared state, or None.
        weight: Its weight in the aggregate, or None for the number of examples that it has seen.
        extras: Any values to add up over the clients, for the process's `server_update`.
        metrics: More numbers to report, by name. Each is averaged, weighted by examples.
    """

    weights: Any
    change: Any
    totals: Any
    state: Any = None
    shared_change: Any = None
    weight: Any = None
    extras: Any = None
    metrics: Mapping[str, Any] | None = None

    def replace(self, **changes: Any) -> Self:
        """A copy with other values for some attributes."""
        names = list(attrs.fields_dict(type(self)))
        if unknown := changes.keys() - names:
            raise TypeCheckError(f"An update has no {min(unknown)}. It has {', '.join(names)}.")
        return attrs.evolve(self, **changes)


@attrs.frozen
class Trainer:
    """The model and the client optimizer, at one client. A client update gets one.

    Attributes:
        shared: The server's shared state.
    """

    _model: Model
    _batch: Type
    _optimizer: Optimizer | None
    _rate: Any = attrs.field(alias="learning_rate")
    shared: Any
    _data: Any = None
    # The client's number of rows, or None if its batches are whole epochs.
    _rows: Any = None
    _privacy: ExamplePrivacy | None = None
    # The positions of the trainable weights that stay at the client.
    _local: Sequence[int] = ()
    # It gets an entry when the client's private batches are used, which they may be only once.
    _private_uses: list[None] = attrs.field(factory=list, init=False)
    # The weights that each call of `train` began from, and its result.
    _legs: list[tuple[Any, Update]] = attrs.field(factory=list, init=False)

    @property
    def learning_rate(self) -> Any:
        """This round's rate of the client optimizer, as a traced float64."""
        if self._optimizer is not None and not self._optimizer._knows_its_rate:
            raise ValueError(
                "A PyTorch or Optax optimizer keeps its learning rate to itself. Use the number "
                "that you gave it, or one of Fedra's optimizers, such as fd.learning.sgd(...)."
            )
        return self._rate

    @property
    def examples(self) -> Any:
        """The client's size, as a traced float64. It is its default weight.

        That is the number of rows in all its epochs, or with `local_steps` its number of rows.
        """
        if self._rows is not None:
            return _as_float64(self._rows)

        def add_rows(so_far: Any, batch: Any) -> Any:
            return so_far + (batch.expected_size if self._privacy else totals.count_rows(batch))

        return sequence_reduce(self._data, np.float64(0), add_rows)

    @property
    def names(self) -> Weights:
        """The name of each weight, in the place that the weight has."""
        return self._model.names

    def train(
        self,
        weights: Any,
        data: Any,
        seed: Any,
        *,
        penalty: Callable[..., Any] | None = None,
        references: Sequence[Any] = (),
        steps: Any = None,
        optimizer: Any = None,
        only: weight_names.Names | None = None,
        gradient: Callable[..., Any] | None = None,
    ) -> Update:
        """Takes a step for each batch. The optimizer starts afresh.

        Args:
            penalty: Gives a term to minimize beside the loss, from the trainable weights. It is
                array code, or code of the model's framework, and may use the client update's
                arguments. It also gets the `batch`, the model's `outputs` and the `references`, if
                it has parameters of those names. Metrics leave it out.
            references: Other weights. The penalty gets the outputs of each on the batch, as in
                evaluation and without gradients.
            steps: How many steps to take, going round the batches again if there are too few. It
                may be a traced integer.
            optimizer: One to use in place of the client optimizer. Its learning rate is a number,
                or a traced one such as `trainer.learning_rate / 10`.
            only: The names of the only weights to train, as for the `local` of a `Process`.
            gradient: `(gradient_at, trainable, batch) -> gradients` gives a step's gradients, where
                `gradient_at(trainable, batch)` gives those of the loss. The metrics and the count
                of examples are those of its first call.
        """
        objective, given, weights = self._objective, weights, self._as_weights(weights)
        optimizer, rate = self._optimizer_and_rate(optimizer)
        trained = (
            None if only is None else weight_names.matching(only, self.names.trainable, "only=")
        )
        others = [(x.trainable, objective.moving_in(x)) for x in map(self._as_weights, references)]
        term = (
            Penalty.of(penalty, weights.trainable, others)
            if penalty is not None or others
            else None
        )
        if self._privacy is not None:
            self._use_private_batches(data is PRIVATE_BATCHES and steps is gradient is None)
            data, differentiate = self._data, self._privately(term, trained)
        elif gradient is not None:
            differentiate = _by_users_rule(gradient, self._plainly(term, seed, ()))
        else:
            # Scaling the loss, and not each gradient, may save a pass over the weights.
            differentiate = self._plainly(term, seed, rate if optimizer._is_plain_sgd else ())

        def train_on_batch(carried: Any, batch: Any) -> Any:
            trainable, moving, slots, scale, seen = carried
            current = Weights(trainable, objective.with_moving(weights.non_trainable, moving))
            run, seen = differentiate(current, batch, scale, seen)
            trainable = _traced(objective.with_assigned(trainable, run.forward.assigned))
            if len(run.scaled):
                stepped = _mixed(trained, trainable - run.scaled, trainable)
            else:
                gradients = _mixed(trained, run.gradients, [()] * len(trainable))
                step = trainable, gradients, slots, rate, seen.batches
                stepped, slots = optimizer._stepped(objective.framework, *step)
            stepped = _mixed(trained, objective.constrained(stepped), trainable)
            return stepped, run.forward.moving, slots, run.loss_scale, seen

        slots = optimizer._started(objective.framework, weights.trainable)
        first = weights.trainable, objective.moving_in(weights), slots, *self._nothing_seen
        batches = _batches_of(data) if steps is None else _for_steps(_batches_of(data), steps)
        trainable, moving, _, _, seen = sequence_reduce(batches, first, train_on_batch)
        after = Weights(trainable, objective.with_moving(list(weights.non_trainable), moving))
        weight = self._weight_after(seen, has_steps=steps is not None)
        self._legs.append(
            (given, Update(after, trainable - weights.trainable, seen, weight=weight))
        )
        return self._legs[-1][1]

    def descend(self, weights: Any, data: Any, seed: Any) -> Update:
        """Takes no step. The change is minus the gradient of the mean loss over all the data."""
        objective, weights = self._objective, self._as_weights(weights)
        self._require_no_privacy("descend")
        if objective.assigned:
            raise TypeCheckError(
                f"The model assigns to {self.names.trainable[objective.assigned[0]]} as it runs, "
                "which a gradient cannot carry to the server. Use an algorithm with local steps."
            )
        differentiate = objective.training_leaf(None)

        def add_gradients(carried: Any, batch: Any) -> Any:
            sums, moving, scale, seen = carried
            non_trainable = objective.with_moving(weights.non_trainable, moving)
            current, rows = Weights(weights.trainable, non_trainable), totals.count_rows(batch)
            values = totals.before_batch(objective, seen)
            factor = () if objective.has_own_count else rows
            run = differentiate(seed, seen.batches, current, batch, values, scale, factor)
            if len(run.scaled):
                sums = _add_weighted(sums, run.scaled, ())
            else:
                count = objective.own_count(run.forward.metrics)
                sums = _add_weighted(sums, run.gradients, rows if count is None else count)
            seen = totals.after_batch(objective, seen, batch, run.forward)
            return sums, run.forward.moving, run.loss_scale, seen

        first = _zero_sums(weights.trainable), objective.moving_in(weights), *self._nothing_seen
        sums, moving, _, seen = sequence_reduce(_batches_of(data), first, add_gradients)
        non_trainable = objective.with_moving(list(weights.non_trainable), moving)
        count = objective.own_count(seen.sums)
        change = _negative_mean(sums, seen.examples if count is None else count, weights.trainable)
        weight = self._weight_after(seen, has_steps=False)
        return Update(Weights(weights.trainable, non_trainable), change, seen, weight=weight)

    def evaluate(self, weights: Any, data: Any, seed: Any = None) -> dict[str, Any]:
        """The `loss`, the metrics and the number of `examples` of some weights on this client.

        They are traced values, by name. Only a model that draws in evaluation needs `seed`.
        """
        self._require_no_privacy("evaluate")
        packed = Scorer.of(self._model, self._batch).packed_totals(
            self._as_weights(weights), _batches_of(data), seed
        )
        report = totals.to_report(self._objective, packed)
        metrics = dict(zip(self._objective.metric_names, report.metrics, strict=True))
        return {"loss": report.loss, **metrics, "examples": report.examples}

    @property
    def _objective(self) -> Objective:
        return self._model.objective(self._batch)

    @property
    def _nothing_seen(self) -> tuple[Any, totals.Totals]:
        """The loss scale and the totals before the first batch."""
        return self._objective.first_loss_scale, totals.zero(self._objective)

    def _weight_after(self, seen: Any, has_steps: bool) -> Any:
        """A client's default weight. It follows from its size, however many steps it has taken."""
        count = None if self._privacy else self._objective.own_count(seen.sums)
        if not has_steps and self._rows is None:
            return count
        return self.examples if count is None else _in_all(count, seen.examples, self.examples)

    def _is_later_leg(self, change: Any) -> bool:
        """Whether a change is that of a call of `train` that went on from an earlier one."""
        starts = [start for start, update in self._legs if update.change is change]
        return any(start is update.weights for start in starts for _, update in self._legs)

    def _as_weights(self, weights: Any) -> Any:
        """Combines weights into one traced value. A leaf could too, but would copy frozen ones."""
        if not (hasattr(weights, "trainable") and hasattr(weights, "non_trainable")):
            raise TypeCheckError(
                "The trainer needs weights like those that the client update gets, but got "
                f"{weights!r:.80}. For other trainable ones, pass "
                "fd.learning.Weights(trainable, weights.non_trainable)."
            )
        regrouped = _traced(Weights(tuple(weights.trainable), tuple(weights.non_trainable)))
        return in_precision_of(self._model.weights_type, regrouped, "The weights")

    def _optimizer_and_rate(self, given: Any) -> tuple[Optimizer, Any]:
        if given is None:
            if self._optimizer is None:
                raise ValueError("Local training needs an optimizer. Pass client_optimizer=.")
            return self._optimizer, self._rate
        optimizer = to_optimizer(given, self._model)
        if isinstance(rate := optimizer.learning_rate, Traced):
            return optimizer, in_precision_of(TensorType("float64"), rate, "The learning rate")
        if callable(rate):
            raise TypeCheckError(
                "Only the process's own optimizers can have a schedule. Give this one a number, or "
                "a multiple of trainer.learning_rate, which follows the client optimizer's."
            )
        return optimizer, np.float64(rate)

    def _plainly(self, penalty: Penalty | None, seed: Any, factor: Any) -> _Differentiate:
        objective = self._objective
        leaf = objective.training_leaf(penalty)

        def differentiate(weights: Weights, batch: Any, scale: Any, seen: Any) -> tuple[Any, Any]:
            values = totals.before_batch(objective, seen)
            run = leaf(seed, seen.batches, weights, batch, values, scale, factor)
            return run, totals.after_batch(objective, seen, batch, run.forward)

        return differentiate

    def _privately(self, penalty: Penalty | None, trained: Sequence[int] | None) -> _Differentiate:
        """The totals get no loss and no metrics, since those would have no noise."""
        objective, privacy = self._objective, self._privacy
        assert privacy is not None
        leaf, values = objective.training_leaf(penalty), objective.metric_sums.initial_values

        def differentiate(weights: Weights, step: Any, scale: Any, seen: Any) -> tuple[Any, Any]:
            def gradients_of(seed: Any, number: Any, row: Any) -> Any:
                gradients = leaf(seed, number, weights, row, values, scale, ()).gradients
                return _mixed(trained, gradients, [()] * len(gradients))

            gradients = privacy.noisy_gradients(gradients_of, weights.trainable, step)
            counts = seen.batches + 1, seen.examples + step.expected_size
            following = _traced(totals.Totals(*counts, seen.loss, seen.sums))
            return Descent(Forward((), (), ()), gradients, loss_scale=scale), following

        return differentiate

    def _use_private_batches(self, is_plain: bool) -> None:
        if self._private_uses or not is_plain:
            raise TypeCheckError(
                "Under DP-SGD, each batch and its noise may be used only once. Call train() once, "
                "on the data as it is given, without steps= or gradient=. For a number of steps, "
                "give fit() local_steps."
            )
        self._private_uses.append(None)

    def _require_no_privacy(self, method: str) -> None:
        if self._privacy is not None:
            raise TypeCheckError(f"{method}() adds no noise, so it cannot be used under DP-SGD.")


def _by_users_rule(rule: Callable[..., Any], plainly: _Differentiate) -> _Differentiate:
    def differentiate(weights: Weights, batch: Any, scale: Any, seen: Any) -> tuple[Any, Any]:
        calls, like = [], weights.trainable.type_signature  # type: ignore[attr-defined]

        def gradient_at(trainable: Any, rows: Any) -> Any:
            at = in_precision_of(like, _traced(trainable), "The weights of gradient_at()")
            calls.append(plainly(Weights(at, weights.non_trainable), rows, scale, seen))  # type: ignore[arg-type]
            return _with_zeros(calls[-1][0].gradients, at)

        gradients = rule(gradient_at, weights.trainable, batch)
        try:
            if not calls or gradients is None:
                raise TypeCheckError("gradient= must call gradient_at, and return gradients.")
            gradients = in_precision_of(like, _traced(gradients), "The result of gradient=")
        except TypeCheckError as error:
            raise error._at_function(rule) from None
        first, following = calls[0]
        return Descent(first.forward, tuple(gradients), loss_scale=first.loss_scale), following

    return differentiate


def _traced(value: Any) -> Any:
    return to_traced(require_trace("A trainer"), value)


def _mixed(positions: Sequence[int] | None, chosen: Any, others: Any) -> Any:
    """The tensors of `chosen` at some positions, or at all for None, and otherwise of `others`."""
    if positions is None:
        return chosen
    return tuple((chosen if at in positions else others)[at] for at in range(len(others)))


def _batches_of(data: Any) -> Traced:
    if not isinstance(getattr(data, "type_signature", None), SequenceType):
        raise TypeCheckError(
            f"The trainer needs the client's batches after the weights, but got {data!r:.80}."
        )
    return data


def _for_steps(batches: Traced, steps: Any) -> Traced:
    if (
        isinstance(steps, numbers.Integral)
        and not isinstance(steps, bool)
        and 0 <= int(steps) < 2**31
    ):
        steps = np.int32(int(steps))
    else:
        type_ = getattr(steps, "type_signature", None)
        if not (
            isinstance(type_, TensorType) and type_.shape == () and dtypes.is_integer(type_.dtype)
        ):
            raise TypeCheckError(f"steps= must be a whole number from 0 up, not {steps!r:.80}.")
        steps = _as_step_count(steps)
    return cycled(batches, steps)


@array_computation
def _as_step_count(steps: Array) -> Array:
    count = steps.astype(xp.int32)
    fits = (count >= 0) & (count.astype(steps.dtype) == steps)
    return checked(count, fits, "steps= is negative, or does not fit int32.")


@array_computation
def _as_float64(count: Array) -> Array:
    return as_float64(count)


@array_computation
def _in_all(count: Array, rows_seen: Array, rows: Array) -> Array:
    """What a count over the rows that were seen comes to for all the rows."""
    return divide_or_zero(as_float64(count) * rows, rows_seen)


def _with_zeros(gradients: Any, trainable: Any) -> Any:
    """Gradients with zeros for the weights that the loss does not depend on."""

    @array_computation
    def zeros_like(weight: Array) -> Array:
        return xp.zeros_like(weight)

    pairs = zip(gradients, trainable, strict=True)
    return _traced(tuple(zeros_like(weight) if is_absent(x) else x for x, weight in pairs))


@array_computation
def _zero_sums(trainable: Any) -> Any:
    return tuple(xp.zeros_like(widened(weight)) for weight in trainable)


@array_computation
def _add_weighted(sums: Any, gradients: Any, count: Any) -> Any:
    """Adds each gradient that there is, times `count` unless that is `()`."""

    def added(total: Array, gradient: Any) -> Array:
        if isinstance(gradient, tuple):
            return total
        part = widened(gradient)
        return total + (part if isinstance(count, tuple) else part * count.astype(part.dtype))

    return tuple(map(added, sums, gradients))


@array_computation
def _negative_mean(sums: Any, examples: Array, trainable: Any) -> Any:
    means = (divide_or_zero(x, -examples.astype(x.dtype)) for x in sums)
    return tuple(mean.astype(weight.dtype) for mean, weight in zip(means, trainable, strict=True))
