"""The public protocol of executors, which users implement or wrap.

Fedra's own executors talk to each other in requests. `layers` offers this protocol on top of those,
and `adapters` speaks it to executors that know nothing else.
"""

from collections.abc import Sequence
from typing import Protocol, runtime_checkable

from fedra.data.site_functions.base import SiteFunction
from fedra.ir.leaf import Leaf
from fedra.ir.program import Program
from fedra.language.calling import WorkerQuery
from fedra.planner.stages import Stage
from fedra.types import Type
from fedra.values.value import Value

# Anything that can be called. Each of these has a `type_signature` and a `digest`.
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
    """One layer of a runtime. It may put off work, and failure, until a handle is computed."""

    async def create_value(self, value: Value | Callee) -> Handle: ...

    async def create_call(self, function: Handle, argument: Handle | None = None) -> Handle: ...

    async def create_struct(
        self, elements: Sequence[Handle], names: Sequence[str | None] | None = None
    ) -> Handle: ...

    async def create_selection(self, source: Handle, index: int) -> Handle: ...

    async def close(self) -> None:
        """Frees everything, and closes the executors that this one wraps."""
