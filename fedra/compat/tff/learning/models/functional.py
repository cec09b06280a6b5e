"""TFF's model as pure functions of its weights, and its conversions from Keras and to variables."""

import warnings
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from fedra.compat.tff.learning import metrics as tff_metrics
from fedra.compat.tff.learning.models import from_keras
from fedra.compat.tff.learning.models.variable import (
    BatchOutput,
    ModelWeights,
    VariableModel,
    count_rows,
    inputs_and_labels,
)
from fedra.errors import MetricError, TypeCheckError
from fedra.formats.tensorflow.extraction import random_state
from fedra.learning.tensorflow.keras_scope import ModelScope, SeedStreams

_Function = Callable[..., Any]


def _no_metrics(*args: Any) -> Any:
    return OrderedDict()


class FunctionalModel:
    """A model without variables.

    Args:
        initial_weights: The trainable and the non-trainable weights, as sequences of NumPy arrays.
        predict_on_batch_fn: `(weights, x, training) -> output`, as TensorFlow code.
        loss_fn: `(output, label, sample_weight) -> loss`.
        metrics_fns: The functions that start, update and finalize the state of the metrics.
    """

    def __init__(
        self,
        *,
        initial_weights: Any,
        predict_on_batch_fn: _Function,
        loss_fn: _Function,
        metrics_fns: Sequence[_Function] = (_no_metrics, _no_metrics, _no_metrics),
        input_spec: Any,
    ) -> None:
        if any(map(tf.is_tensor, tf.nest.flatten(initial_weights))):
            raise TypeCheckError("initial_weights must be NumPy arrays. Call .numpy() on tensors.")
        self._initial_weights, self._input_spec = initial_weights, input_spec
        self._predict, self._loss = predict_on_batch_fn, loss_fn
        self._start_metrics, self._update_metrics, self._finalize_metrics = metrics_fns

    @property
    def initial_weights(self) -> Any:
        return self._initial_weights

    @property
    def input_spec(self) -> Any:
        return self._input_spec

    def predict_on_batch(self, model_weights: Any, x: Any, training: bool = True) -> Any:
        return self._predict(model_weights, x, training)

    def loss(self, output: Any, label: Any, sample_weight: Any = None) -> Any:
        return self._loss(output, label, sample_weight)

    def initialize_metrics_state(self) -> Any:
        return tf.nest.map_structure(tf.convert_to_tensor, self._start_metrics())

    def update_metrics_state(
        self, state: Any, labels: Any, batch_output: BatchOutput, sample_weight: Any = None
    ) -> Any:
        return self._update_metrics(state, labels, batch_output, sample_weight)

    def finalize_metrics(self, state: Any) -> Any:
        return self._finalize_metrics(state)


def output_of(model: FunctionalModel, weights: Any, batch: Any, training: bool) -> BatchOutput:
    x, y = inputs_and_labels(batch)
    predictions = model.predict_on_batch(weights, x, training)
    return BatchOutput(model.loss(predictions, y), predictions, count_rows(predictions))


def functional_model_from_keras(
    keras_model: Any, loss_fn: _Function, input_spec: Any, metrics_constructor: Any = None
) -> FunctionalModel:
    """A functional model of a Keras model, or of a function that makes one, with its weights now.

    It reports only the metrics of `metrics_constructor`: see `create_functional_metric_fns`.
    """
    if callable(keras_model) and not isinstance(keras_model, keras.Model):
        keras_model = keras_model()
    from_keras.require_built(keras_model, input_spec)
    if from_keras.has_stateful_layer(keras_model) or from_keras.has_batch_normalization(
        keras_model
    ):
        raise ValueError(
            "A functional model cannot update the state of batch normalization or of a stateful "
            "layer. Use group normalization, or from_keras_model."
        )
    if any(getattr(variable, "regularizer", None) for variable in keras_model.trainable_weights):
        warnings.warn(
            "As in TFF, a functional model ignores the regularizers of the Keras model. To train "
            "with them, use from_keras_model.",
            stacklevel=2,
        )
    variables, streams = ModelWeights.from_model(keras_model), SeedStreams(keras_model)

    def predict(model_weights: Any, x: Any, training: bool) -> Any:
        pairs = zip(tf.nest.flatten(variables), tf.nest.flatten(model_weights), strict=True)
        with ModelScope(pairs, streams, random_state([2])):
            return from_keras.predictions_of(keras_model, x, training)

    def loss(output: Any, label: Any, sample_weight: Any) -> Any:
        return loss_fn(y_true=label, y_pred=output, sample_weight=sample_weight)

    metrics_fns: Sequence[_Function] = [_no_metrics] * 3
    if metrics_constructor is not None:
        metrics_fns = tff_metrics.create_functional_metric_fns(metrics_constructor)
    return FunctionalModel(
        initial_weights=tuple(tuple(map(np.array, group)) for group in variables),
        predict_on_batch_fn=predict,
        loss_fn=loss,
        metrics_fns=metrics_fns,
        input_spec=input_spec,
    )


def model_from_functional(
    functional_model: FunctionalModel, metric_constructors: Sequence[_Function] = ()
) -> VariableModel:
    """A model with variables, which reports its `loss` and the metrics of these constructors."""
    return _WithVariables(functional_model, list(map(tff_metrics.to_metric, metric_constructors)))


class _WithVariables(VariableModel):
    def __init__(self, model: FunctionalModel, metrics: Sequence[keras.Metric]) -> None:
        trainable, non_trainable = model.initial_weights
        self._model = model
        self._weights = (
            tuple(tf.Variable(x) for x in trainable),
            tuple(tf.Variable(x, trainable=False) for x in non_trainable),
        )
        self._mean_loss, self._given = keras.metrics.Mean("loss", "float32"), metrics
        self._metrics = OrderedDict((x.name, x) for x in (self._mean_loss, *metrics))
        if len(self._metrics) <= len(metrics):
            raise MetricError("Two metrics have the same name. Rename one of them.")

    @property
    def trainable_variables(self) -> Any:
        return self._weights[0]

    @property
    def non_trainable_variables(self) -> Any:
        return self._weights[1]

    @property
    def local_variables(self) -> Any:
        return tuple(x for metric in self._metrics.values() for x in metric.variables)

    @property
    def input_spec(self) -> Any:
        return self._model.input_spec

    def predict_on_batch(self, x: Any, training: bool = True) -> Any:
        return self._model.predict_on_batch(self._values(), x, training)

    def forward_pass(self, batch_input: Any, training: bool = True) -> BatchOutput:
        output = output_of(self._model, self._values(), batch_input, training)
        self._mean_loss.update_state(output.loss, tf.cast(output.num_examples, tf.float32))
        for metric in self._given:
            metric.update_state(y_true=inputs_and_labels(batch_input)[1], y_pred=output.predictions)
        return output

    def report_local_unfinalized_metrics(self) -> Any:
        return self._for_each_metric(tff_metrics.values_of)

    def metric_finalizers(self) -> Any:
        return self._for_each_metric(tff_metrics.create_keras_metric_finalizer)

    def reset_metrics(self) -> None:
        self._for_each_metric(lambda metric: metric.reset_state())

    def _values(self) -> Any:
        return tf.nest.map_structure(tf.convert_to_tensor, self._weights)

    def _for_each_metric(self, function: _Function) -> Any:
        return OrderedDict([(name, function(metric)) for name, metric in self._metrics.items()])
