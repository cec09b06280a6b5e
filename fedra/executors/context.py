"""What one call carries down through the executors, at the driver and at workers alike.

That is its options, and a recorder that collects what goes into its report.
"""

import contextvars
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import attrs

from fedra.backends.protocol import Backend
from fedra.data.site_functions.participation import Participation
from fedra.language.tracing import Closure

DEFAULT_TIMEOUT = 30.0
SERVER_NAME = "server"


@attrs.frozen
class StageReport:
    """One run of a stage by one executor. A stage whose result was cached has none.

    Attributes:
        fallbacks: A line for each backend that was chosen, failed, and gave way to the next.
    """

    stage: int
    worker: str
    path: Literal["fused", "general"]
    backends: tuple[str, ...]
    clients: int
    graph_calls: int
    seconds: float
    devices: tuple[str, ...] = ()
    fallbacks: tuple[str, ...] = ()


@attrs.frozen
class WorkerReport:
    """One worker's share of a call. Bytes are counted at the driver."""

    clients: int = 0
    round_trips: int = 0
    bytes_sent: int = 0
    bytes_received: int = 0
    cache_hits: int = 0


@attrs.frozen
class Report:
    """What happened in a call.

    Attributes:
        workers: Those whose clients the result covers, by name.
        left_out: Those that it does not cover, each with the reason.
        attempts: How many times the call started; it starts again when a worker is lost.
    """

    seconds: float
    attempts: int
    workers: Mapping[str, WorkerReport]
    left_out: Mapping[str, str]
    stages: tuple[StageReport, ...]

    @property
    def clients(self) -> int:
        return sum(worker.clients for worker in self.workers.values())


@attrs.define
class Recorder:
    """The figures of a call that is under way, from which its `Report` is made."""

    attempts: int = 1
    clients: dict[str, int] = attrs.field(factory=dict)
    left_out: dict[str, str] = attrs.field(factory=dict)
    stages: list[StageReport] = attrs.field(factory=list)
    counts: dict[str, dict[str, int]] = attrs.field(factory=dict)

    def report(self, seconds: float) -> Report:
        workers = {
            name: WorkerReport(clients, **self.counts.get(name, {}))
            for name, clients in self.clients.items()
        }
        return Report(seconds, self.attempts, workers, self.left_out, tuple(self.stages))


@attrs.frozen(kw_only=True, slots=False)
class CallContext:
    """The options of a call, its recorder, and the worker that the current task deals with."""

    backends: tuple[Backend, ...] | None = None
    num_clients: int | None = None
    timeout: float = DEFAULT_TIMEOUT
    min_workers: int | None = None
    late_after: float | None = None
    wait_for_approval: float | None = None
    worker: str = SERVER_NAME
    recorder: Recorder = attrs.field(factory=Recorder)
    participation: Participation | None = None
    traced_leaves: Sequence[Closure] = ()
    only_worker: str | None = None

    @property
    def is_private(self) -> bool:
        """Whether the call is a round of differentially private training."""
        return self.participation is not None and self.participation.is_private

    def count(self, **amounts: int) -> None:
        """Adds to the fields of the current worker's report."""
        counts = self.recorder.counts.setdefault(self.worker, {})
        for field, amount in amounts.items():
            counts[field] = counts.get(field, 0) + amount

    def changed(self, **changes: Any) -> "CallContext":
        """What `attrs.evolve` gives, in a fifth of the time."""
        return CallContext(**vars(self) | changes)


_context: contextvars.ContextVar[CallContext] = contextvars.ContextVar("call")


def current_call() -> CallContext:
    return _context.get(None) or CallContext()


class call_context:  # noqa: N801 - it is used like a function
    """A `with` block in which the current call is `base`, or else the same one, with changes."""

    def __init__(self, base: CallContext | None = None, /, **changes: Any) -> None:
        base = base or current_call()
        self._context = base.changed(**changes) if changes else base

    def __enter__(self) -> CallContext:
        self._token = _context.set(self._context)
        return self._context

    def __exit__(self, *exception: object) -> None:
        _context.reset(self._token)
