"""Carries a session's messages between the driver and an actor, as calls of an actor's method.

Messages are in Fedra's own encoding. Ray's encoding is used only for the envelopes.
"""

import asyncio
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

import numpy as np
import ray
from google.protobuf.message import Message

from fedra.backends.protocol import Backend
from fedra.errors import WorkerLostError
from fedra.executors.context import current_call
from fedra.executors.ray.object_store import Arrays, ObjectStore, StoredBuffer
from fedra.executors.remote.encoding import Encoded
from fedra.executors.remote.link import Link, MessageT
from fedra.ir.program import Function
from fedra.serialization import worker_pb2 as pb
from fedra.serialization.buffers import Buffer
from fedra.values.value import Value

UNLIMITED = 2**62


class Envelope(NamedTuple):
    """A message from the driver.

    Attributes:
        token: It names the session, so that no message reaches an actor that has restarted since.
        number: Its place in the session. Ray may deliver calls in another order.
        backends: The preference list of the call that sent it, if that has its own.
    """

    token: str
    number: int
    message: bytes
    buffers: Sequence[np.ndarray | StoredBuffer]
    backends: tuple[Backend, ...] | None


# An actor's reply and its buffers. It is None for a message that needs no reply.
Returned = tuple[bytes, Arrays] | None


class LinkToActor(Link):
    """The driver's end.

    Args:
        post: Has the actor's `compute` called on an envelope, and gives the future of its result.
    """

    batch_bytes = UNLIMITED
    # A call of an actor costs far more than a gRPC message does.
    release_delay = 1.0

    def __init__(
        self, token: str, post: Callable[[Envelope], asyncio.Future[Any]], store: ObjectStore
    ) -> None:
        self._token = token
        self._post = post
        self._store = store
        self._numbers = itertools.count()
        self._inbox = asyncio.Queue[tuple[bytes, Arrays] | WorkerLostError]()

    def send(self, message: Message, buffers: Sequence[Buffer | StoredBuffer] = ()) -> int:
        sent = [b if isinstance(b, StoredBuffer) else np.frombuffer(b, np.uint8) for b in buffers]
        data, number = message.SerializeToString(), next(self._numbers)
        try:
            result = self._post(Envelope(self._token, number, data, sent, current_call().backends))
        except WorkerLostError as error:
            self.end(error.message)
        else:
            result.add_done_callback(self._take_result)
        return len(data) + sum(len(each) for each in sent if isinstance(each, np.ndarray))

    async def receive(self, kind: type[MessageT], max_bytes: int) -> tuple[MessageT, list[Buffer]]:
        received = await self._inbox.get()
        if isinstance(received, WorkerLostError):
            raise received
        message, arrays = received
        # Copies, since a result may be kept for long and would hold its place in the object store.
        return kind.FromString(message), [array.copy().data for array in arrays.items]

    async def encode(self, content: Value | Function) -> Encoded:
        return await self._store.encode(content)

    def end(self, reason: str) -> None:
        self._inbox.put_nowait(WorkerLostError(reason))

    def _take_result(self, result: asyncio.Future[Returned]) -> None:
        if error := result.exception():
            self.end(summary_of(error))
        elif returned := result.result():
            self._inbox.put_nowait(returned)


class LinkToDriver(Link):
    """The actor's end.

    Attributes:
        backends: Those of the envelope that was received last.
    """

    def __init__(self) -> None:
        self.backends: tuple[Backend, ...] | None = None
        self._numbers = itertools.count()
        self._arrivals: dict[int, asyncio.Future[tuple[pb.Request, Envelope]]] = {}
        self._replies: dict[int, asyncio.Future[Returned]] = {}

    async def exchange(self, envelope: Envelope) -> Returned:
        """Passes a message on to the service, and waits for the reply if it asks for one."""
        request = pb.Request.FromString(envelope.message)
        self._arrival(envelope.number).set_result((request, envelope))
        # A session sends at each compute, so a compute is the last operation of its message.
        if not (request.operations and request.operations[-1].HasField("compute")):
            return None
        number = request.operations[-1].id
        self._replies[number] = asyncio.get_running_loop().create_future()
        try:
            return await self._replies[number]
        finally:
            del self._replies[number]

    async def receive(self, kind: type[MessageT], max_bytes: int) -> tuple[MessageT, list[Buffer]]:
        number = next(self._numbers)
        request, envelope = await self._arrival(number)
        del self._arrivals[number]
        for operation in request.operations:
            if operation.HasField("cancel"):
                self._return(operation.id, None)
        self.backends = envelope.backends
        return cast("MessageT", request), await _fetched(envelope.buffers)

    def send(self, message: Message, buffers: Sequence[Buffer] = ()) -> int:
        data, arrays = message.SerializeToString(), Arrays.of(buffers)
        self._return(cast("pb.Reply", message).id, (data, arrays))
        return len(data) + arrays.size

    def end(self) -> None:
        """Fails the calls that still wait for a reply, which tells the driver."""
        for reply in self._replies.values():
            if not reply.done():
                reply.set_exception(WorkerLostError("Its session is over."))

    def _arrival(self, number: int) -> asyncio.Future[tuple[pb.Request, Envelope]]:
        return self._arrivals.setdefault(number, asyncio.get_running_loop().create_future())

    def _return(self, number: int, returned: Returned) -> None:
        if (reply := self._replies.get(number)) and not reply.done():
            reply.set_result(returned)


def summary_of(error: BaseException) -> str:
    """One line on an error of Ray's, whose own text may run to a page."""
    return f"{type(error).__name__}: {' '.join(str(error).split()):.300}"


async def _fetched(buffers: Sequence[np.ndarray | StoredBuffer]) -> list[Buffer]:
    references = {buffer.reference for buffer in buffers if isinstance(buffer, StoredBuffer)}
    try:
        stored = dict(zip(references, await asyncio.gather(*references), strict=True))
    except ray.exceptions.ObjectLostError as error:
        raise WorkerLostError(summary_of(error)) from None
    return [
        (stored[b.reference].items[b.position] if isinstance(b, StoredBuffer) else b).data
        for b in buffers
    ]
