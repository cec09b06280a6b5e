"""Adapts a Keras 3 model to `Model`, on the driver. The model's own weights are never changed."""

import warnings
from collections.abc import Mapping, Sized
from typing import Any

import keras
import numpy as np

from fedra.aggregators.tensors import flatten
from fedra.errors import TypeCheckError
from fedra.language.tensorflow_leaves import from_numpy
from fedra.learning.model import (
    Objective,
    Weights,
    example_of,
    map_weights,
    precision_of,
    type_of_weights,
)
from fedra.learning.tensorflow.class_weights import ClassWeights
from fedra.learning.tensorflow.keras_objective import KerasObjective, overrides, unpacked
from fedra.learning.tensorflow.objective import TensorFlowModel
from fedra.types import Type


def _check(model: Any, loss: Any, loss_weights: Any) -> None:
    """Refuses a model or settings that would not train as they do in Keras."""
    if not isinstance(model, keras.Model):
        raise TypeError(
            f"Expected a Keras 3 model or a PyTorch module, but got {model!r:.80}. For a function "
            "of weights and a batch, pass fd.learning.from_function(function, weights) or from_jax."
        )
    if keras.backend.backend() != "tensorflow":
        raise RuntimeError("Fedra traces Keras on TensorFlow. Set KERAS_BACKEND=tensorflow.")
    if loss is not None and overrides(model, "compute_loss"):
        raise ValueError(
            "The model has its own compute_loss, which loss= would bypass. "
            "Give the loss to model.compile(), and leave it out here."
        )
    if loss is None and loss_weights is not None:
        raise ValueError("loss_weights go with a loss. Pass loss= too, or give both to compile().")
    if overrides(model, "train_step"):
        warnings.warn(
            "The model's train_step is not used. Put a custom loss in compute_loss, and a custom "
            "step in a client update or an optimizer.",
            stacklevel=4,
        )
    stateful = [layer for layer in model._flatten_layers() if getattr(layer, "stateful", False)]
    if stateful:
        raise ValueError(
            f"The layer {stateful[0].name} is stateful, and nothing carries that state from batch "
            "to batch here. Set stateful=False."
        )


class KerasModel(TensorFlowModel):
    """A model made by `from_keras`. `settings` has the arguments for Keras's `compile`."""

    def __init__(
        self, model: Any, settings: dict[str, Any], class_weight: Mapping[int, float] | None
    ) -> None:
        super().__init__()
        _check(model, settings["loss"], settings["loss_weights"])
        if isinstance(settings["metrics"], str | keras.Metric):
            settings = {**settings, "metrics": [settings["metrics"]]}
        self._model = model
        self._settings = settings
        self._class_weights = None if class_weight is None else ClassWeights(class_weight)
        self._variables: Weights | None = None

    @property
    def precision(self) -> np.dtype:
        return precision_of([self._model.variable_dtype, *(w.dtype for w in self._model.weights)])

    def initial_weights(self) -> Weights:
        return map_weights(np.array, self.variables)

    @property
    def weights_type(self) -> Type:
        return type_of_weights(self.variables)

    @property
    def names(self) -> Weights:
        """Each variable's path, without the model's own name at its start."""
        return map_weights(lambda x: x.path.removeprefix(f"{self._model.name}/"), self.variables)

    def export(self, weights: Weights) -> list[np.ndarray]:
        values = dict(zip(map(id, flatten(self.variables)), flatten(weights), strict=True))
        return [np.array(values[id(variable)]) for variable in self._model.weights]

    def adopt(self, exported: Any) -> Weights:
        variables, order = self.variables, self._model.weights
        given = len(exported) if isinstance(exported, Sized) else f"a {type(exported).__name__}"
        if given != len(order):
            raise TypeCheckError(
                f"The model has {len(order)} weights, but got {given}. "
                "Pass them as model.get_weights() gives them."
            )
        values = {id(v): np.asarray(x, v.dtype) for v, x in zip(order, exported, strict=True)}
        return map_weights(lambda variable: values[id(variable)], variables)

    @property
    def variables(self) -> Weights:
        """The model's variables. As with `compile`, first use fixes which ones are trainable."""
        if self._variables is None:
            model = self._model
            if not (model.built and model.weights):
                raise ValueError(
                    "The model has no weights yet. Give it a keras.Input, call it on a batch, "
                    "or pass the data to initialize()."
                )
            self._variables = Weights(
                tuple(model.trainable_weights), tuple(model.non_trainable_weights)
            )
        return self._variables

    def _build_objective(self, batch: Type) -> Objective:
        if self._variables is None:
            # The call builds the model, if it has no weights yet.
            self._model(unpacked(example_of(batch, from_numpy), batch)[0])
        return KerasObjective(
            self._model, self.variables, self._settings, self._class_weights, batch
        )
