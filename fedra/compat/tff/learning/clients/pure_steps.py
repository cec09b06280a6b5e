"""Runs Keras and functional models with Fedra's trainer, so that clients can go in lockstep."""

import abc
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

import fedra as fd
from fedra.aggregators import tensors
from fedra.compat.tff import types
from fedra.compat.tff.learning import optimizers
from fedra.compat.tff.learning.clients.steps import Outcome, Steps, first_state_of
from fedra.compat.tff.learning.metrics import first_values_of
from fedra.compat.tff.learning.models.from_keras import KerasModel, has_stateful_layer
from fedra.compat.tff.learning.models.functional import FunctionalModel, output_of
from fedra.compat.tff.learning.models.variable import (
    ModelWeights,
    count_rows,
    inputs_and_labels,
    spec_of,
)
from fedra.errors import TypeCheckError
from fedra.language.front_ends import TENSORFLOW
from fedra.language.tensorflow_leaves import from_numpy, seeded_step, with_control_flow
from fedra.learning import sgd
from fedra.learning.model import (
    Forward,
    Objective,
    Weights,
    example_of,
    map_weights,
    precision_of,
    type_of_weights,
)
from fedra.learning.optimizers import FrameworkOptimizer
from fedra.learning.penalties import proximal
from fedra.learning.pooling import MetricSums, Pooling
from fedra.learning.scoring import Scorer
from fedra.learning.tensorflow.keras_scope import ModelScope, SeedStreams
from fedra.learning.tensorflow.objective import TensorFlowModel, TensorFlowObjective, with_shape
from fedra.learning.trainer import Trainer, Update
from fedra.types.inference import infer_type


class _Objective(TensorFlowObjective):
    """An objective whose metrics are carried from batch to batch, and finalized elsewhere.

    Attributes:
        first_metrics: The unfinalized metrics before any batch.
    """

    def __init__(self, first_metrics: Any) -> None:
        self.first_metrics = first_metrics
        values = tuple(map(np.asarray, tf.nest.flatten(first_metrics)))
        positions = {"loss": tuple(range(len(values)))}
        self.metric_sums = MetricSums(values, positions, {"loss": Pooling.ONE_CLIENT})

    @abc.abstractmethod
    def _run(
        self, weights: Weights, batch: Any, metrics: Any, seed: Any, training: bool
    ) -> tuple[tf.Tensor, Sequence[tf.Tensor], Any]:
        """The loss, the moving statistics and the unfinalized metrics after a batch."""

    def forward(
        self, weights: Weights, batch: Any, values: Sequence[Any], seed: Any, *, training: bool
    ) -> Forward:
        loss, moving, metrics = self._run(weights, batch, self.nested(values), seed, training)
        shapes = (value.shape for value in self.metric_sums.initial_values)
        shaped = tuple(map(with_shape, tf.nest.flatten(metrics), shapes))
        return Forward(with_shape(loss, ()), tuple(moving), shaped)

    def results(self, values: Sequence[Any], loss: Any, examples: Any) -> dict[str, Any]:
        return {"loss": loss / examples}

    def nested(self, values: Sequence[Any]) -> Any:
        return tf.nest.pack_sequence_as(self.first_metrics, list(values))


class _KerasObjective(_Objective):
    def __init__(self, model: KerasModel) -> None:
        first = model.report_local_unfinalized_metrics()
        for metric in model.get_metrics():
            first[metric.name] = first_values_of(metric)
        super().__init__(first)
        self._model, self._variables = model, ModelWeights.from_model(model)
        self._streams = SeedStreams(model._keras_model)
        self._find_changing_weights()

    def _find_changing_weights(self) -> None:
        """Traces a step of training, and refuses a model that the trainer would get wrong."""
        flat = tf.nest.flatten(self._variables)

        @tf.function(autograph=False)
        def try_batch(values: Sequence[tf.Tensor], batch: Any) -> None:
            trainable = values[: len(self._variables.trainable)]
            pairs = zip(flat, values, strict=True)
            with ModelScope(pairs, self._streams, tf.zeros(2, tf.int64)) as trial:
                before = {id(variable): trial.get_current_value(variable) for variable in flat}
                with tf.GradientTape() as tape:
                    tape.watch(trainable)
                    predictions = self._model.forward_pass(batch, training=True).predictions

            def changed(variables: Sequence[Any]) -> tuple[int, ...]:
                after = enumerate(map(trial.get_current_value, variables))
                return tuple(at for at, value in after if value is not before[id(variables[at])])

            assigned, self.moving = map(changed, self._variables)
            if assigned or any(x is None for x in tape.gradient(predictions, trainable)):
                raise TypeCheckError("A trainable weight is assigned to, or reaches no output.")

        try_batch.get_concrete_function(list(map(spec_of, flat)), self._model.input_spec)

    def _run(
        self, weights: Weights, batch: Any, metrics: Any, seed: Any, training: bool
    ) -> tuple[tf.Tensor, Sequence[tf.Tensor], Any]:
        pairs = list(zip(*map(tensors.flatten, (self._variables, weights)), strict=True))
        for metric in self._model.get_metrics():
            pairs += zip(metric.variables, metrics[metric.name], strict=True)
        with ModelScope(pairs, self._streams, seed) as scope:
            loss = self._model.forward_pass(batch, training).loss
            moving = self.moving_in(self._variables)
            return (
                loss,
                [with_shape(scope.get_current_value(x), x.shape) for x in moving],
                self._model.report_local_unfinalized_metrics(),
            )


class _FunctionalObjective(_Objective):
    def __init__(self, model: FunctionalModel) -> None:
        super().__init__(tf.nest.map_structure(np.asarray, model.initialize_metrics_state()))
        self._model = model

    def _run(
        self, weights: Weights, batch: Any, metrics: Any, seed: Any, training: bool
    ) -> tuple[tf.Tensor, Sequence[tf.Tensor], Any]:
        output = output_of(self._model, tuple(weights), batch, training)
        update = with_control_flow(self._model.update_metrics_state)
        return output.loss, (), update(metrics, inputs_and_labels(batch)[1], output)


def _require_a_prediction_for_each_row(model: FunctionalModel, weights: ModelWeights) -> None:
    """TFF weights a client by the rows of its predictions, and the trainer by those of its data."""
    batch = example_of(types.to_type(model.input_spec), from_numpy)
    output = output_of(model, tf.nest.map_structure(tf.constant, tuple(weights)), batch, False)
    if output.num_examples != count_rows(batch):
        raise TypeCheckError(
            f"The model gives {output.num_examples} rows of predictions for a batch of "
            f"{count_rows(batch)}. Keep the batch's rows as their first axis, and reshape or mask "
            "them in the loss."
        )


class _Model(TensorFlowModel):
    """Fedra's model for an objective that has been built. It knows its weights by position."""

    def __init__(self, objective: Objective, weights: ModelWeights) -> None:
        super().__init__()
        self._objective, self._weights = objective, self.adopt(weights)

    def initial_weights(self) -> Weights:
        return self._weights

    @property
    def weights_type(self) -> fd.Type:
        return type_of_weights(self._weights)

    @property
    def names(self) -> Weights:
        groups = self._weights._asdict().items()
        return Weights(*(tuple(f"{name}[{at}]" for at in range(len(x))) for name, x in groups))

    def export(self, weights: Weights) -> ModelWeights:
        return ModelWeights(*weights)

    def adopt(self, exported: Any) -> Weights:
        return map_weights(np.array, exported)

    @property
    def precision(self) -> np.dtype:
        return precision_of([weight.dtype for weight in self._weights.trainable])

    def _build_objective(self, batch: fd.Type) -> Objective:
        return self._objective


class _ClientOptimizer(FrameworkOptimizer):
    """One of TFF's optimizers, with traced settings, as Fedra's trainer calls it."""

    framework = TENSORFLOW

    def __init__(self, optimizer: optimizers.AnyOptimizer, hparams: Any) -> None:
        super().__init__()
        self._optimizer, self._hparams = optimizer, hparams

    def _started(self, framework: str, weights: Any) -> Any:
        def start_optimizer(weights: Any, hparams: Any) -> Any:
            return first_state_of(self._optimizer, weights, hparams)

        return self._leaf(start_optimizer, framework)(weights, self._hparams)

    def _step_all(
        self, weights: Sequence[Any], gradients: Sequence[Any], slots: Any, rate: Any, count: Any
    ) -> tuple[tuple[Any, ...], Any]:
        slots, stepped = self._optimizer.next(slots, tuple(weights), tuple(gradients))
        return tuple(stepped), slots


class PureSteps(Steps):
    def __init__(self, objective: _Objective, first: ModelWeights, input_spec: Any) -> None:
        self._objective, self._model = objective, _Model(objective, first)
        self.batch = types.to_type(input_spec)
        self.initial_weights = fd.federated_computation(lambda: first)
        self._draws = self._draws_in_training()

    @classmethod
    def of_keras(cls, model: KerasModel) -> "PureSteps | None":
        """The steps of a Keras model, or None if it runs only with its own variables.

        That is so if a layer keeps state between batches, or if a layer or metric uses its
        variables in a `tf.function` or in a branch: one of two trial traces then fails. An error
        of any other cause comes again when the model runs with its variables.
        """
        if has_stateful_layer(model._keras_model):
            return None
        first = ModelWeights.from_model(model).convert_variables_to_arrays()
        try:
            steps = cls(_KerasObjective(model), first, model.input_spec)
        except (TypeError, ValueError, tf.errors.OpError):
            return None
        steps.finalizers = model.metric_finalizers()
        return steps

    @classmethod
    def of_functional(cls, model: FunctionalModel) -> "PureSteps":
        first = (tuple(tf.constant(x).numpy() for x in group) for group in model.initial_weights)
        weights = ModelWeights(*first)
        _require_a_prediction_for_each_row(model, weights)
        steps = cls(_FunctionalObjective(model), weights, model.input_spec)
        steps.finalizers = model.finalize_metrics
        return steps

    def train(
        self, weights: Any, data: Any, optimizer: optimizers.AnyOptimizer, hparams: Any, pull: float
    ) -> Outcome:
        rate = optimizers.rate_if_plain_sgd(optimizer)
        if rate is None:
            trainer = self._trainer(_ClientOptimizer(optimizer, hparams), np.float64(0))
        else:  # Fedra's own takes the same steps, and lets the planner factor the updates.
            rate = hparams.learning_rate if len(hparams) else np.asarray(rate)
            trainer = self._trainer(sgd(0.0), _as_float64(rate))
        penalty = proximal(weights, pull) if pull else None
        update = trainer.train(weights, data, self._seed(weights, data), penalty=penalty)
        return self._outcome(update, weights)

    def differentiate(self, weights: Any, data: Any) -> Outcome:
        update = self._trainer(None, ()).descend(weights, data, self._seed(weights, data))
        return self._outcome(update, weights)

    def evaluate(self, weights: Any, data: Any) -> Any:
        flat = Weights(tuple(weights.trainable), tuple(weights.non_trainable))
        return self._unfinalized(Scorer.of(self._model, self.batch).totals_of(flat, data, None))

    def _trainer(self, optimizer: Any, rate: Any) -> Trainer:
        return Trainer(self._model, self.batch, optimizer, rate, ())

    def _outcome(self, update: Update, weights: Any) -> Outcome:
        @fd.array_computation
        def negate(change: Any, like: Any) -> Any:
            return tensors.pack_like(like, [-x for x in change])

        negated = negate(update.change, weights.trainable)
        return Outcome(negated, update.totals.examples, self._unfinalized(update.totals))

    def _unfinalized(self, totals: Any) -> Any:
        @fd.array_computation
        def arrange_metrics(sums: Any) -> Any:
            return self._objective.nested(self._objective.metric_sums.pooled(sums))

        return arrange_metrics(totals.sums)

    def _seed(self, weights: Any, data: Any) -> Any:
        """A client's seed. A round has no seed or number, so it follows from the weights and data.

        The draws so differ between rounds and clients, and yet a run repeats.
        """
        if not self._draws:
            return np.zeros(2, np.int64)
        hashed = self._objective.seed_from_contents
        return fd.sequence_reduce(
            data, hashed(weights.trainable), lambda seed, x: hashed((seed, x))
        )

    def _draws_in_training(self) -> bool:
        objective = self._objective

        @seeded_step
        def run_batch(seed: Any, number: Any, weights: Any, batch: Any, values: Any) -> Forward:
            return objective.forward(weights, batch, values, seed, training=True)

        values = infer_type(objective.metric_sums.initial_values)
        parameters = "int64[2]", "int32", self._model.weights_type, self.batch, values
        return objective.draws_in(run_batch.specialize(*parameters))


_as_float64 = fd.array_computation(tensors.as_float64)
