"""A model that is a plain TensorFlow function of weights and a batch."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from fedra.aggregators.tensors import flatten
from fedra.data.conversion import to_value
from fedra.data.reading import to_python
from fedra.errors import TypeCheckError
from fedra.learning.model import Forward, Model, Objective, Weights, example_of, precision_of
from fedra.learning.totals import size_of
from fedra.types import Type, containers
from fedra.types.inference import infer_type
from fedra.types.relations import tensors_of


def from_function(loss: Callable[..., Any], weights: Any) -> Model:
    """A model from `loss(weights, batch)` and the first weights: arrays in any containers.

    The function gives the batch's mean loss, or that and a dict of the batch's mean metrics. If it
    has a parameter `seed`, that is an `int64[2]` for `tf.random.stateless_*` in training, and None
    in evaluation.
    """
    return FunctionModel(loss, weights)


class FunctionModel(Model):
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

    def export(self, weights: Weights) -> Any:
        return containers.nest(self._type, map(np.array, weights.trainable))

    def adopt(self, exported: Any) -> Weights:
        return Weights(
            tuple(flatten(to_python(to_value(exported, self._type, name="The weights")))), ()
        )

    def _fit_to(self, batch: Type) -> Objective:
        return FunctionObjective(self._loss, self._type, self._initial, batch)


class FunctionObjective(Objective):
    def __init__(
        self, loss: Callable[..., Any], weights_type: Type, initial: Weights, batch: Type
    ) -> None:
        self._loss, self._weights_type = loss, weights_type
        self._takes_seed = "seed" in inspect.signature(loss).parameters
        trainable = [tf.constant(weight) for weight in initial.trainable]
        _, metrics = self._call(trainable, example_of(batch), tf.zeros([2], tf.int64))
        self.metric_names = tuple(metrics)
        self.zero_sums = tuple(np.zeros(np.shape(metric)) for metric in metrics.values())

    def forward(
        self, weights: Weights, batch: Any, sums: Sequence[tf.Tensor], seed: tf.Tensor | None
    ) -> Forward:
        # As a tf.function, it may use `if` and `while` on tensors.
        loss, metrics = tf.function(lambda: self._call(weights.trainable, batch, seed))()
        size, pairs = size_of(batch), zip(sums, self.metric_names, strict=True)
        return Forward(
            loss, (), tuple(s + size * tf.cast(metrics[name], tf.float64) for s, name in pairs)
        )

    def results(self, sums: Sequence[tf.Tensor], examples: tf.Tensor) -> tuple[tf.Tensor, ...]:
        return tuple(total / examples for total in sums)

    def _call(
        self, trainable: Sequence[tf.Tensor], batch: Any, seed: tf.Tensor | None
    ) -> tuple[tf.Tensor, Mapping[str, tf.Tensor]]:
        weights = containers.nest(self._weights_type, iter(trainable), containers.build_for_leaf)
        result = self._loss(weights, batch, **({"seed": seed} if self._takes_seed else {}))
        return _checked(result)


@tf.autograph.experimental.do_not_convert
def _checked(result: Any) -> tuple[tf.Tensor, Mapping[str, tf.Tensor]]:
    loss, metrics = result if isinstance(result, tuple) and len(result) == 2 else (result, {})
    if not (tf.is_tensor(loss) and loss.shape.rank in (0, None) and isinstance(metrics, Mapping)):
        raise TypeCheckError(
            "The function must return the batch's mean loss as a scalar tensor, "
            "or a pair of that and a dict of metrics."
        )
    return loss, dict(metrics)
