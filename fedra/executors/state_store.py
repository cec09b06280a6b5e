"""The versions of client state that a worker keeps, in SQLite."""

import contextlib
import sqlite3
import threading
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from fedra.data import packing
from fedra.data.clients import Clients, readable_id
from fedra.data.columns import Atom
from fedra.data.site_functions import ANSWER
from fedra.data.state import Pin, Recall, Remember
from fedra.data.values import Value
from fedra.errors import DataError, FormatError, RefusedError
from fedra.serialization import container
from fedra.serialization import stored_pb2 as pb
from fedra.serialization.buffers import Buffers
from fedra.serialization.values import decode_value, encode_value
from fedra.types import Type
from fedra.types.relations import require_assignable

_FORMAT = 1
# A driver that was killed cannot say what it no longer needs.
_UNUSED_SECONDS = 7 * 24 * 3600

_SCHEMA = f"""
PRAGMA foreign_keys = ON;
PRAGMA secure_delete = FAST;
PRAGMA user_version = {_FORMAT};
CREATE TABLE IF NOT EXISTS versions (token TEXT PRIMARY KEY, used REAL);
CREATE TABLE IF NOT EXISTS pins (token TEXT, pin TEXT, PRIMARY KEY (token, pin));
CREATE TABLE IF NOT EXISTS contents (id INTEGER PRIMARY KEY, value BLOB);
CREATE TABLE IF NOT EXISTS entries (
    token TEXT REFERENCES versions ON DELETE CASCADE, client, content INTEGER,
    PRIMARY KEY (token, client)
) WITHOUT ROWID;
"""


class StateStore:
    """Versions share the values that they have in common. Without a folder, all is in memory."""

    def __init__(self, folder: Path | None = None, max_bytes: int = 2**34) -> None:
        self._lock = threading.Lock()
        self._max_bytes = max_bytes
        if folder is not None:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        path = ":memory:" if folder is None else folder / "client-state.sqlite"
        try:
            self._db = sqlite3.connect(path, check_same_thread=False)
            if self._number("user_version") > _FORMAT:
                raise FormatError(f"{path} was written by a newer Fedra. Upgrade Fedra.")
            self._db.executescript(_SCHEMA)
        except sqlite3.DatabaseError as error:
            raise FormatError(
                f"Cannot open {path}: {error}. Restore it, or move it away."
            ) from None
        self._db.execute(
            f"PRAGMA max_page_count = {max(1, max_bytes // self._number('page_size'))}"
        )

    def apply(self, function: Recall | Remember | Pin, argument: Value | None) -> Value:
        parts = argument.parts if argument else ()
        with self._transaction():
            match function:
                case Recall():
                    return Value(
                        function.type_signature.result,
                        [self._recall(function, parts[0].ids, parts[1:])],
                    )
                case Remember():
                    self._remember(function, parts[0])
                case Pin():
                    self._pin(function)
        return Value(ANSWER, [np.array(b"", object)])

    def close(self) -> None:
        with self._lock:
            self._db.close()

    def _recall(self, recall: Recall, ids: np.ndarray, default: Sequence[Atom]) -> Clients:
        self._touch(recall.token)
        query = (
            "SELECT value FROM entries JOIN contents ON content = id WHERE token = ? AND client = ?"
        )
        found = (
            self._db.execute(query, (recall.token, readable_id(id_))).fetchone() for id_ in ids
        )
        rows = [default if row is None else _decode(row[0], recall.member) for row in found]
        return Clients(ids, packing.stack(rows, recall.member.atoms))

    def _remember(self, remember: Remember, clients: Clients) -> None:
        self._touch(remember.parent)
        self._db.executemany("UPDATE versions SET used = 0 WHERE token = ?", zip(remember.forget))
        self._sweep()
        self._db.execute("INSERT INTO versions VALUES (?, ?)", (remember.token, time.time()))
        self._db.execute(
            "INSERT INTO entries SELECT ?, client, content FROM entries WHERE token = ?",
            (remember.token, remember.parent),
        )
        for position, atoms in enumerate(clients.records):
            content = self._db.execute(
                "INSERT INTO contents (value) VALUES (?)", (_encode(Value(remember.member, atoms)),)
            ).lastrowid
            self._db.execute(
                "REPLACE INTO entries VALUES (?, ?, ?)",
                (remember.token, clients.id_at(position), content),
            )

    def _pin(self, pin: Pin) -> None:
        if pin.is_kept:
            self._touch(pin.token)
            self._db.execute("REPLACE INTO pins VALUES (?, ?)", (pin.token, pin.pin))
        else:
            self._db.execute("DELETE FROM pins WHERE token = ? AND pin = ?", (pin.token, pin.pin))
            self._sweep()

    def _touch(self, token: str | None) -> None:
        update = "UPDATE versions SET used = ? WHERE token = ?"
        if token is not None and not self._db.execute(update, (time.time(), token)).rowcount:
            raise DataError(
                "The worker no longer has this ClientState. To outlast a restart it needs "
                "--state-dir (on Ray, state_dir), and to outlast a week unused it must be saved."
            )

    def _sweep(self) -> None:
        unused = "DELETE FROM versions WHERE used < ? AND token NOT IN (SELECT token FROM pins)"
        if self._db.execute(unused, (time.time() - _UNUSED_SECONDS,)).rowcount:
            self._db.execute("DELETE FROM contents WHERE id NOT IN (SELECT content FROM entries)")

    @contextlib.contextmanager
    def _transaction(self) -> Iterator[None]:
        try:
            with self._lock, self._db:
                yield
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode != sqlite3.SQLITE_FULL:
                raise
            raise RefusedError(
                f"Client state would fill the disk, or be over {self._max_bytes:,} bytes. "
                "Release saved states, or raise the worker's --max-state-size."
            ) from None

    def _number(self, pragma: str) -> int:
        return int(self._db.execute(f"PRAGMA {pragma}").fetchone()[0])


def _encode(value: Value) -> bytes:
    buffers = Buffers()
    return b"".join(container.wrap(pb.Document(value=encode_value(value, buffers)), buffers))


def _decode(stored: bytes, member: Type) -> Sequence[Atom]:
    document, buffers = container.unwrap(stored)
    value = decode_value(document.value, buffers)
    require_assignable(member, value.type_signature, "The stored state")
    return value.parts
