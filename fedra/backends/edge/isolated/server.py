"""The main program of a child process: `python server.py ENGINE.py DESCRIPTOR`.

It may run under another Python, so it does not import Fedra. The engine's file defines `load(model,
**options)`, which returns a function from a list of arrays to a list of arrays.
"""

import json
import os
import runpy
import select
import sys
import threading
from multiprocessing.connection import Connection
from typing import Any

import numpy as np


def serve(engine: str, connection: Connection) -> None:
    load = runpy.run_path(engine)["load"]
    models: dict[str, Any] = {}
    while True:
        request = json.loads(connection.recv_bytes())
        blobs = [connection.recv_bytes() for _ in range(request["blobs"])]
        answer: dict[str, Any] = {}
        results = []
        try:
            if "options" in request:
                models[request["model"]] = load(blobs[0], **request["options"])
            elif "arrays" in request:
                results = models[request["model"]](list(map(_array, blobs, request["arrays"])))
                answer["arrays"] = [(result.dtype.name, result.shape) for result in results]
        except Exception as error:
            answer["error"] = f"{type(error).__name__}: {error}"
        sys.stdout.flush()
        connection.send_bytes(json.dumps({**answer, "blobs": len(results)}).encode())
        for result in results:
            connection.send_bytes(result.tobytes())


def _array(blob: bytes, spec: tuple[str, list[int]]) -> np.ndarray:
    return np.frombuffer(blob, spec[0]).reshape(spec[1]).copy()


def _end_with_parent(descriptor: int) -> None:
    """Exits when the socket closes, so that an endless model cannot outlive a killed parent."""
    hang_up = select.poll()
    hang_up.register(descriptor, select.POLLHUP)
    hang_up.poll()
    os._exit(0)


if __name__ == "__main__":
    threading.Thread(target=_end_with_parent, args=[int(sys.argv[2])], daemon=True).start()
    try:
        serve(sys.argv[1], Connection(int(sys.argv[2])))
    except (EOFError, ConnectionError):
        sys.exit()
