"""What clients remember between calls: kept by the driver, or in versions at the workers.

A version never changes. A call writes new ones, which count only once its result refers to them,
so workers need not agree on whether it succeeded.
"""

from __future__ import annotations

import collections
import secrets
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from fedra.data import packing
from fedra.data.clients import Clients, readable_id
from fedra.data.columns import Atom
from fedra.data.followers import Follower
from fedra.data.site_functions import ANSWER, Reach, SiteFunction
from fedra.data.values import Value
from fedra.errors import CohortError
from fedra.types import CLIENTS, FederatedType, FunctionType, StructType, Type

_versions = weakref.WeakValueDictionary[str, "Version"]()
# For each worker, the versions that nothing here refers to any more. It learns with its next write.
_dropped: dict[str, collections.deque[str]] = collections.defaultdict(collections.deque)


@attrs.frozen(eq=False, slots=False)
class Version:
    """The state of one worker's clients. Only those who know the token can reach it."""

    token: str

    @classmethod
    def at(cls, worker: str, token: str | None = None) -> Version:
        """The one object for a token, by default a new one."""
        token = token or secrets.token_hex(16)
        if (version := _versions.get(token)) is None:
            version = _versions[token] = cls(token)
            weakref.finalize(version, _dropped[worker].append, token)
        return version


@attrs.frozen(eq=False)
class Memory:
    """Either `local` or `versions` is empty. `member` is known once something is written."""

    member: Type | None = None
    local: Mapping[int | str, Sequence[Atom]] = attrs.field(factory=dict)
    versions: Mapping[str, Version] = attrs.field(factory=dict)

    def with_clients(self, clients: Clients, member: Type) -> Memory:
        # Copies, so that one client's value does not keep all of its round's alive.
        written = {
            clients.id_at(position): packing.stack([atoms], member.atoms)[0]
            for position, atoms in enumerate(clients.records)
        }
        return Memory(member, {**self.local, **written})


@attrs.frozen(eq=False)
class BoundState(Follower):
    """A `ClientState` in an argument.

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
        rows = [self.memory.local.get(readable_id(id_), self.default.parts) for id_ in ids]
        return Clients(ids, packing.stack(rows, self.member.atoms))

    def at_worker(self, worker: str, cohort: Type) -> tuple[SiteFunction, list[Value]]:
        if self.memory.local:
            raise CohortError("This ClientState is at the driver, so it cannot go with held data.")
        return Recall(cohort, self.member, self._token(worker)), [self.default]

    def writer(self, worker: str, written: Type, version: Version) -> Remember:
        dropped = _dropped[worker]
        tokens = [dropped.popleft() for _ in range(len(dropped))]
        forget = tuple(token for token in tokens if token not in _versions)
        return Remember(written, self.member, self._token(worker), version.token, forget)

    def _token(self, worker: str) -> str | None:
        return self.memory.versions[worker].token if worker in self.memory.versions else None


@attrs.frozen(slots=False)
class Recall(SiteFunction):
    """From a cohort and a default to each client's state in a version."""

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
    """Makes the version `token` of the version `parent` and some clients' new values."""

    reach = Reach.CHANGES_SITE

    written: Type
    member: Type
    parent: str | None
    token: str
    forget: tuple[str, ...]

    @property
    def type_signature(self) -> FunctionType:
        return FunctionType(self.written, ANSWER)


@attrs.frozen(slots=False)
class Pin(SiteFunction):
    """Keeps a version for the sake of one saved file, or stops doing so."""

    reach = Reach.CHANGES_SITE

    token: str
    pin: str
    is_kept: bool

    @property
    def type_signature(self) -> FunctionType:
        return FunctionType(None, ANSWER)
