"""Converts a `ClientState` to and from its stored form, on the driver."""

import contextlib
from pathlib import Path

import attrs

from fedra.data.state.contents import Memory
from fedra.data.state.versions import Version
from fedra.errors import FormatError
from fedra.language.state import ClientState
from fedra.serialization import container
from fedra.serialization import stored_pb2 as pb
from fedra.serialization.buffers import Buffer, Buffers
from fedra.serialization.state_database import StateDatabase
from fedra.serialization.values import decode_value, encode_clients, encode_value
from fedra.types import CLIENTS, FederatedType, TensorType
from fedra.types.tensors import to_tensor
from fedra.values.value import Value

# The checkpoints in one folder keep their clients' values in this file, the default under this key.
DATABASE_NAME = "clients.sqlite"
DEFAULT_KEY = b"default"


def encode_state(state: ClientState, pin: str) -> list[Buffer]:
    """The bytes of a file that has the default and all the values that the driver keeps."""
    memory, buffers = state._memory, Buffers()
    message = reference_to(state, pin)
    message.default.CopyFrom(encode_value(default_of(state), buffers))
    pieces = [[item] for item in buffers.items]
    if memory.member is not None:
        keys = list(memory.local)
        if all(isinstance(key, int) for key in keys):
            ids = to_tensor(keys, TensorType("int64", [None]), "The list of ids")
        else:
            ids = to_tensor(list(map(str, keys)), TensorType("str", [None]), "The list of ids")
        message.clients.CopyFrom(encode_clients(ids, memory.local.values(), memory.member, pieces))
    return container.wrap_pieces(pb.Document(client_state=message), pieces)


def reference_to(state: ClientState, pin: str) -> pb.ClientState:
    """A message with no values in it, but only the tokens that find them at the workers."""
    memory = state._memory
    tokens = {worker: version.token for worker, version in memory.versions.items()}
    numbers_namesakes = bool(tokens) and memory.numbers_namesakes
    return pb.ClientState(versions=tokens, pin=pin, numbers_namesakes=numbers_namesakes)


def default_of(state: ClientState) -> Value:
    return state._default.of_type(state.type_signature.member)


def versions_of(message: pb.ClientState) -> dict[str, Version]:
    return {worker: Version.at(worker, token) for worker, token in message.versions.items()}


def decode_state(message: pb.ClientState, buffers: Buffers, folder: Path | None) -> ClientState:
    """Reads a state. If the message came from a file, `folder` is where that file is."""
    if message.HasField("database"):
        default, memory = _from_database(message.database, folder)
    else:
        default, memory = decode_value(message.default, buffers), Memory()
        if message.HasField("clients"):
            member, clients = default.type_signature, decode_value(message.clients, buffers)
            if clients.type_signature != FederatedType(member, CLIENTS):
                raise _damaged()
            memory = memory.with_clients(clients.parts[0], member)
    if versions := versions_of(message):
        memory = attrs.evolve(
            memory, versions=versions, numbers_namesakes=message.numbers_namesakes
        )
    state = ClientState._of(default, memory)
    state._pin = message.pin or None
    return state


def _from_database(
    version: pb.ClientState.DatabaseVersion, folder: Path | None
) -> tuple[Value, Memory]:
    if folder is None or not (folder / DATABASE_NAME).is_file():
        raise FormatError(
            f"It is part of a checkpoint, and needs the file {DATABASE_NAME} beside it. "
            "Load it from the checkpoint's folder."
        )
    db = StateDatabase(folder / DATABASE_NAME)
    with contextlib.closing(db), db.transaction(writes=False):
        contents = db.find_all(version.token)
        if DEFAULT_KEY not in contents or len(contents) != version.clients + 1:
            raise FormatError(f"Its values are missing from {folder / DATABASE_NAME}.")
        default = db.read(contents[DEFAULT_KEY])
        values = {key: db.read(at) for key, at in contents.items() if not isinstance(key, bytes)}
    member = default.type_signature
    if not all(member.is_assignable_from(value.type_signature) for value in values.values()):
        raise _damaged()
    if not version.is_written:
        return default, Memory()
    return default, Memory().with_values({key: v.parts for key, v in values.items()}, member)


def _damaged() -> FormatError:
    return FormatError("A ClientState is damaged: its values do not fit its default.")
