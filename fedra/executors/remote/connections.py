"""The way to one worker, through the sessions that come and go."""

import asyncio
import logging
import time
from collections.abc import Callable, Mapping, Sequence

from fedra.errors import FedraError, WorkerError
from fedra.executors import tasks
from fedra.executors.federating.fleet import Dialling
from fedra.executors.remote import greeting
from fedra.executors.remote.addresses import Address
from fedra.executors.remote.credentials import Credentials
from fedra.executors.remote.link import Link
from fedra.executors.remote.session import Session
from fedra.serialization import worker_pb2 as pb

_log = logging.getLogger("fedra.driver")


class WorkerConnection:
    """A connection that waits for the worker to dial.

    Attributes:
        conversation: The latest session, which may be over.
        observers: Called when a session opens or ends. Either way, no earlier handle is valid.
    """

    def __init__(self, name: str) -> None:
        self.name = name
        self.conversation: Session | None = None
        self.observers: list[Callable[[], None]] = []
        self._failure: FedraError = WorkerError("It has not connected.")

    @property
    def instance(self) -> str | None:
        return self.conversation.worker.instance if self.conversation else None

    @property
    def room(self) -> int | None:
        return self.conversation.worker.cache_bytes if self.conversation else None

    @property
    def revision(self) -> int:
        return self.conversation.worker.revision if self.conversation else 0

    @property
    def backends(self) -> Sequence[str]:
        return self.conversation.worker.backends if self.conversation else ()

    @property
    def lone_clients(self) -> Mapping[str, str]:
        return self.conversation.worker.lone_clients if self.conversation else {}

    @property
    def is_open(self) -> bool:
        return self.conversation is not None and self.conversation.loss is None

    @property
    def problem(self) -> FedraError | None:
        if self.conversation is None or not self.is_open:
            return self._failure
        return WorkerError("It is shutting down.") if self.conversation.is_draining else None

    def reconnect(self) -> Dialling | None:
        return None

    async def converse(self, link: Link, worker: pb.Hello) -> None:
        """Returns when the session is over."""
        self.name = worker.name or self.name
        self.conversation = conversation = Session(link, worker)
        _log.info("Worker %s has joined.", self.name)
        self._notify()
        try:
            await conversation.run()
        finally:
            _log.info("Worker %s has left. %s", self.name, conversation.loss)
            self._failure = WorkerError(f"It was lost. {conversation.loss}")
            self._notify()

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
        self._attempt: Dialling | None = None
        self._task: asyncio.Task[None] | None = None

    def reconnect(self) -> Dialling | None:
        if self._task is None or self._task.done():
            over = asyncio.get_running_loop().create_future()
            self._attempt = Dialling(over, time.monotonic(), is_first=self._attempt is None)
            self._task = asyncio.create_task(self._dial(over))
        return self._attempt

    async def close(self) -> None:
        await tasks.cancel(filter(None, [self._task]))

    async def _dial(self, over: asyncio.Future[None]) -> None:
        try:
            async with greeting.dial(
                self._address, "worker", greeting.hello(), self._credentials, self._timeout
            ) as (link, worker):
                over.set_result(None)
                await self.converse(link, worker)
        except FedraError as error:
            self._failure = error
        finally:
            if not over.done():
                over.set_result(None)
