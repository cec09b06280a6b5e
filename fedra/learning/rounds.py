"""One round of training, which the driver traces into a federated computation.

The names of the traced functions, of their parameters and of their results' fields are part of the
digest that sites approve, so they must stay. The field `ledger` has a client's packed totals (see
`totals`).
"""

from collections.abc import Mapping
from typing import Any

import attrs

from fedra.aggregators import Aggregate, Inputs
from fedra.aggregators.basic import weighted_mean, weighted_sum
from fedra.aggregators.protocol import apply
from fedra.attributes import cached_property
from fedra.data import poisson
from fedra.errors import TypeCheckError
from fedra.language.computation import Computation
from fedra.language.decorators import federated_computation
from fedra.language.operators import federated_broadcast, federated_map
from fedra.language.tracing import require_trace
from fedra.learning.client_step import ClientStep
from fedra.learning.server_step import ServerStep
from fedra.learning.trainer import Update
from fedra.types import CLIENTS, SERVER, FederatedType, SequenceType, StructType, Type, to_type
from fedra.types.inference import infer_type
from fedra.types.relations import least_bytes, member_of

_SETTINGS = to_type("<client_rate=float64,server_rate=float64,entropy=uint64[?]>@SERVER")


@attrs.define(slots=False, eq=False)
class Round:
    """The computations of a round, for one type of batch. Each is traced when it is first needed.

    Attributes:
        server_type: The type of the server's state.
        state_type: That of a client's, if clients have any.
        has_steps: Whether the data has a given number of batches. A client's number of rows then
            comes beside them, since it cannot be told from them.
        metric_names: Once one is traced, the names of the metrics that the updates carry.
        traffic: Once one is traced, the bytes that go to and from a client, as metrics.
    """

    client: ClientStep
    server: ServerStep
    batch: Type
    server_type: Type
    state_type: Type | None
    has_steps: bool
    metric_names: list[str] = attrs.field(factory=list, init=False)
    traffic: dict[str, int] = attrs.field(factory=dict, init=False)

    @cached_property
    def whole(self) -> Computation:
        @federated_computation(*self._parameters)
        def train_round(server: Any, data: Any, seeds: Any, states: Any, settings: Any) -> Any:
            """Trains at the clients, aggregates their changes, and steps the server's weights."""
            received, states, measured = self._gather(server, data, seeds, states, settings)
            stepped = self._step(server, received, settings.server_rate)
            return {
                "server": stepped.pop("server"),
                "states": states,
                **stepped,
                "measurements": measured,
            }

        return train_round

    @cached_property
    def at_clients(self) -> Computation:
        """The first half of a round, for asynchronous training."""

        @federated_computation(*self._parameters)
        def train_clients(server: Any, data: Any, seeds: Any, states: Any, settings: Any) -> Any:
            """Trains at the clients, and aggregates their changes."""
            received, states, _ = self._gather(server, data, seeds, states, settings)
            return {"received": received, "states": states}

        return train_clients

    @cached_property
    def at_server(self) -> Computation:
        """The second half."""
        received = self.at_clients.type_signature.result.children[0]

        @federated_computation(self._parameters[0], received, "float64@SERVER")
        def step_server(server: Any, received: Any, rate: Any) -> Any:
            return self._step(server, received, rate)

        return step_server

    @property
    def _parameters(self) -> list[Any]:
        objective = self.server.objective
        if self.server.is_private and self.server.moving:
            raise ValueError(
                "The model has moving statistics, which would reach the server without noise. "
                "Replace batch normalization by group normalization, or freeze it."
            )
        if self.client.privacy and (objective.moving or objective.assigned):
            raise ValueError(
                "The model changes its own weights or statistics as it runs, which DP-SGD cannot "
                "hide. Replace batch normalization by group normalization, or freeze it."
            )
        element = poisson.step_type(self.batch) if self.client.privacy else self.batch
        # Without a state of their own, all clients get the same empty struct.
        states = FederatedType(self.state_type or StructType([]), CLIENTS, self.state_type is None)
        batches = SequenceType(element)
        return [
            FederatedType(self.server_type, SERVER),
            FederatedType(StructType([batches, "int64"]) if self.has_steps else batches, CLIENTS),
            "{int64[2]}@CLIENTS",
            states,
            _SETTINGS,
        ]

    def _gather(
        self, server: Any, data: Any, seeds: Any, states: Any, settings: Any
    ) -> tuple[dict[str, Any], Any, dict[str, Any]]:
        """What the server receives, the clients' next states, and the aggregator's measurements."""

        def at_client(sent: Any, state: Any, data: Any, seed: Any) -> Any:
            require_trace("A round")  # A mistake in it must not be hidden by a retry as a leaf.
            batches, rows = data if self.has_steps else (data, None)
            result, update = self.client.run(self.batch, sent, state, batches, rows, seed)
            self._note(update)
            return result

        sent = federated_broadcast((server.weights, server.shared, settings.client_rate))
        local, states = federated_map(at_client, (sent, states, data, seeds))
        top_k = self.client.error_feedback
        aggregator = top_k.inner if top_k else self.client.aggregator
        change, total = Aggregate(server.aggregator, (), {}), aggregator.total
        if len(local.change):
            inputs = Inputs(local.change, local.weight, seeds, settings.entropy)
            change = apply(aggregator, server.aggregator, inputs)
        received = {
            "change": change.result,
            "aggregator": change.state,
            "moving": weighted_mean(local.moving, local.weight, total),
            "shared": weighted_sum(local.shared_change, local.counts, total),
            "extras": weighted_sum(local.extras, local.counts, total),
            "metrics": total(local.metrics),
            "weight": total(local.weight),
            "ledger": total(local.ledger),
        }
        self._measure(server, local)
        return received, () if self.state_type is None else states, dict(change.measurements)

    def _step(self, server: Any, received: Any, rate: Any) -> dict[str, Any]:
        results = federated_map(self.server.run, (server, received, rate))
        names = ("server", "report", "skipped", "update_metrics", "server_metrics")
        stepped = dict(zip(names, results, strict=True))
        # A round that has neither keeps the result that it has always had.
        return {k: x for k, x in stepped.items() if not k.endswith("_metrics") or len(x)}

    def _note(self, update: Update) -> None:
        if update.extras is not None and self.server.server_update is None:
            raise TypeCheckError(
                "The update has extras, but nothing would read them. Pass server_update= to "
                "Process."
            )._at_function(self.client.client_update)
        self.metric_names = list(update.metrics or ())

    def _measure(self, server: Any, local: Any) -> None:
        """Frozen weights are left out, since a client gets them only once."""
        weights = server.weights
        moving = _bytes_in([weights.non_trainable[at] for at in self.server.moving])
        trainable = _bytes_in(self.client.local.shared_among(list(weights.trainable)))
        change = member_of(local.change.type_signature)
        aggregated = self.client.aggregator.upload_bytes(change) if change.atoms else 0
        self.traffic = {
            "bytes_to_client": trainable + moving + _bytes_in([server.shared]),
            "bytes_from_client": aggregated
            + moving
            + _bytes_in([local.shared_change, local.extras]),
        }

    def metrics_of(self, result: Mapping[str, Any]) -> list[tuple[str, Any]]:
        """The names and values of the metrics in a result, besides those in its report."""
        return [
            ("skipped", result["skipped"]),
            *result.get("measurements", {}).items(),
            *zip(self.metric_names, result.get("update_metrics", ()), strict=True),
            *result.get("server_metrics", {}).items(),
            *self.traffic.items(),
        ]


def _bytes_in(values: Any) -> int:
    return sum(least_bytes(member_of(infer_type(value))) for value in values)
