"""The executor at the driver that passes its requests on to one worker."""

import asyncio

from fedra.errors import WorkerLostError
from fedra.executors.context import DEFAULT_TIMEOUT
from fedra.executors.layers import Layer
from fedra.executors.remote.addresses import Address
from fedra.executors.remote.connections import DialledConnection, WorkerConnection
from fedra.executors.remote.credentials import Credentials
from fedra.executors.request import Request
from fedra.paths import FilePath
from fedra.values.value import Value


class RemoteExecutor(Layer):
    """An executor that runs everything in a worker.

    Operations wait for a `compute`, and then travel together. If the worker is lost, the handles
    to its values raise `WorkerLostError`. New ones dial it again.

    Args:
        worker: The worker's address.
        credentials: A folder that `fedra certs` made for a driver.
        timeout: After how many seconds of silence the worker counts as lost.
    """

    def __init__(
        self,
        worker: str | WorkerConnection,
        *,
        credentials: FilePath | None = None,
        timeout: float = DEFAULT_TIMEOUT,
    ) -> None:
        if isinstance(worker, str):
            own = None
            if credentials is not None:
                own = Credentials.read(credentials, "driver", must_identify=False)
            worker = DialledConnection(Address.parse(worker), own, timeout)
        self._connection = worker

    async def answer(self, request: Request) -> Value:
        connection = self._connection
        if not connection.is_open and (dialling := connection.reconnect()):
            await asyncio.wait([dialling.over])
        if connection.session is None or not connection.is_open:
            raise WorkerLostError(str(connection.problem)).at(worker=connection.name)
        return await connection.session.answer(request)

    async def close(self) -> None:
        await self._connection.close()
