"""The versions of client state that a worker keeps, and for how long it keeps each.

A version is named by a token, and stores only what differs from its parent. It is dropped once the
driver has said to forget it, or after a week without use. A version that a saved file has pinned is
kept in both cases.
"""

import contextlib
import errno
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import attrs
import numpy as np

from fedra.data.site_functions.base import ANSWER
from fedra.data.state.contents import Atoms, Recall, Remember, key_of, recalled
from fedra.data.state.persistent_map import Key
from fedra.data.state.versions import Pin
from fedra.errors import DataError, FormatError, RefusedError
from fedra.serialization.state_database import FORMAT, StateDatabase
from fedra.types.relations import require_assignable
from fedra.values.clients import Clients
from fedra.values.value import Value
from fedra.worker import state_schema

FILE_NAME = "client-state.sqlite"
# Unused versions expire, since a driver that was killed cannot say what it no longer needs.
_UNUSED_SECONDS = 7 * 24 * 3600
# A lease is renewed at most this often. Otherwise every read would wait for a write to disk.
_RENEWAL_SECONDS = 60


@attrs.frozen
class KeptVersion:
    """A description of one version, for the worker's operator.

    Attributes:
        clients: How many clients' values it does not share with its parent.
        size: The bytes of those values.
        files: How many saved files it is kept for.
        used: When a driver last used it, in seconds since 1970.
    """

    token: str
    parent: str | None
    clients: int
    size: int
    files: int
    used: float


class StateStore:
    """A worker's database of client state, in a folder or, without one, in memory.

    Args:
        is_operator: Whether an operator is opening the folder, and not the worker. A worker may be
            running on it, so opening it must change nothing.
    """

    def __init__(
        self, folder: Path | None = None, max_bytes: int = 2**34, *, is_operator: bool = False
    ) -> None:
        self._max_bytes = max_bytes
        if folder is not None:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._db = StateDatabase(None if folder is None else folder / FILE_NAME)
        if is_operator:
            if self._db.format < FORMAT:
                raise FormatError(
                    f"{folder} is of an earlier Fedra, whose worker may still be using it. "
                    "Start this Fedra's worker on it once, which upgrades it."
                )
            return
        state_schema.prepare(self._db)
        with self._db.transaction():
            self._extend_leases_by_downtime()
        pages = max(1, max_bytes // self._db.setting("page_size"))
        self._db.execute(f"PRAGMA max_page_count = {pages}")

    def apply(
        self,
        function: Recall | Remember | Pin,
        argument: Value | None,
        key: Callable[[bytes | np.integer], Key] = key_of,
    ) -> Value:
        """Runs a site function. `key` maps a client's id to its key in the database."""
        parts = argument.parts if argument else ()
        match function:
            case Recall():
                clients = self._recall(function, parts[0].ids, key, parts[1:])
                return Value(function.type_signature.result, [clients])
            case Remember():
                self._remember(function, parts[0], key)
            case Pin():
                self._pin(function)
        return Value(ANSWER, [np.array(b"", object)])

    def versions(self) -> list[KeptVersion]:
        """All the versions that are kept, with the least recently used first."""
        query = """
            SELECT token, (SELECT count(*) FROM pins WHERE pins.token = leases.token), used
            FROM leases ORDER BY used"""
        with self._db.transaction(writes=False):
            parents = self._db.versions()
            return [
                KeptVersion(token, parents[token], *self._db.changes(token), files, used)
                for token, files, used in self._db.execute(query).fetchall()
            ]

    def drop(self, tokens: Iterable[str]) -> None:
        """Deletes versions even if they are saved, and makes the file as small as it can be."""
        with self._db.transaction():
            self._drop(self._db.versions().keys() & tokens, even_forks=True)
        self._db.shrink()

    def close(self) -> None:
        self._db.close()

    def _recall(
        self, recall: Recall, ids: np.ndarray, key: Callable[..., Key], default: Atoms
    ) -> Clients:
        def read(position: int) -> Atoms:
            value = self._db.read(contents[position] or 0)
            require_assignable(recall.member, value.type_signature, "The stored state")
            return value.parts

        with self._transaction():
            self._renew_lease(recall.token)
            contents = self._db.find(recall.token, map(key, ids))
            is_stored = [content is not None for content in contents]
            return Clients(ids, recalled(is_stored, read, default, recall.member))

    def _remember(self, remember: Remember, clients: Clients, key: Callable[..., Key]) -> None:
        values = (Value(remember.member, atoms) for atoms in clients.records)
        with self._transaction():
            self._renew_lease(remember.parent)
            for token in set(remember.forget) - {remember.parent}:
                self._db.execute("UPDATE leases SET is_forgotten = 1 WHERE token = ?", token)
            self._sweep()
            changes = zip(map(key, clients.ids), values, strict=True)
            self._db.add(remember.token, remember.parent, changes)
            self._db.execute("INSERT INTO leases (token, used) VALUES (?, 0)", remember.token)
            self._renew_lease(remember.token)

    def _pin(self, pin: Pin) -> None:
        with self._transaction():
            if pin.is_kept:
                self._renew_lease(pin.token)
                self._db.execute("REPLACE INTO pins VALUES (?, ?)", pin.token, pin.pin)
            else:
                self._db.execute("DELETE FROM pins WHERE token = ? AND pin = ?", pin.token, pin.pin)
                self._sweep()

    def _renew_lease(self, token: str | None) -> None:
        """Renews a version's lease. Raises an error if the version is gone."""
        if token is None:
            return
        query = "SELECT used, is_forgotten FROM leases WHERE token = ?"
        if (lease := self._db.execute(query, token).fetchone()) is None:
            raise DataError(
                "The worker no longer has this ClientState. To outlast a restart it needs "
                "--state-dir (on Ray, state_dir), and to outlast a week unused it must be saved. "
                "Saved state is gone once it is released, or the worker's operator drops it."
            )
        used, is_forgotten = lease
        now = time.time()
        if is_forgotten or now > used + _RENEWAL_SECONDS:
            renew = "UPDATE leases SET used = ?, expires = ?, is_forgotten = 0 WHERE token = ?"
            self._db.execute(renew, now, now + _UNUSED_SECONDS, token)

    def _extend_leases_by_downtime(self) -> None:
        """Adds the worker's downtime to all leases, since no driver could use or pin them then."""
        (last_awake,) = self._db.execute("SELECT max(expires) FROM leases").fetchone()
        if last_awake is not None:
            downtime = max(0, time.time() + _UNUSED_SECONDS - last_awake)
            self._db.execute("UPDATE leases SET expires = expires + ?", downtime)

    def _sweep(self) -> None:
        """Drops the versions that have expired or are forgotten, unless they are pinned."""

        def unpinned(condition: str, *parameters: float) -> list[str]:
            query = f"SELECT token FROM leases WHERE {condition} EXCEPT SELECT token FROM pins"
            return [token for (token,) in self._db.execute(query, *parameters)]

        self._drop(unpinned("expires < ?", time.time()), even_forks=True)
        self._drop(unpinned("is_forgotten"), even_forks=False)

    def _drop(self, tokens: Iterable[str], *, even_forks: bool) -> None:
        """Drops versions. A fork, a version with several children, is kept unless `even_forks`.

        Forks go last, since a version is cheaper to drop once it has only one child.
        """
        pending = set(tokens)
        while pending:
            ready = [token for token in pending if len(self._db.children(token)) < 2]
            if not ready:
                if not even_forks:
                    return
                ready = [min(pending)]
            for token in ready:
                pending.remove(token)
                self._db.drop(token)
                self._db.execute("DELETE FROM leases WHERE token = ?", token)
                self._db.execute("DELETE FROM pins WHERE token = ?", token)

    @contextlib.contextmanager
    def _transaction(self) -> Iterator[None]:
        try:
            with self._db.transaction():
                yield
        except OSError as error:
            if error.errno != errno.ENOSPC:
                raise
            raise RefusedError(
                f"Client state would fill the disk, or be over {self._max_bytes:,} bytes. Release "
                "saved states, drop them with `fedra state`, or raise the worker's "
                "--max-state-size."
            ) from None
