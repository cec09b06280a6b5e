"""Encodes an error on a worker as protobuf, and decodes it on the driver."""

from fedra import errors
from fedra.errors import FedraError
from fedra.serialization import worker_pb2 as pb

_MAX_CHARACTERS = 10_000


def encode_error(error: FedraError) -> pb.Error:
    # A private subclass is sent as its nearest public base.
    kind = next(base.__name__ for base in type(error).__mro__ if base.__name__ in errors.__all__)
    message = pb.Error(kind=kind, message=printable(error.message), detail=printable(error.detail))
    if isinstance(error.client, str):
        message.client_name = error.client
    elif error.client is not None:
        message.client_number = error.client
    return message


def decode_error(message: pb.Error) -> FedraError:
    class_ = getattr(errors, message.kind) if message.kind in errors.__all__ else FedraError
    client = message.WhichOneof("client")
    error: FedraError = class_(printable(message.message), detail=printable(message.detail))
    return error.at(client=getattr(message, client) if client else None)


def printable(text: str) -> str:
    """Shortens text from data or from a peer, and escapes what could control a terminal."""
    shown = text[:_MAX_CHARACTERS]
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in shown)
