"""A SQLite database of client state, which holds many versions of a map from clients to values.

A worker keeps its clients' state in one, and the driver keeps one beside its checkpoints.

A version is known by a token, and versions form trees. Each has a layer of entries for the clients
that it changed, and takes the rest from its parent. So the cost of writing a version, and later of
dropping it, follows the number of its changes and not the number of clients.
"""

import contextlib
import errno
import sqlite3
import threading
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fedra.errors import FormatError
from fedra.serialization import container
from fedra.serialization import stored_pb2 as pb
from fedra.serialization.buffers import Buffer, Buffers
from fedra.serialization.values import decode_value, encode_value
from fedra.values.value import Value

FORMAT = 2
# A client's key is an integer or text. A key of bytes is for a value that belongs to no client.
EntryKey = int | str | bytes

# SQLite takes no blob over 1 GB, and copies each one that it is given.
_CHUNK_BYTES = 2**23
_LOCK_SECONDS = 600
_DAMAGE = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR)

_SCHEMA = (
    "CREATE TABLE versions (token TEXT PRIMARY KEY, parent TEXT, layer INTEGER UNIQUE)",
    "CREATE INDEX versions_by_parent ON versions (parent)",
    """CREATE TABLE entries (layer INTEGER, client, content INTEGER, PRIMARY KEY (layer, client))
       WITHOUT ROWID""",
    "CREATE INDEX entries_by_client ON entries (client)",
    "CREATE INDEX entries_by_content ON entries (content)",
    # A value's first chunk is in `contents`, and any others are in `overflow`.
    "CREATE TABLE IF NOT EXISTS contents (id INTEGER PRIMARY KEY, value BLOB)",
    "CREATE TABLE overflow (id INTEGER PRIMARY KEY, content INTEGER, chunk BLOB)",
    "CREATE INDEX overflow_by_content ON overflow (content)",
    """CREATE TRIGGER delete_unused_content AFTER DELETE ON entries
       WHEN NOT EXISTS (SELECT 1 FROM entries WHERE content = old.content) BEGIN
           DELETE FROM contents WHERE id = old.content;
           DELETE FROM overflow WHERE content = old.content;
       END""",
    f"PRAGMA user_version = {FORMAT}",
)
# The layers of a version and of its ancestors, newest first. The limit guards against a cycle.
_LAYERS = """
    WITH RECURSIVE line (parent, layer, age) AS (
        SELECT parent, layer, 0 FROM versions WHERE token = ?
        UNION ALL
        SELECT versions.parent, versions.layer, age + 1
        FROM versions JOIN line ON token = line.parent
        LIMIT (SELECT count(*) FROM versions)
    )
    SELECT layer, age FROM line"""
_LAYER_SIZE = """
    SELECT count(*), total(length(value) + (
        SELECT total(length(chunk)) FROM overflow WHERE overflow.content = contents.id
    ))
    FROM versions JOIN entries USING (layer) JOIN contents ON id = content WHERE token = ?"""


class StateDatabase:
    """One connection to such a database, which is in memory if there is no path.

    Call its methods inside `transaction`. Any thread may do so, and other processes may open the
    same file.
    """

    def __init__(self, path: Path | None) -> None:
        self._name = path or "the client state in memory"
        self._lock = threading.Lock()
        with self._translating_errors():
            self._db = sqlite3.connect(
                path or ":memory:", _LOCK_SECONDS, isolation_level=None, check_same_thread=False
            )
            self.execute(f"PRAGMA secure_delete = {'ON' if path else 'OFF'}")
            if not self.format:
                self.execute("PRAGMA auto_vacuum = INCREMENTAL")
            elif self.format > FORMAT:
                raise FormatError(f"{path} was written by a newer Fedra. Upgrade Fedra.")

    @property
    def format(self) -> int:
        """The version of the schema, which is 0 until the tables are created."""
        return self.setting("user_version")

    @contextlib.contextmanager
    def transaction(self, *, writes: bool = True) -> Iterator[None]:
        with self._lock, self._translating_errors(), self._db:
            self.execute("BEGIN IMMEDIATE" if writes else "BEGIN")
            yield

    def execute(self, statement: str, *parameters: Any) -> sqlite3.Cursor:
        return self._db.execute(statement, parameters)

    def setting(self, pragma: str) -> int:
        return int(self.execute(f"PRAGMA {pragma}").fetchone()[0])

    def create_tables(self) -> None:
        for statement in _SCHEMA:
            self.execute(statement)

    def versions(self) -> dict[str, str | None]:
        """The parent of each version."""
        return dict(self.execute("SELECT token, parent FROM versions ORDER BY layer"))

    def add(
        self, token: str, parent: str | None, changes: Iterable[tuple[EntryKey, Value]]
    ) -> None:
        """Makes a version that has the values of its parent, except for `changes`."""
        (layer,) = self.execute("SELECT coalesce(max(layer), 0) + 1 FROM versions").fetchone()
        self.execute("INSERT INTO versions VALUES (?, ?, ?)", token, parent, layer)
        for key, value in changes:
            self.execute("INSERT INTO entries VALUES (?, ?, ?)", layer, key, self._write(value))

    def find(self, token: str | None, keys: Iterable[EntryKey]) -> list[int | None]:
        """For each key, the number by which to `read` its value, or None if it is absent."""
        ages = dict(self.execute(_LAYERS, token))

        def newest(key: EntryKey) -> int | None:
            entries = self.execute("SELECT layer, content FROM entries WHERE client = ?", key)
            visible = [(ages[layer], content) for layer, content in entries if layer in ages]
            return min(visible)[1] if visible else None

        return list(map(newest, keys))

    def find_all(self, token: str) -> dict[EntryKey, int]:
        """Like `find`, for all the keys that a version has."""
        found: dict[EntryKey, int] = {}
        for layer, _ in reversed(self.execute(_LAYERS, token).fetchall()):
            found.update(self.execute("SELECT client, content FROM entries WHERE layer = ?", layer))
        return found

    def read(self, content: int) -> Value:
        first = self.execute("SELECT value FROM contents WHERE id = ?", content).fetchone()
        rest = "FROM overflow WHERE content = ? ORDER BY id"
        sizes = [size for (size,) in self.execute(f"SELECT length(chunk) {rest}", content)]
        stored: Buffer = first[0] if first else b""
        if sizes:
            start = len(stored)
            whole = np.empty(start + sum(sizes), np.uint8).data
            whole[:start] = stored
            for (chunk,) in self.execute(f"SELECT chunk {rest}", content):
                whole[start : start + len(chunk)] = chunk
                start += len(chunk)
            stored = whole
        try:
            document, buffers = container.unwrap(stored)
        except FormatError:
            raise FormatError(f"A value in {self._name} is damaged. Restore the file.") from None
        return decode_value(document.value, buffers)

    def changes(self, token: str) -> tuple[int, int]:
        """How many values a version does not take from its parent, and their bytes."""
        count, size = self.execute(_LAYER_SIZE, token).fetchone()
        return count, int(size)

    def children(self, token: str) -> list[str]:
        rows = self.execute("SELECT token FROM versions WHERE parent = ?", token)
        return [child for (child,) in rows]

    def drop(self, token: str) -> None:
        """Deletes a version, and the values that no other version has.

        The first child takes over the version's layer, at a cost that follows that child's changes.
        Any further child gets a copy of the layer's entries.
        """
        parent, layer = self._parent_and_layer(token)
        children = self.children(token)
        self.execute("DELETE FROM versions WHERE token = ?", token)
        self.execute("UPDATE versions SET parent = ? WHERE parent = ?", parent, token)
        if not children:
            self.execute("DELETE FROM entries WHERE layer = ?", layer)
            return
        first_child, *others = children
        for other in others:
            copy = "INSERT OR IGNORE INTO entries SELECT ?, client, content FROM entries"
            self.execute(f"{copy} WHERE layer = ?", self._parent_and_layer(other)[1], layer)
        _, child_layer = self._parent_and_layer(first_child)
        replaced = "client IN (SELECT client FROM entries WHERE layer = ?)"
        self.execute(f"DELETE FROM entries WHERE layer = ? AND {replaced}", layer, child_layer)
        self.execute("UPDATE entries SET layer = ? WHERE layer = ?", layer, child_layer)
        self.execute("UPDATE versions SET layer = ? WHERE token = ?", layer, first_child)

    def shrink(self) -> None:
        """Gives free space back to the file system. Call it outside a transaction."""
        with self._lock, self._translating_errors():
            self._db.executescript("PRAGMA incremental_vacuum")

    def close(self) -> None:
        with self._lock:
            self._db.close()

    def _parent_and_layer(self, token: str) -> tuple[str | None, int]:
        return self.execute("SELECT parent, layer FROM versions WHERE token = ?", token).fetchone()

    def _write(self, value: Value) -> int | None:
        buffers = Buffers()
        chunks = _chunks(container.wrap(pb.Document(value=encode_value(value, buffers)), buffers))
        content = self.execute("INSERT INTO contents (value) VALUES (?)", next(chunks)).lastrowid
        for chunk in chunks:
            self.execute("INSERT INTO overflow (content, chunk) VALUES (?, ?)", content, chunk)
        return content

    @contextlib.contextmanager
    def _translating_errors(self) -> Iterator[None]:
        """Raises `FormatError` for a damaged file, and `OSError` for one that cannot be used."""
        try:
            yield
        except sqlite3.DatabaseError as error:
            code = getattr(error, "sqlite_errorcode", 0) & 0xFF
            if code in _DAMAGE:
                message = f"Cannot open {self._name}: {error}. Restore it, or move it away."
                raise FormatError(message) from None
            number = errno.ENOSPC if code == sqlite3.SQLITE_FULL else errno.EIO
            raise OSError(number, f"Cannot use {self._name}: {error}.") from error


def _chunks(pieces: Sequence[Buffer]) -> Iterator[bytearray]:
    """The same bytes, cut into chunks that all have `_CHUNK_BYTES` except the last."""
    chunk = bytearray()
    for piece in pieces:
        rest = memoryview(piece)
        while len(rest) > (room := _CHUNK_BYTES - len(chunk)):
            chunk += rest[:room]
            yield chunk
            chunk, rest = bytearray(), rest[room:]
        chunk += rest
    yield chunk
