"""The way to one actor, through the restarts that Ray gives it."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

import attrs
import numpy as np
import ray

from fedra.backends import registry
from fedra.errors import ExecutionError, FedraError, RefusedError, WorkerError, WorkerLostError
from fedra.executors import tasks
from fedra.executors.context import current_call
from fedra.executors.federating.fleet import backoff
from fedra.executors.federating.worker_proxy import REVISION
from fedra.executors.ray.messages import Greeting, Operation, Reply, Request
from fedra.executors.ray.ray_session import Session
from fedra.serialization import worker_pb2 as pb
from fedra.serialization.failures import decode_error
from fedra.version import __version__
from fedra.worker.actor import Actor, Settings

_BEATS_PER_TIMEOUT = 4
# Requests wait for the device inside the actor, so that none keeps a heartbeat out.
_MAX_REQUESTS = 100_000

_RemoteActor: Any = ray.remote(max_restarts=-1)(Actor)
_log = logging.getLogger("fedra.driver")


@attrs.define(eq=False)
class Life:
    """The time from an actor's greeting until it is lost, and with it all its entries.

    Attributes:
        loss: Gives the reason that it is over.
        released: The entries to drop, which go with the next message. Any thread may add to it.
    """

    greeting: Greeting
    loss: asyncio.Future[str] = attrs.field(factory=asyncio.Future)
    released: deque[int] = attrs.field(factory=deque)

    def end(self, reason: str) -> WorkerLostError:
        if not self.loss.done():
            self.loss.set_result(reason)
        return WorkerLostError(self.loss.result())

    def take_released(self) -> list[int]:
        return [self.released.popleft() for _ in range(len(self.released))]


class ActorConnection:
    """Creates an actor and watches it. Use it on one event loop.

    Attributes:
        is_placed: Whether Ray has ever found it a node and started it.
        first_start: Gives None once it is ready, or the reason that it never will be.
        absent_since: When it was last lost.
    """

    room = None
    revision = REVISION

    def __init__(
        self,
        name: str,
        session: Session,
        settings: Settings,
        options: Mapping[str, Any],
        timeout: float,
    ) -> None:
        self.name = name
        self.lone_clients: Mapping[str, str] = {}  # A fleet of actors refuses equal ids.
        self.is_placed = False
        self.first_start = asyncio.Future[FedraError | None]()
        self.absent_since = -float("inf")
        self._session = session
        self._settings = settings
        self._timeout = timeout
        self._life: Life | None = None
        self._failure: FedraError | None = WorkerError("Ray has not started it.")
        self._actor = _RemoteActor.options(max_concurrency=_MAX_REQUESTS, **options).remote()
        self._watcher = asyncio.create_task(self._watch())

    @property
    def instance(self) -> str | None:
        return self._life.greeting.token if self._life else None

    @property
    def problem(self) -> FedraError | None:
        if (ending := self._session.ending) is not None:
            return ending
        if self._failure is None and self._life is not None and self._life.loss.done():
            return WorkerError(f"It was lost. {self._life.loss.result()}")
        return self._failure

    @property
    def backends(self) -> Sequence[str]:
        if (chosen := current_call().backends) is not None:
            return list(map(registry.announcement, registry.available(chosen)))
        return self._life.greeting.backends if self._life else ()

    @property
    def life(self) -> Life:
        if self._life is None or self.problem is not None:
            raise WorkerLostError(str(self.problem))
        return self._life

    def reconnect(self) -> None:
        """Ray restarts the actor by itself."""

    async def compute(
        self, life: Life, operations: Sequence[Operation], wanted: int, keep: object
    ) -> Reply:
        """One round trip. `keep` stays alive until the actor is done, even if this is cancelled."""
        backends = current_call().backends
        request = Request(life.greeting.token, operations, wanted, life.take_released(), backends)
        reference, answer = self._send("compute", request)
        answer.add_done_callback(lambda _: keep)
        try:
            await asyncio.wait([answer, life.loss], return_when=asyncio.FIRST_COMPLETED)
        finally:
            if not answer.done() and self._session.is_open:
                life.released.extend(request.released)  # The request may never arrive.
                ray.cancel(reference)
        if not answer.done():
            raise WorkerLostError(life.loss.result())
        try:
            return answer.result()
        except ray.exceptions.RayTaskError as error:
            raise _unexpected(error) from None
        except ray.exceptions.RayError as error:
            raise self._lose(life, _summary(error)) from None

    async def client_ids(self, dataset: str) -> np.ndarray:
        try:
            return await self._send("client_ids", dataset)[1]
        except ray.exceptions.RayError as error:
            raise WorkerLostError(_summary(error)).at(worker=self.name) from None

    async def close(self) -> None:
        await tasks.cancel([self._watcher])
        if self._life is not None:
            self._life.end("The runtime is closed.")
        if self._session.is_open:
            ray.kill(self._actor)

    async def _watch(self) -> None:
        pauses = backoff(limit=1.0)
        while True:
            try:
                self._life = life = Life(await self._greeting())
                self._failure, pauses = None, backoff(limit=1.0)
                if not self.first_start.done():
                    self.first_start.set_result(None)
                _log.info("Worker %s is ready.", self.name)
                await self._listen_to_heart(life)
                _log.info("Worker %s was lost. %s", self.name, life.loss.result())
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
        version = await self._send("version")[1]
        self.is_placed = True
        if version != __version__:
            raise RefusedError(
                f"Its node has Fedra {version}, and the driver {__version__}. Install the same."
            )
        greeting: Greeting | bytes = await self._send("greet", self._settings)[1]
        if isinstance(greeting, bytes):
            raise decode_error(pb.Error.FromString(greeting))
        for path, stamp in self._life.greeting.stamps.items() if self._life else ():
            if greeting.stamps[path] != stamp:
                raise RefusedError(
                    f"It has restarted, and {path} has changed since it first read it. "
                    "Make a new runtime to use the new data."
                )
        return greeting

    async def _listen_to_heart(self, life: Life) -> None:
        """Returns when the life is over. Ray notices a process that dies, but not a frozen one."""
        pause = self._timeout / _BEATS_PER_TIMEOUT
        while not (await asyncio.wait([life.loss], timeout=pause))[0]:
            _, beat = self._send("heartbeat", life.greeting.token, life.take_released())
            # Counted, not timed, so that a stall of the driver is not blamed on the actor.
            for _ in range(_BEATS_PER_TIMEOUT):
                await asyncio.wait(
                    [beat, life.loss], timeout=pause, return_when=asyncio.FIRST_COMPLETED
                )
            if life.loss.done():
                return
            if not beat.done():
                self._lose(life, f"It was silent for {self._timeout:g} s (timeout).")
                self._session.require_open()
                ray.kill(self._actor, no_restart=False)
            elif (error := beat.exception()) or not beat.result():
                self._lose(life, _summary(error) if error else "It has restarted.")

    def _send(self, method: str, *arguments: Any) -> tuple[Any, asyncio.Future[Any]]:
        self._session.require_open()
        reference = getattr(self._actor, method).remote(*arguments)
        answer = asyncio.wrap_future(reference.future())
        # A failure that comes after its waiter has left is of no interest.
        answer.add_done_callback(lambda done: done.cancelled() or done.exception())
        return reference, answer

    def _lose(self, life: Life, reason: str) -> WorkerLostError:
        if not life.loss.done():
            self.absent_since = time.monotonic()
        return life.end(reason)

    def _give_up(self, error: FedraError) -> None:
        self._failure = RefusedError(error.message)
        if self._life is not None:
            self._life.end(error.message)
        if not self.first_start.done():
            self.first_start.set_result(error.at(worker=self.name))


def _unexpected(error: ray.exceptions.RayTaskError) -> ExecutionError:
    return ExecutionError(
        f"The actor met an unexpected {type(error.cause).__name__}.", detail=error.traceback_str
    )


def _summary(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split()):.300}"
