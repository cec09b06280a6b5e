"""The protocol that every executor offers, and that those which wrap another consume."""

import functools
from collections.abc import Awaitable, Callable, Sequence
from typing import Protocol, runtime_checkable

from fedra.data.site_functions.base import SiteFunction
from fedra.errors import TypeCheckError
from fedra.ir import requirements
from fedra.ir.leaf import Leaf
from fedra.ir.program import Program
from fedra.language.calling import WorkerQuery
from fedra.planner.stages import Stage
from fedra.types import StructType, Type
from fedra.values.value import Value

# Each of these has a `type_signature` and a `digest`.
Callee = Leaf | Program | Stage | SiteFunction | WorkerQuery


class Handle(Protocol):
    """A value, a function or a pending result inside one executor."""

    @property
    def type_signature(self) -> Type: ...

    async def compute(self) -> Value:
        """Does whatever work is still needed. Cancelling it stops work that nobody else awaits."""

    def release(self) -> None:
        """Gives the handle up. Handles that were made from it stay valid."""


@runtime_checkable
class Executor(Protocol):
    """Creating a handle is cheap: work, and failure, may be put off until `compute`."""

    async def create_value(self, value: Value | Callee) -> Handle: ...

    async def create_call(self, function: Handle, argument: Handle | None = None) -> Handle: ...

    async def create_struct(
        self, elements: Sequence[Handle], names: Sequence[str | None] | None = None
    ) -> Handle: ...

    async def create_selection(self, source: Handle, index: int) -> Handle: ...

    async def close(self) -> None:
        """Frees everything, and closes the executors that this one wraps."""


async def compute_call(executor: Executor, function: Handle, argument: Value) -> Value:
    """Calls a function on a tiny value, for which handles would cost more than the work does.

    Fedra's layers do without them. Any other executor sees the usual steps.
    """
    if shortcut := _shortcut_of(type(executor)):
        return await shortcut(executor, function, argument)
    return await compute_by_handles(executor, function, argument)


@functools.lru_cache(maxsize=256)
def _shortcut_of(kind: type) -> Callable[[Executor, Handle, Value], Awaitable[Value]] | None:
    """A subclass with steps of its own inherits none, since the shortcut would pass them by."""
    for members in map(vars, kind.__mro__):
        if "_compute_call" in members:
            return members["_compute_call"]
        if "create_value" in members or "create_call" in members:
            break
    return None


async def compute_by_handles(executor: Executor, function: Handle, argument: Value) -> Value:
    handles = [await executor.create_value(argument)]
    try:
        handles.append(await executor.create_call(function, handles[0]))
        return await handles[1].compute()
    finally:
        for handle in handles:
            handle.release()


def call_type(function: Handle, argument: Handle | Value | None) -> Type:
    given = None if argument is None else argument.type_signature
    return requirements.application(function.type_signature, given, "function")


def struct_type(
    elements: Sequence[Handle | Value], names: Sequence[str | None] | None
) -> StructType:
    names = [None] * len(elements) if names is None else names
    if len(names) != len(elements):
        raise TypeCheckError("Each element of a struct needs one name, or None.")
    types = tuple(element.type_signature for element in elements)
    return _struct_of(tuple(names), types, tuple(type_.containers for type_ in types))


@functools.lru_cache(maxsize=1024)
def _struct_of(
    names: tuple[str | None, ...], types: tuple[Type, ...], containers: object
) -> StructType:
    return StructType(zip(names, types, strict=True))


def selection_type(source: Handle, index: int) -> Type:
    struct = source.type_signature
    if not (isinstance(struct, StructType) and 0 <= index < len(struct.children)):
        raise TypeCheckError(f"{struct} has no element {index}.")
    return struct.children[index]
