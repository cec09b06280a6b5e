"""Federated evaluation: a model's metrics on the clients' data."""

import weakref
from typing import Any

from fedra.aggregators import Aggregator
from fedra.aggregators.basic import Total, inner_or_mean
from fedra.aggregators.tensors import leaf
from fedra.data.client_data import ClientData
from fedra.data.secure_steps import FEWEST_WORKERS
from fedra.errors import TooFewWorkersError
from fedra.language import calling
from fedra.language.computation import Computation
from fedra.language.decorators import federated_computation
from fedra.language.operators import (
    federated_broadcast,
    federated_map,
    federated_sum,
    sequence_reduce,
)
from fedra.language.state import ClientState
from fedra.learning import totals
from fedra.learning.keras_model import to_model
from fedra.learning.model import Model, Objective, Weights
from fedra.learning.state import State
from fedra.types import CLIENTS, SERVER, FederatedType, SequenceType, Type
from fedra.types.inference import infer_type


def fed_eval(
    model: Any, *, loss: Any = None, metrics: Any = None, aggregator: Aggregator | None = None
) -> "Evaluation":
    """Evaluates weights on the clients' data. The arguments are those of `fed_avg`.

    With a secure aggregator, the metrics are added up by secure sums.
    """
    return Evaluation(to_model(model, loss, metrics), inner_or_mean(aggregator).total)


class Evaluation:
    """What `fed_eval` gives, and what a process has as its `evaluation`.

    It takes weights from `Process.weights`, a state or its `weights`, or a `ClientState`. With a
    `ClientState`, each client uses its own.
    """

    def __init__(self, model: Model, total: Total) -> None:
        self._model, self._total = model, total
        self._computations: dict[tuple[Total, Type, bool, bool], Computation] = {}
        # For each runtime, the most clients that were too few for a secure sum.
        self._too_few = weakref.WeakKeyDictionary[calling.Runner, int]()

    def __call__(self, weights: Any, data: Any) -> dict[str, Any]:
        """The metrics over all the clients' examples together."""
        objective, report = self._run(weights, data, per_client=False)
        return totals.named(objective, report)

    def per_client(self, weights: Any, data: Any) -> list[dict[str, Any]]:
        """Each client's own metrics. A site must allow that with `--release per-client`."""
        objective, reports = self._run(weights, data, per_client=True)
        return [totals.named(objective, report) for report in reports]

    def computation(
        self, data: Any, *, personal: bool = False, per_client: bool = False
    ) -> Computation:
        """What a call on such data runs. With `personal`, each client has its own weights."""
        return self._traced(self._total, self._model.batch_type(data), personal, per_client)

    def _traced(self, *key: *tuple[Total, Type, bool, bool]) -> Computation:
        if key not in self._computations:
            self._computations[key] = _trace(self._model, *key)
        return self._computations[key]

    def _run(self, weights: Any, data: Any, per_client: bool) -> tuple[Objective, Any]:
        batch = self._model.batch_type(data)
        objective = self._model.objective(batch)
        kind = isinstance(weights, ClientState), per_client
        if isinstance(weights, State):
            weights = weights.weights
        elif not isinstance(weights, Weights | ClientState):
            weights = self._model.adopt(weights)
        # The driver's own data has nothing to hide from it, so it can do without a secure sum.
        is_own, runner = isinstance(data, ClientData), calling.runner()
        if not is_own or len(data) > self._too_few.get(runner, FEWEST_WORKERS - 1):
            try:
                return objective, self._traced(self._total, batch, *kind)(weights, data)
            except TooFewWorkersError:
                if not is_own:
                    raise
                self._too_few[runner] = len(data)
        return objective, self._traced(federated_sum, batch, *kind)(weights, data)


def _trace(
    model: Model, total: Total, batch: Type, personal: bool, per_client: bool
) -> Computation:
    objective = model.objective(batch)
    placed = FederatedType(infer_type(model.initial_weights()), CLIENTS if personal else SERVER)

    @leaf
    def step(seen: totals.Totals, batch: Any, weights: Weights) -> totals.Totals:
        return totals.after(seen, batch, objective.forward(weights, batch, seen.sums, None))

    @leaf
    def ledger_of(seen: totals.Totals) -> Any:
        return totals.screened(seen, ())[1]

    @leaf
    def read(ledger: Any) -> Any:
        return totals.read(objective, ledger)

    def score(weights: Any, data: Any) -> Any:
        zero = totals.zero(objective)
        return ledger_of(sequence_reduce(data, zero, lambda seen, x: step(seen, x, weights)))

    @federated_computation(placed, FederatedType(SequenceType(batch), CLIENTS))
    def evaluate(weights: Any, data: Any) -> Any:
        """The loss and metrics of the weights on the clients' data."""
        ledgers = federated_map(
            score, (weights if personal else federated_broadcast(weights), data)
        )
        return federated_map(read, ledgers if per_client else total(ledgers))

    return evaluate
