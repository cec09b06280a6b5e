"""Shares what has been compiled or loaded among calls and threads, on a driver or a worker."""

import queue
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import cachetools

from fedra.backends.protocol import Cancellation, CompileError, Executable, summary_of
from fedra.errors import BackendError

Key = TypeVar("Key", bound=Hashable)
T = TypeVar("T")

# A backend that compiles for each shape of its arguments keeps up to this many executables.
SHAPES_KEPT = 64


def once_each(build: Callable[[Key], T]) -> Callable[[Key], T]:
    """Wraps `build` so that it runs once for each recent key, even if several threads ask.

    A failure is remembered too, and is raised as a `CompileError` each time.
    """

    @cachetools.cached(
        cachetools.LRUCache(SHAPES_KEPT), lambda key: key, condition=threading.Condition()
    )
    def outcome(key: Key) -> T | BackendError:
        try:
            return build(key)
        except BackendError as error:
            return error.with_traceback(None)
        except Exception as error:  # Each library has its own exception classes.
            return BackendError("compiling failed", detail=summary_of(error))

    def built(key: Key) -> T:
        result = outcome(key)
        if isinstance(result, BackendError):
            raise CompileError(result.message, detail=result.detail) from result
        return result

    return built


def fresh_each_call(make: Callable[[], Executable]) -> Executable:
    """An executable that uses `make` for each call, so that no call's state reaches the next."""

    def run(arguments: Sequence[Any], cancellation: Cancellation) -> Sequence[Any]:
        return make()(arguments, cancellation)

    return run


def pooled(make: Callable[[], Executable]) -> Executable:
    """A thread-safe executable, which uses `make` to give each concurrent call its own instance."""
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
