"""The driver's connection to one actor, through the restarts that Ray gives it."""

import asyncio
import secrets
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import ray

from fedra.backends import registry
from fedra.errors import ExecutionError, FedraError, RefusedError, WorkerError, WorkerLostError
from fedra.executors import tasks
from fedra.executors.context import current_call
from fedra.executors.federating.fleet import backoff
from fedra.executors.ray.links import UNLIMITED, Envelope, LinkToActor, summary_of
from fedra.executors.ray.object_store import ObjectStore
from fedra.executors.ray.ray_session import RaySession
from fedra.executors.ray.start_up import Greeting, Settings
from fedra.executors.remote.connections import WorkerConnection
from fedra.executors.remote.greeting import hello
from fedra.serialization import worker_pb2 as pb
from fedra.serialization.failures import decode_error
from fedra.version import __version__

_BEATS_PER_TIMEOUT = 4


class ActorConnection(WorkerConnection):
    """A connection that creates an actor, and opens a new session each time that it starts.

    Attributes:
        is_placed: Whether Ray has ever found it a node and started it.
        first_start: Gives None once it is ready, or the reason that it never will be.
        absent_since: When it was last lost.
    """

    def __init__(
        self,
        name: str,
        ray_session: RaySession,
        store: ObjectStore,
        settings: Settings,
        *,
        create_actor: Callable[[str], Any],
        room: int,
        timeout: float,
    ) -> None:
        super().__init__(name)
        self.room = room
        self.peer_address = f"fedra-{secrets.token_hex(16)}"
        self.is_placed = False
        self.first_start = asyncio.Future[FedraError | None]()
        self.absent_since = -float("inf")
        self._ray_session = ray_session
        self._store = store
        self._settings = settings
        self._timeout = timeout
        self._stamps: Mapping[str, tuple[int, int]] = {}
        self._failure = WorkerError("Ray has not started it.")
        self._actor = create_actor(self.peer_address)
        self._watcher = asyncio.create_task(self._watch())

    @property
    def problem(self) -> FedraError | None:
        return self._ray_session.ending or super().problem

    @property
    def backends(self) -> Sequence[str]:
        if (chosen := current_call().backends) is not None:
            return list(map(registry.announcement, registry.available(chosen)))
        return super().backends

    async def client_ids(self, dataset: str) -> np.ndarray:
        try:
            return await self._send("client_ids", dataset)
        except ray.exceptions.RayError as error:
            raise WorkerLostError(summary_of(error)).at(worker=self.name) from None

    async def close(self) -> None:
        await tasks.cancel([self._watcher])
        if self._ray_session.is_open:
            ray.kill(self._actor)

    async def _watch(self) -> None:
        pauses = backoff(limit=1.0)
        while True:
            try:
                await self._hold_session_after(await self._greeting())
                pauses = backoff(limit=1.0)
            except FedraError as error:
                return self._give_up(error)
            except ray.exceptions.RayTaskError as error:
                return self._give_up(_unexpected(error))
            except ray.exceptions.RayError as error:
                if not self.first_start.done():
                    advice = "Each node needs Fedra installed, and memory for its actors' data."
                    return self._give_up(
                        WorkerError(f"The actor did not start. {advice}", detail=str(error))
                    )
            await asyncio.sleep(next(pauses))

    async def _greeting(self) -> Greeting:
        version = await self._send("version")
        self.is_placed = True
        if version != __version__:
            raise RefusedError(
                f"Its node has Fedra {version}, and the driver {__version__}. Install the same."
            )
        greeting: Greeting | bytes = await self._send("greet", self._settings)
        if isinstance(greeting, bytes):
            raise decode_error(pb.Error.FromString(greeting))
        for path, stamp in self._stamps.items():
            if greeting.stamps[path] != stamp:
                raise RefusedError(
                    f"It has restarted, and {path} has changed since it first read it. "
                    "Make a new runtime to use the new data."
                )
        self._stamps = greeting.stamps
        return greeting

    async def _hold_session_after(self, greeting: Greeting) -> None:
        link = LinkToActor(greeting.token, self._post, self._store)
        actor = hello(
            instance=greeting.token,
            backends=greeting.backends,
            cache_bytes=self.room,
            max_message_bytes=UNLIMITED,
        )
        if not self.first_start.done():
            self.first_start.set_result(None)
        heart = asyncio.create_task(self._listen_to_heart(link, greeting.token))
        try:
            await self.hold_session(link, actor)
        finally:
            self.absent_since = time.monotonic()
            await tasks.cancel([heart])

    async def _listen_to_heart(self, link: LinkToActor, token: str) -> None:
        """Ends the link if the actor goes silent, since Ray does not notice a frozen process."""
        pause = self._timeout / _BEATS_PER_TIMEOUT
        while True:
            await asyncio.sleep(pause)
            if ending := self._ray_session.ending:
                return link.end(ending.message)
            beat = self._send("heartbeat", token)
            # Counted, not timed, so that a stall of the driver is not blamed on the actor.
            for _ in range(_BEATS_PER_TIMEOUT):
                await asyncio.wait([beat], timeout=pause)
            if not beat.done():
                if self._ray_session.is_open:
                    ray.kill(self._actor, no_restart=False)
                return link.end(f"It was silent for {self._timeout:g} s (timeout).")
            if (error := beat.exception()) or not beat.result():
                return link.end(summary_of(error) if error else "It has restarted.")

    def _post(self, envelope: Envelope) -> asyncio.Future[Any]:
        if ending := self._ray_session.ending:
            raise WorkerLostError(ending.message)
        return self._send("compute", envelope)

    def _send(self, method: str, *arguments: Any) -> asyncio.Future[Any]:
        self._ray_session.require_open()
        answer = asyncio.wrap_future(getattr(self._actor, method).remote(*arguments).future())
        # A failure that comes after its waiter has left is of no interest.
        answer.add_done_callback(lambda done: done.cancelled() or done.exception())
        return answer

    def _give_up(self, error: FedraError) -> None:
        self._failure = RefusedError(error.message)
        if not self.first_start.done():
            self.first_start.set_result(error.at(worker=self.name))


def _unexpected(error: ray.exceptions.RayTaskError) -> ExecutionError:
    return ExecutionError(
        f"The actor met an unexpected {type(error.cause).__name__}.", detail=error.traceback_str
    )
