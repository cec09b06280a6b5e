"""Shares what has been compiled or loaded among calls and threads."""

import queue
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import cachetools

from fedra.backends.protocol import Cancellation, CompileError, Executable, summary_of
from fedra.errors import BackendError

Key = TypeVar("Key", bound=Hashable)
T = TypeVar("T")

_SHAPES_KEPT = 64


def once_each(build: Callable[[Key], T]) -> Callable[[Key], T]:
    """Remembers what `build` gives for recent keys, or that it fails, across threads."""

    @cachetools.cached(
        cachetools.LRUCache(_SHAPES_KEPT), lambda key: key, condition=threading.Condition()
    )
    def outcome(key: Key) -> T | BackendError:
        try:
            return build(key)
        except BackendError as error:
            return error.with_traceback(None)
        except Exception as error:  # Each library has its own kinds.
            return BackendError("compiling failed", detail=summary_of(error))

    def built(key: Key) -> T:
        result = outcome(key)
        if isinstance(result, BackendError):
            raise CompileError(result.message, detail=result.detail) from result
        return result

    return built


def pooled(make: Callable[[], Executable]) -> Executable:
    """Gives each thread that calls at the same time an executable of its own."""
    idle: queue.SimpleQueue[Executable] = queue.SimpleQueue()
    idle.put(make())

    def run(arguments: Sequence[Any], cancellation: Cancellation) -> Sequence[Any]:
        try:
            executable = idle.get_nowait()
        except queue.Empty:
            executable = make()
        results = executable(arguments, cancellation)
        idle.put(executable)
        return results

    return run
