"""Turns a `Value` back into Python values, as the driver does with the result of a call."""

from collections.abc import Iterator
from typing import Any

from fedra.types import FederatedType, SequenceType, StructType, Type, containers
from fedra.values.client_sources import ClientSource
from fedra.values.clients import Clients
from fedra.values.columns import Records
from fedra.values.device_arrays import DeviceArray, on_host
from fedra.values.sealing import seal_of
from fedra.values.value import Value


def to_python(value: Value) -> Any:
    """Copies a `Value` into NumPy values, in the containers of its type."""
    return _read(value.type_signature, iter(on_host(value.parts)))


def to_python_on_devices(value: Value) -> Any:
    """Like `to_python`, but a tensor that is on a device stays there, as a `DeviceArray`."""
    return _read(value.type_signature, iter(value.parts))


def to_python_list(type_: Type, records: Records) -> Iterator[Any]:
    """Yields each record as a Python value of the given type."""
    return (_read(type_, iter(atoms)) for atoms in records)


def _read(type_: Type, parts: Iterator[Any]) -> Any:
    match type_:
        case StructType():
            return containers.build(type_, [_read(child, parts) for child in type_.children])
        case SequenceType():
            return list(to_python_list(type_.element, next(parts)))
        case FederatedType(is_per_client=True):
            part = next(parts)
            if isinstance(part, ClientSource):
                return part  # Such as a ClientState.
            if not isinstance(part, Clients):
                # This is a view of client data. Packing it raises an error if it cannot be read.
                part = Clients.unpack(iter(part.pack(type_.member)), type_.member)
            return list(to_python_list(type_.member, part.records))
        case FederatedType():
            member = _read(type_.member, parts)
            return member if type_.all_equal else [member]
    tensor = next(parts)
    if seal_of(tensor) or isinstance(tensor, DeviceArray):
        return tensor  # Nobody can write to it, so it needs no copy.
    return tensor.copy() if tensor.ndim else tensor[()]
