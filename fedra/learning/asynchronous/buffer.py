"""The server's side of FedBuff: it collects clients' results, and steps when it has enough."""

import abc
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self

import attrs
import numpy as np

from fedra import ranges
from fedra.aggregators import Aggregator, Wrapper, tensors
from fedra.aggregators.basic import Mean
from fedra.data.viewable import Viewable
from fedra.errors import TypeCheckError
from fedra.language.state import ClientState
from fedra.learning import totals
from fedra.learning.cohorts import Cohorts
from fedra.learning.csv_log import require_distinct
from fedra.learning.process import Process
from fedra.learning.state import State

Delay = Callable[[Any, np.random.Generator], float]


def _inverse_root(staleness: int) -> float:
    return 1 / math.sqrt(1 + staleness)


def buffered(
    size: int, *, delay: Delay | None = None, discount: Callable[[int], float] = _inverse_root
) -> "Buffering":
    """FedBuff (Nguyen et al., 2022), for the `asynchronous` of `fit`.

    The server steps as soon as `size` clients have reported, and each such step counts as a round.
    At any time, `clients_per_round` clients are training.

    Args:
        delay: `(client_id, generator) -> seconds` simulates how long a client takes, with draws
            from a seeded NumPy generator. Without it, each worker goes at its own real pace.
        discount: Gives the factor for a client's change, from the number of rounds that passed
            while it trained. By default, one over the root of one more than that.
    """
    if not (callable(discount) and (delay is None or callable(delay))):
        raise TypeError("delay and discount must be functions.")
    return Buffering(size, delay, discount)


@attrs.frozen
class Buffering:
    """What `buffered` gives."""

    size: int = attrs.field(validator=ranges.COUNT)
    delay: Delay | None
    discount: Callable[[int], float]

    def __str__(self) -> str:
        return f"a buffer of {self.size}, {'simulated' if self.delay else 'on workers'}"


class Arrival(NamedTuple):
    """The aggregate of some clients that all started after `started` rounds."""

    received: Mapping[str, Any]
    started: int

    @property
    def clients(self) -> int:
        return int(self.received["ledger"][totals.IS_COUNTED])


class BufferedRun(abc.ABC):
    """The base class of the ways in which results arrive. Use it in a `with` block."""

    def __init__(
        self, process: Process, data: Viewable, cohorts: Cohorts, options: Buffering
    ) -> None:
        self._process, self._data, self._cohorts, self._options = process, data, cohorts, options
        self._is_weighted = _mean_in(process.aggregator).weighted
        if cohorts.cohort is not None:
            raise ValueError("Asynchronous training has no cohorts to choose. Leave out cohort.")
        if data._view.accepts_noise:
            raise ValueError("Asynchronous training needs exact counts, which noisy data lacks.")
        self._round = process._round_for(cohorts.batched(data, 0))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:  # noqa: B027 - a simulation has nothing to stop
        """Stops the clients that are still training."""

    def next(self, state: State) -> tuple[State, dict[str, Any]]:
        """Waits until the buffer is full, and steps the server."""
        arrivals, clients, seconds = self._fill(state)
        received = self._combined(arrivals, state.round)
        following, metrics = self._process._step_server(self._round, state, received, clients)
        lags = sum(each.clients * (state.round - each.started) for each in arrivals)
        own = {"staleness": lags / max(1, metrics["clients"]), "seconds": seconds}
        require_distinct([*metrics, *own])
        return following, metrics | own

    @abc.abstractmethod
    def _fill(self, state: State) -> tuple[list[Arrival], ClientState | None, float]:
        """A full buffer, the clients' states after it, and the time since the run began."""

    def _combined(self, arrivals: list[Arrival], done: int) -> dict[str, Any]:
        """What one aggregate of all the clients would be, but with stale changes discounted."""
        weights = np.array([each.received["weight"] for each in arrivals])
        shares = weights if self._is_weighted else np.array([each.clients for each in arrivals])
        discounts = [self._discount(done - each.started) for each in arrivals]
        factors = {"change": _fractions(shares) * discounts, "moving": _fractions(weights)}

        def total(name: str) -> Any:
            values = [each.received[name] for each in arrivals]
            own = factors.get(name, np.ones(len(values), np.int64)).tolist()
            columns = zip(*map(tensors.flatten, values), strict=True)
            sums = (sum(map(np.multiply, own, xs)).astype(xs[0].dtype) for xs in columns)  # type: ignore[union-attr]
            return tensors.pack_like(values[0], sums)

        return {name: total(name) for name in arrivals[0].received}

    def _discount(self, staleness: int) -> float:
        factor = self._options.discount(staleness)
        return ranges.NON_NEGATIVE.check(f"The discount for a staleness of {staleness}", factor)


def _fractions(weights: np.ndarray) -> np.ndarray:
    return weights / (weights.sum() or 1)


def _mean_in(aggregator: Aggregator) -> Mean:
    """Only means of parts can be combined into that of the whole."""
    has_state = bool(tensors.flatten(aggregator.initialize()))
    while isinstance(aggregator, Wrapper):
        aggregator = aggregator.inner
    if has_state or not isinstance(aggregator, Mean):
        raise TypeCheckError(
            "Asynchronous training combines results as they come, so its aggregator must be "
            "mean(), perhaps inside clipping(), quantized() or top_k()."
        )
    return aggregator
