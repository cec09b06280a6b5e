"""A `ClientState` to and from protobuf."""

from fedra.data import packing
from fedra.data.clients import Clients
from fedra.data.conversion import to_value
from fedra.data.reading import to_python
from fedra.data.state import Memory, Version
from fedra.data.values import Value
from fedra.errors import FormatError
from fedra.language.state import ClientState
from fedra.serialization import stored_pb2 as pb
from fedra.serialization.buffers import Buffers
from fedra.serialization.values import decode_value, encode_value
from fedra.types import CLIENTS, FederatedType, TensorType
from fedra.types.tensors import to_tensor


def encode_state(state: ClientState, buffers: Buffers) -> pb.ClientState:
    memory = state._memory
    message = pb.ClientState(default=encode_value(to_value(state._default, memory.member), buffers))
    if memory.member is not None:
        dtype = "str" if any(isinstance(id_, str) for id_ in memory.local) else "int64"
        ids = to_tensor(list(memory.local), TensorType(dtype, [None]), "The list of ids")
        clients = Clients(ids, packing.stack(list(memory.local.values()), memory.member.atoms))
        message.clients.CopyFrom(encode_value(Value(state.type_signature, [clients]), buffers))
    message.versions.update({worker: version.token for worker, version in memory.versions.items()})
    message.pin = state._new_pin()
    return message


def decode_state(message: pb.ClientState, buffers: Buffers) -> ClientState:
    default = decode_value(message.default, buffers)
    state = ClientState(to_python(default))
    if message.HasField("clients"):
        member, clients = default.type_signature, decode_value(message.clients, buffers)
        if clients.type_signature != FederatedType(member, CLIENTS):
            raise FormatError("A ClientState is damaged: its values do not fit its default.")
        versions = {worker: Version.at(worker, token) for worker, token in message.versions.items()}
        state._memory = Memory(
            member, Memory().with_clients(clients.parts[0], member).local, versions
        )
    state._pin = message.pin or None
    return state
