"""How a computation that is called finds the runtime to run on."""

import contextvars
from collections.abc import Callable
from typing import Any, Protocol

import attrs

from fedra.data.values import Value
from fedra.ir.program import Function
from fedra.types import Type


@attrs.frozen
class Call:
    """A call whose argument is checked and copied. The result type has the Python containers."""

    function: Function
    argument: Value | None
    result_type: Type


class Runner(Protocol):
    def _call_and_wait(self, call: Call) -> Any: ...


current_runner: contextvars.ContextVar[Runner | None] = contextvars.ContextVar(
    "runner", default=None
)
_default_runner: Callable[[], Runner]


def install_default_runner(provider: Callable[[], Runner]) -> None:
    global _default_runner  # noqa: PLW0603 - the package sets it once, on import
    _default_runner = provider


def run(call: Call) -> Any:
    return (current_runner.get() or _default_runner())._call_and_wait(call)
