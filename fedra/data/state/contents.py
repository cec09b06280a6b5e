"""The contents of a `ClientState`, and the functions that read and write them.

For data in memory, the driver keeps each client's value itself. For held data the values stay at
the workers: the driver has only a `Version` for each, and sends it `Recall` and `Remember`.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from fedra.data.site_functions.base import ANSWER, Reach, Reveals, SiteFunction
from fedra.data.site_functions.client_keyed import KeyedByClient
from fedra.data.state.persistent_map import Key, PersistentMap
from fedra.data.state.versions import Version, backlogs
from fedra.errors import CohortError
from fedra.types import CLIENTS, FederatedType, FunctionType, StructType, TensorType, Type
from fedra.values import arrays, packing
from fedra.values.clients import Clients, readable_id
from fedra.values.columns import Atom, Records, Stacked
from fedra.values.value import Value

Atoms = Sequence[Atom]

_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,18}")


def key_of(id_: bytes | str | int | np.integer) -> Key:
    """The key under which a client's state is stored.

    The id 7 and the id "7" have the same key, because a single new id that is text turns all of a
    dataset's ids into text.
    """
    key = readable_id(id_) if isinstance(id_, bytes | np.integer) else id_
    if isinstance(key, str) and _INTEGER.fullmatch(key) and -(2**63) <= int(key) < 2**63:
        return int(key)
    return key


@attrs.frozen(eq=False)
class Memory:
    """The contents of a `ClientState`, apart from its default. `local` or `versions` is empty.

    Attributes:
        member: The type of a client's value, once something is written.
        local: The values that the driver keeps.
        writes: For each of those, a marker of the call that wrote it. By comparing markers, a
            checkpoint can tell what has changed without keeping any old value alive.
        versions: The version at each worker that keeps some values.
        numbers_namesakes: Whether clients that are named after files with the same name get
            distinct ids; see `tables.duplicate_ids`. It is False for a run that began before Fedra
            told them apart, so that calls with this state keep the ids that the run had.
    """

    member: Type | None = None
    local: PersistentMap[Atoms] = attrs.field(factory=PersistentMap)
    writes: PersistentMap[object] = attrs.field(factory=PersistentMap)
    versions: Mapping[str, Version] = attrs.field(factory=dict)
    numbers_namesakes: bool = True

    def with_clients(self, clients: Clients, member: Type) -> Memory:
        # Without a copy, one client's value would keep the arrays of its whole round alive.
        copies = (tuple(map(_copied, atoms, member.atoms)) for atoms in clients.records)
        return self.with_values(dict(zip(map(key_of, clients.ids), copies, strict=True)), member)

    def with_values(self, values: Mapping[Key, Atoms], member: Type) -> Memory:
        writes = self.writes.updated(dict.fromkeys(values, object()))
        return Memory(member, self.local.updated(values), writes)


def _copied(atom: Atom, type_: Type) -> Atom:
    if isinstance(atom, np.ndarray):
        return arrays.snapshot(atom)
    return packing.stack([[atom]], [type_])[0][0]


def recalled(
    is_stored: Sequence[bool], read: Callable[[int], Atoms], default: Atoms, member: Type
) -> Records:
    """The states of a cohort, as columns.

    `is_stored` says which clients have a state, and `read` gives that of the client at a position.
    All the other clients share one copy of the default.
    """
    stored = np.flatnonzero(is_stored)
    index = np.full(len(is_stored), len(stored))
    index[stored] = np.arange(len(stored))
    count = len(stored)
    if count < len(is_stored):
        count += 1  # The last row is the default.

    def row(number: int) -> Atoms:
        return read(int(stored[number])) if number < len(stored) else default

    if not all(isinstance(t, TensorType) and t.static_shape is not None for t in member.atoms):
        return packing.stack(list(map(row, range(count))), member.atoms).take(index)
    tensors = [atom for atom in default if isinstance(atom, np.ndarray)]
    if not len(stored):
        return Records(len(index), [Stacked(tensor[None], index) for tensor in tensors])
    columns = [arrays.allocate((count, *tensor.shape), tensor.dtype) for tensor in tensors]
    for number in range(count):  # One at a time, since each may be as large as a model.
        for column, atom in zip(columns, row(number), strict=True):
            column[number, ...] = atom
    return Records(len(index), [Stacked(arrays.freeze(column), index) for column in columns])


@attrs.frozen(eq=False)
class StateArgument(KeyedByClient):
    """A `ClientState` that has been passed to a call, and bound to its parameter's type.

    Attributes:
        target: The path to the part of the result that updates it, if one does.
        successor: Makes the `ClientState` that the result has in that place.
    """

    memory: Memory
    default: Value
    target: tuple[str | int, ...] | None
    successor: Callable[[Memory], Any]

    @property
    def member(self) -> Type:
        return self.default.type_signature

    def for_ids(self, ids: np.ndarray) -> Clients:
        if self.memory.versions:
            raise CohortError("This ClientState is at workers, so it goes only with held data.")
        found: list[Any] = [self.memory.local.get(key_of(id_)) for id_ in ids]
        is_stored = [atoms is not None for atoms in found]
        return Clients(ids, recalled(is_stored, found.__getitem__, self.default.parts, self.member))

    def at_worker(self, worker: str, cohort: Type) -> tuple[SiteFunction, list[Value]]:
        if self.memory.local:
            raise CohortError("This ClientState is at the driver, so it cannot go with held data.")
        return Recall(cohort, self.member, self._token(worker)), [self.default]

    def writer(self, worker: str, written: Type, version: Version) -> Remember:
        forget = backlogs[worker].to_forget()
        return Remember(written, self.member, self._token(worker), version.token, forget)

    def _token(self, worker: str) -> str | None:
        return self.memory.versions[worker].token if worker in self.memory.versions else None


@attrs.frozen(slots=False)
class Recall(SiteFunction):
    """The function with which a worker reads client state.

    It takes a cohort and a default, and gives each client's value in the version `token`.
    """

    reveals = Reveals.VALUES_OF_COHORT

    cohort: Type
    member: Type
    token: str | None

    @property
    def type_signature(self) -> FunctionType:
        return FunctionType(
            StructType([self.cohort, self.member]), FederatedType(self.member, CLIENTS)
        )


@attrs.frozen(slots=False)
class Remember(SiteFunction):
    """The function with which a worker writes client state.

    It makes the version `token` from the version `parent` and some clients' new values. `forget`
    has the tokens of the versions that the driver no longer refers to.
    """

    reach = Reach.CHANGES_SITE
    reveals = Reveals.RECEIPT

    written: Type
    member: Type
    parent: str | None
    token: str
    forget: tuple[str, ...]

    @property
    def type_signature(self) -> FunctionType:
        return FunctionType(self.written, ANSWER)
