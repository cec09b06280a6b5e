"""Caches the routes of stages and what is compiled for them, on a driver or a worker.

An executable whose backend fails is dropped from the cache.
"""

import functools
import threading
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import CancelledError
from typing import Any, TypeVar

import cachetools
import numpy as np

from fedra.backends.protocol import (
    Backend,
    Cancellation,
    CompileError,
    Executable,
    SpreadingBackend,
    summary_of,
)
from fedra.backends.reuse import SHAPES_KEPT
from fedra.errors import BackendError, ExecutionError, FormatError
from fedra.executors.device.program_memory import ProgramMemory, compiled_size_of
from fedra.executors.device.routing import BackendFailure, Route, Runnable, route_of
from fedra.ir.leaf import Leaf
from fedra.planner.stages import ClientStage, ServerStage
from fedra.values.columns import Atom, Column, Nested, Records, Reshaped, Sliced, Stacked, layout_of

T = TypeVar("T")

# These are not the backend's fault. Any other exception means that the backend has failed.
_NOT_BACKEND_FAILURES = (CancelledError, ExecutionError, FormatError)
# One executable of these backends serves all shapes, so its memory is counted once.
_FOR_ALL_SHAPES = ("numpy", "tensorflow", "torch")


class BackendFailedError(Exception):
    """A signal that a backend has failed, and that the next one should be tried."""

    def __init__(self, digest: str, backend: Backend, cause: Exception) -> None:
        if isinstance(cause, BackendError):
            self.failure = BackendFailure(digest, backend, cause.message, cause.detail)
        else:
            self.failure = BackendFailure(digest, backend, "it failed", summary_of(cause))


class Compiler:
    """A cache of routes and executables. Each is made only once, even if several threads ask.

    Where a method takes the index of a `shard`, that picks one of the backend's devices.

    Args:
        capacity: How many routes to keep, and how many executables.
        memory: If given, it limits the bytes that they take too.
    """

    def __init__(self, capacity: int = 256, memory: ProgramMemory | None = None) -> None:
        self._memory = memory
        self._routes: Any = _memoized(self._new_route, capacity, _route_key)
        self.devices: Any = functools.lru_cache(capacity)(_devices_of)
        self._compiled: Any = _memoized(self._guarded, capacity, lambda key, *_: key)

    def route(
        self, stage: Runnable, backends: tuple[Backend, ...], failures: tuple[BackendFailure, ...]
    ) -> Route:
        route = self._routes(stage, backends, failures)
        if self._memory is not None:
            self._memory.use_plan(stage.function)
        return route

    def device(self, backend: Backend, shard: int) -> tuple[str | None, Any]:
        """The name of a shard's device, if it is known, and the backend on that device."""
        devices = self.devices(backend)
        return devices[shard % len(devices)]

    def leaves(self, route: Route, shard: int = 0) -> dict[str, Executable]:
        """The executable of each leaf of a route, by the leaf's digest."""
        executables = {}
        for leaf, backend in route.leaves:
            placed = self.device(backend, shard)[1]
            build = functools.partial(placed.compile, leaf)
            key = (leaf.digest, backend, placed)
            executables[leaf.digest] = self._executable(route.stage, leaf, key, build)
        return executables

    def server_stage(self, stage: ServerStage, backend: Backend) -> Executable:
        build = functools.partial(self.device(backend, 0)[1].fuse_server_stage, stage)
        return self._executable(stage, stage, (stage.digest, backend), build)

    def client_stage(
        self, stage: ClientStage, backend: Backend, records: Records, shard: int = 0
    ) -> Executable:
        placed = self.device(backend, shard)[1]
        key = (stage.digest, backend, placed, layout_of(records))
        return self._executable(stage, stage, key, lambda: placed.fuse_client_stage(stage, records))

    def _new_route(
        self, stage: Runnable, backends: tuple[Backend, ...], failures: tuple[BackendFailure, ...]
    ) -> Route:
        route = route_of(stage, backends, failures)
        if self._memory is not None:  # A route keeps its program alive, so they go together.
            key = _route_key(stage, backends, failures)
            drop = functools.partial(_drop, self._routes, key)
            self._memory.use(stage.function, key, lambda: 0, drop)
        return route

    def _executable(
        self,
        stage: Runnable,
        source: Runnable | Leaf,
        key: tuple[Any, ...],
        build: Callable[[], Executable],
    ) -> Executable:
        """The executable of a stage or of one of its leaves, counted towards the memory limit.

        `key` starts with the digest of `source`, and then the backend.
        """
        executable = self._compiled(key, build)
        if (memory := self._memory) is None:
            return executable
        size = functools.partial(compiled_size_of, source)
        drop = functools.partial(_drop, self._compiled, key)
        memory.use(stage.function, key, size, drop)
        backend = key[1]
        if backend.name in _FOR_ALL_SHAPES:
            return executable

        def run(arguments: Sequence[Any], cancellation: Cancellation) -> Sequence[Any]:
            variant = hash(tuple(map(_shape_of, arguments))) % SHAPES_KEPT
            memory.use(stage.function, (key, variant), size, drop)
            return executable(arguments, cancellation)

        return run

    def _guarded(self, key: tuple[Any, ...], build: Callable[[], Executable]) -> Executable:
        """Builds an executable that raises `BackendFailedError` if its backend fails.

        If the backend fails to build it, that error is raised at each call.
        """
        digest, backend, *_ = key
        try:
            executable = build()
        except _NOT_BACKEND_FAILURES:
            raise
        except Exception as error:
            return functools.partial(_fail, digest, backend, error.with_traceback(None))

        def run(arguments: Sequence[Any], cancellation: Cancellation) -> Sequence[Any]:
            try:
                return executable(arguments, cancellation)
            except _NOT_BACKEND_FAILURES:
                raise
            except Exception as error:
                # An executable that cannot be compiled for these shapes may still serve others.
                if not isinstance(error, CompileError):
                    _drop(self._compiled, key)
                raise BackendFailedError(digest, backend, error) from error

        return run


def _route_key(stage: Runnable, *rest: Any) -> Hashable:
    return (stage.digest, *rest)


def _shape_of(argument: Atom | Column) -> Hashable:
    """A summary of an argument's shape, such that a new summary may need a new compile.

    An engine pads the number of records to a power of two, but does not pad their tensors.
    """
    match argument:
        case Records():
            return argument.count.bit_length(), *map(_shape_of, argument.columns)
        case Nested():
            return _shape_of(argument.elements)
        case Sliced() | Reshaped():
            return np.unique(argument.lengths).tobytes()
        case Stacked():
            return argument.data.shape[1:]
    return np.shape(argument)


def _drop(memoized: Any, key: Hashable) -> None:
    with memoized.cache_lock:
        memoized.cache.pop(key, None)


def _fail(digest: str, backend: Backend, cause: Exception, *_: Any) -> Sequence[Any]:
    raise BackendFailedError(digest, backend, cause)


def _devices_of(backend: Backend) -> list[tuple[str | None, Backend]]:
    if isinstance(backend, SpreadingBackend):
        return list(backend.by_device().items())
    return [(None, backend)]


def _memoized(
    function: Callable[..., T], capacity: int, key: Callable[..., Hashable]
) -> Callable[..., T]:
    cache = cachetools.LRUCache[Hashable, T](capacity)
    return cachetools.cached(cache, key, condition=threading.Condition())(function)
