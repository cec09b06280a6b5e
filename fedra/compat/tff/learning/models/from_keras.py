"""A Keras 3 model as one of TFF's models, with the loss and metrics that TFF would report."""

import warnings
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf

import fedra as fd
from fedra.compat.processes import require_kind
from fedra.compat.tff import types
from fedra.compat.tff.learning import metrics as tff_metrics
from fedra.compat.tff.learning.models.variable import (
    BatchOutput,
    VariableModel,
    count_rows,
    inputs_and_labels,
)
from fedra.errors import MetricError
from fedra.language.tensorflow_leaves import from_numpy
from fedra.learning.model import example_of


def from_keras_model(
    keras_model: Any,
    loss: Any,
    input_spec: Any,
    loss_weights: Sequence[float] | None = None,
    metrics: Sequence[Any] | None = None,
) -> VariableModel:
    """A model that reports the given metrics, and also `loss`, `num_examples` and `num_batches`.

    Args:
        loss: A Keras loss, or a list with one for each of the model's outputs.
        input_spec: The specs or the type of a batch, which is a pair or has the fields x and y.
        loss_weights: The weight of each loss in a list.
        metrics: Keras metrics, or functions that make them.
    """
    input_spec = specs_of_batch(input_spec)
    require_built(keras_model, input_spec)
    if keras_model.compiled:
        raise ValueError("The Keras model is compiled. Give its loss and metrics here instead.")
    if has_batch_normalization(keras_model):
        warnings.warn(
            "As in TFF, the moving statistics of batch normalization never reach the server, so "
            "evaluation uses their initial values. Use group normalization, or "
            "fedra.learning.fed_avg, which averages them.",
            stacklevel=2,
        )
    terms = _weighted_losses(keras_model, loss, loss_weights)
    return KerasModel(
        keras_model, input_spec, terms, list(map(tff_metrics.to_metric, metrics or ()))
    )


class KerasModel(VariableModel):
    """What `from_keras_model` gives. All its variables are Keras's, so it can run statelessly."""

    def __init__(
        self,
        keras_model: keras.Model,
        input_spec: Any,
        terms: Sequence[tuple[keras.Loss, float]],
        metrics: Sequence[keras.Metric],
    ) -> None:
        self._keras_model, self._input_spec, self._terms = keras_model, input_spec, terms
        self._mean_loss = keras.metrics.Mean("loss", "float32")
        self._metrics = [*metrics, self._mean_loss]
        names = [metric.name for metric in self._metrics]
        if repeated := [name for name in names if names.count(name) > 1]:
            raise MetricError(f"Two metrics are named {repeated[0]!r}. Rename one of them.")
        counters = tff_metrics.NumExamplesCounter(), tff_metrics.NumBatchesCounter()
        self._metrics += [counter for counter in counters if counter.name not in names]

    @property
    def trainable_variables(self) -> list[keras.Variable]:
        return list(self._keras_model.trainable_weights)

    @property
    def non_trainable_variables(self) -> list[keras.Variable]:
        return list(self._keras_model.non_trainable_weights)

    @property
    def local_variables(self) -> list[keras.Variable]:
        return [variable for metric in self._metrics for variable in metric.variables]

    @property
    def input_spec(self) -> Any:
        return self._input_spec

    def get_metrics(self) -> list[keras.Metric]:
        return self._metrics

    def predict_on_batch(self, x: Any, training: bool = True) -> Any:
        return predictions_of(self._keras_model, x, training)

    def forward_pass(self, batch_input: Any, training: bool = True) -> BatchOutput:
        x, y = inputs_and_labels(batch_input)
        predictions = self.predict_on_batch(x, training)
        pairs = [(y, predictions)] if len(self._terms) == 1 else zip(y, predictions, strict=True)
        terms = zip(self._terms, pairs, strict=True)
        loss = tf.add_n([weight * term(*pair) for (term, weight), pair in terms])
        for metric in self._metrics:
            if metric is self._mean_loss:  # TFF trains on the layers' losses, but reports none.
                metric.update_state(loss, tf.cast(count_rows(predictions), tf.float32))
            else:
                metric.update_state(y_true=y, y_pred=predictions)
        of_layers = [tf.cast(term, loss.dtype) for term in self._keras_model.losses]
        return BatchOutput(sum(of_layers, loss), predictions, count_rows(x))

    def report_local_unfinalized_metrics(self) -> Any:
        return OrderedDict([(each.name, tff_metrics.values_of(each)) for each in self._metrics])

    def metric_finalizers(self) -> Any:
        finalizer_of = tff_metrics.create_keras_metric_finalizer
        return OrderedDict([(each.name, finalizer_of(each)) for each in self._metrics])

    def reset_metrics(self) -> None:
        for metric in self._metrics:
            metric.reset_state()


def predictions_of(keras_model: keras.Model, x: Any, training: bool) -> Any:
    """The model's outputs, without the logits and the mask that Keras attaches to them.

    In TFF they leave a `tf.function`, which drops both. A loss that got them would differ.
    """
    return tf.nest.map_structure(tf.identity, keras_model(x, training=training))


def has_batch_normalization(keras_model: keras.Model) -> bool:
    layers = keras_model._flatten_layers()
    return any(isinstance(layer, keras.layers.BatchNormalization) for layer in layers)


def has_stateful_layer(keras_model: keras.Model) -> bool:
    return any(getattr(layer, "stateful", False) for layer in keras_model._flatten_layers())


def specs_of_batch(input_spec: Any) -> Any:
    specs = input_spec
    if isinstance(input_spec, fd.Type):
        specs = types.type_to_tf_tensor_specs(input_spec)
    is_pair = isinstance(specs, tuple | list) and len(specs) == 2
    if not (is_pair or (isinstance(specs, Mapping) and specs.keys() == {"x", "y"})):
        raise ValueError(
            f"input_spec must be a pair of inputs and labels, or have just the keys x and y, but "
            f"is {input_spec!r:.200}. Map the batches to that form, and pass their element_spec."
        )
    return specs


def require_built(keras_model: Any, input_spec: Any) -> None:
    """Checks a Keras model, and has it make its weights if it has not yet."""
    require_kind(
        keras_model, keras.Model, "keras_model", "one made with tf.keras, which is Keras 3"
    )
    for layer in keras_model._flatten_layers():
        if hasattr(layer.call, "get_concrete_function"):
            raise ValueError(
                f"The call of {layer.name} is a tf.function, in which Keras 3 may freeze the "
                "weights as it builds the model. Remove @tf.function: it is traced in any case."
            )
    if not all(layer.built for layer in keras_model._flatten_layers()):
        keras_model(inputs_and_labels(example_of(types.to_type(input_spec), from_numpy))[0])
    for layer in keras_model._flatten_layers():
        if name := tff_metrics.untracked_variable_of(layer):
            raise ValueError(
                f"{layer.name}.{name} is a tf.Variable, which Keras 3 does not count among the "
                "weights, so it would never be trained. Make it with self.add_weight(...)."
            )


def _weighted_losses(
    keras_model: keras.Model, loss: Any, weights: Sequence[float] | None
) -> list[tuple[keras.Loss, float]]:
    if not isinstance(loss, list) and weights is not None:
        raise ValueError("loss_weights go with a list of losses. Leave them out for one loss.")
    losses = loss if isinstance(loss, list) else [loss]
    for each in losses:
        require_kind(each, keras.Loss, "A loss", "one such as tf.keras.losses.MeanSquaredError()")
    weights = [1.0] * len(losses) if weights is None else weights
    outputs = getattr(keras_model, "outputs", losses) if isinstance(loss, list) else losses
    if not len(losses) == len(weights) == len(outputs):
        raise ValueError(
            f"The model has {len(outputs)} outputs, but there are {len(losses)} losses and "
            f"{len(weights)} loss_weights. Give one of each for each output."
        )
    # TFF ignores the weight of a lone loss.
    return list(zip(losses, weights if len(losses) > 1 else [1.0], strict=True))
