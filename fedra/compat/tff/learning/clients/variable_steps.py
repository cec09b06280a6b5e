"""Runs any `VariableModel`. Its variables may hold anything, so a whole pass is one leaf."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

import fedra as fd
from fedra.compat.tff import types
from fedra.compat.tff.learning.clients.steps import Outcome, Steps, first_state_of
from fedra.compat.tff.learning.models.variable import (
    BatchOutput,
    ModelWeights,
    VariableModel,
    count_rows,
    made_by,
)
from fedra.compat.tff.learning.optimizers import AnyOptimizer, handle_indexed_slices_gradients
from fedra.language.tensorflow_leaves import straight_line_computation, with_control_flow


class VariableSteps(Steps):
    """Each leaf makes a model of its own with `model_fn`. `example` is another that it has made."""

    def __init__(self, model_fn: Callable[[], Any], example: VariableModel) -> None:
        @fd.tf_computation
        def initial_weights() -> ModelWeights:
            return _values_of(ModelWeights.from_model(made_by(model_fn)))

        self._model_fn, self.initial_weights = model_fn, initial_weights
        self.batch = types.to_type(example.input_spec)
        self.finalizers = example.metric_finalizers()

    def train(
        self, weights: Any, data: Any, optimizer: AnyOptimizer, hparams: Any, pull: float
    ) -> Outcome:
        @straight_line_computation
        def train_model(weights: ModelWeights, data: Any, hparams: Any) -> Outcome:
            model, first = self._model_with(weights), tuple(tf.nest.flatten(weights.trainable))
            variables = tuple(tf.nest.flatten(model.trainable_variables))

            def step(carried: Any, batch: Any) -> Any:
                examples, gradients = _gradients_on(model, batch)
                current = _values_of(variables)
                if pull:
                    rows = zip(_or_zeros(gradients, first), current, first, strict=True)
                    gradients = tuple(x + pull * (now - start) for x, now, start in rows)
                state, stepped = with_control_flow(optimizer.next)(carried[0], current, gradients)
                tf.nest.map_structure(lambda x, value: x.assign(value), variables, tuple(stepped))
                return state, carried[1] + examples

            start = first_state_of(optimizer, first, hparams), tf.zeros([], tf.float64)
            _, examples = data.reduce(start, step)
            update = list(map(tf.subtract, first, _values_of(variables)))
            return _outcome(model, weights, update, examples)

        return Outcome(*train_model(weights, data, hparams))

    def differentiate(self, weights: Any, data: Any) -> Outcome:
        @straight_line_computation
        def differentiate_model(weights: ModelWeights, data: Any) -> Outcome:
            model = self._model_with(weights)
            zeros = tuple(map(tf.zeros_like, tf.nest.flatten(weights.trainable)))

            def add(carried: Any, batch: Any) -> Any:
                examples, gradients = _gradients_on(model, batch)
                parts = [tf.cast(examples, x.dtype) * x for x in _or_zeros(gradients, zeros)]
                return tuple(map(tf.add, carried[0], parts)), carried[1] + examples

            sums, examples = data.reduce((zeros, tf.zeros([], tf.float64)), add)
            means = [tf.math.divide_no_nan(x, tf.cast(examples, x.dtype)) for x in sums]
            return _outcome(model, weights, means, examples)

        return Outcome(*differentiate_model(weights, data))

    def evaluate(self, weights: Any, data: Any) -> Any:
        @straight_line_computation
        def evaluate_model(weights: ModelWeights, data: Any) -> Any:
            model = self._model_with(weights)

            def score(examples: tf.Tensor, batch: Any) -> tf.Tensor:
                return examples + _examples_in(
                    with_control_flow(model.forward_pass)(batch, training=False)
                )

            with tf.control_dependencies([data.reduce(tf.zeros([], tf.float64), score)]):
                return _metrics_of(model)

        return evaluate_model(weights, data)

    def _model_with(self, weights: ModelWeights) -> VariableModel:
        model = made_by(self._model_fn)
        weights.assign_weights_to(model)
        return model


def _gradients_on(model: VariableModel, batch: Any) -> tuple[tf.Tensor, tuple[Any, ...]]:
    """The number of examples in a batch, and the gradients, with None for an unused weight."""
    with tf.GradientTape() as tape:
        output = with_control_flow(model.forward_pass)(batch, training=True)
    gradients = tape.gradient(output.loss, tf.nest.flatten(model.trainable_variables))
    return _examples_in(output), tuple(handle_indexed_slices_gradients(gradients))


def _examples_in(output: BatchOutput) -> tf.Tensor:
    if output.num_examples is None:
        return tf.cast(count_rows(output.predictions), tf.float64)
    return tf.cast(output.num_examples, tf.float64)


def _or_zeros(gradients: Any, weights: Any) -> list[tf.Tensor]:
    pairs = zip(gradients, weights, strict=True)
    return [tf.zeros_like(weight) if gradient is None else gradient for gradient, weight in pairs]


def _outcome(model: VariableModel, weights: ModelWeights, update: Any, examples: Any) -> Outcome:
    metrics = _metrics_of(model)
    return Outcome(tf.nest.pack_sequence_as(weights.trainable, update), examples, metrics)


def _metrics_of(model: VariableModel) -> Any:
    return _values_of(with_control_flow(model.report_local_unfinalized_metrics)())


def _values_of(variables: Any) -> Any:
    return tf.nest.map_structure(tf.convert_to_tensor, variables)
