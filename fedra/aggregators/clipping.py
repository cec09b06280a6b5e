"""Aggregators that bound the norm of each client's value, to a fixed or an adaptive limit.

The driver traces them. Each client clips its own value, and the server adapts the limit.
"""

from typing import Any

import attrs
import numpy as np

from fedra import ranges
from fedra.aggregators import tensors
from fedra.aggregators.basic import inner_or_mean, presence
from fedra.aggregators.protocol import (
    Aggregate,
    Aggregator,
    Inputs,
    Wrapper,
    apply,
    with_measurements,
)
from fedra.arrays import namespace as xp
from fedra.arrays.array import Array
from fedra.language.decorators import array_computation
from fedra.language.operators import (
    federated_broadcast,
    federated_map,
    federated_value,
)
from fedra.types import CLIENTS

# The least and the most that an adaptive norm can be, as multiples of the initial one.
_NORM_BOUNDS = (1e-9, 1e30)


def clipping(norm: float, inner: Aggregator | None = None) -> Aggregator:
    """Scales each value down to a Euclidean norm of at most `norm`, and counts those `clipped`."""
    return Clipping(norm, inner_or_mean(inner))


def adaptive_clipping(
    inner: Aggregator | None = None,
    *,
    initial_norm: float = 1.0,
    quantile: float = 0.8,
    learning_rate: float = 0.2,
) -> Aggregator:
    """Clips to a norm that follows a quantile of the clients' norms (Andrew et al., 2021).

    After each call the norm is multiplied by `exp(learning_rate * (quantile - unclipped share))`.
    It stays above a billionth of `initial_norm`, so that it can recover from a run of zeros. It
    measures the `clip_norm` that it used, and how many clients were `clipped`.
    """
    inner = inner_or_mean(inner)
    if inner.sampling is not None:
        raise ValueError(
            "adaptive_clipping cannot wrap a private aggregator, because its norm would follow "
            "counts that are not private. "
            "Use differentially_private(..., quantile=...) instead."
        )
    return AdaptiveClipping(inner, initial_norm, quantile, learning_rate)


@attrs.frozen
class Clipping(Wrapper):
    norm: float = attrs.field(validator=ranges.POSITIVE)
    inner: Aggregator

    def aggregate(self, state: Any, inputs: Inputs) -> Aggregate:
        norm = federated_value(np.float64(self.norm), CLIENTS)
        value, clipped = federated_map(_clip, (inputs.value, inputs.weight, norm))
        aggregate = apply(self.inner, state, attrs.evolve(inputs, value=value))
        return with_measurements(aggregate, clipped=self.total(clipped))


@attrs.frozen
class AdaptiveClipping(Wrapper):
    inner: Aggregator
    initial_norm: float = attrs.field(validator=ranges.POSITIVE)
    quantile: float = attrs.field(validator=ranges.PROPER_FRACTION)
    learning_rate: float = attrs.field(validator=ranges.POSITIVE)

    def initialize(self) -> Any:
        return {"norm": np.float64(self.initial_norm), "inner": self.inner.initialize()}

    def entropy(self, state: Any, value_type: Any) -> np.ndarray:
        return self.inner.entropy(state["inner"], value_type)

    def epsilon(self, state: Any) -> float | None:
        return self.inner.epsilon(state["inner"])

    def aggregate(self, state: Any, inputs: Inputs) -> Aggregate:
        @array_computation
        def adapt(norm: Array, clipped: Array, clients: Array) -> Array:
            share = 1 - xp.astype(clipped, xp.float64) / clients
            moved = next_norm(norm, share, self.quantile, self.learning_rate, self.initial_norm)
            return xp.where(clients > 0, moved, norm)

        value, was_clipped = federated_map(
            _clip, (inputs.value, inputs.weight, federated_broadcast(state["norm"]))
        )
        clipped = self.total(was_clipped)
        clients = self.total(federated_map(presence, inputs.weight))
        inner = apply(self.inner, state["inner"], attrs.evolve(inputs, value=value))
        next_state = {
            "norm": federated_map(adapt, (state["norm"], clipped, clients)),
            "inner": inner.state,
        }
        return with_measurements(
            inner._replace(state=next_state), clip_norm=state["norm"], clipped=clipped
        )


def next_norm(
    norm: Array,
    unclipped_share: Array,
    quantile: float,
    learning_rate: float,
    initial_norm: float = 1.0,
) -> Array:
    """The clipping norm for the next call, given the share of clients that were not clipped.

    It uses nothing else of the clients, so it is private if the share is. It is bounded, because a
    long run of zeros or infinities would otherwise take it too far to ever come back.
    """
    moved = norm * xp.exp(learning_rate * (quantile - unclipped_share))
    least, most = (np.float64(initial_norm * bound) for bound in _NORM_BOUNDS)
    return xp.clip(moved, least, most)


@array_computation
def _clip(value: Any, weight: Array, norm: Array) -> tuple[Any, Array]:
    clipped, was_longer = tensors.clip(value, norm)
    return clipped, tensors.count_if(was_longer & (weight > 0))
