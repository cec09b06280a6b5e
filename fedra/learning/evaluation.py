"""Federated evaluation: the driver traces and calls a computation of a model's metrics."""

import weakref
from typing import Any, NamedTuple

from fedra.aggregators import Aggregator
from fedra.aggregators.basic import Total, inner_or_mean
from fedra.data.client_data import ClientData
from fedra.data.site_functions.client_keyed import client_seeds
from fedra.data.site_functions.secure_steps import FEWEST_WORKERS
from fedra.data.viewable import Viewable
from fedra.errors import ApprovalPendingError, RefusedError, TooFewWorkersError, TypeCheckError
from fedra.language import calling
from fedra.language.computation import Computation
from fedra.language.decorators import federated_computation
from fedra.language.operators import (
    federated_broadcast,
    federated_map,
    federated_sum,
)
from fedra.language.state import ClientState
from fedra.learning import totals
from fedra.learning.constructors import to_model
from fedra.learning.local_weights import LocalWeights
from fedra.learning.model import Model, Objective, Weights
from fedra.learning.scoring import Scorer
from fedra.learning.state import State
from fedra.types import CLIENTS, SERVER, FederatedType, SequenceType, StructType, Type


def fed_eval(
    model: Any, *, loss: Any = None, metrics: Any = None, aggregator: Aggregator | None = None
) -> "Evaluation":
    """Evaluates weights on the clients' data. The arguments are those of `fed_avg`.

    With a secure aggregator, the metrics are added up by secure sums.
    """
    return Evaluation(to_model(model, loss, metrics), inner_or_mean(aggregator).total)


class _Variant(NamedTuple):
    """The options that select one of an evaluation's computations.

    Attributes:
        total: The operator that adds up the clients' totals, such as a secure sum.
        personal: Whether each client has its own weights.
        per_client: Whether each client's metrics are reported separately.
        states: The type of the clients' states, if those have local weights to use.
        takes_seeds: Whether the computation takes a seed for each client.
    """

    total: Total
    batch: Type
    personal: bool
    per_client: bool
    states: Type | None = None
    takes_seeds: bool = False


class Evaluation:
    """A federated evaluation of one model. `fed_eval` gives one, and so does `Process.evaluation`.

    The weights to evaluate can be what `Process.weights` gives, a state, a state's `weights`, or a
    `ClientState`. With a `ClientState`, each client uses its own weights. With a state, each uses
    its own `local` weights, if the process has any.
    """

    def __init__(self, model: Model, total: Total) -> None:
        self._model, self._total = model, total
        # A process sets these if it has local weights. The second is the type of a client's state.
        self._local = LocalWeights()
        self._states: Type | None = None
        self._computations: dict[_Variant, Computation] = {}
        # For each runtime, the largest number of clients that proved too few for a secure sum.
        self._too_few = weakref.WeakKeyDictionary[calling.Runner, int]()
        # The runtimes whose sites have approved only the computation that takes no seeds.
        self._without_seeds = weakref.WeakSet[calling.Runner]()

    def __call__(self, weights: Any, data: Any) -> dict[str, Any]:
        """The metrics over all the clients' examples together.

        No client is left out. If a client's loss is not finite, then neither is the overall loss,
        and the client is counted in `non_finite_clients`.
        """
        objective, report = self._run(weights, data, per_client=False)
        return totals.named(objective, report)

    def per_client(self, weights: Any, data: Any) -> list[dict[str, Any]]:
        """Each client's own metrics. A site must allow that with `--release per-client`."""
        objective, reports = self._run(weights, data, per_client=True)
        return [totals.named(objective, report) for report in reports]

    def computation(
        self, data: Any, *, personal: bool = False, per_client: bool = False
    ) -> Computation:
        """The evaluation of such data, as a computation of `(weights, data)`.

        With `personal`, each client has its own weights. With local weights, `weights` is a pair of
        the server's and the clients' states. If the model draws at random, the draws
        follow from each batch's contents and number, since the computation is given no seeds.
        """
        batch = self._model.batch_type(data)
        states = None if personal else self._states
        return self._traced(_Variant(self._total, batch, personal, per_client, states))._for_view(
            data, 1
        )

    def _traced(self, variant: _Variant) -> Computation:
        if variant not in self._computations:
            self._computations[variant] = _trace(self._model, variant, self._local)
        return self._computations[variant]

    def _run(self, weights: Any, data: Any, per_client: bool) -> tuple[Objective, Any]:
        batch = self._model.batch_type(data)
        if isinstance(data, Viewable) and data._view.accepts_noise:
            raise TypeCheckError(
                "A site's clipping and noise would make the metrics wrong. Evaluate on data that "
                "is not noisy, or write the metric as a federated_mean of its own."
            )
        objective = self._model.objective(batch)
        variant = _Variant(self._total, batch, isinstance(weights, ClientState), per_client)
        if isinstance(weights, State) and self._states is not None:
            variant, weights = (
                variant._replace(states=self._states),
                (weights._weights, weights.clients),
            )
        elif isinstance(weights, State):
            if weights._has_local_weights:
                raise TypeCheckError(
                    "The state has local weights, which only its own process knows the places of. "
                    "Use process.evaluation."
                )
            weights = weights._weights
        elif not isinstance(weights, Weights | ClientState):
            weights = self._model.adopt(weights)
        # The driver can already read its own data. So if that data is at too few workers for a
        # secure sum, a plain sum is used instead.
        is_own = isinstance(data, ClientData)
        runner = calling.runner()
        if not is_own or len(data) > self._too_few.get(runner, FEWEST_WORKERS - 1):
            try:
                return objective, self._call(variant, weights, data)
            except TooFewWorkersError:
                if not is_own:
                    raise
                self._too_few[runner] = len(data)
        return objective, self._call(variant._replace(total=federated_sum), weights, data)

    def _call(self, variant: _Variant, weights: Any, data: Any) -> Any:
        """Calls the computation, with a seed for each client if the model makes random draws.

        With seeds, even clients that have the same rows draw different numbers. A site may have
        approved only the computation without seeds, so that one is used after a refusal.
        """
        runner = calling.runner()
        if runner in self._without_seeds or not Scorer.of(self._model, variant.batch).draws:
            return self._traced(variant)(weights, data)
        try:
            return self._traced(variant._replace(takes_seeds=True))(weights, data, client_seeds(0))
        except RefusedError as error:
            if isinstance(error, ApprovalPendingError):
                raise
        report = self._traced(variant)(weights, data)
        self._without_seeds.add(runner)
        return report


def _trace(model: Model, variant: _Variant, local: LocalWeights) -> Computation:
    scorer = Scorer.of(model, variant.batch)
    weights_type: Type = FederatedType(model.weights_type, CLIENTS if variant.personal else SERVER)
    if variant.states is not None:
        weights_type = StructType([weights_type, FederatedType(variant.states, CLIENTS)])
    data_type = FederatedType(SequenceType(variant.batch), CLIENTS)

    # The names of these functions are part of the digest that sites approve, so they must stay.
    def read(packed: Any) -> Any:
        return totals.to_report(scorer.objective, packed)

    def score(weights: Any, data: Any, seed: Any = None) -> Any:
        return scorer.packed_totals(weights, data, seed)

    def with_local(shared: Any, state: Any) -> Any:
        return local.put_into(shared, state.local)

    def report(weights: Any, data: Any, *seeds: Any) -> Any:
        if variant.states is not None:
            sent = federated_map(with_local, (federated_broadcast(weights[0]), weights[1]))
        else:
            sent = weights if variant.personal else federated_broadcast(weights)
        packed = federated_map(lambda local: score(*local), (sent, data, *seeds))
        return federated_map(read, packed if variant.per_client else variant.total(packed))

    def evaluate(weights: Any, data: Any) -> Any:
        """The loss and metrics of the weights on the clients' data."""
        return report(weights, data)

    def evaluate_with_seeds(weights: Any, data: Any, seeds: Any) -> Any:
        """The loss and metrics of a model that draws at random, on the clients' data."""
        return report(weights, data, seeds)

    if variant.takes_seeds:
        seeds_type = "{int64[2]}@CLIENTS"
        return federated_computation(evaluate_with_seeds, weights_type, data_type, seeds_type)
    return federated_computation(evaluate, weights_type, data_type)
