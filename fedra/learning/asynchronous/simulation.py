"""FedBuff on a simulated clock, on which a user's function says how long each client takes."""

import collections
import heapq
import itertools

import numpy as np

from fedra import ranges
from fedra.data import seeds
from fedra.data.client_data import ClientData
from fedra.data.viewable import Viewable
from fedra.errors import DataError
from fedra.language import calling
from fedra.language.state import ClientState
from fedra.learning.asynchronous.buffer import Arrival, BufferedRun, Buffering
from fedra.learning.cohorts import Cohorts
from fedra.learning.process import Process
from fedra.learning.state import State


class SimulatedRun(BufferedRun):
    """A run in which a client's work is done only once it is due, from the state that it was sent.

    Args:
        start: The rounds that are done, and the time at which the last one ended.
    """

    def __init__(
        self,
        process: Process,
        data: Viewable,
        cohorts: Cohorts,
        options: Buffering,
        start: tuple[int, float],
    ) -> None:
        super().__init__(process, data, cohorts, options)
        if not isinstance(data, ClientData):
            raise DataError("Delays can be simulated only for ClientData. Leave out delay.")
        self._concurrency = cohorts.clients_per_round or len(data)
        if max(options.size, self._concurrency) > len(data):
            raise DataError(
                f"There are {len(data)} clients, so neither the buffer nor clients_per_round can "
                "be larger."
            )
        done, self._clock = start
        self._random = np.random.default_rng(seeds.to_seed((cohorts.seed, done, 5)))
        self._idle = data.ids
        # For each client that is training: when it is due, a tie-breaker, its id and its start.
        self._training: list[tuple[float, int, int | str, State]] = []
        self._numbers = itertools.count()

    def _fill(self, state: State) -> tuple[list[Arrival], ClientState | None, float]:
        by_start: dict[State, list[int | str]] = collections.defaultdict(list)
        for _ in range(self._options.size):
            client, start = self._next_to_report(state)
            by_start[start].append(client)
        arrivals, states = [], state.clients
        for start, clients in by_start.items():
            cohort = self._cohorts.batched(self._data.subset(clients), start.round)
            call = self._process._call_of(
                self._round, False, start, states, cohort, self._cohorts.seed
            )
            result = calling.run(call)
            arrivals.append(Arrival(result["received"], start.round))
            states = None if states is None else result["states"]
            self._idle += clients
        return arrivals, states, self._clock

    def _next_to_report(self, state: State) -> tuple[int | str, State]:
        while True:
            while self._idle and len(self._training) < self._concurrency:
                self._start_one(state)
            self._clock, _, client, start = heapq.heappop(self._training)
            if not self._cohorts.drop_rate or self._random.random() >= self._cohorts.drop_rate:
                return client, start
            self._idle.append(client)

    def _start_one(self, state: State) -> None:
        idle, position = self._idle, self._random.integers(len(self._idle))
        idle[position], idle[-1] = idle[-1], idle[position]
        client = idle.pop()
        assert self._options.delay is not None
        delay = self._options.delay(client, self._random)
        due = self._clock + ranges.NON_NEGATIVE.check(f"The delay of client {client!r}", delay)
        heapq.heappush(self._training, (float(due), next(self._numbers), client, state))
