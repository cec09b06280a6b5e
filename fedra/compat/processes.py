"""What the parts of `fedra.compat.tff` share as they build processes, on the driver."""

from collections.abc import Callable
from typing import Any, TypeVar

import fedra as fd
from fedra.compat.tff.templates import MeasuredProcessOutput
from fedra.errors import TypeCheckError

_Kind = TypeVar("_Kind")


def at_server(value: Any) -> Any:
    """One traced value at the server, from a container of such values, or from an empty one."""
    if isinstance(value, tuple | dict) and not value:
        return fd.federated_value(value, fd.SERVER)
    is_placed = isinstance(getattr(value, "type_signature", None), fd.FederatedType)
    return value if is_placed else fd.federated_zip(value)


def measured(state: Any, result: Any, measurements: Any = ()) -> MeasuredProcessOutput:
    return MeasuredProcessOutput(at_server(state), result, at_server(measurements))


def starting_from(first_state: Callable[[], Any]) -> fd.Computation:
    """The `initialize` of a process, from a function that gives the parts of its state."""

    def initialize() -> Any:
        return at_server(first_state())

    return fd.federated_computation(initialize)


def constant_start(state: Any = ()) -> fd.Computation:
    """The `initialize` of a process whose first state is known now."""
    return starting_from(lambda: fd.federated_value(state, fd.SERVER))


def require_kind(value: Any, kind: type[_Kind] | Any, name: str, example: str) -> _Kind:
    """Checks the class of the argument `name`. `example` is a call that gives the right one."""
    if not isinstance(value, kind):
        wanted = " or ".join(each.__name__ for each in getattr(kind, "__args__", [kind]))
        raise TypeCheckError(
            f"{name} must be of the class {wanted}, but is {value!r:.80}. Pass {example}."
        )
    return value
