"""Makes executables whose models run in a pool of child processes, on a driver or a worker."""

import contextlib
import functools
import json
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fedra.backends.edge.isolated.children import Child, ChildDiedError
from fedra.backends.protocol import Cancellation, Executable
from fedra.errors import BackendError
from fedra.values import arrays
from fedra.values.digests import digest_of

_FOLDER = Path(__file__).parent
# A child keeps every model that it has loaded, so it is replaced after this many.
_MODELS_PER_CHILD = 64


class Engine:
    """A pool of children that run `NAME_engine.py`, with one Python and fixed options."""

    def __init__(self, name: str, python: str, shares_modules: bool, options: str) -> None:
        command = [python, "-P", str(_FOLDER / "server.py"), str(_FOLDER / f"{name}_engine.py")]
        self._start = functools.partial(Child, command, shares_modules)
        self._options = json.loads(options)
        self._idle: list[tuple[Child, set[str]]] = []

    def load(
        self,
        model: bytes,
        is_stateful: bool = False,
        show: Callable[[str], None] | None = None,
        settings: Mapping[str, Any] | None = None,
    ) -> Executable:
        """Loads a model in one child now, and in others as calls need them.

        Args:
            is_stateful: Whether to load the model afresh for each call.
            show: Gets the lines that the model prints.
            settings: More options, for this model alone.
        """
        options = {**self._options, **(settings or {})}
        key = digest_of(model, json.dumps(options))

        def prepare(child: Child, loaded: set[str]) -> None:
            if is_stateful or key not in loaded:
                request = {"model": key, "options": options}
                _ask(child, request, [model], "it cannot load the model")
                loaded.add(key)

        def run(arguments: Sequence[Any], cancellation: Cancellation) -> list[np.ndarray]:
            request = {"model": key, "arrays": [(a.dtype.name, a.shape) for a in arguments]}
            try:
                with self._child() as (child, loaded), cancellation.calling(child.interrupt):
                    prepare(child, loaded)
                    if show:
                        child.new_output()
                    blobs = list(map(arrays.bytes_of, arguments))
                    answer, blobs = _ask(child, request, blobs, "the model failed")
                    if show:
                        for line in child.new_output().splitlines():
                            show(line)
            except ChildDiedError:
                cancellation.check()
                raise
            specs = zip(blobs, answer["arrays"], strict=True)
            return [np.frombuffer(blob, dtype).reshape(shape) for blob, (dtype, shape) in specs]

        with self._child() as (child, loaded):
            prepare(child, loaded)
        return run

    @contextlib.contextmanager
    def _child(self) -> Iterator[tuple[Child, set[str]]]:
        child, loaded = self._take()
        try:
            yield child, loaded
        finally:
            if child.is_alive and len(loaded) < _MODELS_PER_CHILD:
                self._idle.append((child, loaded))
            else:
                child.close()

    def _take(self) -> tuple[Child, set[str]]:
        """An idle or new child, and the keys of the models that it has loaded."""
        with contextlib.suppress(IndexError):  # Other threads may empty the list at any time.
            while True:
                child, loaded = self._idle.pop()
                if child.is_alive:
                    return child, loaded
                child.close()
        child = self._start()
        child.ask({})
        child.new_output()  # What its imports print would crowd out the text of an error.
        return child, set()


def engine(
    name: str, python: str, options: Mapping[str, Any], *, shares_modules: bool = True
) -> Engine:
    """The pool for these settings. A forked process gets its own, not its parent's."""
    return _engine(os.getpid(), name, python, shares_modules, json.dumps(options))


@functools.lru_cache(maxsize=8)
def _engine(process: int, name: str, python: str, shares_modules: bool, options: str) -> Engine:
    return Engine(name, python, shares_modules, options)


def _ask(child: Child, request: dict[str, Any], blobs: Any, failure: str) -> tuple[Any, list[Any]]:
    answer, blobs = child.ask(request, blobs)
    if "error" in answer:
        raise BackendError(failure, detail=f"{answer['error']}\n{child.new_output()}"[:800].strip())
    return answer, blobs
