"""What the algorithms need from a model, whether it is a Keras model or a plain function.

Models exist only on the driver, which traces them.
"""

import abc
import contextlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from fedra.aggregators.tensors import flatten
from fedra.errors import TypeCheckError
from fedra.formats.tensorflow.graph_defs import spec_of
from fedra.learning.pooling import MetricSums
from fedra.types import FederatedType, SequenceType, TensorType, Type, containers, to_type
from fedra.types.inference import infer_type
from fedra.types.relations import map_tensors, tensors_of


class Weights(NamedTuple):
    """A model's tensors. The non-trainable ones are frozen weights or moving statistics."""

    trainable: tuple[Any, ...]
    non_trainable: tuple[Any, ...]


class Forward(NamedTuple):
    """The result of a forward pass: the mean loss, new moving statistics and new metric sums."""

    loss: tf.Tensor
    moving: tuple[tf.Tensor, ...]
    sums: tuple[tf.Tensor, ...]


class Objective(abc.ABC):
    """A model's loss and metrics for one type of batch. Its methods are pure TensorFlow code.

    Attributes:
        moving: The positions of the non-trainable weights that training changes.
        needs_loss_scaling: Whether small gradients would vanish in float16 unless scaled up.
        metric_sums: How the metrics accumulate over batches and clients.
    """

    moving: tuple[int, ...] = ()
    needs_loss_scaling: bool = False
    metric_sums: MetricSums

    @abc.abstractmethod
    def forward(
        self,
        weights: Weights,
        batch: Any,
        sums: Sequence[tf.Tensor],
        seed: tf.Tensor,
        *,
        training: bool,
    ) -> Forward:
        """Runs a batch. Call it in a `seeded_step`, which seeds random ops that take no seed."""

    @abc.abstractmethod
    def results(
        self, values: Sequence[tf.Tensor], loss: tf.Tensor, examples: tf.Tensor
    ) -> dict[str, tf.Tensor]:
        """The loss and the metrics, from the `values` of their variables.

        `loss` is the sum, over the batches, of the mean loss times the batch's rows.
        """

    @property
    def metric_names(self) -> tuple[str, ...]:
        return tuple(name for name in self.metric_sums.positions_of if name != "loss")

    def constrained(self, trainable: Sequence[tf.Tensor]) -> tuple[tf.Tensor, ...]:
        """Applies the weights' constraints, after a step."""
        return tuple(trainable)

    def moving_in(self, weights: Any) -> tuple[Any, ...]:
        return tuple(weights.non_trainable[index] for index in self.moving)

    def with_moving(self, non_trainable: Sequence[Any], moving: Sequence[Any]) -> tuple[Any, ...]:
        """The non-trainable weights, with new values for the moving statistics among them."""
        replaced = dict(zip(self.moving, moving, strict=True))
        return tuple(replaced.get(index, weight) for index, weight in enumerate(non_trainable))


class Model(abc.ABC):
    """A model's weights, loss and metrics. `from_keras` and `from_function` make one."""

    def __init__(self) -> None:
        self._objectives: dict[Type, Objective] = {}

    @abc.abstractmethod
    def initial_weights(self) -> Weights: ...

    @property
    @abc.abstractmethod
    def weights_type(self) -> Type:
        """The type of `initial_weights()`, found without copying them."""

    @abc.abstractmethod
    def export(self, weights: Weights) -> Any:
        """The weights in the form in which the model's author knows them."""

    @abc.abstractmethod
    def adopt(self, exported: Any) -> Weights:
        """Converts weights from the form that `export` gives."""

    @property
    @abc.abstractmethod
    def precision(self) -> np.dtype:
        """The dtype in which the model takes floating data."""

    @abc.abstractmethod
    def _build_objective(self, batch: Type) -> Objective: ...

    def objective(self, batch: Type) -> Objective:
        """The objective for one type of batch. It is built on first use."""
        if batch not in self._objectives:
            try:
                # An init_scope would also pause the gradient tapes that the model opens.
                with contextlib.nullcontext() if tf.executing_eagerly() else tf.init_scope():
                    self._objectives[batch] = self._build_objective(batch)
            except Exception as error:
                error.add_note(f"The model was being tried on the data's batches: {batch}.")
                raise
        return self._objectives[batch]

    def batch_type(self, data: Any) -> Type:
        """The type to declare for the batches of `data`, which is client data or its type."""
        if isinstance(data, Type | str):
            type_ = to_type(data)
        elif hasattr(type(data), "type_signature"):
            type_ = data.type_signature
        else:
            raise TypeCheckError(
                f"The data is a {type(data).__name__}. "
                "Pass fd.ClientData(clients).batch(size), or fd.held(name).batch(size)."
            )
        if not (isinstance(type_, FederatedType) and isinstance(type_.member, SequenceType)):
            raise TypeCheckError(
                f"The data should be batches at each client, but is {type_}. Call .batch(size)."
            )
        return map_tensors(
            lambda t: TensorType(self.precision, t.shape) if t.dtype.kind == "f" else t,
            type_.member.element,
        )


def map_weights(function: Callable[[Any], Any], weights: Weights) -> Weights:
    return Weights(*(tuple(map(function, group)) for group in weights))


def precision_of(dtypes: Sequence[Any]) -> np.dtype:
    return np.dtype(np.float64 if any(dtype == "float64" for dtype in dtypes) else np.float32)


def type_of_weights(weights: Weights) -> Type:
    """The type of weights, without reading their values. They may also be Keras variables."""
    stand_ins = map_weights(lambda w: np.broadcast_to(np.zeros((), w.dtype), w.shape), weights)
    return infer_type(stand_ins)


def size_of(batch: Any) -> tf.Tensor:
    """The number of rows in a batch, as a float64."""
    return tf.cast(tf.shape(flatten(batch)[0])[0], tf.float64)


def example_of(batch: Type) -> Any:
    """A batch of zeros, on which to try a model."""
    zeros = (
        tf.zeros([2 if size is None else size for size in type_.shape or ()], spec_of(type_).dtype)
        for type_ in tensors_of(batch)
    )
    return containers.nest(batch, zeros, containers.build_for_leaf)
