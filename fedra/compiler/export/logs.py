"""Saves the output of compiler tools to a file on the driver, so that errors can be short."""

import contextlib
import tempfile
import traceback
from collections.abc import Iterator
from pathlib import Path

from fedra.backends.protocol import summary_of
from fedra.errors import BackendError, FedraError
from fedra.serialization.writing import write_atomically


class ToolError(BackendError):
    """The failure of a compiler tool. `log` is the tool's whole output."""

    def __init__(self, message: str, log: str) -> None:
        super().__init__(message)
        self.log = log


@contextlib.contextmanager
def logging_failure(what: str, folder: Path | None) -> Iterator[None]:
    """Turns a tool's failure, whose text may go on for pages, into a short error and a log."""
    try:
        yield
    except Exception as error:  # Each library raises its own kinds of error.
        if isinstance(error, ToolError):
            cause, log = error.message, error.log
        elif isinstance(error, FedraError):
            raise
        else:
            cause, log = summary_of(error), "".join(traceback.format_exception(error))
        raise BackendError(f"{what} {cause}\n  The full log is {write_log(log, folder)}") from None


def write_log(log: str, folder: Path | None) -> Path:
    folder = Path(tempfile.mkdtemp(prefix="fedra-")) if folder is None else folder
    folder.mkdir(parents=True, exist_ok=True)
    write_atomically(folder / "compile.log", [log.encode(errors="replace")])
    return folder / "compile.log"
