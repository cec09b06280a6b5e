"""TFF's factories for the sum and the means. The driver traces them as array code."""

from collections import OrderedDict
from typing import Any

import numpy as np

import fedra as fd
from fedra.aggregators import tensors
from fedra.arrays.array import Array
from fedra.arrays.extensions import divide_or_zero
from fedra.compat.processes import constant_start, measured, starting_from
from fedra.compat.tff.aggregators.factories import (
    UnweightedAggregationFactory,
    WeightedAggregationFactory,
    floating,
    process_of,
    require_unweighted,
)
from fedra.compat.tff.templates import AggregationProcess


class SumFactory(UnweightedAggregationFactory):
    """Adds up the clients' values."""

    def create(self, value_type: Any) -> AggregationProcess:
        def add_up(state: Any, value: Any) -> Any:
            return measured(state, fd.federated_sum(value))

        return process_of(constant_start(), add_up, value_type)


def given_or_sum(factory: Any, name: str) -> UnweightedAggregationFactory:
    return SumFactory() if factory is None else require_unweighted(factory, name)


class MeanFactory(WeightedAggregationFactory):
    """The weighted mean. If the weights add up to 0, it is NaN, or 0 with `no_nan_division`."""

    def __init__(
        self,
        value_sum_factory: UnweightedAggregationFactory | None = None,
        weight_sum_factory: UnweightedAggregationFactory | None = None,
        no_nan_division: bool = False,
    ) -> None:
        self._values = given_or_sum(value_sum_factory, "value_sum_factory")
        self._weights = given_or_sum(weight_sum_factory, "weight_sum_factory")
        self._divide = _divide_or_zero if no_nan_division else _divide

    def create(self, value_type: Any, weight_type: Any) -> AggregationProcess:
        values = self._values.create(floating(value_type, "MeanFactory"))
        weights = self._weights.create(weight_type)

        def state_of(of_values: Any, of_weights: Any) -> Any:
            return OrderedDict(value_sum_process=of_values, weight_sum_process=of_weights)

        def average(state: Any, value: Any, weight: Any) -> Any:
            total = values.next(state.value_sum_process, fd.federated_map(_weigh, (value, weight)))
            divisor = weights.next(state.weight_sum_process, weight)
            return measured(
                state_of(total.state, divisor.state),
                fd.federated_map(self._divide, (total.result, divisor.result)),
                OrderedDict(mean_value=total.measurements, mean_weight=divisor.measurements),
            )

        start = starting_from(lambda: state_of(values.initialize(), weights.initialize()))
        return process_of(start, average, value_type, weight_type)


class UnweightedMeanFactory(UnweightedAggregationFactory):
    """The mean in which all clients count equally."""

    def __init__(
        self,
        value_sum_factory: UnweightedAggregationFactory | None = None,
        count_sum_factory: UnweightedAggregationFactory | None = None,
    ) -> None:
        self._values = given_or_sum(value_sum_factory, "value_sum_factory")
        self._counts = given_or_sum(count_sum_factory, "count_sum_factory")

    def create(self, value_type: Any) -> AggregationProcess:
        values = self._values.create(floating(value_type, "UnweightedMeanFactory"))
        counts = self._counts.create(fd.TensorType(np.int32))

        def average(state: Any, value: Any) -> Any:
            total = values.next(state[0], value)
            count = counts.next(state[1], fd.federated_value(1, fd.CLIENTS))
            return measured(
                (total.state, count.state),
                fd.federated_map(_divide, (total.result, count.result)),
                OrderedDict(mean_value=total.measurements, mean_count=count.measurements),
            )

        start = starting_from(lambda: (values.initialize(), counts.initialize()))
        return process_of(start, average, value_type)


@fd.array_computation
def _weigh(value: Any, weight: Array) -> Any:
    return tensors.map_tensors(lambda x: tensors.weighted(x, weight).astype(x.dtype), value)


@fd.array_computation
def _divide(total: Any, divisor: Array) -> Any:
    return tensors.map_tensors(lambda x: x / divisor.astype(x.dtype), total)


@fd.array_computation
def _divide_or_zero(total: Any, divisor: Array) -> Any:
    return tensors.map_tensors(lambda x: divide_or_zero(x, divisor.astype(x.dtype)), total)
