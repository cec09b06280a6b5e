"""The interface of an aggregator, and the base class of those that wrap another.

These methods run on the driver: `aggregate` and `total` while it traces a computation, and the
others between calls.
"""

from __future__ import annotations

import abc
from collections.abc import Mapping
from typing import Any, NamedTuple

import attrs
import numpy as np

from fedra.aggregators.tensors import as_float64
from fedra.arrays import namespace as xp
from fedra.arrays.array import Array
from fedra.arrays.extensions import (
    checked,
)
from fedra.data.seeds import Seed
from fedra.errors import TypeCheckError
from fedra.ir.operators import FLOAT32_SUM, LARGE_MODEL_BYTES
from fedra.language.decorators import array_computation
from fedra.language.operators import federated_map, federated_sum, federated_value, federated_zip
from fedra.language.tracing import require_trace
from fedra.types import CLIENTS, FederatedType, Type
from fedra.types.relations import least_bytes, member_of


@attrs.frozen
class Inputs:
    """The traced values that an aggregator is given.

    Attributes:
        value: Each client's value.
        weight: Each client's float64 weight. A client of weight 0 must have no effect, even if
            its value is NaN.
        seeds: Each client's seed, from `client_seeds`, if the caller gave them.
        entropy: At the server, what `Aggregator.entropy` drew, if the caller gave it.
    """

    value: Any
    weight: Any
    seeds: Any = None
    entropy: Any = None

    @property
    def member(self) -> Type:
        """The type of one client's value."""
        return member_of(self.value.type_signature)


class Aggregate(NamedTuple):
    """What an aggregator gives: its next state, the result and measurements, all at the server."""

    state: Any
    result: Any
    measurements: Mapping[str, Any]


@attrs.frozen
class Sampling:
    """The way in which cohorts must be sampled for a private aggregator's epsilon to be true.

    Attributes:
        population: How many clients there are to draw from.
        rate: Each client's chance of being drawn for a round.
        seed: None for secret draws, or a seed that makes them repeat.
        noise_multiplier: The standard deviation of the Gaussian noise, in clipping norms.
        delta: The delta at which epsilon is reported. Given this and `noise_multiplier`, a
            learning process can also account for what the aggregator cannot see: rounds that a
            crash undid, and sites that sit a round out.
    """

    population: int
    rate: float
    seed: Seed
    noise_multiplier: float | None = None
    delta: float | None = None


class Aggregator(abc.ABC):
    """A way to combine the clients' values at the server. Call it inside a federated computation.

    To write your own, define `aggregate`, and `initialize` if it has state. If it wraps another
    aggregator, it must pass `total`, `entropy`, `epsilon` and `sampling` on to that one, as
    `Wrapper` does.
    """

    def initialize(self) -> Any:
        """The aggregator's state before its first call."""
        return ()

    def __call__(
        self, state: Any, value: Any, weight: Any = None, *, seeds: Any = None, entropy: Any = None
    ) -> Aggregate:
        """Aggregates `value`. Without `weight`, every client has weight 1."""
        if weight is None:
            weight = federated_value(np.float64(1), CLIENTS)
        else:
            weight = federated_map(_checked_weight, weight)
        return apply(self, state, Inputs(zipped(value), weight, seeds, entropy))

    @abc.abstractmethod
    def aggregate(self, state: Any, inputs: Inputs) -> Aggregate:
        """Applies federated operators to the inputs, as the body of a federated computation."""

    def total(self, value: Any) -> Any:
        """Adds up something else that clients send, such as counts, as securely as their values."""
        return plain_sum(value)

    def upload_bytes(self, value_type: Type) -> int:
        """How many bytes a client would send for a value, if it were a device of its own."""
        return least_bytes(value_type)

    def entropy(self, state: Any, value_type: Any) -> np.ndarray:
        """The secret random bits that one call needs, as `uint64[?]`. Never use them twice."""
        return np.empty(0, np.uint64)

    def epsilon(self, state: Any) -> float | None:
        """The privacy spent by the calls that led to `state`, if this aggregator is private.

        For a run of training, use the `epsilon` among its metrics, which counts all that it spent.
        """
        return None

    @property
    def sampling(self) -> Sampling | None:
        """Tells a learning process how to draw clients, if this aggregator is private."""
        return None


class Wrapper(Aggregator):
    """An aggregator that changes the inputs, and hands them to an inner one."""

    inner: Aggregator

    def initialize(self) -> Any:
        return self.inner.initialize()

    def total(self, value: Any) -> Any:
        return self.inner.total(value)

    def upload_bytes(self, value_type: Type) -> int:
        return self.inner.upload_bytes(value_type)

    def entropy(self, state: Any, value_type: Any) -> np.ndarray:
        return self.inner.entropy(state, value_type)

    def epsilon(self, state: Any) -> float | None:
        return self.inner.epsilon(state)

    @property
    def sampling(self) -> Sampling | None:
        return self.inner.sampling


def apply(aggregator: Aggregator, state: Any, inputs: Inputs) -> Aggregate:
    """Calls an aggregator's `aggregate` and checks the result, as a user may have written it."""
    returned = aggregator.aggregate(state, inputs)
    if not isinstance(returned, Aggregate):
        raise TypeCheckError(
            f"{type(aggregator).__name__}.aggregate must return "
            f"Aggregate(state, result, measurements), not {returned!r:.80}."
        )
    return returned


def plain_sum(value: Any) -> Any:
    """Like `federated_sum`, except that a large model is added up in float32, to halve memory."""
    value = zipped(value)
    if least_bytes(value.type_signature) < LARGE_MODEL_BYTES:
        return federated_sum(value)
    return require_trace("A sum").emit(FLOAT32_SUM, value)


def zipped(value: Any) -> Any:
    """Zips a struct of placed values into one placed value. A placed value is left as it is."""
    is_placed = isinstance(getattr(value, "type_signature", None), FederatedType)
    return value if is_placed else federated_zip(value)


def with_measurements(aggregate: Aggregate, **measurements: Any) -> Aggregate:
    """Adds a wrapper's measurements. An inner one of the same name gets the prefix `inner_`."""
    for name, measurement in aggregate.measurements.items():
        free_name = name
        while free_name in measurements:
            free_name = f"inner_{free_name}"
        measurements[free_name] = measurement
    return aggregate._replace(measurements=measurements)


def checked_aggregator(aggregator: Any) -> Aggregator:
    if not isinstance(aggregator, Aggregator):
        raise TypeError(
            f"Expected an aggregator, such as fd.aggregators.mean(), but got {aggregator!r:.80}."
        )
    return aggregator


@array_computation
def _checked_weight(weight: Array) -> Array:
    weight = as_float64(xp.reshape(weight, ()))
    message = "A weight is negative, infinite or NaN. Use 0 to leave a client out."
    return checked(weight, (weight >= 0) & (weight < np.inf), message)
