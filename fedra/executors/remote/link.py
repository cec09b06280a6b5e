"""What a transport must do to carry a session between a driver and a worker.

A link only moves messages. `session` writes them at the driver, and `worker.service` reads them.
"""

import abc
from collections.abc import Sequence
from typing import TypeVar

from google.protobuf.message import Message

from fedra.errors import RefusedError
from fedra.executors.remote import encoding
from fedra.ir.program import Function
from fedra.serialization.buffers import Buffer
from fedra.values.value import Value

MessageT = TypeVar("MessageT", bound=Message)

DEFAULT_MAX_MESSAGE_BYTES = 2**32


class Link(abc.ABC):
    """One end of a two-way stream of protobuf messages, each with any number of buffers.

    Messages arrive whole and in order, even if whoever sent them is cancelled.

    Attributes:
        batch_bytes: Up to this size, a session packs several operations into one message.
        release_delay: How many seconds the release of a value waits for a request to travel with.
    """

    batch_bytes = 2**20
    release_delay = 0.05

    @abc.abstractmethod
    def send(self, message: Message, buffers: Sequence[Buffer] = ()) -> int:
        """Queues a message without waiting, and gives the number of bytes that will travel."""

    @abc.abstractmethod
    async def receive(self, kind: type[MessageT], max_bytes: int) -> tuple[MessageT, list[Buffer]]:
        """The next message and its buffers.

        It raises `WorkerLostError` if the other end is gone. Unless the other end is trusted, it
        raises `too_large` for a message of over `max_bytes`, before it takes any memory for it.
        """

    async def flush(self, patience: float) -> None:  # noqa: B027 - not every link has a queue
        """Waits until all that is queued has left, or for `patience` seconds."""

    async def encode(self, content: Value | Function) -> encoding.Encoded:
        """A value or a program, ready to be sent."""
        return await encoding.encode(content)


def too_large(size: int, limit: int) -> RefusedError:
    return RefusedError(
        f"A message of {size:,} bytes is over the limit of {limit:,}. "
        "Send less, or raise the worker's --max-message-size."
    )
