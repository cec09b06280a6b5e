"""Keeps the routes of stages and what is compiled for them, and drops what fails."""

import functools
import threading
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import CancelledError
from typing import Any, TypeVar

import cachetools

from fedra.backends.protocol import (
    Backend,
    Cancellation,
    CompileError,
    Executable,
    SpreadingBackend,
    summary_of,
)
from fedra.data.columns import Records, layout_of
from fedra.errors import BackendError, ExecutionError, FormatError
from fedra.executors.routing import Route, Runnable, Setback, route_of
from fedra.planner.stages import ClientStage, ServerStage

T = TypeVar("T")

# Any other exception is the backend's own failure.
_NOT_THE_BACKENDS = (CancelledError, ExecutionError, FormatError)


class SetbackError(Exception):
    """A backend has failed, so the next should be tried."""

    def __init__(self, digest: str, backend: Backend, cause: Exception) -> None:
        if isinstance(cause, BackendError):
            self.setback = Setback(digest, backend, cause.message, cause.detail)
        else:
            self.setback = Setback(digest, backend, "it failed", summary_of(cause))


class Compiler:
    """Safe to use from several threads. Each thing is compiled once, even then.

    `shard` picks among the devices of a backend that has several.
    """

    def __init__(self, capacity: int = 256) -> None:
        self.route: Callable[[Runnable, tuple[Backend, ...], tuple[Setback, ...]], Route] = (
            _memoized(route_of, capacity, lambda stage, *rest: (stage.digest, *rest))
        )
        self._devices: Any = functools.lru_cache(capacity)(_devices_of)
        self._compiled: Any = _memoized(self._guarded, capacity, lambda key, *_: key)

    def device(self, backend: Backend, shard: int) -> tuple[str | None, Any]:
        """The name of a shard's device, if the backend tells it, and the backend on that device."""
        devices = self._devices(backend)
        return devices[shard % len(devices)]

    def leaves(self, route: Route, shard: int = 0) -> dict[str, Executable]:
        executables = {}
        for leaf, backend in route.leaves:
            placed = self.device(backend, shard)[1]
            build = functools.partial(placed.compile, leaf)
            key = (leaf.digest, backend, placed)
            executables[leaf.digest] = self._compiled(key, build)
        return executables

    def server_stage(self, stage: ServerStage, backend: Backend) -> Executable:
        placed = self.device(backend, 0)[1]
        return self._compiled((stage.digest, backend), lambda: placed.fuse_server_stage(stage))

    def client_stage(
        self, stage: ClientStage, backend: Backend, records: Records, shard: int = 0
    ) -> Executable:
        placed = self.device(backend, shard)[1]
        key = (stage.digest, backend, placed, layout_of(records))
        return self._compiled(key, lambda: placed.fuse_client_stage(stage, records))

    def _guarded(self, key: tuple[Any, ...], build: Callable[[], Executable]) -> Executable:
        """An executable that raises `SetbackError` if its backend fails, even to build it."""
        digest, backend, *_ = key
        try:
            executable = build()
        except _NOT_THE_BACKENDS:
            raise
        except Exception as error:
            return functools.partial(_fail, digest, backend, error.with_traceback(None))

        def run(arguments: Sequence[Any], cancellation: Cancellation) -> Sequence[Any]:
            try:
                return executable(arguments, cancellation)
            except _NOT_THE_BACKENDS:
                raise
            except Exception as error:
                # What would not compile for these shapes may still serve others.
                if not isinstance(error, CompileError):
                    with self._compiled.cache_lock:
                        self._compiled.cache.pop(key, None)
                raise SetbackError(digest, backend, error) from error

        return run


def _fail(digest: str, backend: Backend, cause: Exception, *_: Any) -> Sequence[Any]:
    raise SetbackError(digest, backend, cause)


def _devices_of(backend: Backend) -> list[tuple[str | None, Backend]]:
    if isinstance(backend, SpreadingBackend):
        return list(backend.by_device().items())
    return [(None, backend)]


def _memoized(
    function: Callable[..., T], capacity: int, key: Callable[..., Hashable]
) -> Callable[..., T]:
    return cachetools.cached(cachetools.LRUCache(capacity), key, condition=threading.Condition())(
        function
    )
