"""A model that is a plain TensorFlow function of weights and a batch, traced on the driver."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from fedra.aggregators.tensors import flatten
from fedra.errors import TypeCheckError
from fedra.language import leaves
from fedra.language.tensorflow_leaves import from_numpy
from fedra.learning.mean_metrics import MeanMetrics, Scored, to_scored
from fedra.learning.model import Forward, Objective, Weights, precision_of, type_of_weights
from fedra.learning.tensorflow.objective import TensorFlowModel, TensorFlowObjective, with_shape
from fedra.types import StructType, Type, containers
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

    @property
    def names(self) -> Weights:
        """Each weight's path through the containers, such as `dense/0`."""
        return Weights(tuple(_paths_in(self._type, [])), ())

    def export(self, weights: Weights) -> Any:
        return containers.nest(self._type, map(np.array, weights.trainable))

    def adopt(self, exported: Any) -> Weights:
        return Weights(
            tuple(flatten(to_python(to_value(exported, self._type, name="The weights")))), ()
        )

    def _build_objective(self, batch: Type) -> Objective:
        return FunctionObjective(self._loss, self._type, self._initial, batch)


def _paths_in(type_: Type, path: list[str]) -> Iterator[str]:
    if not isinstance(type_, StructType):
        yield "/".join(path) or "0"
        return
    for index, (name, child) in enumerate(zip(type_.names, type_.children, strict=True)):
        yield from _paths_in(child, [*path, name or str(index)])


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

        def call() -> Scored:
            return self._call(weights.trainable, batch, own_seed)

        # The tf.function lets the user's code apply `if` and `while` to tensors.
        loss, metrics, outputs = call() if tf.executing_eagerly() else tf.function(call)()
        shapes = (value.shape for value in self.initial_values)
        shaped = tuple(map(with_shape, self._in_order(metrics), shapes))
        return Forward(with_shape(loss, ()), (), shaped, outputs=outputs)

    def _try_batch(self, batch: Any, draw: int, training: bool) -> tuple[Any, Mapping[str, Any]]:
        seed = tf.constant([draw, 0], tf.int64) if training else None
        rows = leaves.nested(self._batch, map(from_numpy, flatten(batch)))
        return self._call(self._trial_weights, rows, seed)[:2]

    def _call(self, trainable: Sequence[tf.Tensor], batch: Any, seed: tf.Tensor | None) -> Scored:
        weights = containers.nest(self._weights_type, iter(trainable), containers.build_for_leaf)
        if self._takes_seed:
            return _checked(self._loss(weights, batch, seed=seed))
        return _checked(self._loss(weights, batch))


@tf.autograph.experimental.do_not_convert
def _checked(result: Any) -> Scored:
    loss, metrics, outputs = to_scored(result, lambda x: tf.is_tensor(x) and not x.shape.rank)
    # A tf.function's gradient goes back through all its results. Without stop_gradient, a metric
    # with an infinite gradient would turn the loss's gradient into NaN.
    stopped = tf.nest.map_structure(
        lambda x: tf.stop_gradient(tf.cast(x, tf.float64)), dict(metrics)
    )
    return Scored(loss, stopped, outputs)
