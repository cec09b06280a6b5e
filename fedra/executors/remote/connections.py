"""The driver's connection to one worker, which outlasts the sessions that come and go."""

import asyncio
import logging
import time
from collections.abc import Callable, Sequence

from fedra.errors import FedraError, WorkerError
from fedra.executors import tasks
from fedra.executors.federating.fleet import Connection, Dialling
from fedra.executors.remote import greeting
from fedra.executors.remote.addresses import Address
from fedra.executors.remote.credentials import Credentials
from fedra.executors.remote.link import Link
from fedra.executors.remote.session import Session
from fedra.serialization import worker_pb2 as pb

_log = logging.getLogger("fedra.driver")


class WorkerConnection(Connection):
    """A connection that has one session at a time. This base class waits for the worker to dial.

    Attributes:
        session: The latest session, which may be over.
        observers: Called when a session opens or ends. Either way, the worker's values are gone.
    """

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.instance, self.revision = None, 0
        self.session: Session | None = None
        self.observers: list[Callable[[], None]] = []
        self._failure: FedraError = WorkerError("It has not connected.")

    @property
    def backends(self) -> Sequence[str]:
        return self.session.worker.backends if self.session else ()

    @property
    def is_open(self) -> bool:
        return self.session is not None and self.session.loss is None

    @property
    def problem(self) -> FedraError | None:
        if self.session is None or not self.is_open:
            return self._failure
        return WorkerError("It is shutting down.") if self.session.is_draining else None

    async def hold_session(self, link: Link, worker: pb.Hello) -> None:
        """Opens a session with a worker that has said hello, and returns when it is over."""
        self.name, self.instance = worker.name or self.name, worker.instance
        self.room, self.revision = worker.cache_bytes, worker.revision
        self.lone_clients, self.needs_signed_peers = worker.lone_clients, worker.needs_signed_peers
        self.session = session = Session(link, worker)
        _log.info("Worker %s has joined.", self.name)
        self._notify()
        try:
            await session.run()
        finally:
            _log.info("Worker %s has left. %s", self.name, session.loss)
            self._failure = WorkerError(f"It was lost. {session.loss}")
            self._notify()

    def note_refusal(self, error: FedraError) -> None:
        """Says why the worker is away. Calls still wait for it to bring a new certificate."""
        self._failure = WorkerError(error.message)

    async def close(self) -> None:
        """The session belongs to whoever accepted it."""

    def _notify(self) -> None:
        for observer in self.observers:
            observer()


class DialledConnection(WorkerConnection):
    """A connection to a worker that listens. It is named by its address until it has a name."""

    def __init__(self, address: Address, credentials: Credentials | None, timeout: float) -> None:
        super().__init__(str(address))
        self._address = address
        self._credentials = credentials
        self._timeout = timeout
        self._failure = WorkerError(f"{address} has not answered.")
        self._dialling: Dialling | None = None
        self._task: asyncio.Task[None] | None = None

    def reconnect(self) -> Dialling | None:
        if self._task is None or self._task.done():
            over = asyncio.get_running_loop().create_future()
            self._dialling = Dialling(over, time.monotonic(), is_first=self._dialling is None)
            self._task = asyncio.create_task(self._dial(over))
        return self._dialling

    async def close(self) -> None:
        await tasks.cancel(filter(None, [self._task]))

    async def _dial(self, over: asyncio.Future[None]) -> None:
        try:
            async with greeting.dial(
                self._address, "worker", greeting.hello(), self._credentials, self._timeout
            ) as (link, worker):
                over.set_result(None)
                await self.hold_session(link, worker)
        except FedraError as error:
            self._failure = error
        finally:
            if not over.done():
                over.set_result(None)
