"""The values of a group of clients, as a driver or a worker holds them in memory."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import attrs
import numpy as np

from fedra.errors import FormatError
from fedra.types import Type
from fedra.values import packing
from fedra.values.columns import Positions, Records

# Clients that come as a plain list have no ids, so their positions are used instead. Real ids are
# int64 or bytes, so the dtype tells the two apart.
_POSITION = np.dtype(np.uint64)
_ID_DTYPES = (_POSITION, np.dtype(np.int64), np.dtype(object))


@attrs.frozen(eq=False)
class Clients:
    """A value of type `{T}@CLIENTS`: an id and a record for each client."""

    ids: np.ndarray
    records: Records

    @classmethod
    def numbered(cls, records: Records) -> Clients:
        """Clients that have no ids, and are known by their positions."""
        return cls(np.arange(records.count, dtype=_POSITION), records)

    @classmethod
    def unpack(cls, packed: Iterator[np.ndarray], member: Type) -> Clients:
        ids = next(packed, None)
        if ids is None or ids.dtype not in _ID_DTYPES:
            raise FormatError("A value is damaged: its clients have no ids.")
        return cls(ids, packing.unpack(packed, member.atoms, len(ids)))

    @classmethod
    def concatenate(cls, parts: Sequence[Clients], member: Type) -> Clients:
        ids = [part.ids for part in parts]
        if len({array.dtype for array in ids}) > 1:
            ids = list(map(_as_text, ids))
        records = packing.concatenate([part.records for part in parts], member.atoms)
        return cls(np.concatenate(ids), records)

    @property
    def has_ids(self) -> bool:
        return self.ids.dtype != _POSITION

    def __len__(self) -> int:
        return len(self.ids)

    def id_at(self, position: int) -> int | str:
        return readable_id(self.ids[position])

    def take(self, positions: Positions) -> Clients:
        return Clients(self.ids[positions], self.records.take(positions))

    def pack(self, member: Type) -> list[np.ndarray]:
        return [self.ids, *packing.pack(self.records, member.atoms)]


def _as_text(ids: np.ndarray) -> np.ndarray:
    return ids if ids.dtype == object else ids.astype(bytes).astype(object)


def readable_id(stored: bytes | np.integer) -> int | str:
    return stored.decode(errors="backslashreplace") if isinstance(stored, bytes) else int(stored)
