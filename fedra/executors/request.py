"""The requests that executors pass down to one another, at the driver and at workers alike.

A request is a small expression, such as `Call(stage, Struct([weights, data]))`, and its reply is
the expression's value. To use a value in more than one request, wrap its expression in a `Key`.
"""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from fedra.errors import TypeCheckError, WorkerLostError
from fedra.executors.protocol import Callee
from fedra.executors.tasks import concurrently
from fedra.ir import requirements
from fedra.types import FunctionType, StructType, Type
from fedra.types.caching import cached_by_types
from fedra.values.value import Value


class Call:
    """The result of applying a function to an argument."""

    __slots__ = ("argument", "function", "keys", "operands", "type_signature")

    def __init__(self, function: Request, argument: Request | None = None) -> None:
        self.function, self.argument = function, argument
        self.operands = (function,) if argument is None else (function, argument)
        self.keys = _keys_in(*self.operands)
        given = None if argument is None else argument.type_signature
        self.type_signature: Type = requirements.application(
            function.type_signature, given, "function"
        )

    def with_operands(self, operands: Sequence[Request]) -> Call:
        return Call(*operands)


class Struct:
    """A struct whose elements are the values of other requests."""

    __slots__ = ("keys", "operands", "type_signature")

    def __init__(
        self, elements: Sequence[Request], names: Sequence[str | None] | None = None
    ) -> None:
        names = (None,) * len(elements) if names is None else tuple(names)
        if len(names) != len(elements):
            raise TypeCheckError("Each element of a struct needs one name, or None.")
        types = [element.type_signature for element in elements]
        self.type_signature: StructType = _struct_type(names, *types)
        self.operands, self.keys = tuple(elements), _keys_in(*elements)

    def with_operands(self, operands: Sequence[Request]) -> Struct:
        return Struct(operands, self.type_signature.names)


class Selection:
    """One element of a struct."""

    __slots__ = ("index", "keys", "operands", "type_signature")

    def __init__(self, source: Request, index: int) -> None:
        struct = source.type_signature
        if not (isinstance(struct, StructType) and 0 <= index < len(struct.children)):
            raise TypeCheckError(f"{struct} has no element {index}.")
        self.operands, self.keys, self.index = (source,), _keys_in(source), index
        self.type_signature: Type = struct.children[index]

    def with_operands(self, operands: Sequence[Request]) -> Selection:
        return Selection(operands[0], self.index)


class Key:
    """The name under which a value is evaluated once, and then kept for later requests.

    Each layer that meets a key leaves a note on it: a device notes the value itself, a session
    notes the value's id at the worker, and the guard notes where the value came from. The notes go
    when the key is released or garbage collected, and that frees the value wherever it is.

    Attributes:
        source: How to get the value. It is None once a layer has taken the value over, so that a
            long chain of keys does not keep every value along it alive.
    """

    __slots__ = ("_lock", "_notes", "source", "type_signature")

    def __init__(self, source: Request) -> None:
        self.source: Request | None = source
        self.type_signature: Type = source.type_signature
        # By the id of each layer. The layer is kept too, so that no other can get its id.
        self._notes: dict[int, tuple[object, Any]] = {}
        self._lock = asyncio.Lock()

    def note_of(self, layer: object) -> Any:
        return self._notes[id(layer)][1]

    def release(self) -> None:
        self.source = None
        self._notes.clear()


Compound = Call | Struct | Selection
Request = Value | Callee | Key | Compound


async def note_keys(
    request: Request,
    layer: object,
    make_note: Callable[[Request], Awaitable[Any]],
    *,
    takes_over: bool,
    at_once: bool = False,
) -> None:
    """Gives each key in a request a note for `layer`, made from its source, unless it has one.

    Keys are noted after those that they depend on, so `make_note` never has to look past a key.

    Args:
        takes_over: Whether the note replaces the source. It cannot if the layer passes the same
            keys on to another layer.
        at_once: Whether to make the notes of a source's keys concurrently.
    """
    owner, pending = id(layer), _keys_in(request)[::-1]
    while pending:
        key = pending[-1]
        if owner in key._notes:
            pending.pop()
            continue
        if (source := key.source) is None:
            raise WorkerLostError("The values that it held for this call are gone.")
        if needed := [other for other in _keys_in(source) if owner not in other._notes]:
            if at_once and len(needed) > 1:
                options = {"takes_over": takes_over, "at_once": True}
                await concurrently(note_keys(each, layer, make_note, **options) for each in needed)
            else:
                pending += reversed(needed)
            continue
        # If whoever is making the note is cancelled, the next request in line makes it.
        async with key._lock:
            if owner not in key._notes:
                key._notes[owner] = layer, await make_note(source)
                if takes_over and not isinstance(key.type_signature, FunctionType):
                    key.source = None
        pending.pop()


def callee_of(function: Request) -> Callee:
    """The function itself, whether a call gives it directly or by a key."""
    while isinstance(function, Key) and function.source is not None:
        function = function.source
    assert isinstance(function, Callee)
    return function


def _keys_in(*requests: Request) -> list[Key]:
    """The keys that requests name themselves, without those that the keys' sources name."""
    keys = []
    for request in requests:
        if isinstance(request, Key):
            keys.append(request)
        elif isinstance(request, Compound):
            keys += request.keys
    return keys


@cached_by_types
def _struct_type(names: tuple[str | None, ...], *types: Type) -> StructType:
    return StructType(zip(names, types, strict=True))
