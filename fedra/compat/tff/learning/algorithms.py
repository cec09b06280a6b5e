"""`tff.learning.algorithms`: each builds a `LearningProcess` of TFF's four parts."""

import warnings
from typing import Any

import numpy as np

import fedra as fd
from fedra import ranges
from fedra.compat import missing_names
from fedra.compat.processes import constant_start, measured, require_kind
from fedra.compat.tff import aggregators, types
from fedra.compat.tff.aggregators.factories import require_unweighted
from fedra.compat.tff.learning import templates
from fedra.compat.tff.learning.clients import work
from fedra.compat.tff.learning.clients.steps import Steps
from fedra.compat.tff.learning.clients.work import (
    ClientWeighting,
    LoopImplementation,
    MetricsAggregator,
)
from fedra.compat.tff.learning.metrics import sum_then_finalize
from fedra.compat.tff.learning.models import FunctionalModel
from fedra.compat.tff.learning.optimizers import build_sgdm, require_optimizer
from fedra.compat.tff.learning.processes import (
    ClientWorkProcess,
    DistributionProcess,
    FinalizerProcess,
    LearningProcess,
)
from fedra.compat.tff.templates import AggregationProcess

__all__ = [
    "build_fed_eval",
    "build_fed_sgd",
    "build_unweighted_fed_avg",
    "build_unweighted_fed_prox",
    "build_weighted_fed_avg",
    "build_weighted_fed_prox",
]
__getattr__ = missing_names.getattr_for(__name__)

_WHOLE_STEP = build_sgdm(1.0)
_TENTH_OF_A_STEP = build_sgdm(0.1)
_PROXIMAL_SIGN = (
    "Fedra's FedProx pulls each client toward the server's weights, as the paper does. In TFF 0.87 "
    "the proximal term has the opposite sign and pushes them away, so the results will differ from "
    "TFF's."
)


def build_weighted_fed_avg(
    model_fn: Any,
    client_optimizer_fn: Any,
    server_optimizer_fn: Any = None,
    *,
    client_weighting: ClientWeighting = ClientWeighting.NUM_EXAMPLES,
    model_distributor: DistributionProcess | None = None,
    model_aggregator: aggregators.WeightedAggregationFactory | None = None,
    metrics_aggregator: MetricsAggregator = None,
    loop_implementation: LoopImplementation = LoopImplementation.DATASET_REDUCE,
) -> LearningProcess:
    """Federated averaging (McMahan et al., 2017). The server's default is `build_sgdm(1.0)`.

    Args:
        model_fn: A function that makes a `VariableModel`, or a `FunctionalModel`.
        client_optimizer_fn: An optimizer, despite its name. So is `server_optimizer_fn`.
    """
    optimizer = require_optimizer(client_optimizer_fn, "client_optimizer_fn")
    steps = work.steps_of(model_fn)
    hparams = () if isinstance(model_fn, FunctionalModel) else work.hparams_of(optimizer)
    clients = work.training(steps, optimizer, client_weighting, metrics_aggregator, hparams=hparams)
    return _training(steps, model_distributor, clients, model_aggregator, server_optimizer_fn)


def build_unweighted_fed_avg(
    model_fn: Any,
    client_optimizer_fn: Any,
    server_optimizer_fn: Any = None,
    model_distributor: DistributionProcess | None = None,
    model_aggregator: aggregators.UnweightedAggregationFactory | None = None,
    metrics_aggregator: MetricsAggregator = sum_then_finalize,
    loop_implementation: LoopImplementation = LoopImplementation.DATASET_REDUCE,
) -> LearningProcess:
    """Federated averaging in which all clients count equally, even those without data."""
    return build_weighted_fed_avg(
        model_fn,
        client_optimizer_fn,
        server_optimizer_fn,
        **_unweighted(model_distributor, model_aggregator, metrics_aggregator),
    )


def build_weighted_fed_prox(
    model_fn: Any,
    proximal_strength: float,
    client_optimizer_fn: Any,
    server_optimizer_fn: Any = _WHOLE_STEP,
    client_weighting: ClientWeighting = ClientWeighting.NUM_EXAMPLES,
    model_distributor: DistributionProcess | None = None,
    model_aggregator: aggregators.WeightedAggregationFactory | None = None,
    metrics_aggregator: MetricsAggregator = None,
    loop_implementation: LoopImplementation = LoopImplementation.DATASET_REDUCE,
) -> LearningProcess:
    """FedProx (Li et al., 2020). Its proximal term has the paper's sign, and not TFF 0.87's."""
    pull = float(ranges.NON_NEGATIVE.check("proximal_strength", proximal_strength))
    optimizer = require_optimizer(client_optimizer_fn, "client_optimizer_fn")
    if pull:
        warnings.warn(_PROXIMAL_SIGN, stacklevel=2)
    steps = work.steps_of(model_fn)
    clients = work.training(steps, optimizer, client_weighting, metrics_aggregator, pull=pull)
    return _training(steps, model_distributor, clients, model_aggregator, server_optimizer_fn)


def build_unweighted_fed_prox(
    model_fn: Any,
    proximal_strength: float,
    client_optimizer_fn: Any,
    server_optimizer_fn: Any = _WHOLE_STEP,
    model_distributor: DistributionProcess | None = None,
    model_aggregator: aggregators.UnweightedAggregationFactory | None = None,
    metrics_aggregator: MetricsAggregator = sum_then_finalize,
    loop_implementation: LoopImplementation = LoopImplementation.DATASET_REDUCE,
) -> LearningProcess:
    """FedProx in which all clients count equally."""
    parts = _unweighted(model_distributor, model_aggregator, metrics_aggregator)
    return build_weighted_fed_prox(
        model_fn, proximal_strength, client_optimizer_fn, server_optimizer_fn, **parts
    )


def build_fed_sgd(
    model_fn: Any,
    server_optimizer_fn: Any = _TENTH_OF_A_STEP,
    model_distributor: DistributionProcess | None = None,
    model_aggregator: aggregators.WeightedAggregationFactory | None = None,
    metrics_aggregator: MetricsAggregator = None,
    loop_implementation: LoopImplementation = LoopImplementation.DATASET_REDUCE,
) -> LearningProcess:
    """FedSGD: each client sends the gradient over all its data, and the server takes one step."""
    require_optimizer(server_optimizer_fn, "server_optimizer_fn")
    steps = work.steps_of(model_fn)
    clients = work.differentiating(steps, metrics_aggregator)
    return _training(steps, model_distributor, clients, model_aggregator, server_optimizer_fn)


def build_fed_eval(
    model_fn: Any,
    model_distributor: DistributionProcess | None = None,
    metrics_aggregation_process: AggregationProcess | None = None,
    loop_implementation: LoopImplementation = LoopImplementation.DATASET_REDUCE,
) -> LearningProcess:
    """A process that only evaluates. Give it the weights with `set_model_weights`."""
    steps, nothing = work.steps_of(model_fn), types.to_type(())

    @fd.federated_computation(*map(types.at_server, (nothing, steps.weights_type, nothing)))
    def keep_weights(state: Any, weights: Any, update: Any) -> Any:
        return measured(state, weights)

    return templates.compose_learning_process(
        steps.initial_weights,
        model_distributor or templates.build_broadcast_process(steps.weights_type),
        work.evaluating(steps, metrics_aggregation_process),
        aggregators.MeanFactory().create(nothing, nothing),
        FinalizerProcess(constant_start(), keep_weights),
    )


def _unweighted(distributor: Any, factory: Any, metrics_aggregator: Any) -> dict[str, Any]:
    """The arguments that make a weighted algorithm an unweighted one."""
    factory = aggregators.UnweightedMeanFactory() if factory is None else factory
    return {
        "client_weighting": ClientWeighting.UNIFORM,
        "model_distributor": distributor,
        "model_aggregator": aggregators.as_weighted_aggregator(
            require_unweighted(factory, "model_aggregator")
        ),
        "metrics_aggregator": metrics_aggregator,
    }


def _training(
    steps: Steps,
    distributor: DistributionProcess | None,
    clients: ClientWorkProcess,
    factory: aggregators.WeightedAggregationFactory | None,
    server_optimizer: Any,
) -> LearningProcess:
    factory = aggregators.MeanFactory() if factory is None else factory
    advice = "one such as tff.aggregators.MeanFactory(), or build the unweighted algorithm"
    require_kind(factory, aggregators.WeightedAggregationFactory, "model_aggregator", advice)
    optimizer = _WHOLE_STEP if server_optimizer is None else server_optimizer
    return templates.compose_learning_process(
        steps.initial_weights,
        distributor or templates.build_broadcast_process(steps.weights_type),
        clients,
        factory.create(steps.weights_type.children[0], fd.TensorType(np.float32)),
        templates.build_apply_optimizer_finalizer(optimizer, steps.weights_type),
    )
