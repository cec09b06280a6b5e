"""The base classes of TFF's aggregation factories, which users subclass for their own."""

import abc
from collections.abc import Callable
from typing import Any

import fedra as fd
from fedra.compat.processes import require_kind
from fedra.compat.tff import types
from fedra.compat.tff.templates import AggregationProcess
from fedra.errors import TypeCheckError


class UnweightedAggregationFactory(abc.ABC):
    """Makes a process whose `next` takes a state and the clients' values."""

    @abc.abstractmethod
    def create(self, value_type: Any) -> AggregationProcess: ...


class WeightedAggregationFactory(abc.ABC):
    """Makes a process whose `next` takes a state, the clients' values and their weights."""

    @abc.abstractmethod
    def create(self, value_type: Any, weight_type: Any) -> AggregationProcess: ...


AggregationFactory = UnweightedAggregationFactory | WeightedAggregationFactory


def as_weighted_aggregator(
    unweighted_aggregator: UnweightedAggregationFactory,
) -> WeightedAggregationFactory:
    """A factory whose processes take weights, and ignore them."""
    return _IgnoringWeights(require_unweighted(unweighted_aggregator, "unweighted_aggregator"))


class _IgnoringWeights(WeightedAggregationFactory):
    def __init__(self, inner: UnweightedAggregationFactory) -> None:
        self._inner = inner

    def create(self, value_type: Any, weight_type: Any) -> AggregationProcess:
        inner = self._inner.create(value_type)

        def aggregate(state: Any, value: Any, weight: Any) -> Any:
            return inner.next(state, value)

        return process_of(inner.initialize, aggregate, value_type, weight_type)


def process_of(
    initialize: fd.Computation, aggregate: Callable[..., Any], *members: Any
) -> AggregationProcess:
    """The process that runs `aggregate` on its state and on clients' values of these types."""
    parameters = initialize.type_signature.result, *map(types.at_clients, members)
    return AggregationProcess(initialize, fd.federated_computation(aggregate, *parameters))


def require_unweighted(factory: Any, name: str) -> UnweightedAggregationFactory:
    example = "one such as tff.aggregators.SumFactory() or UnweightedMeanFactory()"
    return require_kind(factory, UnweightedAggregationFactory, name, example)


def floating(value_type: Any, who: str) -> fd.Type:
    """The type of the values to aggregate, all of whose tensors must be floating."""
    type_ = types.to_type(value_type)
    if not (types.is_structure_of_tensors(type_) and types.is_structure_of_floats(type_)):
        raise TypeCheckError(
            f"{who} needs the type of one client's floating tensors, but got {type_}."
        )
    return type_
