"""The part that executors have in common if they keep their values in this process."""

import abc
import asyncio
from collections.abc import Awaitable, Callable, Iterable, Sequence

import attrs

from fedra.errors import TypeCheckError
from fedra.executors import protocol
from fedra.executors.protocol import Callee, Handle
from fedra.executors.tasks import concurrently
from fedra.types import Type
from fedra.values.value import Value

_DEPTH_PER_TASK = 32


@attrs.frozen(eq=False)
class _Known:
    content: Value | Callee

    @property
    def type_signature(self) -> Type:
        return self.content.type_signature

    async def compute(self) -> Value:
        if not isinstance(self.content, Value):
            raise TypeCheckError("A function has no value to compute. Call it.")
        return self.content

    def release(self) -> None:
        """Memory goes with the last reference."""


class _Pending:
    """Its work runs in the task of whoever waits first. If that one leaves, the next does it."""

    def __init__(
        self, type_: Type, work: Callable[[], Awaitable[Value]], sources: Iterable[Handle | None]
    ) -> None:
        self.type_signature = type_
        self._depth: int = 1 + max(
            (s._depth for s in sources if isinstance(s, _Pending)), default=0
        )
        self._work: Callable[[], Awaitable[Value]] | None = work
        self._lock = asyncio.Lock()

    async def compute(self) -> Value:
        async with self._lock:
            if self._work is not None:
                # A task now and then keeps a long chain of handles from filling the stack.
                work = self._work()
                self._value = await (
                    work if self._depth % _DEPTH_PER_TASK else asyncio.ensure_future(work)
                )
                self._work = None  # With it go the values that it needed.
        return self._value

    def release(self) -> None:
        """Memory goes with the last reference, and work with the last waiter."""


class DeferringExecutor(abc.ABC):
    """Puts each call off until its result is wanted, and then makes it once."""

    async def create_value(self, value: Value | Callee) -> Handle:
        return _Known(value)

    async def create_call(self, function: Handle, argument: Handle | None = None) -> Handle:
        result_type, callee = protocol.call_type(function, argument), _callee(function)

        async def call() -> Value:
            return await self._call(callee, None if argument is None else await argument.compute())

        return _Pending(result_type, call, [argument])

    async def create_struct(
        self, elements: Sequence[Handle], names: Sequence[str | None] | None = None
    ) -> Handle:
        struct = protocol.struct_type(elements, names)
        elements = list(elements)

        async def gather() -> Value:
            await concurrently(e.compute() for e in elements if not isinstance(e, _Known))
            return Value.of_elements([await element.compute() for element in elements], struct)

        return _Pending(struct, gather, elements)

    async def create_selection(self, source: Handle, index: int) -> Handle:
        async def select() -> Value:
            return (await source.compute()).element(index)

        return _Pending(protocol.selection_type(source, index), select, [source])

    async def _compute_call(self, function: Handle, argument: Value) -> Value:
        protocol.call_type(function, argument)
        return await self._call(_callee(function), argument)

    @abc.abstractmethod
    async def _call(self, function: Callee, argument: Value | None) -> Value: ...


def _callee(function: Handle) -> Callee:
    if not isinstance(function, _Known) or isinstance(function.content, Value):
        raise TypeCheckError("Only a function made by this executor's create_value can be called.")
    return function.content
