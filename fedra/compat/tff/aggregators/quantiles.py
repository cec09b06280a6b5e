"""TFF's estimate of a quantile of the clients' numbers (Andrew et al., 2021)."""

from typing import Any, NamedTuple

import numpy as np

import fedra as fd
from fedra import ranges
from fedra.arrays import namespace as xp
from fedra.arrays.array import Array
from fedra.compat import missing_names
from fedra.compat.processes import at_server, constant_start
from fedra.compat.tff.templates import EstimationProcess


class QuantileState(NamedTuple):
    current_estimate: Any
    target_quantile: Any
    learning_rate: Any
    below_estimate_state: Any

    def after(self, mean_vote: Array) -> "QuantileState":
        """Array code that gives the next state, from the mean of the clients' votes."""
        share_below = xp.clip(mean_vote + 0.5, 0, 1)
        factor = xp.exp(self.learning_rate * (self.target_quantile - share_below))
        return self._replace(current_estimate=self.current_estimate * factor)


def vote_on(estimate: Array, number: Array) -> Array:
    """Array code that gives 1/2 if the number is at most the estimate, and otherwise -1/2."""
    return (number <= estimate).astype(xp.float32) - 0.5


class PrivateQuantileEstimationProcess(EstimationProcess):
    """Follows a quantile of the clients' numbers. Make one with `no_noise`."""

    def __init__(
        self, quantile_estimator_query: Any, record_aggregation_factory: Any = None
    ) -> None:
        raise missing_names.refusal("tff.aggregators.PrivateQuantileEstimationProcess(query)")

    @classmethod
    def no_noise(
        cls,
        initial_estimate: float,
        target_quantile: float,
        learning_rate: float,
        multiplier: float = 1.0,
        increment: float = 0.0,
        secure_estimation: bool = False,
    ) -> EstimationProcess:
        """A process that reports its estimate times `multiplier`, plus `increment`."""
        if secure_estimation:
            raise missing_names.refusal("tff.aggregators.SecureSumFactory, for secure_estimation")
        first = QuantileState(
            np.float32(ranges.POSITIVE.check("initial_estimate", initial_estimate)),
            np.float32(ranges.PROBABILITY.check("target_quantile", target_quantile)),
            np.float32(ranges.POSITIVE.check("learning_rate", learning_rate)),
            (),
        )
        ranges.POSITIVE.check("multiplier", multiplier)
        ranges.NON_NEGATIVE.check("increment", increment)
        initialize = constant_start((first, ()))
        state_type = initialize.type_signature.result

        @fd.federated_computation(state_type, "{float32}@CLIENTS")
        def follow_quantile(state: Any, value: Any) -> Any:
            estimate = fd.federated_broadcast(state[0].current_estimate)
            votes, clients = fd.federated_sum(fd.federated_map(_cast_vote, (estimate, value)))
            return at_server((fd.federated_map(_count_votes, (state[0], votes, clients)), state[1]))

        @fd.array_computation
        def rescale(estimate: Array) -> Array:
            return float(multiplier) * estimate + float(increment)

        @fd.federated_computation(state_type)
        def report(state: Any) -> Any:
            return fd.federated_map(rescale, state[0].current_estimate)

        return EstimationProcess(initialize, follow_quantile, report)


@fd.array_computation
def _cast_vote(estimate: Array, number: Array) -> tuple[Array, Array]:
    return vote_on(estimate, number), xp.ones_like(number)


@fd.array_computation
def _count_votes(state: QuantileState, votes: Array, clients: Array) -> QuantileState:
    moved = state.after(votes / clients).current_estimate
    return state._replace(current_estimate=xp.where(clients > 0, moved, state.current_estimate))
