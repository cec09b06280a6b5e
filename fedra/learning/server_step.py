"""All that the server does in a round, with what the clients have sent. The driver traces it."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import attrs

from fedra.aggregators import tensors
from fedra.arrays import namespace as xp
from fedra.arrays.array import Array
from fedra.errors import TypeCheckError
from fedra.language import front_ends
from fedra.language.computation import Computation, PolymorphicComputation
from fedra.language.decorators import array_computation
from fedra.language.precision import in_precision_of
from fedra.learning import totals
from fedra.learning.client_step import chosen
from fedra.learning.local_weights import LocalWeights
from fedra.learning.model import Objective, Weights, replaced
from fedra.learning.optimizers import Optimizer
from fedra.types import StructType
from fedra.types.inference import infer_type

ServerUpdate = Callable[[Any], Mapping[str, Any]]

_RESULTS = ("change", "shared", "metrics")


class Server(NamedTuple):
    """The state that the server carries from one round to the next."""

    weights: Weights
    optimizer: Any
    aggregator: Any
    shared: Any


class _Received(NamedTuple):
    """The argument of a `server_update`."""

    change: Any
    extras: Any
    weight: Any
    clients: Any
    trainable: Any
    shared: Any


@attrs.frozen
class ServerStep:
    """The parts of an algorithm that act at the server.

    Attributes:
        moving: The positions, among the non-trainable weights, of the statistics that it gets.
        is_private: Whether its aggregator is.
    """

    objective: Objective
    optimizer: Optimizer
    server_update: ServerUpdate | None
    local: LocalWeights
    moving: list[int]
    is_private: bool

    def run(self, server: Any, received: Any, rate: Any) -> Any:
        """Steps the server's state.

        Frozen weights bypass the leaves, so that they come out as the same arrays that went in.
        """
        objective, weights = self.objective, server.weights
        report = totals.to_report(objective, received.ledger)
        change, shared, metrics = received.change, _added(server.shared, received.shared), ()
        if self.server_update is not None:
            change, shared, metrics = self._as_user_says(weights, received, shared, report.clients)
        gradients, count = _to_gradients(change, server.optimizer.count)
        if self.local.trainable or not len(change):
            places = self.local.shared_among(range(len(weights.trainable)))[: len(change)]
            gradients = replaced([()] * len(weights.trainable), places, gradients)
        trainable, slots = self.optimizer._stepped(
            objective.framework, weights.trainable, gradients, server.optimizer.slots, rate, count
        )
        old_moving = tuple(weights.non_trainable[at] for at in self.moving)
        old = weights.trainable, server.optimizer, server.shared, old_moving
        stepped = objective.constrained(trainable), {"count": count, "slots": slots}, shared
        moving = received.moving
        if self.moving:
            moving = _unless_weightless(moving, old_moving, received.weight)
        (trainable, optimizer, shared, moving), skipped = array_computation(self._accept)(
            old, stepped, moving, report.clients
        )
        weights = Weights(trainable, replaced(weights.non_trainable, self.moving, moving))
        own_metrics = _means(received.metrics, received.ledger)
        return (
            Server(weights, optimizer, received.aggregator, shared),
            report,
            skipped,
            own_metrics,
            metrics,
        )

    def _as_user_says(self, weights: Any, received: Any, shared: Any, clients: Any) -> Any:
        """The change, the shared state and the metrics, after the user's `server_update`."""
        function = leaf = self.server_update
        assert function is not None
        if not isinstance(function, Computation):
            frameworks = front_ends.frameworks_for([function], default=self.objective.framework)
            leaf = PolymorphicComputation(function, front_ends.first_that_works(frameworks))
        trainable = self.local.shared_among(weights.trainable)
        sums = received.change, received.extras, received.weight
        result = leaf(_Received(*sums, clients, trainable, shared))  # type: ignore[misc]
        type_ = infer_type(result)
        try:
            if not isinstance(type_, StructType) or not set(type_.names) <= set(_RESULTS):
                raise TypeCheckError(
                    f"server_update must return a dict with any of {', '.join(_RESULTS)}, but "
                    f"returns {type_}."
                )
            change, metrics = received.change, ()
            if "change" in type_.names:
                change = in_precision_of(infer_type(trainable), result["change"], "Its change")
            if "shared" in type_.names:
                shared = in_precision_of(infer_type(shared), result["shared"], "Its shared state")
            if "metrics" in type_.names:
                metrics = result["metrics"]
                if not getattr(infer_type(metrics), "is_named", False):
                    raise TypeCheckError("The metrics of server_update must be a dict, by name.")
        except TypeCheckError as error:
            raise error._at_function(function) from None
        return change, shared, metrics

    def _accept(self, old: Any, stepped: Any, moving: Any, clients: Array) -> tuple[Any, Array]:
        """Gives the server's next state, and whether the round was skipped."""
        new = (*stepped, tuple(map(_cast_like, moving, old[-1])))
        # A round without clients is skipped, unless it is private: that must not reveal whether
        # anyone took part.
        is_accepted = tensors.is_finite(new) & ((clients > 0) | self.is_private)
        return chosen(is_accepted, new, old), ~is_accepted


def _added(shared: Any, changes: Any) -> Any:
    @array_computation
    def add_changes(shared: Any, changes: Any) -> Any:
        return tensors.pack_like(shared, map(xp.add, *map(tensors.flatten, (shared, changes))))

    return add_changes(shared, changes) if changes.type_signature.atoms else shared


def _means(sums: Any, ledger: Any) -> Any:
    """The means of the updates' own metrics. One is NaN if any client's was not finite."""

    @array_computation
    def divide(sums: Any, ledger: Array) -> Any:
        return tuple(xp.where(x[1] > 0, math.nan, x[0] / ledger[totals.EXAMPLES]) for x in sums)

    return divide(sums, ledger) if len(sums) else ()


@array_computation
def _to_gradients(change: Any, steps_done: Array) -> tuple[Any, Array]:
    """The gradients for the server's optimizer, and the number of its step."""
    return tuple(-x for x in change), steps_done + 1


@array_computation
def _unless_weightless(means: Any, old: Any, weight: Array) -> Any:
    """The new statistics. If no client had any weight, there is no mean, and the old ones stay."""
    pairs = zip(means, old, strict=True)
    return tuple(xp.where(weight > 0, mean, x.astype(mean.dtype)) for mean, x in pairs)


def _cast_like(mean: Array, like: Array) -> Array:
    return mean if tensors.is_floating(like) else xp.astype(xp.round(mean), like.dtype)
