"""`tff.learning.templates`: the four parts of a round, and the process that is made of them."""

from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import tensorflow as tf

import fedra as fd
from fedra.compat import missing_names
from fedra.compat.processes import at_server, constant_start, measured, require_kind, starting_from
from fedra.compat.tff import types
from fedra.compat.tff.learning.clients import work
from fedra.compat.tff.learning.clients.work import ClientWeighting, LoopImplementation
from fedra.compat.tff.learning.models import FunctionalModel, ModelWeights
from fedra.compat.tff.learning.optimizers import require_optimizer
from fedra.compat.tff.learning.processes import (
    ClientResult,
    ClientWorkProcess,
    DistributionProcess,
    FinalizerProcess,
    LearningAlgorithmState,
    LearningProcess,
    LearningProcessOutput,
)
from fedra.compat.tff.templates import AggregationProcess
from fedra.errors import TypeCheckError
from fedra.types.relations import member_of

__all__ = [
    "ClientResult",
    "ClientWorkProcess",
    "DistributionProcess",
    "FinalizerProcess",
    "LearningAlgorithmState",
    "LearningProcess",
    "LearningProcessOutput",
    "build_apply_optimizer_finalizer",
    "build_broadcast_process",
    "build_functional_model_delta_client_work",
    "build_model_delta_client_work",
    "compose_learning_process",
    "reject_non_finite_update",
]
__getattr__ = missing_names.getattr_for(__name__)


def compose_learning_process(
    initial_model_weights_fn: fd.Computation,
    model_weights_distributor: DistributionProcess,
    client_work: ClientWorkProcess,
    model_update_aggregator: AggregationProcess,
    model_finalizer: FinalizerProcess,
) -> LearningProcess:
    """The process whose round runs the four parts in turn."""
    parts = OrderedDict(
        distributor=model_weights_distributor,
        client_work=client_work,
        aggregator=model_update_aggregator,
        finalizer=model_finalizer,
    )
    kinds = DistributionProcess, ClientWorkProcess, AggregationProcess, FinalizerProcess
    for (name, part), kind in zip(parts.items(), kinds, strict=True):
        require_kind(part, kind, f"The {name}", "a process, and not a factory of one")
    if not model_update_aggregator.is_weighted:
        raise TypeCheckError(
            "The aggregator must take weights. Wrap its factory in as_weighted_aggregator."
        )

    def first_state() -> LearningAlgorithmState:
        weights = fd.federated_eval(initial_model_weights_fn, fd.SERVER)
        return LearningAlgorithmState(weights, *(part.initialize() for part in parts.values()))

    initialize = starting_from(first_state)
    placed = initialize.type_signature.result

    @fd.federated_computation(placed, client_work.next.type_signature.children[0].children[2])
    def run_round(state: Any, client_data: Any) -> LearningProcessOutput:
        weights = state.global_model_weights
        sent = model_weights_distributor.next(state.distributor, weights)
        local = client_work.next(state.client_work, sent.result, client_data)
        aggregate = model_update_aggregator.next(state.aggregator, *local.result)
        final = model_finalizer.next(state.finalizer, weights, aggregate.result)
        outputs = dict(zip(parts, (sent, local, aggregate, final), strict=True))
        return LearningProcessOutput(
            at_server(LearningAlgorithmState(final.result, *(x.state for x in outputs.values()))),
            at_server(OrderedDict((name, x.measurements) for name, x in outputs.items())),
        )

    state_type = member_of(placed)

    @fd.federated_computation(state_type)
    def get_model_weights(state: Any) -> Any:
        return state.global_model_weights

    @fd.federated_computation(state_type, state_type.children[0])
    def set_model_weights(state: Any, model_weights: Any) -> LearningAlgorithmState:
        return LearningAlgorithmState(*state)._replace(global_model_weights=model_weights)

    @fd.federated_computation(state_type)
    def get_hparams(state: Any) -> Any:
        return OrderedDict(
            client_work=client_work.get_hparams(state.client_work),
            finalizer=model_finalizer.get_hparams(state.finalizer),
        )

    @fd.federated_computation(state_type, get_hparams.type_signature.result)
    def set_hparams(state: Any, hparams: Any) -> LearningAlgorithmState:
        return LearningAlgorithmState(*state)._replace(
            client_work=client_work.set_hparams(state.client_work, hparams.client_work),
            finalizer=model_finalizer.set_hparams(state.finalizer, hparams.finalizer),
        )

    return LearningProcess(
        initialize,
        run_round,
        get_model_weights,
        set_model_weights,
        get_hparams_fn=get_hparams,
        set_hparams_fn=set_hparams,
    )


def build_broadcast_process(value_type: Any) -> DistributionProcess:
    """The distributor that sends the weights as they are."""

    @fd.federated_computation(types.at_server(()), types.at_server(value_type))
    def broadcast(state: Any, value: Any) -> Any:
        return measured(state, fd.federated_broadcast(value))

    return DistributionProcess(constant_start(), broadcast)


def build_model_delta_client_work(
    model_fn: Callable[[], Any],
    optimizer: Any,
    client_weighting: ClientWeighting,
    metrics_aggregator: work.MetricsAggregator = None,
    *,
    loop_implementation: LoopImplementation = LoopImplementation.DATASET_REDUCE,
) -> ClientWorkProcess:
    """The clients' part of FedAvg. Its state has the optimizer's settings."""
    hparams = work.hparams_of(require_optimizer(optimizer, "optimizer"))
    steps = work.steps_of(model_fn)
    return work.training(steps, optimizer, client_weighting, metrics_aggregator, hparams=hparams)


def build_functional_model_delta_client_work(
    *,
    model: FunctionalModel,
    optimizer: Any,
    client_weighting: ClientWeighting,
    metrics_aggregator: work.MetricsAggregator = None,
    loop_implementation: LoopImplementation = LoopImplementation.DATASET_REDUCE,
) -> ClientWorkProcess:
    """The clients' part of FedAvg, for a functional model. It has no state."""
    require_optimizer(optimizer, "optimizer")
    return work.training(work.steps_of(model), optimizer, client_weighting, metrics_aggregator)


def reject_non_finite_update(state: Any, update: Any) -> tuple[tf.Tensor, Any]:
    """Whether an update has a NaN or an infinity, and that as the metric `update_non_finite`."""
    are_finite = [tf.reduce_all(tf.math.is_finite(x)) for x in tf.nest.flatten(update)]
    is_rejected = ~tf.reduce_all([True, *are_finite])
    return is_rejected, OrderedDict(update_non_finite=tf.cast(is_rejected, tf.int32))


def build_apply_optimizer_finalizer(
    optimizer_fn: Any,
    model_weights_type: Any,
    should_reject_update: Callable[[Any, Any], tuple[Any, Any]] = reject_non_finite_update,
) -> FinalizerProcess:
    """The finalizer that takes a step with the aggregate as the gradient, unless it is rejected."""
    optimizer = require_optimizer(optimizer_fn, "The server's optimizer")
    if getattr(model_weights_type, "container", None) is not ModelWeights:
        raise TypeCheckError(
            f"model_weights_type must be the type of a ModelWeights, not {model_weights_type}. "
            "Get it from tff.learning.models.weights_type_from_model."
        )
    trainable_type = model_weights_type.children[0]
    specs = types.type_to_tf_tensor_specs(trainable_type)

    @fd.tf_computation
    def start_optimizer() -> Any:
        return optimizer.initialize(specs)

    state_type = start_optimizer.type_signature.result

    @fd.tf_computation(state_type, trainable_type, trainable_type)
    def step_optimizer(state: Any, trainable: Any, update: Any) -> Any:
        stepped = optimizer.next(state, trainable, update)
        is_rejected, measurements = should_reject_update(stepped[0], update)

        def choose(old: tf.Tensor, new: Any) -> tf.Tensor:
            return tf.where(is_rejected, old, new)

        chosen = tf.nest.map_structure(choose, (state, trainable), stepped, check_types=False)
        return *chosen, measurements

    @fd.federated_computation(
        *map(types.at_server, (state_type, model_weights_type, trainable_type))
    )
    def finalize(state: Any, weights: Any, update: Any) -> Any:
        arguments = state, weights.trainable, update
        state, trainable, measurements = fd.federated_map(step_optimizer, arguments)
        following = at_server(ModelWeights(trainable, weights.non_trainable))
        return measured(state, following, measurements)

    @fd.tf_computation(state_type)
    def get_hparams(state: Any) -> Any:
        return optimizer.get_hparams(state)

    @fd.tf_computation(state_type, get_hparams.type_signature.result)
    def set_hparams(state: Any, hparams: Any) -> Any:
        return optimizer.set_hparams(state, hparams)

    initialize = starting_from(lambda: fd.federated_eval(start_optimizer, fd.SERVER))
    return FinalizerProcess(
        initialize, finalize, get_hparams_fn=get_hparams, set_hparams_fn=set_hparams
    )
