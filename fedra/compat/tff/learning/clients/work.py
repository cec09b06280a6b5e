"""The clients' part of each of TFF's algorithms, as a `ClientWorkProcess`."""

import enum
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

import fedra as fd
from fedra.aggregators import tensors
from fedra.arrays import namespace as xp
from fedra.arrays.extensions import scale
from fedra.compat.processes import constant_start, measured, require_kind
from fedra.compat.tff import types
from fedra.compat.tff.learning import metrics
from fedra.compat.tff.learning.clients.pure_steps import PureSteps
from fedra.compat.tff.learning.clients.steps import Outcome, Steps
from fedra.compat.tff.learning.clients.variable_steps import VariableSteps
from fedra.compat.tff.learning.models.from_keras import KerasModel
from fedra.compat.tff.learning.models.functional import FunctionalModel
from fedra.compat.tff.learning.models.variable import made_by
from fedra.compat.tff.learning.optimizers import AnyOptimizer
from fedra.compat.tff.learning.processes import ClientResult, ClientWorkProcess
from fedra.compat.tff.templates import AggregationProcess
from fedra.errors import TypeCheckError

MetricsAggregator = Callable[..., fd.Computation] | None


class ClientWeighting(enum.Enum):
    """What a client's update is weighted by."""

    UNIFORM = 1
    NUM_EXAMPLES = 2


class LoopImplementation(enum.Enum):
    """TFF's two ways to loop over a dataset. Both give the same result, so Fedra ignores them."""

    DATASET_ITERATOR = 1
    DATASET_REDUCE = 2


def steps_of(model_fn: Any) -> Steps:
    """The passes of a `FunctionalModel`, or of the model that a function makes."""
    if isinstance(model_fn, FunctionalModel):
        return PureSteps.of_functional(model_fn)
    if not callable(model_fn) or isinstance(model_fn, keras.Model):
        raise TypeCheckError(
            f"model_fn must be a function that makes a model, or a FunctionalModel, but is "
            f"{model_fn!r:.80}. Pass one that returns tff.learning.models.from_keras_model(...)."
        )
    model = made_by(model_fn)
    pure = PureSteps.of_keras(model) if type(model) is KerasModel else None
    return pure or VariableSteps(model_fn, model)


def hparams_of(optimizer: AnyOptimizer) -> Any:
    """An optimizer's first settings, as NumPy values."""
    hparams = optimizer.get_hparams(optimizer.initialize(tf.TensorSpec([], tf.float32)))
    return tf.nest.map_structure(lambda x: tf.constant(x).numpy(), hparams)


def training(
    steps: Steps,
    optimizer: AnyOptimizer,
    weighting: ClientWeighting,
    metrics_aggregator: MetricsAggregator,
    *,
    hparams: Any = (),
    pull: float | None = None,
) -> ClientWorkProcess:
    """The work of FedAvg, or with a `pull` that of FedProx. Its state is `hparams`."""
    require_kind(weighting, ClientWeighting, "client_weighting", "ClientWeighting.NUM_EXAMPLES")

    def train(state: Any, weights: Any, data: Any) -> Outcome:
        return steps.train(weights, data, optimizer, state, pull or 0.0)

    return _sending_updates(steps, train, hparams, weighting, metrics_aggregator, pull is None)


def differentiating(steps: Steps, metrics_aggregator: MetricsAggregator) -> ClientWorkProcess:
    """The work of FedSGD."""

    def differentiate(state: Any, weights: Any, data: Any) -> Outcome:
        return steps.differentiate(weights, data)

    weighting = ClientWeighting.NUM_EXAMPLES
    return _sending_updates(steps, differentiate, (), weighting, metrics_aggregator, False)


def evaluating(steps: Steps, pooling: AggregationProcess | None) -> ClientWorkProcess:
    """The work of an evaluation. Its state is that of the process which pools the metrics."""

    @fd.federated_computation(steps.weights_type, fd.SequenceType(steps.batch))
    def evaluate(weights: Any, data: Any) -> Any:
        return steps.evaluate(weights, data)

    if pooling is None:
        factory = metrics.SumThenFinalizeFactory(steps.finalizers)
        pooling = factory.create(evaluate.type_signature.result)
    example = "tff.learning.metrics.SumThenFinalizeFactory(...).create(...)"
    require_kind(pooling, AggregationProcess, "metrics_aggregation_process", example)

    @fd.federated_computation(pooling.state_type, *_at_clients(steps))
    def evaluate_clients(state: Any, model_weights: Any, client_data: Any) -> Any:
        pooled = pooling.next(state, fd.federated_map(evaluate, (model_weights, client_data)))
        this_round, all_rounds = pooled.result
        both = OrderedDict(current_round_metrics=this_round, total_rounds_metrics=all_rounds)
        nothing = fd.federated_value(ClientResult((), ()), fd.CLIENTS)
        return measured(pooled.state, nothing, OrderedDict(eval=both))

    return ClientWorkProcess(pooling.initialize, evaluate_clients)


def _sending_updates(
    steps: Steps,
    run: Callable[[Any, Any, Any], Outcome],
    first_state: Any,
    weighting: ClientWeighting,
    metrics_aggregator: MetricsAggregator,
    screens_metrics: bool,
) -> ClientWorkProcess:
    """A client whose update is not finite sends zeros, with the weight 0.

    With `screens_metrics`, it sends zeros for its metrics too, as only TFF's FedAvg does.
    """

    @fd.array_computation
    def screen(outcome: Outcome) -> tuple[ClientResult, Any]:
        is_finite = tensors.is_finite(outcome.update)
        update = tensors.map_tensors(lambda x: scale(x, is_finite.astype(x.dtype)), outcome.update)
        weight, reported = is_finite.astype(np.float32), outcome.metrics
        if weighting is ClientWeighting.NUM_EXAMPLES:
            weight = weight * outcome.examples.astype(np.float32)
        if screens_metrics:
            reported = tensors.map_tensors(
                lambda x: xp.where(is_finite, x, xp.zeros_like(x)), reported
            )
        return ClientResult(update, weight), reported

    initialize = constant_start(first_state)
    state_type = initialize.type_signature.result
    (hparams_type,) = state_type.children

    @fd.federated_computation(hparams_type, steps.weights_type, fd.SequenceType(steps.batch))
    def update_client(state: Any, weights: Any, data: Any) -> Any:
        return screen(run(state, weights, data))

    pool = (metrics_aggregator or metrics.sum_then_finalize)(steps.finalizers)

    @fd.federated_computation(state_type, *_at_clients(steps))
    def update_clients(state: Any, weights: Any, client_data: Any) -> Any:
        sent = fd.federated_broadcast(state), weights, client_data
        result, unfinalized = fd.federated_map(update_client, sent)
        return measured(state, result, OrderedDict(train=pool(unfinalized)))

    if not hparams_type.atoms:
        return ClientWorkProcess(initialize, update_clients)
    return ClientWorkProcess(
        initialize,
        update_clients,
        get_hparams_fn=fd.federated_computation(lambda state: state, hparams_type),
        set_hparams_fn=fd.federated_computation(
            lambda state, hparams: hparams, *[hparams_type] * 2
        ),
    )


def _at_clients(steps: Steps) -> tuple[fd.Type, fd.Type]:
    return types.at_clients(steps.weights_type), types.at_clients(fd.SequenceType(steps.batch))
