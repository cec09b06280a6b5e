"""TFF's interface of a model that keeps its weights and metrics in variables."""

import abc
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self

import keras
import numpy as np
import tensorflow as tf

import fedra as fd
from fedra.compat.processes import require_kind
from fedra.errors import TypeCheckError
from fedra.language import keras_seeds


class BatchOutput(NamedTuple):
    """The result of a forward pass: the mean loss, the predictions and the number of examples."""

    loss: Any = None
    predictions: Any = None
    num_examples: Any = None


class VariableModel(abc.ABC):
    """The base class of models with variables. An algorithm takes a function that makes one."""

    @property
    @abc.abstractmethod
    def trainable_variables(self) -> Any: ...

    @property
    @abc.abstractmethod
    def non_trainable_variables(self) -> Any: ...

    @property
    @abc.abstractmethod
    def local_variables(self) -> Any:
        """The variables that stay at a client, such as those of its metrics."""

    @property
    @abc.abstractmethod
    def input_spec(self) -> Any:
        """The `tf.TensorSpec`s of a batch."""

    @abc.abstractmethod
    def forward_pass(self, batch_input: Any, training: bool = True) -> BatchOutput:
        """Runs a batch, and updates the metrics."""

    @abc.abstractmethod
    def predict_on_batch(self, batch_input: Any, training: bool = True) -> Any: ...

    @abc.abstractmethod
    def report_local_unfinalized_metrics(self) -> Any:
        """For each metric's name, the tensors to add up over the clients."""

    @abc.abstractmethod
    def metric_finalizers(self) -> Any:
        """For each metric's name, the function that gives its value from those sums."""

    @abc.abstractmethod
    def reset_metrics(self) -> None: ...


class ModelWeights(NamedTuple):
    """A model's trainable and non-trainable weights, as variables or as their values."""

    trainable: Any
    non_trainable: Any

    @classmethod
    def from_model(cls, model: Any) -> Self:
        """The variables of a TFF or Keras model. Those of Keras's random seeds are not weights."""
        if isinstance(model, keras.Model):
            return cls(list(model.trainable_weights), list(model.non_trainable_weights))
        require_kind(model, VariableModel, "The model", "a Keras model, or what model_fn gives")
        return cls(model.trainable_variables, model.non_trainable_variables)

    @classmethod
    def from_tff_result(cls, struct: Any) -> Self:
        """The weights in a result that has the fields `trainable` and `non_trainable`."""
        fields = struct if isinstance(struct, Mapping) else struct._asdict()
        return cls(*(tf.nest.flatten(fields[name]) for name in cls._fields))

    def assign_weights_to(self, model: Any) -> None:
        """Sets the variables of a TFF or Keras model."""
        groups = zip(self._fields, self.from_model(model), self, strict=True)
        for name, variables, values in groups:
            counts = [len(tf.nest.flatten(each)) for each in (variables, values)]
            if counts[0] != counts[1]:
                raise TypeCheckError(
                    f"The model has {counts[0]} {name} weights, but there are {counts[1]} values. "
                    "Build it as the trained model was built, with the same layers frozen."
                )
        for variable, value in zip(
            *map(tf.nest.flatten, (self.from_model(model), self)), strict=True
        ):
            variable.assign(value)

    def convert_variables_to_arrays(self) -> Self:
        return tf.nest.map_structure(np.array, self)


def made_by(model_fn: Callable[[], Any]) -> VariableModel:
    """Calls a user's function for a model. As in TFF, its metrics get the same names each time."""
    with keras_seeds.naming_afresh():
        model = model_fn()
    example = "a function that returns tff.learning.models.from_keras_model(...)"
    return require_kind(model, VariableModel, "The result of model_fn", example)


def weights_type_from_model(model: Any) -> fd.Type:
    """The type of the `ModelWeights` of a model, or of the one that a function makes."""
    weights = ModelWeights.from_model(made_by(model) if callable(model) else model)
    return fd.to_type(tf.nest.map_structure(spec_of, weights))


def spec_of(tensor: Any) -> tf.TensorSpec:
    """The shape and dtype of a tensor, an array, or a variable of TensorFlow or Keras."""
    return tf.TensorSpec(tensor.shape, tensor.dtype)


def inputs_and_labels(batch: Any) -> tuple[Any, Any]:
    """The parts of a batch or of its specs, which are named x and y, or are first and second."""
    if isinstance(batch, Mapping):
        return batch["x"], batch["y"]
    return batch[0], batch[1]


def count_rows(tensors: Any) -> tf.Tensor:
    return tf.shape(tf.nest.flatten(tensors)[0])[0]
