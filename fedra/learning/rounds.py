"""One round of training, which the driver traces into a federated computation.

The names of the traced functions, of their parameters and of their results' fields are part of the
digest that sites approve, so they must stay. The field `ledger` has a client's packed totals (see
`totals`).
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import attrs

from fedra.aggregators import Aggregator, Inputs, tensors
from fedra.aggregators.basic import weighted_mean, weighted_sum
from fedra.aggregators.protocol import apply
from fedra.arrays import namespace as xp
from fedra.arrays.array import Array
from fedra.errors import TypeCheckError
from fedra.language.computation import Computation
from fedra.language.decorators import array_computation, federated_computation
from fedra.language.operators import federated_broadcast, federated_map
from fedra.learning import totals
from fedra.learning.model import Objective, Weights
from fedra.learning.optimizers import Optimizer
from fedra.learning.trainer import Trainer, Update
from fedra.types import CLIENTS, SERVER, FederatedType, SequenceType, StructType, Type, to_type
from fedra.types.inference import infer_type

ClientUpdate = Callable[[Trainer, Any, Any, Any, Any], Update]

_SETTINGS = to_type("<client_rate=float64,server_rate=float64,entropy=uint64[?]>@SERVER")


class Server(NamedTuple):
    """The state that the server carries from one round to the next."""

    weights: Weights
    optimizer: Any
    aggregator: Any
    shared: Any


@attrs.frozen
class Round:
    """The parts of an algorithm that make up a round, for one type of batch."""

    objective: Objective
    client_update: ClientUpdate
    client_optimizer: Optimizer | None
    server_optimizer: Optimizer
    aggregator: Aggregator

    def trace(self, server: Type, batch: Type, client_state: Type | None) -> Computation:
        if self._is_private and self.objective.moving:
            raise ValueError(
                "The model has moving statistics, which would reach the server without noise. "
                "Replace batch normalization by group normalization, or freeze it."
            )
        # Without a state of their own, all clients get the same empty struct.
        states = FederatedType(client_state or StructType([]), CLIENTS, client_state is None)
        total = self.aggregator.total

        @federated_computation(
            FederatedType(server, SERVER),
            FederatedType(SequenceType(batch), CLIENTS),
            "{int64[2]}@CLIENTS",
            states,
            _SETTINGS,
        )
        def train_round(server: Any, data: Any, seeds: Any, states: Any, settings: Any) -> Any:
            """Trains at the clients, aggregates their changes, and steps the server's weights."""
            sent = federated_broadcast((server.weights, server.shared, settings.client_rate))
            local = federated_map(self._at_client, (sent, states, data, seeds))
            change = apply(
                self.aggregator,
                server.aggregator,
                Inputs(local.change, local.weight, seeds, settings.entropy),
            )
            received = {
                "change": change.result,
                "aggregator": change.state,
                "moving": weighted_mean(local.moving, local.weight, total),
                "shared": weighted_sum(local.shared_change, local.counts, total),
                "ledger": total(local.ledger),
            }
            server, report, skipped = federated_map(
                self._at_server, (server, received, settings.server_rate)
            )
            return {
                "server": server,
                "states": () if client_state is None else local.state,
                "report": report,
                "skipped": skipped,
                "measurements": dict(change.measurements),
            }

        return train_round

    @property
    def _is_private(self) -> bool:
        return self.aggregator.sampling is not None

    def _at_client(self, sent: Any, state: Any, data: Any, seed: Any) -> Any:
        """Runs the client update, and checks the types of what it gives."""
        weights, shared, rate = sent
        trainer = Trainer(self.objective, self.client_optimizer, rate, shared)
        update = self.client_update(trainer, weights, state, data, seed)
        if not isinstance(update, Update):
            raise TypeCheckError(
                "A client update must return what trainer.train(...) gives, "
                f"changed with .replace(...) if need be, but returns {update!r:.80}."
            )
        if self._is_private and update.shared_change is not None:
            raise TypeCheckError(
                "The changes to the shared state would reach the server without noise. "
                "Use a private aggregator with an algorithm that has no shared state."
            )
        following = state if update.state is None else update.state
        _require_like(state, following, "state", "client_state")
        _require_like(weights.trainable, update.change, "change", "the trainable weights")
        shared_change = ()
        if update.shared_change is not None:
            shared_change = update.shared_change
            _require_like(shared, shared_change, "shared_change", "shared_state")
        moving = self.objective.moving_in(update.weights)
        return _screen(update.change, moving, shared_change, update.totals, following, state)

    def _at_server(self, server: Any, received: Any, rate: Any) -> Any:
        """Steps the server's state.

        Frozen weights bypass the leaf, so that they come out as the same arrays that went in.
        """
        objective, weights = self.objective, server.weights
        report = totals.to_report(objective, received.ledger)
        gradients, count = _to_gradients(received.change, server.optimizer.count)
        trainable, slots = self.server_optimizer._stepped(
            objective.framework, weights.trainable, gradients, server.optimizer.slots, rate, count
        )
        stepped = objective.constrained(trainable), {"count": count, "slots": slots}
        old = weights.trainable, server.optimizer, objective.moving_in(weights), server.shared
        (trainable, optimizer, moving, shared), skipped = array_computation(self._accept)(
            old, stepped, received.moving, received.shared, report.clients
        )
        weights = Weights(trainable, objective.with_moving(list(weights.non_trainable), moving))
        return Server(weights, optimizer, received.aggregator, shared), report, skipped

    def _accept(
        self, old: Any, stepped: Any, moving: Any, shared_change: Any, clients: Array
    ) -> tuple[Any, Array]:
        """Gives the server's next state, and whether the round was skipped."""
        _, _, old_moving, shared = old
        if changes := tensors.flatten(shared_change):
            shared = tensors.pack_like(shared, map(xp.add, tensors.flatten(shared), changes))
        new = (*stepped, tuple(map(_cast_like, moving, old_moving)), shared)
        # A round without clients is skipped, unless it is private: that must not reveal whether
        # anyone took part.
        is_accepted = tensors.is_finite(new) & ((clients > 0) | self._is_private)
        return _chosen(is_accepted, new, old), ~is_accepted


@array_computation
def _to_gradients(change: Any, steps_done: Array) -> tuple[Any, Array]:
    """The gradients for the server's optimizer, and the number of its step."""
    return tuple(-x for x in change), steps_done + 1


@array_computation
def _screen(
    change: Any, moving: Any, shared_change: Any, seen: totals.Totals, state: Any, old_state: Any
) -> dict[str, Any]:
    """Gives weight 0 to a client that is empty or not finite, and leaves its state as it was."""
    is_counted, packed = totals.pack_for_training(seen, (change, moving, shared_change, state))
    return {
        "change": tuple(tensors.flatten(change)),
        "moving": tuple(x if tensors.is_floating(x) else xp.astype(x, xp.float64) for x in moving),
        "shared_change": shared_change,
        "counts": packed[totals.IS_COUNTED],
        "weight": packed[totals.EXAMPLES],
        "ledger": packed,
        "state": _chosen(is_counted, state, old_state),
    }


def _chosen(condition: Array, new: Any, old: Any) -> Any:
    pairs = zip(tensors.flatten(new), tensors.flatten(old), strict=True)
    return tensors.pack_like(old, [xp.where(condition, x, y) for x, y in pairs])


def _cast_like(mean: Array, like: Array) -> Array:
    return mean if tensors.is_floating(like) else xp.astype(xp.round(mean), like.dtype)


def _require_like(like: Any, value: Any, field: str, origin: str) -> None:
    expected, actual = like.type_signature, infer_type(value, f"The update's {field}")
    if not expected.is_assignable_from(actual):
        raise TypeCheckError(
            f"The update's {field} should be {expected}, like {origin}, but is {actual}."
        )
