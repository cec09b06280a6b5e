"""FedBuff on real workers, each of which is given more clients as soon as it has reported."""

import collections
import itertools
import time
import warnings
from concurrent import futures
from typing import Any, NamedTuple

import attrs

from fedra.data.site_functions.participation import Participation
from fedra.data.viewable import Viewable
from fedra.errors import DataError, WorkerError
from fedra.language import calling
from fedra.learning.asynchronous.buffer import Arrival, BufferedRun, Buffering
from fedra.learning.cohorts import Cohorts
from fedra.learning.process import Process
from fedra.learning.state import State

# A worker is not asked again after this many results in a row to which no client has contributed.
_MOST_EMPTY_RESULTS = 20


class _Job(NamedTuple):
    worker: str
    started: int
    call: calling.Invocation


class RunOnWorkers(BufferedRun):
    """A run with one call under way at each worker.

    Args:
        seconds: The time that the run has taken so far.
    """

    def __init__(
        self, process: Process, data: Viewable, cohorts: Cohorts, options: Buffering, seconds: float
    ) -> None:
        super().__init__(process, data, cohorts, options)
        if self._round.state_type is not None:
            raise ValueError(
                "Workers that go at their own pace cannot keep client state, which local=, error "
                "feedback and DP-SGD need too. Do without, or simulate the run with a delay."
            )
        self._runner, self._began = calling.runner(), time.monotonic() - seconds
        self._idle = calling.worker_names()
        self._worker_count = len(self._idle)
        if cohorts.clients_per_round is not None:
            each = max(1, cohorts.clients_per_round // self._worker_count)
            self._cohorts = attrs.evolve(cohorts, clients_per_round=each)
        self._jobs: dict[futures.Future[Any], _Job] = {}
        self._numbers = itertools.count()
        self._empty_results = collections.Counter[str]()
        self._away: set[str] = set()

    def __exit__(self, *exception: object) -> None:
        for job in self._jobs:
            job.cancel()

    def _fill(self, state: State) -> tuple[list[Arrival], None, float]:
        arrivals: list[Arrival] = []
        while sum(each.clients for each in arrivals) < self._options.size:
            while self._idle:
                self._start(self._idle.pop(), state)
            if not self._jobs:
                raise DataError("No worker has a client with rows and a finite update.")
            done, _ = futures.wait(self._jobs, return_when=futures.FIRST_COMPLETED)
            arrivals += filter(None, map(self._finish, done))
        return arrivals, None, time.monotonic() - self._began

    def _start(self, worker: str, state: State) -> None:
        # A worker may get several jobs in one round, so each has a number for its draws.
        number = state.round * 2**32 + next(self._numbers)
        cohort = self._cohorts.batched(self._cohorts.drawn(self._data, number, 0), number)
        call = self._process._call_of(
            self._round, False, state, None, cohort, self._cohorts.seed, number
        )
        call = attrs.evolve(call, only_worker=worker, participation=Participation())
        self._jobs[self._runner._start_call(call)] = _Job(worker, state.round, call)

    def _finish(self, future: futures.Future[Any]) -> Arrival | None:
        worker, started, call = self._jobs.pop(future)
        try:
            arrival = Arrival(call.read(future.result())["received"], started)
        except WorkerError:
            least = self._runner._min_workers
            if least is None or self._worker_count - len(self._away | {worker}) < least:
                raise
            if worker not in self._away:
                warnings.warn(f"{worker} is away. Training goes on without it.", stacklevel=1)
            self._away.add(worker)
            self._idle.append(worker)
            return None
        self._away.discard(worker)
        assert call.participation is not None
        call.participation.warn()
        self._empty_results[worker] = 0 if arrival.clients else self._empty_results[worker] + 1
        if self._empty_results[worker] < _MOST_EMPTY_RESULTS:
            self._idle.append(worker)
        return arrival if arrival.clients else None
