"""Typed values, in the form that executors exchange."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import attrs
import numpy as np

from fedra.attributes import as_tuple, cached_property
from fedra.data import arrays, packing
from fedra.data.clients import Clients
from fedra.data.columns import Records, Stacked
from fedra.data.digests import digest_of
from fedra.errors import FormatError
from fedra.types import FederatedType, StructType, Type

_SMALL_BYTES = 2**18


@attrs.frozen(eq=False, slots=False)
class Value:
    """An immutable value and its type. `to_value` makes one, and `to_python` reads one."""

    type_signature: Type
    parts: tuple[Any, ...] = attrs.field(converter=as_tuple, repr=False)

    @classmethod
    def of_elements(cls, elements: Sequence[Value], struct: StructType) -> Value:
        return cls(struct, [part for element in elements for part in element.parts])

    @classmethod
    def unpack(cls, packed: Iterator[np.ndarray], type_: Type) -> Value:
        parts = [
            Clients.unpack(packed, part.member)
            if isinstance(part, FederatedType)
            else packing.unpack_atom(packed, part)
            for part in part_types(type_)
        ]
        if next(packed, None) is not None:
            raise FormatError("A value is damaged: it has more arrays than its type.")
        return cls(type_, parts)

    def pack(self) -> list[np.ndarray]:
        packed = []
        for part, type_ in zip(self.parts, part_types(self.type_signature), strict=True):
            if isinstance(type_, FederatedType):
                packed += part.pack(type_.member)
            else:
                packed += packing.pack_atom(part, type_)
        return packed

    def element(self, index: int) -> Value:
        """One element of a struct."""
        struct = self.type_signature
        assert isinstance(struct, StructType)
        start, stop = _part_offsets(struct)[index : index + 2]
        return Value(struct.children[index], self.parts[start:stop])

    @cached_property
    def fingerprint(self) -> tuple[str, int]:
        """The digest of the type and content, and the size in bytes."""
        packed = self.pack()
        return digest_of(str(self.type_signature), *packed), sum(map(arrays.size_of, packed))

    @cached_property
    def is_small(self) -> bool:
        """Whether packing and hashing it costs less than handing that to another thread."""
        return sum(map(_footprint, self.parts)) < _SMALL_BYTES

    @cached_property
    def size(self) -> int:
        return sum(map(arrays.size_of, self.pack()))

    @property
    def digest(self) -> str:
        return self.fingerprint[0]


def _footprint(part: Any) -> float:
    """The bytes of a part, if that is quick to tell."""
    if isinstance(part, np.ndarray):
        return part.nbytes
    if isinstance(part, Clients):
        return _footprint(part.records)
    if isinstance(part, Records):
        return sum(map(_footprint, part.columns))
    if isinstance(part, Stacked):
        return part.data.nbytes // max(len(part.data), 1) * len(part.index)
    return math.inf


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
