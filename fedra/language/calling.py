"""Hands a call to the current runtime, on the driver.

This package is below `runtime` and cannot import it, so a runtime makes itself known here: as
`current_runner` inside its `with` block, or as the default of the process.
"""

import contextvars
import secrets
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future
from typing import Any, Protocol

import attrs

from fedra.data.site_functions.base import SiteFunction
from fedra.data.site_functions.participation import Participation
from fedra.ir.program import Function
from fedra.language.tracing import Closure
from fedra.types import FunctionType, Type
from fedra.values.reading import to_python
from fedra.values.value import Value


@attrs.frozen(eq=False)
class WorkerQuery:
    """A question for each worker, which runs in place of a computation.

    Its result has a row for each worker that was asked: the worker's name, and the first part of
    its answer as text.

    Attributes:
        name: What errors call the query.
        question: Given a worker's name, returns the function to call there, or None to skip it.
        required: The names of the workers that the runtime must know of.
        revision: Workers with an earlier revision of the protocol are not asked.
    """

    name: str
    question: Callable[[str], SiteFunction | None]
    required: Collection[str] = ()
    revision: int = attrs.field(default=0, kw_only=True)
    type_signature = FunctionType(None, "str[?,2]")
    digest: str = attrs.field(factory=secrets.token_hex, init=False)


@attrs.frozen
class Invocation:
    """One call of a computation, with its argument already checked and copied.

    Attributes:
        result_type: The type of the result, with the Python containers to return it in.
        read: Makes the Python value of the result.
        participation: Marks the call as a round of training, and records who took part in it.
        traced_leaves: The Python functions behind the computation's leaves, for debugging.
        only_worker: The name of the one worker whose clients the call is for, if not for all.
    """

    function: Function | WorkerQuery
    argument: Value | None
    result_type: Type
    read: Callable[[Value], Any] = to_python
    participation: Participation | None = None
    traced_leaves: Sequence[Closure] = ()
    only_worker: str | None = None


class Runner(Protocol):
    """The part of a `Runtime` that a computation needs in order to run."""

    @property
    def _min_workers(self) -> int | None: ...

    def _call_and_wait(self, call: Invocation) -> Any: ...

    def _start_call(self, call: Invocation) -> Future[Value]:
        """Starts a call and does not wait. Cancelling the future stops the work."""


current_runner: contextvars.ContextVar[Runner | None] = contextvars.ContextVar(
    "runner", default=None
)
_default_runner: Callable[[], Runner]


def install_default_runner(provider: Callable[[], Runner]) -> None:
    """Sets how calls outside every `with` block get their runtime."""
    global _default_runner  # noqa: PLW0603 - it is the default of the whole process
    _default_runner = provider


def runner() -> Runner:
    return current_runner.get() or _default_runner()


def run(call: Invocation) -> Any:
    return runner()._call_and_wait(call)


def ask_workers(query: WorkerQuery) -> dict[str, str]:
    """Runs a query, and returns each answer under the name of its worker."""
    rows = run(Invocation(query, None, query.type_signature.result))
    return {worker.decode(): answer.decode() for worker, answer in rows}


def worker_names() -> list[str]:
    """The names of the current runtime's workers that are there now."""
    names: list[str] = []
    ask_workers(WorkerQuery("fit", lambda name: names.append(name)))  # noqa: PLW0108 - it asks nothing
    return names
