"""Tells the failure of a converter in the model's terms, and saves its whole log, on the driver."""

import contextlib
import tempfile
import traceback
from collections.abc import Iterator
from pathlib import Path

from fedra.backends.protocol import summary_of
from fedra.errors import BackendError, FedraError
from fedra.formats.tensorflow.nodes import Node
from fedra.serialization.writing import write_atomically

OTHER_OPS = "Write that step with other ops, or leave it out of the model that you compile."

_LONGEST_QUOTE = 200


class ToolError(BackendError):
    """The failure of a compiler tool. `log` is its whole output, and `said` the gist of that."""

    def __init__(self, message: str, log: str, said: str = "") -> None:
        super().__init__(message)
        self.log, self.said = log, said


class NodeError(ToolError):
    """The failure of one node of a model while it is run, captured or exported."""

    def __init__(self, node: Node, cause: Exception) -> None:
        fix = cause.message if isinstance(cause, FedraError) else OTHER_OPS
        said = "" if isinstance(cause, FedraError) else summary_of(cause)
        super().__init__(f"It fails at {place_of(node)}. {fix}", log_of(cause), said)


def place_of(node: Node) -> str:
    """Says where a node is. Keras's layers and PyTorch's submodules name the ops that they run."""
    layer = node.name.rpartition("/")[0]
    return f"the op {node.op} in the layer {layer}" if layer else f"the op {node.op} ({node.name})"


def log_of(error: BaseException) -> str:
    return "".join(traceback.format_exception(error))


@contextlib.contextmanager
def logging_failure(what: str, folder: Path | None, *, of_any_kind: bool = True) -> Iterator[None]:
    """Turns a tool's failure, whose text may go on for pages, into a short error and a log.

    Without `of_any_kind`, only a `ToolError` is such a failure, since users' code may raise others.
    """
    try:
        yield
    except Exception as error:  # Each library raises its own kinds of error.
        if isinstance(error, ToolError):
            quote = f"\n  It said: {error.said[:_LONGEST_QUOTE]}" if error.said else ""
            cause, log = error.message + quote, error.log
        elif isinstance(error, FedraError) or not of_any_kind:
            raise
        else:
            cause, log = summary_of(error), log_of(error)
        raise BackendError(f"{what} {cause}\n  The full log is {write_log(log, folder)}") from None


def write_log(log: str, folder: Path | None) -> Path:
    folder = Path(tempfile.mkdtemp(prefix="fedra-")) if folder is None else folder
    folder.mkdir(parents=True, exist_ok=True)
    write_atomically(folder / "compile.log", [log.encode(errors="replace")])
    return folder / "compile.log"
