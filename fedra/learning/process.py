"""`Process`, the driver's object for training and evaluating a model with one algorithm."""

import functools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import attrs
import numpy as np

from fedra.aggregators import Aggregator
from fedra.aggregators.basic import inner_or_mean
from fedra.attributes import cached_property
from fedra.data import seeds
from fedra.data.site_functions.client_keyed import client_seeds
from fedra.data.site_functions.participation import Participation
from fedra.data.viewable import Viewable
from fedra.language import calling
from fedra.language.computation import Computation
from fedra.language.decorators import federated_computation
from fedra.language.state import ClientState
from fedra.language.storage import save
from fedra.learning import totals
from fedra.learning.client_step import ClientStep, ClientUpdate
from fedra.learning.constructors import to_model, to_optimizer
from fedra.learning.evaluation import Evaluation
from fedra.learning.example_privacy import ExamplePrivacy
from fedra.learning.frozen import with_lasting_base
from fedra.learning.local_weights import LocalWeights
from fedra.learning.model import Weights, map_weights
from fedra.learning.optimizers import sgd
from fedra.learning.privacy import Account, CohortSampler
from fedra.learning.rounds import Round
from fedra.learning.server_step import ServerStep, ServerUpdate
from fedra.learning.state import State, require_state, to_host
from fedra.learning.weight_names import Names
from fedra.paths import FilePath
from fedra.types import CLIENTS, FederatedType, SequenceType, Type
from fedra.types.inference import infer_type
from fedra.values import sealing
from fedra.values.reading import to_python_on_devices
from fedra.values.value import Value


class Process:
    """A federated training algorithm, made of parts. Its calls use the current runtime.

    Args:
        model: A PyTorch module or a Keras model, or what `from_torch`, `from_jax`, `from_keras` or
            `from_function` gives.
        client_update: `(trainer, weights, state, data, seed) -> Update`. It is traced once, like a
            federated computation without placements, and runs at each client.
        loss: As for `from_torch` or `from_keras`, which have more options. So is `metrics`.
        client_optimizer: The optimizer that `trainer.train` uses: an `Optimizer`, an Optax one for
            a JAX model, or for a PyTorch module a function from its parameters to a
            `torch.optim.Optimizer`.
        server_optimizer: Its gradient is minus the aggregated change. By default, `sgd(1)`.
        aggregator: Combines the changes, weighted by example counts. By default, the mean.
        client_state: A function from the initial weights to a client's initial state.
        shared_state: A function from the initial weights to a value that the server keeps. The
            clients get it as `trainer.shared`, and the server adds their `shared_change` to it.
        server_update: Runs at the server before its optimizer, as array code or code of the model's
            framework. Its argument has the fields `change`, which is the aggregate, `extras` and
            `weight`, which are sums over the clients, `clients`, `trainable` and `shared`. It gives
            a dict with any of another `change`, the next `shared` state, and `metrics` by name.
        local: The weights that each client keeps to itself, and uses when it trains or evaluates.
            It is a name from `names`, a pattern such as `"*.bias"`, the name of a layer, a list of
            those, or a function that says whether it means a name.
        example_privacy: What `dp_sgd` gives, to hide each example. Training then reports NaN for
            its loss and metrics, since they would have no noise.

    Attributes:
        aggregator: The aggregator in use.
    """

    def __init__(
        self,
        model: Any,
        client_update: ClientUpdate,
        *,
        loss: Any = None,
        metrics: Any = None,
        client_optimizer: Any = None,
        server_optimizer: Any = None,
        aggregator: Aggregator | None = None,
        client_state: Callable[[Weights], Any] | None = None,
        shared_state: Callable[[Weights], Any] | None = None,
        server_update: ServerUpdate | None = None,
        local: Names | None = None,
        example_privacy: ExamplePrivacy | None = None,
    ) -> None:
        self._model = to_model(model, loss, metrics)
        self._client_update = client_update
        self._client_optimizer = (
            None if client_optimizer is None else to_optimizer(client_optimizer, self._model)
        )
        self._server_optimizer = to_optimizer(
            sgd(1.0) if server_optimizer is None else server_optimizer, self._model
        )
        self._client_state, self._shared_state = client_state, shared_state
        # The types of the server's state and of a client's. `initialize` finds them.
        self._state_types: tuple[Type, Type | None] | None = None
        self._sampler = CohortSampler()
        self._rounds: dict[tuple[Type, bool], Round] = {}
        self.aggregator = inner_or_mean(aggregator)
        self._server_update, self._local_names, self._privacy = (
            server_update,
            local,
            example_privacy,
        )
        if not isinstance(example_privacy, ExamplePrivacy | None):
            raise TypeError(
                f"example_privacy takes fd.learning.dp_sgd(...), not {example_privacy!r:.80}."
            )
        if server_update is not None and self.aggregator.sampling is not None:
            raise ValueError(
                "A server_update sees sums that have no noise, so it cannot go with a private "
                "aggregator. Use a server_optimizer."
            )
        self._evaluation = Evaluation(self._model, self.aggregator.total)

    @property
    def evaluation(self) -> Evaluation:
        """The `Evaluation` of its model, for weights of any kind and for each client."""
        if self._local_names is not None:
            self._evaluation._local = self._client_step.local
            self._evaluation._states = self._types_of_states()[1]
        return self._evaluation

    @evaluation.setter
    def evaluation(self, evaluation: Evaluation) -> None:
        self._evaluation = evaluation

    @property
    def names(self) -> Weights:
        """The names of the `trainable` and the `non_trainable` weights."""
        return self._model.names

    def initialize(self, data: Any = None) -> State:
        """The state before any round, with the model's present weights.

        A Keras model that has no weights yet needs batched `data`, to be built for its type.
        """
        if data is not None:
            self._model.objective(self._model.batch_type(data))
        weights = self._model.initial_weights()
        if not weights.trainable:
            raise ValueError("The model has no trainable weights. Unfreeze a layer.")
        slots = self._server_optimizer._first_slots(self._model.framework, weights.trainable)
        own_state = self._client_state(weights) if self._client_state else None
        own_state = self._client_step.first_state(weights, own_state)
        state = State(
            round=0,
            weights=map_weights(sealing.sealed, weights),
            optimizer={"count": np.int64(0), "slots": slots},
            aggregator=self.aggregator.initialize(),
            shared=self._shared_state(weights) if self._shared_state else (),
            clients=None if own_state is None else ClientState(own_state),
        )
        client_type = None if own_state is None else infer_type(own_state)
        self._state_types = infer_type(state._server), client_type
        return state

    def next(self, state: State, data: Any, *, seed: int = 0) -> tuple[State, dict[str, Any]]:
        """Runs a round on batched data, and gives the next state and the round's metrics.

        Each client's random draws follow from `seed`, the round and its id. With a private
        aggregator, pass the whole population: the round draws its own cohort. If the cohort is a
        sample, a site whose part of it is below its `--min-rows` sits the round out.
        """
        require_state(state)
        round_, sampling = self._round_for(data), self.aggregator.sampling
        participation = Participation(None if sampling is None else sampling.population)

        def run(cohort: Any) -> Any:
            call = self._call_of(round_, True, state, state.clients, cohort, seed)
            return calling.run(attrs.evolve(call, participation=participation))

        if sampling is None:
            result, account = run(data), None
        else:
            with self._sampler.drawn(data, sampling, state.round) as cohort:
                result = run(cohort)
            account = self._account_of(state).after(sampling, participation)
        participation.warn()
        clients = None if state.clients is None else result["states"]
        following = State._of(state.round + 1, result["server"], clients, account)
        others = round_.metrics_of(result)
        if (epsilon := self._epsilon(following)) is not None:
            others.append(("epsilon", epsilon))
        if isinstance(data, Viewable) and data._view.accepts_noise:
            return following, totals.unknown(round_.server.objective, others)
        return following, totals.named(round_.server.objective, self._report_in(result), others)

    def evaluate(self, state: State, data: Any) -> dict[str, Any]:
        """The metrics of the state's weights, over all the examples of batched data."""
        require_state(state)
        return self.evaluation(state, data)

    def weights(self, state: State, *, client: int | str | None = None) -> Any:
        """A copy of the weights, as `module.load_state_dict` or `model.set_weights` takes them.

        The `local` ones are those of a `client`, or else the initial ones.
        """
        require_state(state)
        weights, local = state._weights, self._client_step.local
        if client is not None and state.clients is not None and any(local):
            weights = local.put_into(weights, state.clients[client]["local"])
        return self._model.export(weights)

    def epsilons(self, state: State, data: Any) -> list[float]:
        """The epsilon that DP-SGD has spent for each client of batched data, in their order.

        For held data, a site must allow that with `--release per-client`.
        """
        require_state(state)
        if self._privacy is None or state.clients is None:
            raise ValueError("The process has no example_privacy. See the metric epsilon instead.")
        accounts = self._accounts_for(data)(state.clients, data)
        return list(map(self._privacy.epsilon_of, accounts))

    def computation(self, data: Any) -> Computation:
        """What `next` runs on such data, or on data of such a type. It holds no weights."""
        return self._round_for(data).whole._for_view(self._as_trained_on(data, (0, 0)), 1)

    def save(self, folder: FilePath, data: Any, *, asynchronous: bool = False) -> list[Path]:
        """Saves what `next`, `evaluate` and `epsilons` run on such data, for a site to approve.

        With `asynchronous`, it saves what `fit` runs with that argument in place of `next`.
        """
        round_ = self._round_for(data)
        training = round_.at_clients if asynchronous else round_.whole
        training = training._for_view(self._as_trained_on(data, (0, 0)), 1)
        computations = [training, self.evaluation.computation(data)]
        if self._privacy is not None:
            computations.append(self._accounts_for(data))
        folder = Path(folder).expanduser()
        folder.mkdir(parents=True, exist_ok=True)
        paths = [folder / f"{computation.__name__}.fedra" for computation in computations]
        for computation, path in zip(computations, paths, strict=True):
            save(computation, path)
        return paths

    @cached_property
    def _client_step(self) -> ClientStep:
        """A Keras model may have no weights to name until it has seen the data."""
        local = LocalWeights()
        if self._local_names is not None:
            local = LocalWeights.named(self._local_names, self.names)
        parts = self._client_update, self._client_optimizer, self.aggregator, local, self._privacy
        return ClientStep(self._model, *parts)

    def _types_of_states(self) -> tuple[Type, Type | None]:
        if self._state_types is None:
            self.initialize()
        assert self._state_types is not None
        return self._state_types

    def _round_for(self, data: Any) -> Round:
        if self._privacy is not None and isinstance(data, Viewable):
            data = data._arranged(drop_remainder=False)
        batch = self._model.batch_type(data)
        has_steps = isinstance(data, Viewable) and data._view.arrangement.steps is not None
        if (batch, has_steps) not in self._rounds:
            objective, client = self._model.objective(batch), self._client_step
            server = ServerStep(
                objective,
                self._server_optimizer,
                self._server_update,
                client.local,
                client.shared_moving(batch),
                self.aggregator.sampling is not None,
            )
            types = batch, *self._types_of_states()
            self._rounds[batch, has_steps] = Round(client, server, *types, has_steps)
        return self._rounds[batch, has_steps]

    def _as_trained_on(self, data: Any, round_seed: tuple[int, int]) -> Any:
        """A view whose own random choices are those of one round."""
        if not isinstance(data, Viewable):
            return data
        has_steps = data._view.arrangement.steps is not None
        if data._maps or has_steps:
            data = data._arranged(round_seed=seeds.to_seed(round_seed), has_row_count=has_steps)
        return self._privacy.with_poisson_batches(data, round_seed) if self._privacy else data

    def _call_of(
        self,
        round_: Round,
        is_whole: bool,
        state: State,
        clients: ClientState | None,
        cohort: Any,
        seed: int,
        number: int | None = None,
    ) -> calling.Invocation:
        """The call of a round, or of its first half. `number` stands for the round in its draws."""
        weights = with_lasting_base(state._weights, round_.server.objective.moving)
        client_rate, server_rate = self._rates_at(state.round)
        change = infer_type(round_.client.local.shared_among(weights.trainable))
        entropy = self.aggregator.entropy(state.aggregator, change)
        round_seed = seed, state.round if number is None else number
        arguments = (
            state._server._replace(weights=weights),
            self._as_trained_on(cohort, round_seed),
            client_seeds(round_seed),
            () if clients is None else clients.updated_by("states"),
            {"client_rate": client_rate, "server_rate": server_rate, "entropy": entropy},
        )
        if not is_whole:
            return round_.at_clients._prepare(arguments, {})
        return _keeping_weights(round_.whole._prepare(arguments, {}), weights)

    def _step_server(
        self, round_: Round, state: State, received: Any, clients: ClientState | None
    ) -> tuple[State, dict[str, Any]]:
        """Runs the second half of a round."""
        weights = with_lasting_base(state._weights, round_.server.objective.moving)
        arguments = (
            state._server._replace(weights=weights),
            received,
            self._rates_at(state.round)[1],
        )
        result = calling.run(_keeping_weights(round_.at_server._prepare(arguments, {}), weights))
        metrics = totals.named(
            round_.server.objective, self._report_in(result), round_.metrics_of(result)
        )
        return State._of(state.round + 1, result["server"], clients, None), metrics

    def _report_in(self, result: Mapping[str, Any]) -> Mapping[str, Any]:
        """Under DP-SGD, the clients send zeros in place of the sums behind the loss and metrics."""
        report = result["report"]
        if self._privacy is None:
            return report
        withheld = {"loss": np.float64(np.nan), "metrics": [x * np.nan for x in report["metrics"]]}
        return {**report, **withheld}

    def _accounts_for(self, data: Any) -> Computation:
        states = FederatedType(self._types_of_states()[1], CLIENTS)
        rows = FederatedType(SequenceType(self._model.batch_type(data)), CLIENTS)

        @federated_computation(states, rows)
        def privacy_accounts(states: Any, data: Any) -> Any:
            """How many private steps each client has taken, and at what sampling rate and noise."""
            return states.privacy

        return privacy_accounts

    def _rates_at(self, rounds_done: int) -> tuple[float, float]:
        """The learning rates of the clients and of the server."""
        optimizer = self._client_optimizer
        client_rate = optimizer._rate_at(rounds_done) if optimizer else 0.0
        return client_rate, self._server_optimizer._rate_at(rounds_done)

    def _account_of(self, state: State) -> Account:
        assert self.aggregator.sampling is not None
        if state._account is not None:
            return state._account
        return Account.of_rounds(self.aggregator.sampling, state.round)

    def _epsilon(self, state: State) -> float | None:
        epsilon = self.aggregator.epsilon(state.aggregator)
        sampling = self.aggregator.sampling
        if epsilon is None or sampling is None:
            return epsilon
        return self._account_of(state).epsilon(sampling, state.round, epsilon)


def _keeping_weights(call: calling.Invocation, weights: Weights) -> calling.Invocation:
    return attrs.evolve(call, read=functools.partial(_read_round, sum(map(len, weights))))


def _read_round(weight_count: int, result: Value) -> Any:
    """Converts a round's result to Python values, apart from those that can stay on a device.

    Its first parts, the weights, come sealed.
    """
    weights, rest = result.parts[:weight_count], result.parts[weight_count:]
    read = to_python_on_devices(
        Value(result.type_signature, [*map(sealing.sealed, weights), *rest])
    )
    server = read.pop("server")
    return {"server": server._replace(aggregator=to_host(server.aggregator)), **to_host(read)}
