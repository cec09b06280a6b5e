"""The errors that Fedra raises. Each is also the built-in exception that a caller would expect."""

import sysconfig
import traceback
from pathlib import Path
from typing import Self

__all__ = [
    "BackendError",
    "CohortError",
    "DataError",
    "ExecutionError",
    "FedraError",
    "FormatError",
    "InvalidValueError",
    "MetricError",
    "RefusedError",
    "SumOverflowError",
    "TooFewWorkersError",
    "TypeCheckError",
    "WorkerError",
    "WorkerLostError",
]


class FedraError(Exception):
    """The base of all Fedra errors.

    Attributes:
        message: The cause and the fix. It never quotes data.
        detail: Text that may quote data, which a worker keeps to itself when the data is its own.
        computation: The name of the computation that was running, if any.
        client: The id of the client at fault, if any.
        worker: The name of the worker concerned, if any.
    """

    # Stops AutoGraph from replacing the error with one of its own.
    ag_pass_through = True

    def __init__(self, message: str, *, detail: str = "") -> None:
        super().__init__(message)
        self.message = message
        self.detail = detail
        self.computation: str | None = None
        self.client: int | str | None = None
        self.worker: str | None = None

    def at(
        self,
        *,
        computation: str | None = None,
        client: int | str | None = None,
        worker: str | None = None,
    ) -> Self:
        """Records where the error happened, keeping what is known already."""
        self.computation = self.computation or computation
        self.client = client if self.client is None else self.client
        self.worker = self.worker or worker
        return self

    def __str__(self) -> str:
        places = [
            self.computation and f"in {self.computation}",
            self.client is not None and f"client {self.client!r}",
            self.worker and f"worker {self.worker}",
        ]
        where = ", ".join(place for place in places if place)
        text = f"{where}: {self.message}" if where else self.message
        return f"{text}\n  {self.detail}" if self.detail else text


class TypeCheckError(FedraError, TypeError):
    """A type is ill-formed, or a value or computation does not have the type that is needed."""

    def __init__(self, message: str, *, detail: str = "") -> None:
        super().__init__(message, detail=detail)
        self._users_line = _users_line()

    def __str__(self) -> str:
        return super().__str__() + self._users_line


class CohortError(FedraError, ValueError):
    """The clients of a call are unknown, or its arguments disagree about them."""


class TooFewWorkersError(CohortError):
    """The clients of a secure sum are at too few workers for it to hide each."""


class DataError(FedraError, ValueError):
    """Client data cannot be read or viewed as asked."""


class MetricError(FedraError, ValueError):
    """A metric cannot be reported correctly, or its name is taken."""


class FormatError(FedraError, ValueError):
    """Bytes are not something that this version of Fedra can load."""


class ExecutionError(FedraError, RuntimeError):
    """A computation failed while it ran."""


class InvalidValueError(ExecutionError, ValueError):
    """An operator met a value that it is not defined for, such as a negative weight."""


class SumOverflowError(ExecutionError, OverflowError):
    """An integer sum does not fit its dtype."""


class BackendError(FedraError, RuntimeError):
    """No backend can run a computation."""


class RefusedError(FedraError, RuntimeError):
    """A worker will not do what was asked."""


class WorkerError(FedraError, ConnectionError):
    """A worker cannot be started or reached."""


class WorkerLostError(WorkerError):
    """A worker went away, and with it all the values that it held for this driver."""


def _users_line() -> str:
    """The innermost line on the stack that belongs neither to Fedra nor to a library."""
    libraries = (
        f"{Path(__file__).parent}/",
        sysconfig.get_path("stdlib"),
        sysconfig.get_path("purelib"),
        "<attrs",
        "<frozen",
    )
    for frame in reversed(traceback.extract_stack()):
        if "__autograph_generated" in frame.filename:
            break  # The user's own frames are gone; any line further out would mislead.
        if not frame.filename.startswith(libraries):
            return f"\n  at {frame.filename}:{frame.lineno}: {frame.line}".rstrip(": ")
    return ""
