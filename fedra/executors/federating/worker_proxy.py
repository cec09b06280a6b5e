"""The driver's stand-in for one worker, during one attempt at a call."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar, cast

import attrs
import numpy as np

from fedra.data.site_functions.dataset_views import (
    Census,
    DescribeColumns,
    DescribeRows,
    HeldView,
    LazyView,
    ResidentView,
)
from fedra.data.site_functions.participation import Quorum
from fedra.data.tables.comparisons import compares_dates
from fedra.data.views import Complete, Preparation, Spelled, View
from fedra.errors import (
    ApprovalPendingError,
    FedraError,
    RefusedError,
    WorkerError,
    WorkerLostError,
)
from fedra.executors.context import call_context, current_call
from fedra.executors.layers import Layer
from fedra.executors.protocol import Callee
from fedra.executors.request import Call, Key, Request, Struct
from fedra.executors.tasks import concurrently
from fedra.values.clients import Clients
from fedra.values.columns import Positions
from fedra.values.value import Value

T = TypeVar("T")

# Counts the additions to protocol 1. The first release has revision 0, and 2 signs secure sums.
REVISION = 2


@attrs.define(eq=False)
class WorkerProxy:
    """A worker's executor, with the values that one attempt at a call keeps there.

    Attributes:
        room: How many bytes may be left at the worker between calls, if that is limited.
        revision: Which additions to the protocol it knows. A worker ignores the fields of a site
            function that it does not know, so check this before relying on a new one.
        peer_address: Where other workers can fetch values from it, if they can.
        aliases: The names to ask it for datasets by, where those differ from their own.
        needs_signed_peers: Whether it requires the workers in a secure sum to sign their keys.
        supplied: If the driver supplies its clients: the whole cohort, and its clients' positions.
    """

    name: str
    executor: Layer
    room: int | None = None
    revision: int = REVISION
    peer_address: str | None = None
    aliases: Mapping[str, str] = attrs.field(factory=dict)
    needs_signed_peers: bool = False
    supplied: tuple[Clients | ResidentView | LazyView, Positions] | None = None
    _keys: list[Key] = attrs.field(factory=list)

    @property
    def client_ids(self) -> np.ndarray | None:
        """The ids of the clients whose data the driver has sent to it, if there are any."""
        if self.supplied is None:
            return None
        cohort, positions = self.supplied
        return cohort.ids[positions]

    def call(self, function: Callee, argument: Request | list[Request] | None = None) -> Call:
        """The request to call a function at this worker. A list is passed as a struct."""
        if not self.revision and (purpose := _newer_views_in(function)):
            require_revision([self], 1, f"For {purpose} on held data")
        given = Struct(argument) if isinstance(argument, list) else argument
        return Call(self._aliased(function), given)

    async def result_of(self, function: Callee, argument: list[Request] | None = None) -> Value:
        return await self.executor.answer(self.call(function, argument))

    def keep(self, request: Request) -> Key:
        """A key by which later requests can use a value, until `release`."""
        if isinstance(request, Key):
            return request
        self._keys.append(Key(request))
        return self._keys[-1]

    def release(self) -> None:
        while self._keys:
            self._keys.pop().release()

    def _aliased(self, function: Callee) -> Callee:
        if not self.aliases:
            return function
        if isinstance(function, Quorum):
            return attrs.evolve(function, cohort=cast("HeldView", self._aliased(function.cohort)))
        if isinstance(function, HeldView | Census):
            return attrs.evolve(function, name=self.aliases.get(function.name, function.name))
        return function


def _newer_views_in(function: Callee) -> str | None:
    """What it has that a worker of the first release would skip, or get wrong, in silence."""
    if isinstance(function, DescribeColumns):
        return "schema()"
    if not isinstance(function, HeldView | DescribeRows):
        return None
    view = function.view if isinstance(function, HeldView) else View(function.preparation)
    steps = view.preparation
    if steps.row_choices or steps.paddings or view.arrangement.is_extended:
        return "take, split, pad, map, steps or DP-SGD"
    return "declare, derive, filters by date or fd.stats" if _needs_types(steps) else None


def _needs_types(steps: Preparation) -> bool:
    has_types = steps.declarations or steps.derivations or any(map(compares_dates, steps.filters))
    return bool(has_types) or isinstance(steps.layout, Spelled | Complete)


def require_revision(workers: Iterable[WorkerProxy], revision: int, purpose: str) -> None:
    """Asks the user to upgrade older workers. `purpose` starts a sentence: "To train privately"."""
    if outdated := [worker.name for worker in workers if worker.revision < revision]:
        raise RefusedError(
            f"{purpose}, a worker needs a newer Fedra. Upgrade Fedra at {', '.join(outdated)}."
        )


class WorkersLostError(Exception):
    """Workers were lost or late, through no fault of the computation. The call may be retried."""

    def __init__(self, problems: dict[WorkerProxy, WorkerError]) -> None:
        self.problems = problems

    @property
    def listing(self) -> str:
        return "".join(f"\n  {lost.name}: {why.message}" for lost, why in self.problems.items())


async def at_sites(work: Iterable[Awaitable[T]]) -> list[T]:
    """Like `concurrently`, but one site's wait for approval lets the others get their requests."""
    undecided: list[ApprovalPendingError] = []

    async def patiently(own: Awaitable[T]) -> Any:
        try:
            return await own
        except ApprovalPendingError as error:
            undecided.append(error)

    results = await concurrently(map(patiently, work))
    if undecided:
        first, *others = sorted(undecided, key=lambda error: error.worker or "")
        also = f" It awaits approval at {', '.join(str(each.worker) for each in others)} too."
        raise ApprovalPendingError(first.message + also * bool(others)).at(worker=first.worker)
    return results


async def on_each(
    workers: Sequence[WorkerProxy], work: Callable[[WorkerProxy], Awaitable[T]]
) -> list[T]:
    """Does some work with each of the workers at once, and gives the results in their order."""
    late_after = current_call().late_after
    pending = set(workers)

    async def at(worker: WorkerProxy) -> T:
        with call_context(worker=worker.name):
            try:
                result = await work(worker)
            except WorkerLostError as error:
                raise WorkersLostError({worker: error}) from None
            except FedraError as error:
                raise error.at(worker=worker.name) from None
        pending.discard(worker)
        return result

    if not late_after:
        return await at_sites(map(at, workers))
    try:
        async with asyncio.timeout(late_after) as deadline:
            return await at_sites(map(at, workers))
    except TimeoutError:
        if not deadline.expired():  # It is an executor's own error.
            raise
        late = WorkerError(f"It was late: it took over {late_after:g} s (late_after).")
        raise WorkersLostError(dict.fromkeys(pending, late)) from None
