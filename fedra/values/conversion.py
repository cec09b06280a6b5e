"""Checks a Python value against a type, and makes a `Value` of it.

The driver does this to the arguments of a call. The layers below rely on it, and do not check a
`Value` again.
"""

import functools
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from fedra.errors import TypeCheckError
from fedra.types import (
    CLIENTS,
    FederatedType,
    SequenceType,
    StructType,
    TensorType,
    Type,
    containers,
    to_type,
    torch_tensors,
)
from fedra.types.inference import infer_type
from fedra.types.tensors import to_tensor
from fedra.values import arrays, lengths, packing
from fedra.values.client_sources import ClientSource
from fedra.values.clients import Clients
from fedra.values.columns import Column, Nested, Records, Stacked
from fedra.values.device_arrays import DeviceArray
from fedra.values.sealing import seal_of
from fedra.values.value import Value

# Gives the text that an error uses for the value at a position. It is a function so that a
# conversion that succeeds does not build text for each value.
Where = Callable[[int], str]


def to_value(value: Any, type: Any = None, *, name: str = "The value") -> Value:
    """Copies a Python value into a `Value` of the given type, or else of the inferred one."""
    type_ = infer_type(value, name) if type is None else to_type(type)
    return Value(type_, list(_parts(value, type_, name)))


def _parts(value: Any, type_: Type, where: str) -> Iterator[Any]:
    """Converts a value, and yields an item for each of `part_types(type_)`."""
    match type_:
        case FederatedType(is_per_client=True) if isinstance(value, ClientSource):
            yield value._bind(type_.member, where)
        case _ if isinstance(value, ClientSource):
            raise TypeCheckError(f"{where} should be {type_}, but is data at several clients.")
        case TensorType() if type(value) is DeviceArray and type_.is_assignable_from(
            infer_type(value)
        ):
            yield value
        case TensorType():
            tensor = to_tensor(value, type_, where)
            yield tensor if seal_of(tensor) else arrays.snapshot(tensor)
        case StructType():
            for index, field in enumerate(containers.match_fields(value, type_, where)):
                yield from _parts(field, type_.children[index], where + type_.step(index))
        case SequenceType():
            (column,) = _columns([value], type_, lambda _: where)
            yield column[0]
        case FederatedType(all_equal=True):
            try:
                yield from _parts(value, type_.member, where)
            except TypeCheckError as error:
                if type_.placement != CLIENTS or not isinstance(value, list):
                    raise
                hint = f"For a value at each client, declare {{{type_.member}}}@CLIENTS."
                raise TypeCheckError(f"{error.message} {hint}", detail=error.detail) from None
        case FederatedType(is_per_client=True):
            members = _members(value, type_, where)
            columns = _columns(members, type_.member, lambda index: f"{where}[client {index}]")
            yield Clients.numbered(Records(len(members), columns))
        case FederatedType():
            members = _members(value, type_, where)
            if len(members) != 1:
                raise TypeCheckError(f"{where} should be {type_}: a list of one server's value.")
            yield from _parts(members[0], type_.member, where)
        case _:
            raise TypeCheckError(f"{where} should be {type_}, which no Python value can be.")


def _members(value: Any, type_: Type, where: str) -> Sequence[Any]:
    """The entries of something that stands for a list: clients' values, or a sequence."""
    if isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim):
        return value  # type: ignore[return-value]
    tf = sys.modules.get("tensorflow")
    if tf and isinstance(value, tf.data.Dataset):
        if value.cardinality() == tf.data.INFINITE_CARDINALITY:
            raise TypeCheckError(f"{where} is an endless dataset. Limit it with take().")
        elements = value.as_numpy_iterator()
        return list(elements) if value.cardinality() >= 0 else lengths.read_to_end(elements, where)
    if hasattr(value, "__array__") and np.ndim(value):
        return _members(np.asarray(torch_tensors.to_numpy(value)), type_, where)
    is_unordered = isinstance(value, str | bytes | Mapping | set | frozenset | np.ndarray)
    if is_unordered or not isinstance(value, Iterable):
        entry = "element" if isinstance(type_, SequenceType) else "client"
        raise TypeCheckError(
            f"{where} should be {type_}, but is a {type(value).__name__}. "
            f"Pass a list with an entry for each {entry}."
        )
    return lengths.read_to_end(value, where)


def _columns(values: Sequence[Any], type_: Type, where: Where) -> list[Column]:
    """Converts many values of one type at once."""
    if isinstance(type_, StructType):
        rows = _convert_each(
            values, lambda value, at: containers.match_fields(value, type_, at), where
        )
        columns = []
        for index, child in enumerate(type_.children):
            columns += _columns([row[index] for row in rows], child, _within(where, type_, index))
        return columns
    if isinstance(type_, SequenceType):
        sequences = _convert_each(values, lambda value, at: _members(value, type_, at), where)
        offsets = arrays.offsets_of([len(sequence) for sequence in sequences])

        def element_at(index: int) -> str:
            owner = int(np.searchsorted(offsets, index, side="right")) - 1
            return f"{where(owner)}[element {index - offsets[owner]}]"

        elements = sequences[0] if len(sequences) == 1 else [e for each in sequences for e in each]
        records = Records(len(elements), _columns(elements, type_.element, element_at))
        return [Nested(records, offsets[:-1], offsets[1:])]
    if not isinstance(type_, TensorType):
        raise TypeCheckError(f"{where(0)} should be {type_}, which no Python value can be.")
    if (stacked := _stack_at_once(values, type_)) is not None:
        return [Stacked(stacked, np.arange(len(values)))]
    tensors = _convert_each(values, lambda value, at: [to_tensor(value, type_, at)], where)
    return list(packing.stack(tensors, [type_]).columns)


def _within(where: Where, struct: StructType, index: int) -> Where:
    return lambda position: where(position) + struct.step(index)


def _convert_each(
    values: Sequence[Any], convert: Callable[[Any, str], Any], where: Where
) -> list[Any]:
    """Calls `convert(value, "")` on each value, and starts any error with where that value is."""
    converted = []
    try:
        for value in values:
            converted.append(convert(value, ""))  # noqa: PERF401 - on failure, its length is used
    except TypeCheckError as error:
        raise TypeCheckError(where(len(converted)) + error.message, detail=error.detail) from None
    return converted


def _stack_at_once(values: Sequence[Any], type_: TensorType) -> np.ndarray | None:
    """Converts tensors of a known shape in one step. Gives None if they must go one by one."""
    if type_.static_shape is None or not len(values):
        return None
    if not isinstance(values, np.ndarray):
        kinds = {(type(value), getattr(value, "dtype", None)) for value in values}
        if len(kinds) > 1 or isinstance(values[0], np.ma.MaskedArray):
            return None  # NumPy would convert these to a common dtype first, unchecked.
    try:
        return arrays.snapshot(to_tensor(values, _stack_type(type_), ""))
    except TypeCheckError:
        return None


@functools.lru_cache(maxsize=1024)
def _stack_type(type_: TensorType) -> TensorType:
    return TensorType(type_.dtype, (None, *(type_.shape or ())))
