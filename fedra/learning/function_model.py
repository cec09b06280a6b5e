"""A model that is a plain TensorFlow function of weights and a batch, traced on the driver."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from fedra.aggregators.tensors import flatten
from fedra.errors import TypeCheckError
from fedra.learning import probing
from fedra.learning.csv_log import require_distinct
from fedra.learning.model import (
    Forward,
    Model,
    Objective,
    Weights,
    example_of,
    precision_of,
    size_of,
    type_of_weights,
)
from fedra.types import Type, containers
from fedra.types.inference import infer_type
from fedra.types.relations import tensors_of
from fedra.values.conversion import to_value
from fedra.values.reading import to_python


def from_function(loss: Callable[..., Any], weights: Any) -> Model:
    """Makes a model from `loss(weights, batch)` and initial weights: arrays in any containers.

    The function gives the batch's mean loss, or that and a dict of metrics, each a mean over the
    batch's rows. If it has a parameter `seed`, that is an `int64[2]` for `tf.random.stateless_*` in
    training, and None in evaluation.
    """
    return FunctionModel(loss, weights)


class FunctionModel(Model):
    """A model made by `from_function`. All its weights are trainable."""

    def __init__(self, loss: Callable[..., Any], weights: Any) -> None:
        super().__init__()
        self._loss = loss
        self._type = infer_type(weights, "The weights")
        dtypes = [tensor.dtype for tensor in tensors_of(self._type)]
        if not dtypes or not all(tf.as_dtype(dtype).is_floating for dtype in dtypes):
            raise TypeCheckError(f"The weights must be floating arrays, but are {self._type}.")
        self._initial = self.adopt(weights)

    @property
    def precision(self) -> np.dtype:
        return precision_of([tensor.dtype for tensor in tensors_of(self._type)])

    def initial_weights(self) -> Weights:
        return Weights(tuple(map(np.array, self._initial.trainable)), ())

    @property
    def weights_type(self) -> Type:
        return type_of_weights(self._initial)

    def export(self, weights: Weights) -> Any:
        return containers.nest(self._type, map(np.array, weights.trainable))

    def adopt(self, exported: Any) -> Weights:
        return Weights(
            tuple(flatten(to_python(to_value(exported, self._type, name="The weights")))), ()
        )

    def _build_objective(self, batch: Type) -> Objective:
        return FunctionObjective(self._loss, self._type, self._initial, batch)


class FunctionObjective(probing.ProbedObjective):
    """The objective of a `FunctionModel`.

    Each metric has one variable: the sum, over the batches, of its value times the batch's rows.
    """

    def __init__(
        self, loss: Callable[..., Any], weights_type: Type, initial: Weights, batch: Type
    ) -> None:
        self._loss, self._weights_type, self._batch = loss, weights_type, batch
        self._takes_seed = "seed" in inspect.signature(loss).parameters
        self._trial_weights = [tf.constant(weight) for weight in initial.trainable]
        example = example_of(batch)
        _, metrics = self._call(self._trial_weights, example, tf.zeros([2], tf.int64))
        require_distinct(["loss", *metrics])
        self.columns = [probing.Column.like(column) for column in flatten(example)]
        self.initial_values = tuple(np.zeros(np.shape(metric)) for metric in metrics.values())
        self.positions_of = {"loss": (), **{name: (index,) for index, name in enumerate(metrics)}}
        self.is_half_precision = any(weight.dtype.size == 2 for weight in self._trial_weights)
        self.metric_sums = probing.find_metric_sums(self)
        self._trial_weights.clear()

    def forward(
        self,
        weights: Weights,
        batch: Any,
        sums: Sequence[tf.Tensor],
        seed: tf.Tensor,
        *,
        training: bool,
    ) -> Forward:
        own_seed = seed if training else None
        # The tf.function lets the user's code apply `if` and `while` to tensors.
        loss, metrics = tf.function(lambda: self._call(weights.trainable, batch, own_seed))()
        values = self._accumulate(self.metric_sums.before_batch(sums), metrics, batch)
        return Forward(loss, (), self.metric_sums.after_batch(sums, values, size_of(batch)))

    def score(
        self, rows: Sequence[tf.Tensor], values: Sequence[tf.Tensor], draw: int, training: bool
    ) -> tuple[tf.Tensor, Sequence[tf.Tensor]]:
        batch = containers.nest(self._batch, iter(rows), containers.build_for_leaf)
        seed = tf.constant([draw, 0], tf.int64) if training else None
        loss, metrics = self._call(self._trial_weights, batch, seed)
        return loss, self._accumulate(values, metrics, batch)

    def results(
        self, values: Sequence[tf.Tensor], loss: tf.Tensor, examples: tf.Tensor
    ) -> dict[str, tf.Tensor]:
        pairs = zip(self.positions_of, [loss, *values], strict=True)
        return {name: total / examples for name, total in pairs}

    def _accumulate(
        self, values: Sequence[tf.Tensor], metrics: Mapping[str, tf.Tensor], batch: Any
    ) -> list[tf.Tensor]:
        size = size_of(batch)
        names = [name for name in self.positions_of if name != "loss"]
        return [total + size * metrics[name] for total, name in zip(values, names, strict=True)]

    def _call(
        self, trainable: Sequence[tf.Tensor], batch: Any, seed: tf.Tensor | None
    ) -> tuple[tf.Tensor, Mapping[str, tf.Tensor]]:
        weights = containers.nest(self._weights_type, iter(trainable), containers.build_for_leaf)
        if self._takes_seed:
            return _checked(self._loss(weights, batch, seed=seed))
        return _checked(self._loss(weights, batch))


@tf.autograph.experimental.do_not_convert
def _checked(result: Any) -> tuple[tf.Tensor, Mapping[str, tf.Tensor]]:
    loss, metrics = result if isinstance(result, tuple) and len(result) == 2 else (result, {})
    if not (tf.is_tensor(loss) and loss.shape.rank in (0, None) and isinstance(metrics, Mapping)):
        raise TypeCheckError(
            "The function must return the batch's mean loss as a scalar tensor, "
            "or a pair of that and a dict of metrics."
        )
    # A tf.function's gradient goes back through all its results. Without stop_gradient, a metric
    # with an infinite gradient would turn the loss's gradient into NaN.
    return loss, {name: tf.stop_gradient(tf.cast(x, tf.float64)) for name, x in metrics.items()}
