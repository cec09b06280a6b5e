"""Lets Fedra's layers send requests to a user's executor, which knows only the public protocol."""

import functools

from fedra.executors.layers import Layer
from fedra.executors.leases import Lease
from fedra.executors.protocol import Executor, Handle
from fedra.executors.request import Call, Compound, Key, Request, Selection, Struct, note_keys
from fedra.values.value import Value

_PROTOCOL_METHODS = ("create_value", "create_call", "create_struct", "create_selection")


def as_layer(executor: Executor) -> Layer:
    """The executor itself if it can take requests, and otherwise an adapter for it.

    A subclass that overrides part of the public protocol gets an adapter too, since requests would
    bypass its methods.
    """
    if isinstance(executor, Layer) and all(
        getattr(getattr(executor, name), "__func__", None) is getattr(Layer, name)
        for name in _PROTOCOL_METHODS
    ):
        return executor
    return _HandleAdapter(executor)


class _HandleAdapter(Layer):
    """A layer that answers a request by making a handle for each part of it."""

    def __init__(self, executor: Executor) -> None:
        self._executor = executor

    async def answer(self, request: Request) -> Value:
        # The handles that no key holds are released when this list is emptied.
        made: list[Lease[Handle]] = []
        try:
            lease_on = functools.partial(self._lease_on, made)
            await note_keys(request, self, lease_on, takes_over=True)
            return await (await lease_on(request)).held.compute()
        finally:
            made.clear()

    async def close(self) -> None:
        await self._executor.close()

    async def _lease_on(self, made: list[Lease[Handle]], request: Request) -> Lease[Handle]:
        if isinstance(request, Key):
            return request.note_of(self)
        operands = request.operands if isinstance(request, Compound) else ()
        handles = [(await self._lease_on(made, operand)).held for operand in operands]
        match request:
            case Call():
                handle = await self._executor.create_call(*handles)
            case Struct(type_signature=struct):
                names = struct.names if any(struct.names) else None
                handle = await self._executor.create_struct(handles, names)
            case Selection(index=index):
                handle = await self._executor.create_selection(handles[0], index)
            case _:
                handle = await self._executor.create_value(request)
        made.append(Lease(handle, lambda handle: handle.release()))
        return made[-1]
