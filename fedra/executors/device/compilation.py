"""Keeps the routes of stages and what is compiled for them, and drops what fails."""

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
from fedra.errors import BackendError, ExecutionError, FormatError
from fedra.executors.device.program_memory import ProgramMemory, compiled_size_of
from fedra.executors.device.routing import BackendFailure, Route, Runnable, route_of
from fedra.ir.leaf import Leaf
from fedra.planner.stages import ClientStage, ServerStage
from fedra.values.columns import Atom, Column, Nested, Records, Reshaped, Sliced, Stacked, layout_of

T = TypeVar("T")

# An engine that compiles anew for each shape of its arguments keeps up to this many executables.
_SHAPES_KEPT = 64
# Any other exception is the backend's own failure.
_NOT_THE_BACKENDS = (CancelledError, ExecutionError, FormatError)


class BackendFailedError(Exception):
    """A backend has failed, so the next should be tried."""

    def __init__(self, digest: str, backend: Backend, cause: Exception) -> None:
        if isinstance(cause, BackendError):
            self.setback = BackendFailure(digest, backend, cause.message, cause.detail)
        else:
            self.setback = BackendFailure(digest, backend, "it failed", summary_of(cause))


class Compiler:
    """Safe to use from several threads. Each thing is compiled once, even then.

    `shard` picks among the devices of a backend that has several.

    Args:
        capacity: How many routes to keep, and how many executables.
        memory: If given, it bounds their bytes too.
    """

    def __init__(self, capacity: int = 256, memory: ProgramMemory | None = None) -> None:
        self._memory = memory
        self._routes: Any = _memoized(route_of, capacity, _route_key)
        self._devices: Any = functools.lru_cache(capacity)(_devices_of)
        self._compiled: Any = _memoized(self._guarded, capacity, lambda key, *_: key)

    def route(
        self, stage: Runnable, backends: tuple[Backend, ...], setbacks: tuple[BackendFailure, ...]
    ) -> Route:
        route = self._routes(stage, backends, setbacks)
        if self._memory is not None:
            key = _route_key(stage, backends, setbacks)
            self._memory.use_plan(stage.function)
            self._memory.use(stage.function, key, int, functools.partial(_drop, self._routes, key))
        return route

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

    def _executable(
        self,
        stage: Runnable,
        source: Runnable | Leaf,
        key: tuple[Any, ...],
        build: Callable[[], Executable],
    ) -> Executable:
        """The executable of a stage, or of one of its leaves, counted towards the memory."""
        executable = self._compiled(key, build)
        if (memory := self._memory) is None:
            return executable
        size = functools.partial(compiled_size_of, source)
        drop = functools.partial(_drop, self._compiled, key)
        memory.use(stage.function, key, size, drop)
        if key[1].name == "tensorflow":  # Its graphs serve all shapes.
            return executable

        def run(arguments: Sequence[Any], cancellation: Cancellation) -> Sequence[Any]:
            variant = hash(tuple(map(_shape_of, arguments))) % _SHAPES_KEPT
            memory.use(stage.function, (key, variant), size, drop)
            return executable(arguments, cancellation)

        return run

    def _guarded(self, key: tuple[Any, ...], build: Callable[[], Executable]) -> Executable:
        """An executable that raises `BackendFailedError` if its backend fails, even to build it."""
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
                    _drop(self._compiled, key)
                raise BackendFailedError(digest, backend, error) from error

        return run


def _route_key(stage: Runnable, *rest: Any) -> Hashable:
    return (stage.digest, *rest)


def _shape_of(argument: Atom | Column) -> Hashable:
    """What an engine may compile anew for. It pads the number of records, but not their tensors."""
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
    return cachetools.cached(cachetools.LRUCache(capacity), key, condition=threading.Condition())(
        function
    )
