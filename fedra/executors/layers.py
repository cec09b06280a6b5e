"""The base classes of Fedra's own executors, at the driver and at workers alike."""

import abc
from collections.abc import Sequence
from typing import Any

import attrs

from fedra.errors import ExecutionError, TypeCheckError
from fedra.executors.protocol import Callee, Handle
from fedra.executors.request import Call, Key, Request, Selection, Struct, note_keys
from fedra.types import FunctionType, Type
from fedra.values.value import Value


class Layer(abc.ABC):
    """An executor that takes one request and gives one reply.

    It also offers the public protocol: the `create_` methods only build up a request, and
    computing a handle asks for its answer.
    """

    @abc.abstractmethod
    async def answer(self, request: Request) -> Value:
        """The value of a request. Cancelling this stops work that nobody else awaits."""

    @abc.abstractmethod
    async def close(self) -> None:
        """Frees everything, and closes the executors that this one wraps."""

    async def create_value(self, value: Value | Callee) -> Handle:
        return self._handle(value)

    async def create_call(self, function: Handle, argument: Handle | None = None) -> Handle:
        given = None if argument is None else await self._request_for(argument)
        return self._handle(Call(await self._request_for(function), given))

    async def create_struct(
        self, elements: Sequence[Handle], names: Sequence[str | None] | None = None
    ) -> Handle:
        return self._handle(Struct([await self._request_for(each) for each in elements], names))

    async def create_selection(self, source: Handle, index: int) -> Handle:
        return self._handle(Selection(await self._request_for(source), index))

    def _handle(self, request: Request) -> Handle:
        return _Handle(self, Key(request), request.type_signature)

    async def _request_for(self, handle: Any) -> Request:
        """Another executor's handle is computed, and its value is used."""
        return handle._live_key() if self._owns(handle) else await handle.compute()

    def _owns(self, handle: Any) -> bool:
        """A user's wrapper around a handle counts too, if it forwards attributes."""
        return getattr(handle, "_layer", None) is self


class Evaluator(Layer):
    """A layer that keeps values in this process, and makes the calls in a request itself."""

    async def answer(self, request: Request) -> Value:
        require_value(request)
        await note_keys(request, self, self._evaluate, takes_over=True, at_once=True)
        return await self._evaluate(request)

    @abc.abstractmethod
    async def _call(self, function: Callee, argument: Value | None) -> Value:
        """The result of one call, whose argument has the right type."""

    async def _evaluate(self, request: Request) -> Any:
        match request:
            case Key():
                return request.note_of(self)
            case Call(function=function, argument=argument):
                given = None if argument is None else await self._evaluate(argument)
                return await self._call(await self._evaluate(function), given)
            case Struct(operands=operands):
                elements = [await self._evaluate(operand) for operand in operands]
                return Value.of_elements(elements, request.type_signature)
            case Selection(operands=(source,)):
                return (await self._evaluate(source)).element(request.index)
        return request

    def _owns(self, handle: Any) -> bool:
        """A wrapper's own `compute` may change the value, so here it is not bypassed."""
        return isinstance(handle, _Handle) and super()._owns(handle)


def require_value(request: Request) -> None:
    if isinstance(request.type_signature, FunctionType):
        raise TypeCheckError("A function has no value to compute. Call it.")


@attrs.define(eq=False)
class _Handle:
    _layer: Layer
    _key: Key | None
    type_signature: Type

    async def compute(self) -> Value:
        key = self._live_key()
        require_value(key)
        return await self._layer.answer(key)

    def release(self) -> None:
        # The key lives on for as long as a handle that was made from this one needs it.
        self._key = None

    def _live_key(self) -> Key:
        if self._key is None:
            raise ExecutionError("A handle was used after its release. Release it later.")
        return self._key
