"""`Process`, the driver's object for training and evaluating a model with one algorithm."""

import functools
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import attrs
import numpy as np

from fedra.aggregators import Aggregator
from fedra.aggregators.basic import inner_or_mean
from fedra.data.site_functions.client_keyed import client_seeds
from fedra.data.site_functions.participation import Participation
from fedra.language import calling
from fedra.language.computation import Computation
from fedra.language.state import ClientState
from fedra.language.storage import save
from fedra.learning import totals
from fedra.learning.constructors import to_model, to_optimizer
from fedra.learning.evaluation import Evaluation
from fedra.learning.frozen import with_lasting_base
from fedra.learning.model import Weights, map_weights
from fedra.learning.optimizers import sgd
from fedra.learning.privacy import Account, CohortSampler
from fedra.learning.rounds import ClientUpdate, Round
from fedra.learning.state import State, require_state, to_host
from fedra.paths import FilePath
from fedra.types import Type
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

    Attributes:
        aggregator: The aggregator in use.
        evaluation: The `Evaluation` of its model, for weights of any kind and for each client.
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
        self._rounds: dict[Type, Computation] = {}
        self.aggregator = inner_or_mean(aggregator)
        self.evaluation = Evaluation(self._model, self.aggregator.total)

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
        batch, sampling = self._model.batch_type(data), self.aggregator.sampling
        participation = Participation(None if sampling is None else sampling.population)
        if sampling is None:
            result = self._run_round(state, data, batch, seed, participation)
            account = None
        else:
            with self._sampler.drawn(data, sampling, state.round) as cohort:
                result = self._run_round(state, cohort, batch, seed, participation)
            account = self._account_of(state).after(sampling, participation)
        for site, reason in participation.sat_out.items():
            warnings.warn(f"{site} sits out the rounds in which {reason}.", stacklevel=2)
        clients = None if state.clients is None else result["states"]
        following = State._of(state.round + 1, result["server"], clients, account)
        others = {"skipped": result["skipped"], **result["measurements"]}
        if (epsilon := self._epsilon(following)) is not None:
            others["epsilon"] = epsilon
        return following, totals.named(self._model.objective(batch), result["report"], **others)

    def evaluate(self, state: State, data: Any) -> dict[str, Any]:
        """The metrics of the state's weights, over all the examples of batched data."""
        require_state(state)
        return self.evaluation(state._weights, data)

    def weights(self, state: State) -> Any:
        """A copy of the weights, as `module.load_state_dict` or `model.set_weights` takes them."""
        require_state(state)
        return self._model.export(state._weights)

    def computation(self, data: Any) -> Computation:
        """What `next` runs on such data, or on data of such a type. It holds no weights."""
        return self._round(self._model.batch_type(data))

    def save(self, folder: FilePath, data: Any) -> list[Path]:
        """Saves what `next` and `evaluate` run on such data, for a site to approve."""
        computations = [self.computation(data), self.evaluation.computation(data)]
        folder = Path(folder).expanduser()
        folder.mkdir(parents=True, exist_ok=True)
        paths = [folder / f"{computation.__name__}.fedra" for computation in computations]
        for computation, path in zip(computations, paths, strict=True):
            save(computation, path)
        return paths

    def _round(self, batch: Type) -> Computation:
        if batch not in self._rounds:
            parts = Round(
                self._model.objective(batch),
                self._client_update,
                self._client_optimizer,
                self._server_optimizer,
                self.aggregator,
            )
            if self._state_types is None:
                self.initialize()
            assert self._state_types is not None
            server_type, client_type = self._state_types
            self._rounds[batch] = parts.trace(server_type, batch, client_type)
        return self._rounds[batch]

    def _run_round(
        self, state: State, cohort: Any, batch: Type, seed: int, participation: Participation
    ) -> Any:
        weights = with_lasting_base(state._weights, self._model.objective(batch).moving)
        client_rate, server_rate = self._rates_at(state.round)
        entropy = self.aggregator.entropy(state.aggregator, infer_type(weights.trainable))
        arguments = (
            state._server._replace(weights=weights),
            cohort,
            client_seeds((seed, state.round)),
            () if state.clients is None else state.clients.updated_by("states"),
            {"client_rate": client_rate, "server_rate": server_rate, "entropy": entropy},
        )
        call = self._round(batch)._prepare(arguments, {})
        read = functools.partial(_read_round, sum(map(len, weights)))
        return calling.run(attrs.evolve(call, read=read, participation=participation))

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
