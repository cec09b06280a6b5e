"""The fleet of a driver that listens, which workers join by dialling it."""

import bisect
import contextlib
import logging
import time
from collections.abc import Collection, Mapping

from fedra.errors import FedraError, RefusedError, WorkerError
from fedra.executors.context import current_call
from fedra.executors.federating.fleet import Fleet, Member
from fedra.executors.remote import greeting, transport
from fedra.executors.remote.addresses import Address
from fedra.executors.remote.connections import WorkerConnection
from fedra.executors.remote.credentials import Credentials, LapsedError
from fedra.executors.remote.grpc_link import GrpcLink
from fedra.executors.remote.members import member_over
from fedra.serialization import worker_pb2 as pb

LONGEST_REDIAL_PAUSE = 2.0
# By then, every worker that was running when the driver started has had its turn.
_SETTLING_SECONDS = LONGEST_REDIAL_PAUSE + 1

_log = logging.getLogger("fedra.driver")


class ListeningFleet(Fleet):
    """A fleet that workers join by dialling. They are ordered by name, and stay members if lost.

    Args:
        roster: The names of the workers to admit and wait for, or None to admit any.
    """

    address: Address

    def __init__(self, roster: Collection[str] | None) -> None:
        super().__init__([])
        self._is_open_to_any = roster is None
        self._connections: dict[str, WorkerConnection] = {}
        self._while_listening = contextlib.ExitStack()
        for name in roster or ():
            self._connection(name)

    async def start(
        self, address: Address, credentials: Credentials | None, timeout: float
    ) -> None:
        self._credentials, self._timeout = credentials, timeout
        self._server, self.address = transport.server_at(address, credentials, timeout)
        transport.add_service(self._server, "driver", self._accept)
        await self._server.start()
        if credentials:
            self._while_listening.enter_context(credentials.upkeep())
        self._settled_at = time.monotonic() + min(_SETTLING_SECONDS, timeout / 2)

    async def close(self) -> None:
        self._while_listening.close()
        await self._server.stop(None)
        await super().close()

    async def _accept(self, context: transport.Context) -> None:
        async with GrpcLink.over(context) as link:
            try:
                worker, party = await greeting.listen_for_hello(
                    link, context, "worker", self._credentials, self._timeout
                )
                connection = self._admit(worker)
            except FedraError as error:
                _log.warning("Refused the worker at %s. %s", context.peer(), error.message)
                if isinstance(error, LapsedError) and error.party.name in self._connections:
                    self._connections[error.party.name].note_refusal(error)
                await greeting.refuse(link, error.message)
                return
            greeting.say_hello(link, greeting.hello(), self._timeout)
            try:
                async with greeting.trusting(party, self._credentials):
                    await connection.hold_session(link, worker)
            except LapsedError as error:
                _log.warning("Ended a session. %s", error.message)
                connection.note_refusal(error)

    def _admit(self, worker: pb.Hello) -> WorkerConnection:
        if not worker.name:
            raise RefusedError("A worker that dials needs a name. Give it --name.")
        if not self._is_open_to_any and worker.name not in self._connections:
            raise RefusedError(f"The driver does not expect a worker named {worker.name}.")
        connection = self._connection(worker.name)
        if connection.is_open:
            raise RefusedError(f"A worker named {worker.name} is connected already.")
        return connection

    def _connection(self, name: str) -> WorkerConnection:
        if name not in self._connections:
            self._connections[name] = WorkerConnection(name)
            bisect.insort(
                self.members, member_over(self._connections[name]), key=lambda m: m.connection.name
            )
        return self._connections[name]

    def _may_grow(self) -> bool:
        return self._is_open_to_any

    def _is_settled(self) -> bool:
        if self._is_open_to_any:
            return time.monotonic() >= self._settled_at
        return time.monotonic() >= self._settled_at or all(
            m.connection.instance for m in self.members
        )

    def _shortfall(self, problems: Mapping[Member, FedraError], needs_all: bool) -> FedraError:
        if self.members:
            return super()._shortfall(problems, needs_all)
        return WorkerError(
            f"No worker connected within {current_call().timeout:g} s. "
            f"Start one with: fedra worker --connect {self.address}"
        )
