"""How a computation that is called finds the runtime to run on."""

import contextvars
import secrets
from collections.abc import Callable, Collection
from typing import Any, Protocol

import attrs

from fedra.data.site_functions.base import SiteFunction
from fedra.data.site_functions.participation import Participation
from fedra.ir.program import Function
from fedra.types import FunctionType, Type
from fedra.values.reading import to_python
from fedra.values.value import Value


@attrs.frozen(eq=False)
class WorkerQuery:
    """Has each worker call the function that `question` gives for its name, if it gives one.

    Its result has a row for each of those workers: its name, and its answer's first part as text.

    Attributes:
        required: Workers that the runtime must know of.
    """

    name: str
    question: Callable[[str], SiteFunction | None]
    required: Collection[str] = ()
    type_signature = FunctionType(None, "str[?,2]")
    digest: str = attrs.field(factory=secrets.token_hex, init=False)


@attrs.frozen
class Call:
    """A call whose argument is checked and copied. The result type has the Python containers.

    Attributes:
        read: Makes the Python value of the result.
        participation: Marks the call as a round of training, and records who took part in it.
    """

    function: Function | WorkerQuery
    argument: Value | None
    result_type: Type
    read: Callable[[Value], Any] = to_python
    participation: Participation | None = None


class Runner(Protocol):
    def _call_and_wait(self, call: Call) -> Any: ...


current_runner: contextvars.ContextVar[Runner | None] = contextvars.ContextVar(
    "runner", default=None
)
_default_runner: Callable[[], Runner]


def install_default_runner(provider: Callable[[], Runner]) -> None:
    global _default_runner  # noqa: PLW0603 - it is the default of the whole process
    _default_runner = provider


def runner() -> Runner:
    return current_runner.get() or _default_runner()


def run(call: Call) -> Any:
    return runner()._call_and_wait(call)


def ask_workers(survey: WorkerQuery) -> dict[str, str]:
    """The answer of each worker that was asked, by its name."""
    rows = run(Call(survey, None, survey.type_signature.result))
    return {worker.decode(): answer.decode() for worker, answer in rows}
