"""TFF's factories that clip or zero each client's value, and hand it to an inner factory."""

import functools
import math
import operator
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import attrs
import numpy as np

import fedra as fd
from fedra import ranges
from fedra.aggregators import tensors
from fedra.arrays import namespace as xp
from fedra.arrays.array import Array
from fedra.arrays.extensions import scale
from fedra.compat.processes import constant_start, measured, require_kind, starting_from
from fedra.compat.tff.aggregators.basic import given_or_sum
from fedra.compat.tff.aggregators.factories import (
    AggregationFactory,
    UnweightedAggregationFactory,
    WeightedAggregationFactory,
    floating,
    process_of,
)
from fedra.compat.tff.templates import AggregationProcess, EstimationProcess


def clipping_factory(
    clipping_norm: float | EstimationProcess,
    inner_agg_factory: AggregationFactory,
    clipped_count_sum_factory: UnweightedAggregationFactory | None = None,
) -> AggregationFactory:
    """Scales each value down to a Euclidean norm, which is fixed or is estimated in each round."""

    def clip(value: Any, bound: Array) -> tuple[Any, Array]:
        return tensors.clip(value, tensors.as_float64(bound))[0], _norm(value, 2)

    norms = _norm_process(clipping_norm, "clipping_norm", ranges.POSITIVE)
    counts = given_or_sum(clipped_count_sum_factory, "clipped_count_sum_factory")
    return _around(inner_agg_factory, _Bounding("clipping", "clipped", clip, norms, counts))


def zeroing_factory(
    zeroing_norm: float | EstimationProcess,
    inner_agg_factory: AggregationFactory,
    norm_order: float = math.inf,
    zeroed_count_sum_factory: UnweightedAggregationFactory | None = None,
) -> AggregationFactory:
    """Puts zeros in place of each value whose norm is too large. The client keeps its weight."""
    if norm_order not in (1, 2, math.inf):
        raise ValueError(f"norm_order must be 1.0, 2.0 or math.inf, not {norm_order!r:.80}.")

    def zero(value: Any, bound: Array) -> tuple[Any, Array]:
        norm = _norm(value, norm_order)
        is_kept = ~(norm > bound)
        return tensors.map_tensors(lambda x: scale(x, is_kept.astype(x.dtype)), value), norm

    norms = _norm_process(zeroing_norm, "zeroing_norm", ranges.NON_NEGATIVE)
    counts = given_or_sum(zeroed_count_sum_factory, "zeroed_count_sum_factory")
    return _around(inner_agg_factory, _Bounding("zeroing", "zeroed", zero, norms, counts))


@attrs.frozen
class _Bounding:
    """What clipping and zeroing have in common.

    Attributes:
        action: The word with which the names of its fields begin, such as "clipping".
        outcome: The same for its count, such as "clipped".
        bound: Array code that takes a value and the limit. It gives the new value and the old norm.
    """

    action: str
    outcome: str
    bound: Callable[[Any, Array], tuple[Any, Array]]
    norms: EstimationProcess
    count_factory: UnweightedAggregationFactory

    def around(self, inner_factory: Any, value_type: Any, *weight_type: Any) -> AggregationProcess:
        inner = inner_factory.create(floating(value_type, f"{self.action}_factory"), *weight_type)
        counts = self.count_factory.create(fd.TensorType(np.int32))

        def state_of(*parts: Any) -> Any:
            names = f"{self.action}_norm", "inner_agg", f"{self.outcome}_count_agg"
            return OrderedDict(zip(names, parts, strict=True))

        @fd.array_computation
        def bound_value(value: Any, limit: Array) -> Any:
            bounded, norm = self.bound(value, limit)
            return bounded, norm, tensors.count_if(norm > limit)

        def run(state: Any, value: Any, *weight: Any) -> Any:
            limit = self.norms.report(state[0])
            sent = value, fd.federated_broadcast(limit)
            bounded, norm, is_over = fd.federated_map(bound_value, sent)
            output, count = inner.next(state[1], bounded, *weight), counts.next(state[2], is_over)
            names = self.action, f"{self.action}_norm", f"{self.outcome}_count"
            return measured(
                state_of(self.norms.next(state[0], norm), output.state, count.state),
                output.result,
                OrderedDict(zip(names, (output.measurements, limit, count.result), strict=True)),
            )

        def run_weighted(state: Any, value: Any, weight: Any) -> Any:
            return run(state, value, weight)

        parts = self.norms, inner, counts
        start = starting_from(lambda: state_of(*(part.initialize() for part in parts)))
        return process_of(start, run_weighted if weight_type else run, value_type, *weight_type)


@attrs.frozen
class _Weighted(WeightedAggregationFactory):
    _inner: WeightedAggregationFactory
    _bounding: _Bounding

    def create(self, value_type: Any, weight_type: Any) -> AggregationProcess:
        return self._bounding.around(self._inner, value_type, weight_type)


@attrs.frozen
class _Unweighted(UnweightedAggregationFactory):
    _inner: UnweightedAggregationFactory
    _bounding: _Bounding

    def create(self, value_type: Any) -> AggregationProcess:
        return self._bounding.around(self._inner, value_type)


def _around(inner: AggregationFactory, bounding: _Bounding) -> AggregationFactory:
    require_kind(inner, AggregationFactory, "inner_agg_factory", "tff.aggregators.MeanFactory()")
    if isinstance(inner, WeightedAggregationFactory):
        return _Weighted(inner, bounding)
    return _Unweighted(inner, bounding)


def _norm_process(norm: Any, name: str, allowed: ranges.Range) -> EstimationProcess:
    """The process that estimates the norm, or one that always reports a fixed norm."""
    if isinstance(norm, EstimationProcess):
        return norm
    fixed, state = np.float32(allowed.check(name, norm)), fd.FederatedType((), fd.SERVER)
    return EstimationProcess(
        constant_start(),
        fd.federated_computation(lambda state, value: state, state, "{float32}@CLIENTS"),
        fd.federated_computation(lambda state: fd.federated_value(fixed, fd.SERVER), state),
    )


def _norm(value: Any, order: float) -> Array:
    """The norm of all the tensors as one vector, as a float32."""
    if order == 2:
        return tensors.norm(value).astype(xp.float32)
    reduce, combine = (xp.sum, operator.add) if order == 1 else (xp.max, xp.maximum)
    filled = (tensors.widened(x) for x in tensors.flatten(value) if 0 not in x.shape)
    norms = (reduce(xp.abs(x)).astype(xp.float32) for x in filled)
    return functools.reduce(combine, norms, xp.zeros((), dtype=xp.float32))
