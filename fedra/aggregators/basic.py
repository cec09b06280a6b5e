"""The sum, the mean, and a wrapper that leaves out clients whose values are not finite.

The driver traces them. Each client weights its own value, and the server divides the sum.
"""

from collections.abc import Callable
from typing import Any

import attrs

from fedra.aggregators import tensors
from fedra.aggregators.protocol import (
    Aggregate,
    Aggregator,
    Inputs,
    Wrapper,
    apply,
    checked_aggregator,
    plain_sum,
    with_measurements,
)
from fedra.arrays import namespace as xp
from fedra.arrays.array import Array
from fedra.arrays.extensions import (
    divide_or_zero,
)
from fedra.language.decorators import array_computation
from fedra.language.operators import federated_map
from fedra.types import Type
from fedra.types.relations import member_of, tensors_of

# Adds up a value over the clients, as `Aggregator.total` does.
Total = Callable[[Any], Any]


def sum() -> Aggregator:  # noqa: A001 - it is used as aggregators.sum
    """The sum of the values of the clients whose weight is not 0."""
    return Sum()


def mean(*, weighted: bool = True) -> Aggregator:
    """The mean, or zeros if every weight is 0. If not `weighted`, all clients count equally.

    Unlike `federated_mean`, it needs the weighted sum of float32 values to fit float32.
    """
    return Mean(weighted)


def drop_non_finite(inner: Aggregator | None = None) -> Aggregator:
    """Leaves out clients whose value has a NaN or an infinity, and counts them as `non_finite`."""
    return DropNonFinite(inner_or_mean(inner))


def inner_or_mean(inner: Aggregator | None) -> Aggregator:
    return mean() if inner is None else checked_aggregator(inner)


@attrs.frozen
class Sum(Aggregator):
    def aggregate(self, state: Any, inputs: Inputs) -> Aggregate:
        total = weighted_sum(inputs.value, federated_map(presence, inputs.weight))
        return Aggregate(state, narrowed(total, inputs.member), {})


@attrs.frozen
class Mean(Aggregator):
    weighted: bool

    def aggregate(self, state: Any, inputs: Inputs) -> Aggregate:
        weight = inputs.weight if self.weighted else federated_map(presence, inputs.weight)
        return Aggregate(state, weighted_mean(inputs.value, weight), {})


@attrs.frozen
class DropNonFinite(Wrapper):
    inner: Aggregator

    def aggregate(self, state: Any, inputs: Inputs) -> Aggregate:
        weight, dropped = federated_map(_screen, (inputs.value, inputs.weight))
        aggregate = apply(self.inner, state, attrs.evolve(inputs, weight=weight))
        return with_measurements(aggregate, non_finite=self.total(dropped))


def weighted_sum(value: Any, weight: Any, total: Total = plain_sum) -> Any:
    """The sum of each value times its weight. 16-bit floats are added up, and given, as float32."""
    return total(federated_map(_weigh, (value, weight)))


def weighted_mean(value: Any, weight: Any, total: Total = plain_sum) -> Any:
    """The weighted mean, or zeros if every weight is 0, where `federated_mean` would fail."""
    sums = weighted_sum(value, weight, total), total(weight)
    return narrowed(federated_map(_divide, sums), member_of(value.type_signature))


def narrowed(value: Any, member: Type) -> Any:
    """Casts a result back to the dtypes of `member`, which is the type of one client's value."""

    @array_computation
    def narrow(value: Any) -> Any:
        pairs = zip(tensors.flatten(value), tensors_of(member), strict=True)
        return tensors.pack_like(value, [xp.astype(x, type_.dtype) for x, type_ in pairs])

    is_unchanged = tensors_of(value.type_signature) == tensors_of(member)
    return value if is_unchanged else federated_map(narrow, value)


@array_computation
def presence(weight: Array) -> Array:
    """Gives 1 for a client that takes part, and 0 for one whose weight is 0."""
    return xp.sign(weight)


@array_computation
def _weigh(value: Any, weight: Array) -> Any:
    return tensors.weighted(value, weight)


@array_computation
def _divide(total: Any, weight: Array) -> Any:
    sums = tensors.floats_in(total, "A mean")
    return tensors.pack_like(total, [divide_or_zero(x, xp.astype(weight, x.dtype)) for x in sums])


@array_computation
def _screen(value: Any, weight: Array) -> tuple[Array, Array]:
    """The client's weight, or 0 if its value is not finite, and 1 if that leaves it out."""
    is_finite = tensors.is_finite(value)
    return weight * xp.astype(is_finite, xp.float64), tensors.count_if(~is_finite & (weight > 0))
