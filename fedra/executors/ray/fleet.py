"""The actors of one runtime."""

import asyncio
import time
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fedra.data.tables import file_shares
from fedra.errors import RefusedError, WorkerError
from fedra.executors.context import current_call
from fedra.executors.federating.fleet import Fleet, Member
from fedra.executors.ray.connection import ActorConnection
from fedra.executors.ray.entries import SharedEntries
from fedra.executors.ray.executor import ActorExecutor
from fedra.executors.ray.ray_session import Session
from fedra.executors.tasks import concurrently
from fedra.worker.actor import Settings

# How long a process may take to start, on a cluster that seems to have room for it.
_START_SECONDS = 60.0


class ActorFleet(Fleet):
    """Closing it ends its actors, and leaves the session."""

    def __init__(self, session: Session) -> None:
        super().__init__([])
        self._session = session
        self._shared = SharedEntries(session)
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
        for index, own in enumerate(settings):
            connection = ActorConnection(
                f"actor-{index}", self._session, own, _options(resources), timeout
            )
            self._connections.append(connection)
            self.members.append(Member(ActorExecutor(connection, self._shared), connection))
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
            self._shared.clear()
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
