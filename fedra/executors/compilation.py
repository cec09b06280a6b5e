"""Chooses a backend for each leaf and a path for each stage, and keeps what is compiled."""

import functools
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import TypeVar

import attrs
import cachetools

from fedra.backends.protocol import Backend, Executable, FusingBackend
from fedra.data.columns import Records, layout_of
from fedra.errors import BackendError
from fedra.ir.leaf import Leaf
from fedra.planner.stages import ClientStage, ServerStage
from fedra.planner.steps import Loop

Runnable = ServerStage | ClientStage
T = TypeVar("T")


@attrs.frozen
class Route:
    """How a stage runs: the backend of each of its leaves, and that which fuses it, if any."""

    leaves: tuple[tuple[Leaf, Backend], ...]
    fused_by: FusingBackend | None

    @property
    def backend_names(self) -> tuple[str, ...]:
        backends = [self.fused_by] if self.fused_by else [backend for _, backend in self.leaves]
        return tuple(dict.fromkeys(backend.name for backend in backends))


class Compiler:
    """Safe to use from several threads. Each thing is compiled once, even then."""

    def __init__(self, capacity: int = 256) -> None:
        self.route = _memoized(_route, capacity, lambda stage, backends: (stage.digest, backends))
        self._compiled = _memoized(lambda key, build: build(), capacity, lambda key, build: key)

    def leaves(self, route: Route) -> dict[str, Executable]:
        return {
            leaf.digest: self._compiled(
                (leaf.digest, backend), functools.partial(backend.compile, leaf)
            )
            for leaf, backend in route.leaves
        }

    def server_stage(self, stage: ServerStage, backend: FusingBackend) -> Executable:
        return self._compiled((stage.digest, backend), lambda: backend.fuse_server_stage(stage))

    def client_stage(
        self, stage: ClientStage, backend: FusingBackend, shard: Records
    ) -> Executable:
        key = (stage.digest, backend, layout_of(shard))
        return self._compiled(key, lambda: backend.fuse_client_stage(stage, shard))


def _memoized(
    function: Callable[..., T], capacity: int, key: Callable[..., Hashable]
) -> Callable[..., T]:
    return cachetools.cached(cachetools.LRUCache(capacity), key, condition=threading.Condition())(
        function
    )


def _route(stage: Runnable, backends: Sequence[Backend]) -> Route:
    leaves = tuple((leaf, _backend_for(leaf, backends)) for leaf in stage.leaves)
    chosen = {backend for _, backend in leaves}
    # Without a loop there is nothing to gain, and the leaves may be compiled already.
    has_loop = isinstance(stage, ClientStage) or any(isinstance(s, Loop) for s in stage.block.steps)
    fusing = (
        backend
        for backend in backends
        if has_loop
        and chosen <= {backend}
        and isinstance(backend, FusingBackend)
        and backend.can_fuse(stage)
    )
    return Route(leaves, next(fusing, None))


def _backend_for(leaf: Leaf, backends: Sequence[Backend]) -> Backend:
    reasons = []
    for backend in backends:
        reason = backend.why_not(leaf)
        if reason is None:
            return backend
        reasons.append(f"{backend.name}: {reason}")
    raise BackendError("\n  ".join([f"No backend can run {leaf.name}.", *reasons]))
