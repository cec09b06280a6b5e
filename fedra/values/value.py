"""Typed values, in the form that the executors of a driver and a worker exchange.

A value is a flat tuple of *parts*. A tensor is one part, a NumPy array, and so is a sequence, as
`Records`. A `{T}@CLIENTS` value is one part as a whole: `Clients`, or a view of client data.
Structs and other placements appear only in the type.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import attrs
import numpy as np

from fedra.attributes import as_tuple, cached_property
from fedra.errors import FormatError
from fedra.types import FederatedType, StructType, Type
from fedra.values import arrays, packing
from fedra.values.clients import Clients
from fedra.values.columns import Records, Sliced, Stacked
from fedra.values.device_arrays import DeviceArray
from fedra.values.digests import digest_of
from fedra.values.sealing import Seal, seal_of

_SMALL_BYTES = 2**18


@attrs.frozen(eq=False, slots=False)
class Value:
    """An immutable value and its type. `to_value` makes one, and `to_python` reads one."""

    type_signature: Type
    parts: tuple[Any, ...] = attrs.field(converter=as_tuple, repr=False)
    # The packed form, which is kept only if the value is small or was unpacked from it.
    _packed: list[np.ndarray] = attrs.field(init=False, factory=list, repr=False)

    @classmethod
    def of_elements(cls, elements: Sequence[Value], struct: StructType) -> Value:
        return cls(struct, [part for element in elements for part in element.parts])

    @classmethod
    def unpack(cls, packed: Iterable[np.ndarray], type_: Type) -> Value:
        packed = list(packed)
        remaining = iter(packed)
        parts = [
            Clients.unpack(remaining, part.member)
            if isinstance(part, FederatedType)
            else packing.unpack_atom(remaining, part)
            for part in part_types(type_)
        ]
        if next(remaining, None) is not None:
            raise FormatError("A value is damaged: it has more arrays than its type.")
        value = cls(type_, parts)
        value._packed.extend(packed)
        return value

    def pack(self) -> list[np.ndarray]:
        """The flat arrays by which the value is hashed, sent and stored. See `packing`."""
        if self._packed:
            return self._packed
        packed = []
        for part, type_ in zip(self.parts, part_types(self.type_signature), strict=True):
            if isinstance(type_, FederatedType):
                packed += part.pack(type_.member)
            else:
                packed += packing.pack_atom(part, type_)
        if self.is_small:
            self._packed[:] = packed
        return packed

    def with_equal_type(self, type_: Type) -> Value:
        """The same value under an equal type, which may have other containers."""
        value = Value(type_, self.parts)
        value._packed.extend(self._packed)
        return value

    def element(self, index: int) -> Value:
        """One element of a struct."""
        struct = self.type_signature
        assert isinstance(struct, StructType)
        start, stop = _part_offsets(struct)[index : index + 2]
        return Value(struct.children[index], self.parts[start:stop])

    @cached_property
    def fingerprint(self) -> tuple[str, int]:
        """The digest of the type and content, and the size in bytes."""
        type_, seal = self.type_signature, self.seal
        if seal is not None and type_ in seal.fingerprints:
            return seal.fingerprints[type_]
        packed = self.pack()
        fingerprint = digest_of(_notation(type_), *packed), sum(map(arrays.size_of, packed))
        if seal is not None:
            seal.fingerprints[type_] = fingerprint
        return fingerprint

    @property
    def is_hashed(self) -> bool:
        """Whether its fingerprint is known already."""
        seal = self.seal
        return "fingerprint" in vars(self) or bool(
            seal and self.type_signature in seal.fingerprints
        )

    @property
    def seal(self) -> Seal | None:
        """The seal of its array, if it is one sealed array."""
        return seal_of(self.parts[0]) if len(self.parts) == 1 else None

    @property
    def is_small(self) -> bool:
        """Whether packing and hashing it costs less than handing that to another thread."""
        return self._footprint < _SMALL_BYTES

    @cached_property
    def size(self) -> int:
        return sum(map(arrays.size_of, self.pack()))

    @property
    def least_size(self) -> int:
        """A lower bound on `size`, which is found without packing the value."""
        known = self._packed or self.parts
        return sum([part.nbytes for part in known if isinstance(part, np.ndarray | DeviceArray)])

    @property
    def digest(self) -> str:
        return self.fingerprint[0]

    @cached_property
    def _footprint(self) -> float:
        return sum(map(_footprint, self.parts))


def _footprint(part: Any) -> float:
    """A rough upper bound on the packed size of a part, or infinity if that is slow to find."""
    if isinstance(part, np.ndarray | DeviceArray):
        return math.inf if part.dtype.hasobject else part.nbytes
    if isinstance(part, Clients):
        return part.ids.nbytes + _footprint(part.records)
    if isinstance(part, Records):
        return sum(map(_footprint, part.columns))
    if isinstance(part, Stacked):
        data = part.data
        return math.inf if data.dtype.hasobject else data[:1].nbytes * len(part.index)
    if isinstance(part, Sliced) and part.order is None:
        return _footprint(part.data) + part.starts.nbytes
    return math.inf


_notation = functools.lru_cache(maxsize=4096)(str)


@functools.lru_cache(maxsize=4096)
def part_types(type_: Type) -> tuple[Type, ...]:
    """The types of the parts of a value: its atoms, except that `{T}@CLIENTS` is one part."""
    if isinstance(type_, StructType):
        return tuple(part for child in type_.children for part in part_types(child))
    if isinstance(type_, FederatedType) and type_.is_per_client:
        return (type_,)
    return type_.atoms


@functools.lru_cache(maxsize=4096)
def _part_offsets(struct: StructType) -> list[int]:
    return [0, *itertools.accumulate(len(part_types(child)) for child in struct.children)]
