"""The errors that Fedra raises. Each is also the built-in exception that a caller would expect."""

import inspect
import sysconfig
import traceback
from pathlib import Path
from typing import Self

__all__ = [
    "ApprovalPendingError",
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
        detail: Further text, which may quote data. A worker does not send it to the driver if the
            data is the worker's own.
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
        """Records where the error happened, without overwriting what was recorded before."""
        self.computation = self.computation or computation
        self.client = client if self.client is None else self.client
        self.worker = self.worker or worker
        return self

    def __str__(self) -> str:
        places = []
        if self.computation:
            places.append(f"in {self.computation}")
        if self.client is not None:
            places.append(f"client {self.client!r}")
        if self.worker:
            places.append(f"worker {self.worker}")
        text = f"{', '.join(places)}: {self.message}" if places else self.message
        return f"{text}\n  {self.detail}" if self.detail else text


class TypeCheckError(FedraError, TypeError):
    """A type is ill-formed, or a value or computation does not have the type that is needed."""

    def __init__(self, message: str, *, detail: str = "") -> None:
        super().__init__(message, detail=detail)
        self._users_line = _users_line(traceback.extract_stack())

    def _at_line_of(self, cause: BaseException) -> Self:
        """Names the user's line at which another error was raised, if there is one."""
        frames = traceback.extract_tb(cause.__traceback__)
        self._users_line = _users_line(frames) or self._users_line
        return self

    def _at_function(self, function: object) -> Self:
        """Names the first line of a user's function, for a mistake in what it takes or returns."""
        code = getattr(inspect.unwrap(function), "__code__", None)  # type: ignore[arg-type]
        if code is not None:
            frame = traceback.FrameSummary(code.co_filename, code.co_firstlineno, code.co_name)
            self._users_line = _users_line([frame]) or self._users_line
        return self

    def __str__(self) -> str:
        return super().__str__() + self._users_line


class CohortError(FedraError, ValueError):
    """The clients of a call are unknown, or its arguments disagree about them."""


class TooFewWorkersError(CohortError):
    """The clients of a secure sum are on too few workers for the sum to hide each worker's part."""


class DataError(FedraError, ValueError):
    """Client data cannot be read or viewed as asked."""


class MetricError(FedraError, ValueError):
    """A metric cannot be reported correctly, or its name is taken."""


class FormatError(FedraError, ValueError):
    """A file or message is damaged, or is not in a format that this version of Fedra reads."""


class ExecutionError(FedraError, RuntimeError):
    """A computation failed while it ran."""


class InvalidValueError(ExecutionError, ValueError):
    """An operator met a value that it is not defined for, such as a negative weight."""


class SumOverflowError(ExecutionError, OverflowError):
    """An integer sum does not fit its dtype."""


class OutOfMemoryError(ExecutionError, MemoryError):
    """A device ran out of memory, through no fault of any one client."""


class BackendError(FedraError, RuntimeError):
    """No backend can run a computation."""


class RefusedError(FedraError, RuntimeError):
    """A worker or a driver refused a request or a connection, for example because of a policy."""


class ApprovalPendingError(RefusedError):
    """A program is in a site's approval queue, and the site has not decided yet."""


class WorkerError(FedraError, ConnectionError):
    """A worker cannot be started or reached."""


class WorkerLostError(WorkerError):
    """The connection to a worker ended, so the values that it held for this driver are lost."""


def _users_line(frames: list[traceback.FrameSummary]) -> str:
    """The innermost line on the stack that belongs neither to Fedra nor to a library."""
    libraries = (
        f"{Path(__file__).parent}/",
        sysconfig.get_path("stdlib"),
        sysconfig.get_path("purelib"),
        "<attrs",
        "<frozen",
    )
    for frame in reversed(frames):
        if "__autograph_generated" in frame.filename:
            break  # The user's own frames are gone; any line further out would mislead.
        if not frame.filename.startswith(libraries):
            return f"\n  at {frame.filename}:{frame.lineno}: {frame.line}".rstrip(": ")
    return ""
