"""Starts the actors of one runtime, from the driver, and ends them."""

import asyncio
import math
import time
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import ray

from fedra.data.tables import file_shares
from fedra.errors import RefusedError, WorkerError
from fedra.executors.caching import CachingExecutor
from fedra.executors.context import current_call
from fedra.executors.federating.fleet import Fleet
from fedra.executors.protocol import Callee
from fedra.executors.ray.connection import ActorConnection
from fedra.executors.ray.object_store import ObjectStore
from fedra.executors.ray.ray_session import RaySession
from fedra.executors.ray.start_up import Settings
from fedra.executors.remote.members import member_over
from fedra.executors.tasks import concurrently

# How long a process may take to start, on a cluster that seems to have room for it.
_START_SECONDS = 60.0
# Requests wait for the device inside the actor, so that none keeps a heartbeat out.
_MAX_REQUESTS = 100_000


class ActorFleet(Fleet):
    """A fleet whose workers are Ray actors. Closing it ends them, and leaves Ray's session."""

    def __init__(self, session: RaySession, actor_class: type) -> None:
        super().__init__([])
        self._session = session
        self._actor_class: Any = ray.remote(max_restarts=-1)(actor_class)
        self._store = ObjectStore(session)
        self._connections: list[ActorConnection] = []

    async def start(
        self,
        settings: Sequence[Settings],
        resources: Mapping[str, float],
        timeout: float,
        min_workers: int | None,
    ) -> None:
        """Creates an actor for each of the settings, and returns when they are ready."""
        least, room = min_workers or len(settings), self._session.capacity(resources)
        if room < least and not self._session.can_grow:
            raise _no_room(f"This machine has room for {room}", least, resources)

        # Together, the actors of a node may keep half of its object store mapped.
        actors_at_each = math.ceil(len(settings) / self._session.node_count())
        cache_bytes = self._store.size // (2 * actors_at_each)

        def create_actor(name: str) -> Any:
            options = {"name": name, "max_concurrency": _MAX_REQUESTS, **_options(resources)}
            return self._actor_class.options(**options).remote()

        for index, own in enumerate(settings):
            connection = ActorConnection(
                f"actor-{index}",
                self._session,
                self._store,
                own,
                create_actor=create_actor,
                room=cache_bytes,
                timeout=timeout,
            )
            self._connections.append(connection)
            self.members.append(member_over(connection, _ValueCache))
        placed = await self._placed(room, timeout)
        await concurrently(map(_until_ready, placed))
        if len(placed) < least:
            raise _no_room(f"Ray has started {len(placed)}", least, resources)
        for dataset in settings[0].datasets:
            ids: list[np.ndarray] = await concurrently(c.client_ids(dataset) for c in placed)
            file_shares.require_distinct(ids, dataset)

    async def close(self) -> None:
        try:
            await super().close()
            self._store.clear()
        finally:
            self._session.leave()

    def _is_settled(self) -> bool:
        """A call waits for Ray to restart an actor, since all the data would move otherwise."""
        call = current_call()
        return call.min_workers is not None or not any(
            connection.problem is not None
            and not isinstance(connection.problem, RefusedError)
            and time.monotonic() < connection.absent_since + call.timeout
            for connection in self._connections
        )

    async def _placed(self, room: int, timeout: float) -> list[ActorConnection]:
        """Waits until all have started or failed to, or none has for some time."""
        placed: list[ActorConnection] = []
        latest = time.monotonic()
        while len(placed) < len(self._connections):
            patience = max(timeout, _START_SECONDS) if len(placed) < room else timeout
            if time.monotonic() > latest + patience:
                break
            await asyncio.sleep(0.05)
            now = [c for c in self._connections if c.is_placed or c.first_start.done()]
            if len(now) > len(placed):
                placed, latest = now, time.monotonic()
        return placed


class _ValueCache(CachingExecutor):
    """A cache that leaves values at an actor, and reuses no result."""

    async def _is_pure(self, function: Callee) -> bool:
        return False


async def _until_ready(connection: ActorConnection) -> None:
    if error := await asyncio.shield(connection.first_start):
        raise error


def _options(resources: Mapping[str, float]) -> dict[str, Any]:
    """Ray's own resources have options of their own."""
    custom = dict(resources)
    return {
        "num_cpus": custom.pop("CPU", 0),
        "num_gpus": custom.pop("GPU", 0),
        "memory": custom.pop("memory", None),
        "resources": custom,
    }


def _no_room(finding: str, least: int, resources: Mapping[str, float]) -> WorkerError:
    return WorkerError(
        f"{finding} of the {least} actors, which each need {dict(resources)}. Ask for fewer "
        "workers or resources, close other runtimes, or raise the timeout if the cluster can grow."
    )
