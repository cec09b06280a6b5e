"""The SQLite file in which a worker remembers what it has allowed, beside its clients' state.

It has the approval queue, the subsets that statistics rested on, the privacy that is spent, and the
key of the pseudonyms. The worker and a steward's commands may use it at the same time.
"""

import contextlib
import secrets
import sqlite3
import threading
from collections.abc import Iterator
from pathlib import Path

from fedra.errors import FormatError

FILE_NAME = "ledger.sqlite3"
FORMAT = 1

_LOCK_SECONDS = 60
_SCHEMA = (
    "CREATE TABLE programs (digest TEXT PRIMARY KEY, file BLOB)",
    # An id is never given twice, so a steward cannot accept one request in place of another.
    """CREATE TABLE requests (
           id INTEGER PRIMARY KEY AUTOINCREMENT, status TEXT, digest TEXT, name TEXT, driver TEXT,
           data TEXT, asked TEXT, limits TEXT, calls TEXT DEFAULT '{}', reason TEXT DEFAULT ''
       )""",
    "CREATE INDEX requests_by_digest ON requests (digest)",
    "CREATE TABLE subsets (digest TEXT PRIMARY KEY, rows INTEGER, sketch BLOB)",
    "CREATE INDEX subsets_by_rows ON subsets (rows)",
    "CREATE TABLE noisy_releases (noise_multiplier REAL PRIMARY KEY, count INTEGER, unit TEXT)",
    "CREATE TABLE pseudonyms (key BLOB)",
    f"PRAGMA user_version = {FORMAT}",
)


class Ledger:
    """The ledger in a folder. The file is made when it is first needed."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / FILE_NAME
        self._lock = threading.Lock()
        self._db: sqlite3.Connection | None = None

    @contextlib.contextmanager
    def transaction(self) -> Iterator[sqlite3.Connection]:
        """Whatever the block changes is on the disk when it ends, or undone if it fails."""
        with self._lock:
            try:
                db = self._db = self._db or self._connect()
                with db:
                    db.execute("BEGIN IMMEDIATE")
                    self._require_tables(db)
                    yield db
            except sqlite3.Error as error:
                raise FormatError(
                    "The site's ledger cannot be read or written. Free some space, check who owns "
                    "the file, or restore it from a backup.",
                    detail=f"{self.path}: {error}",
                ) from None

    def key_of_pseudonyms(self) -> bytes:
        with self.transaction() as db:
            return bytes(db.execute("SELECT key FROM pseudonyms").fetchone()["key"])

    def _connect(self) -> sqlite3.Connection:
        self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.path.touch(0o600)
        db = sqlite3.connect(
            self.path, timeout=_LOCK_SECONDS, isolation_level=None, check_same_thread=False
        )
        db.row_factory = sqlite3.Row
        return db

    def _require_tables(self, db: sqlite3.Connection) -> None:
        (found,) = db.execute("PRAGMA user_version").fetchone()
        if found > FORMAT:
            raise FormatError("The site's ledger is from a later Fedra. Upgrade Fedra there.")
        if not found:
            for statement in _SCHEMA:
                db.execute(statement)
            db.execute("INSERT INTO pseudonyms VALUES (?)", [secrets.token_bytes(32)])
