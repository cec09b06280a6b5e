"""TFF's factory for differential privacy: clients clip, and the server adds Gaussian noise.

The states have the fields of TensorFlow Privacy's queries, and the events those of `dp_accounting`.
A process has no argument for secret bits, so the noise is TensorFlow's, as it is in TFF.
"""

import abc
import warnings
from collections import OrderedDict
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

import fedra as fd
from fedra import ranges
from fedra.aggregators import tensors
from fedra.arrays import namespace as xp
from fedra.arrays.array import Array
from fedra.compat import missing_names
from fedra.compat.processes import at_server, constant_start, measured
from fedra.compat.tff.aggregators.factories import (
    UnweightedAggregationFactory,
    floating,
    process_of,
)
from fedra.compat.tff.aggregators.quantiles import QuantileState, vote_on
from fedra.compat.tff.templates import AggregationProcess
from fedra.language.tensorflow_leaves import straight_line_computation

_EVENTS = "dp_accounting.dp_event"
_COUNT_NOISE_PER_CLIENT = 0.05
_LARGEST_VOTE = 0.5


class DPAggregatorState(NamedTuple):
    query_state: Any
    agg_state: Any
    dp_event: Any
    is_init_state: Any


class _GaussianSum(NamedTuple):
    l2_norm_clip: Any
    stddev: Any


class _Mean(NamedTuple):
    numerator_state: Any
    denominator: Any


class _AdaptiveSum(NamedTuple):
    noise_multiplier: Any
    sum_state: _GaussianSum
    quantile_estimator_state: QuantileState


class _GaussianEvent(NamedTuple):
    module_name: Any
    class_name: Any
    noise_multiplier: Any


class _ComposedEvent(NamedTuple):
    module_name: Any
    class_name: Any
    events: Any


class _Query(abc.ABC):
    """A private sum, whose state is the `numerator_state` of a mean."""

    @abc.abstractmethod
    def gaussians(self, state: Any) -> list[_GaussianSum]:
        """The sum of the values, and then any other sum that gets noise."""

    @abc.abstractmethod
    def records(self, state: Any, value: Any) -> tuple[Any, ...]:
        """Array code that gives what a client adds to each of those sums."""

    @abc.abstractmethod
    def advanced(self, state: Any, sums: Any) -> Any:
        """Array code that gives the next state, from the noisy sums."""

    @abc.abstractmethod
    def metrics(self, state: Any) -> Any: ...

    def event(self, state: Any, constant: Any) -> Any:
        """What a call in this state spends. `constant` makes a value of a string."""
        module = constant(_EVENTS)
        events = [
            _GaussianEvent(module, constant("GaussianDpEvent"), each.stddev / each.l2_norm_clip)
            for each in self.gaussians(state)
        ]
        if len(events) == 1:
            return events[0]
        return _ComposedEvent(module, constant("ComposedDpEvent"), events)


class _FixedNorm(_Query):
    def gaussians(self, state: _GaussianSum) -> list[_GaussianSum]:
        return [state]

    def records(self, state: _GaussianSum, value: Any) -> tuple[Any, ...]:
        return (_clipped(value, state),)

    def advanced(self, state: _GaussianSum, sums: Any) -> _GaussianSum:
        return state

    def metrics(self, state: Any) -> Any:
        return OrderedDict()


class _AdaptiveNorm(_Query):
    def gaussians(self, state: _AdaptiveSum) -> list[_GaussianSum]:
        votes = state.quantile_estimator_state.below_estimate_state
        return [state.sum_state, votes.numerator_state]

    def records(self, state: _AdaptiveSum, value: Any) -> tuple[Any, ...]:
        estimate = state.quantile_estimator_state.current_estimate
        vote = vote_on(estimate, tensors.norm(value).astype(xp.float32))
        return _clipped(value, state.sum_state), vote

    def advanced(self, state: _AdaptiveSum, sums: Any) -> _AdaptiveSum:
        quantile = state.quantile_estimator_state
        quantile = quantile.after(sums[1] / quantile.below_estimate_state.denominator)
        norm = quantile.current_estimate
        gaussian = _GaussianSum(norm, norm * state.noise_multiplier)
        return _AdaptiveSum(state.noise_multiplier, gaussian, quantile)

    def metrics(self, state: Any) -> Any:
        return OrderedDict(clip=state.sum_state.l2_norm_clip)


class DifferentiallyPrivateFactory(UnweightedAggregationFactory):
    """The noisy sum of the clipped values, divided by the expected number of clients.

    Make one with `gaussian_fixed` or `gaussian_adaptive`.
    """

    tree_adaptive = missing_names.Missing("tff.aggregators")
    tree_aggregation = missing_names.Missing("tff.aggregators")

    def __init__(self, query: Any, record_aggregation_factory: Any = None) -> None:
        if not isinstance(query, _Settings) or record_aggregation_factory is not None:
            raise missing_names.refusal("tff.aggregators.DifferentiallyPrivateFactory(query)")
        self._query = query.query
        self._first = tensors.map_tensors(np.float32, _Mean(query.first, query.clients))

    @classmethod
    def gaussian_fixed(
        cls, noise_multiplier: float, clients_per_round: float, clip: float
    ) -> UnweightedAggregationFactory:
        """Clips to the norm `clip`, and adds noise of `noise_multiplier * clip` to the sum."""
        ranges.NON_NEGATIVE.check("noise_multiplier", noise_multiplier)
        ranges.POSITIVE.check("clients_per_round", clients_per_round)
        first = _GaussianSum(ranges.POSITIVE.check("clip", clip), clip * noise_multiplier)
        return cls(_Settings(_FixedNorm(), first, clients_per_round))

    @classmethod
    def gaussian_adaptive(
        cls,
        noise_multiplier: float,
        clients_per_round: float,
        initial_l2_norm_clip: float = 0.1,
        target_unclipped_quantile: float = 0.5,
        learning_rate: float = 0.2,
        clipped_count_stddev: float | None = None,
    ) -> UnweightedAggregationFactory:
        """Clips to a norm that privately follows a quantile of the norms (Andrew et al., 2021)."""
        ranges.NON_NEGATIVE.check("noise_multiplier", noise_multiplier)
        ranges.POSITIVE.check("clients_per_round", clients_per_round)
        if clipped_count_stddev is None:
            per_client = _COUNT_NOISE_PER_CLIENT if noise_multiplier else 0.0
            clipped_count_stddev = per_client * clients_per_round
        ranges.NON_NEGATIVE.check("clipped_count_stddev", clipped_count_stddev)
        norm = ranges.POSITIVE.check("initial_l2_norm_clip", initial_l2_norm_clip)
        quantile = QuantileState(
            norm,
            ranges.PROBABILITY.check("target_unclipped_quantile", target_unclipped_quantile),
            ranges.NON_NEGATIVE.check("learning_rate", learning_rate),
            _Mean(_GaussianSum(_LARGEST_VOTE, clipped_count_stddev), clients_per_round),
        )
        multiplier = _multiplier_for_values(noise_multiplier, clipped_count_stddev)
        first = _AdaptiveSum(multiplier, _GaussianSum(norm, norm * multiplier), quantile)
        return cls(_Settings(_AdaptiveNorm(), first, clients_per_round))

    def create(self, value_type: Any) -> AggregationProcess:
        query = self._query

        @straight_line_computation
        def add_noise(state: Any, sums: Any) -> Any:
            pairs = zip(query.gaussians(state), sums, strict=True)
            noisy = tuple(_with_noise(total, gaussian.stddev) for gaussian, total in pairs)
            return noisy, query.event(state, tf.constant)

        @fd.array_computation
        def finish(mean: _Mean, sums: Any) -> Any:
            result = tensors.map_tensors(lambda x: x / mean.denominator.astype(x.dtype), sums[0])
            return result, mean._replace(numerator_state=query.advanced(mean[0], sums))

        def aggregate(state: Any, value: Any) -> Any:
            before = state.query_state.numerator_state
            sent = fd.federated_broadcast(before), value
            sums = fd.federated_sum(fd.federated_map(fd.array_computation(query.records), sent))
            noisy, event = fd.federated_map(add_noise, (before, sums))
            result, after = fd.federated_map(finish, (state.query_state, noisy))
            metrics = at_server(query.metrics(after.numerator_state))
            return measured(
                DPAggregatorState(
                    after, state.agg_state, event, fd.federated_value(False, fd.SERVER)
                ),
                result,
                OrderedDict(dp_query_metrics=metrics, dp=at_server(())),
            )

        first_event = query.event(self._first.numerator_state, str)
        start = constant_start(DPAggregatorState(self._first, (), first_event, True))
        return process_of(start, aggregate, floating(value_type, "DifferentiallyPrivateFactory"))


class _Settings(NamedTuple):
    query: _Query
    first: Any
    clients: float


def _multiplier_for_values(noise_multiplier: float, count_stddev: float) -> float:
    """The values' noise multiplier that leaves room for the votes within the given one."""
    if not noise_multiplier:
        return 0.0
    of_votes = count_stddev / _LARGEST_VOTE
    if noise_multiplier >= of_votes:
        raise ValueError(
            f"A clipped_count_stddev of {count_stddev:g} would spend more privacy than a "
            f"noise_multiplier of {noise_multiplier:g} allows. Make it more than half of that, or "
            "have more clients_per_round."
        )
    multiplier = float((noise_multiplier**-2 - of_votes**-2) ** -0.5)
    if multiplier >= 2 * noise_multiplier:
        warnings.warn(
            f"The count of clipped clients spends most of the privacy, so the values get "
            f"{multiplier / noise_multiplier:.1f} times the noise. Raise clipped_count_stddev or "
            "clients_per_round.",
            stacklevel=3,
        )
    return multiplier


def _clipped(value: Any, gaussian: _GaussianSum) -> Any:
    bound: Array = tensors.as_float64(gaussian.l2_norm_clip)
    return tensors.clip(value, bound)[0]


def _with_noise(total: Any, stddev: tf.Tensor) -> Any:
    def add(x: tf.Tensor) -> tf.Tensor:
        return x + tf.cast(tf.random.normal(tf.shape(x), stddev=stddev), x.dtype)

    return tensors.map_tensors(add, total)
