"""Errors to and from protobuf."""

from fedra import errors
from fedra.errors import FedraError
from fedra.serialization import worker_pb2 as pb

_LONGEST = 10_000


def encode_error(error: FedraError) -> pb.Error:
    kind = next(
        class_.__name__ for class_ in type(error).__mro__ if class_.__name__ in errors.__all__
    )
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
    """The text comes from data or from a peer, and may go to a terminal."""
    shown = text[:_LONGEST]
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in shown)
