"""The probe's child process, which tries ops. Its arguments are a backend and a file descriptor."""

import importlib
import json
import sys
from collections.abc import Mapping
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

from fedra.backends import registry
from fedra.backends.agreement import agree
from fedra.backends.edge.capabilities.inputs import Case
from fedra.backends.edge.capabilities.tables import Verdict
from fedra.backends.edge.isolated.children import ChildDiedError
from fedra.backends.protocol import Backend, Cancellation
from fedra.backends.tensorflow.importing import keep_tensorflow_alone
from fedra.formats.effects import EXECUTORCH_FORMAT

# The tolerance for each size of real number, in bytes. Each is tight enough to notice a backend
# that computes in the next smaller dtype.
_TOLERANCES = {2: 6e-2, 4: 1e-4, 8: 1e-9}


def serve(backend: Backend, connection: Connection) -> None:
    reads_torch = EXECUTORCH_FORMAT in getattr(backend, "formats", ())
    module = "torch_samples" if reads_torch else "graph_samples"
    samples = importlib.import_module(f"{__package__}.{module}")
    while True:
        match json.loads(connection.recv_bytes()):
            case {"op": op, "dtypes": chosen}:
                verdict = None
                for case in samples.cases_of(op, chosen):
                    if (verdict := verdict_of(backend, case)) is not Verdict.FAILS:
                        break
                answer: Mapping[str, Any] = {"verdict": verdict}
            case {"op": op}:
                answer = {"attributes": samples.attributes_of(op)}
            case _:
                answer = {"ops": samples.OPS}
        connection.send_bytes(json.dumps(answer).encode())


def verdict_of(backend: Backend, case: Case) -> Verdict:
    """Compiles the op and also runs it, since some ops compile and then fail."""
    try:
        results = backend.compile(case.leaf)(case.arguments, Cancellation())
    except Exception as error:
        is_crash = ChildDiedError in (type(error), type(error.__cause__))
        return Verdict.CRASHES if is_crash else Verdict.FAILS
    agrees = len(results) == len(case.expected) and all(map(_agree, results, case.expected))
    return Verdict.WORKS if agrees else Verdict.WRONG


def _agree(actual: np.ndarray, expected: np.ndarray) -> bool:
    return agree(actual, expected, _TOLERANCES.get(expected.real.dtype.itemsize, 0))


if __name__ == "__main__":
    keep_tensorflow_alone()
    try:
        serve(registry.to_backend(sys.argv[1]), Connection(int(sys.argv[2])))
    except (EOFError, ConnectionError):
        sys.exit()
