"""A model that is a plain TensorFlow function of weights and a batch, traced on the driver."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from fedra.aggregators.tensors import flatten
from fedra.errors import TypeCheckError
from fedra.language import leaves
from fedra.language.tensorflow_leaves import from_numpy
from fedra.learning.mean_metrics import MeanMetrics, loss_and_metrics
from fedra.learning.model import Forward, Objective, Weights, precision_of, type_of_weights
from fedra.learning.tensorflow.objective import TensorFlowModel, TensorFlowObjective, with_shape
from fedra.types import Type, containers
from fedra.types.inference import infer_type
from fedra.types.relations import tensors_of
from fedra.values.conversion import to_value
from fedra.values.reading import to_python


class FunctionModel(TensorFlowModel):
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


class FunctionObjective(TensorFlowObjective, MeanMetrics):
    """The objective of a `FunctionModel`."""

    def __init__(
        self, loss: Callable[..., Any], weights_type: Type, initial: Weights, batch: Type
    ) -> None:
        self._loss, self._weights_type = loss, weights_type
        self._takes_seed = "seed" in inspect.signature(loss).parameters
        self._trial_weights = list(map(from_numpy, initial.trainable))
        self._find_metrics(batch, any(weight.dtype.size == 2 for weight in self._trial_weights))
        self._trial_weights.clear()

    def forward(
        self, weights: Weights, batch: Any, values: Sequence[Any], seed: Any, *, training: bool
    ) -> Forward:
        own_seed = seed if training else None
        # The tf.function lets the user's code apply `if` and `while` to tensors.
        loss, metrics = tf.function(lambda: self._call(weights.trainable, batch, own_seed))()
        shapes = (value.shape for value in self.initial_values)
        return Forward(
            with_shape(loss, ()), (), tuple(map(with_shape, self._in_order(metrics), shapes))
        )

    def _try_batch(self, batch: Any, draw: int, training: bool) -> tuple[Any, Mapping[str, Any]]:
        seed = tf.constant([draw, 0], tf.int64) if training else None
        return self._call(
            self._trial_weights, leaves.nested(self._batch, map(from_numpy, flatten(batch))), seed
        )

    def _call(
        self, trainable: Sequence[tf.Tensor], batch: Any, seed: tf.Tensor | None
    ) -> tuple[tf.Tensor, Mapping[str, tf.Tensor]]:
        weights = containers.nest(self._weights_type, iter(trainable), containers.build_for_leaf)
        if self._takes_seed:
            return _checked(self._loss(weights, batch, seed=seed))
        return _checked(self._loss(weights, batch))


@tf.autograph.experimental.do_not_convert
def _checked(result: Any) -> tuple[tf.Tensor, Mapping[str, tf.Tensor]]:
    loss, metrics = loss_and_metrics(result, lambda x: tf.is_tensor(x) and not x.shape.rank)
    # A tf.function's gradient goes back through all its results. Without stop_gradient, a metric
    # with an infinite gradient would turn the loss's gradient into NaN.
    return loss, {name: tf.stop_gradient(tf.cast(x, tf.float64)) for name, x in metrics.items()}
