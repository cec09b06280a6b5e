"""One executor as one attempt at a call uses it."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import TypeVar, cast

import attrs
import numpy as np

from fedra.data.site_functions.dataset_views import Arrange, Census, HeldView
from fedra.data.site_functions.participation import Quorum
from fedra.errors import FedraError, WorkerError, WorkerLostError
from fedra.executors.context import call_context, current_call
from fedra.executors.protocol import Callee, Executor, Handle, compute_call, struct_type
from fedra.executors.tasks import concurrently
from fedra.values.clients import Clients
from fedra.values.columns import Positions
from fedra.values.value import Value

T = TypeVar("T")

# Counts the additions to protocol 1. The first release has revision 0.
REVISION = 1


@attrs.frozen
class Deferred:
    """A call that a site makes to get a value, such as a view of data that is there already."""

    function: Callee
    arguments: Sequence["Operand"] = ()


Operand = Value | Deferred | Handle


@attrs.define(eq=False)
class WorkerProxy:
    """Owns every handle that it makes, until `release`.

    Attributes:
        room: How many bytes may be left there between calls, if that is limited.
        revision: Which additions to the protocol it knows. A worker ignores the fields of a site
            function that it does not know, so check this before relying on a new one.
        aliases: The names to ask it for datasets by, where those differ from their own.
    """

    name: str
    executor: Executor
    room: int | None = None
    revision: int = REVISION
    aliases: Mapping[str, str] = attrs.field(factory=dict)
    _supplied: tuple[np.ndarray, Positions] | None = None
    _handles: list[Handle] = attrs.field(factory=list)

    @property
    def client_ids(self) -> np.ndarray | None:
        """The clients that the driver has supplied to it, if it has any."""
        if self._supplied is None:
            return None
        ids, positions = self._supplied
        return ids[positions]

    async def call(self, function: Callee, argument: Operand | Sequence[Operand] | None) -> Handle:
        """A sequence of operands is passed as a struct."""
        callee = await self.own(self.executor.create_value(self._aliased(function)))
        return await self.own(
            self.executor.create_call(
                callee, None if argument is None else await self.embed(argument)
            )
        )

    async def result_of(
        self, function: Callee, argument: Operand | Sequence[Operand] | None
    ) -> Value:
        """The value of a call that nothing else is built on."""
        if (tiny := _as_tiny(argument)) is None:
            return await (await self.call(function, argument)).compute()
        callee = await self.own(self.executor.create_value(self._aliased(function)))
        return await compute_call(self.executor, callee, tiny)

    async def embed(self, operand: Operand | Sequence[Operand]) -> Handle:
        if isinstance(operand, Value):
            return await self.own(self.executor.create_value(operand))
        if isinstance(operand, Deferred):
            return await self.call(operand.function, operand.arguments or None)
        if isinstance(operand, Sequence):
            elements = [await self.embed(element) for element in operand]
            return await self.own(self.executor.create_struct(elements))
        return operand

    async def keep(self, operand: Operand) -> Operand:
        """The operand, in a form that several calls can use without it being sent again."""
        self._supplied = _clients_in(operand) or self._supplied
        return _as_tiny(operand) or await self.embed(operand)

    async def select(self, source: Handle, index: int) -> Handle:
        return await self.own(self.executor.create_selection(source, index))

    def release(self) -> None:
        while self._handles:
            self._handles.pop().release()

    async def own(self, creation: Awaitable[Handle]) -> Handle:
        self._handles.append(await creation)
        return self._handles[-1]

    def _aliased(self, function: Callee) -> Callee:
        if isinstance(function, Quorum):
            return attrs.evolve(function, cohort=cast("HeldView", self._aliased(function.cohort)))
        if self.aliases and isinstance(function, HeldView | Census):
            return attrs.evolve(function, name=self.aliases.get(function.name, function.name))
        return function


def _clients_in(operand: Operand) -> tuple[np.ndarray, Positions] | None:
    """Some ids, and the positions among them of the clients that an operand supplies."""
    match operand:
        case Value(parts=[Clients(ids=ids)]):
            return ids, slice(None)
        case Deferred(Arrange(), [Value(parts=[base]), Value(parts=[positions])]):
            return base.ids, positions
    return None


def _as_tiny(operand: Operand | Sequence[Operand] | None) -> Value | None:
    if isinstance(operand, Value):
        return operand if operand.is_tiny else None
    if not isinstance(operand, list):
        return None
    values = [element for element in operand if isinstance(element, Value) and element.is_tiny]
    if len(values) < len(operand):
        return None
    return Value.of_elements(values, struct_type(values, None))


class WorkersLostError(Exception):
    """Sites failed, through no fault of the computation."""

    def __init__(self, problems: dict[WorkerProxy, WorkerError]) -> None:
        self.problems = problems

    @property
    def listing(self) -> str:
        return "".join(f"\n  {site.name}: {why.message}" for site, why in self.problems.items())


async def on_each(
    sites: Sequence[WorkerProxy], work: Callable[[WorkerProxy], Awaitable[T]]
) -> list[T]:
    """One exchange with several sites at once."""
    late_after = current_call().late_after
    pending = set(sites)

    async def at(site: WorkerProxy) -> T:
        with call_context(worker=site.name):
            try:
                result = await work(site)
            except WorkerLostError as error:
                raise WorkersLostError({site: error}) from None
            except FedraError as error:
                raise error.at(worker=site.name) from None
        pending.discard(site)
        return result

    if not late_after:
        return await concurrently(map(at, sites))
    try:
        async with asyncio.timeout(late_after) as deadline:
            return await concurrently(map(at, sites))
    except TimeoutError:
        if not deadline.expired():  # It is an executor's own error.
            raise
        late = WorkerError(f"It was late: it took over {late_after:g} s (late_after).")
        raise WorkersLostError(dict.fromkeys(pending, late)) from None
