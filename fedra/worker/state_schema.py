"""Creates the tables of a worker's state file, and upgrades a file from an earlier Fedra.

Beside the tables of a `StateDatabase`, the file has `leases`, which says when each version expires,
and `pins`, which marks the versions that saved files refer to.
"""

import contextlib
import sqlite3

from fedra.data.state.contents import key_of
from fedra.serialization.state_database import StateDatabase

_TABLES = (
    """CREATE TABLE leases (
           token TEXT PRIMARY KEY, used REAL, expires REAL, is_forgotten INTEGER DEFAULT 0
       )""",
    "CREATE TABLE IF NOT EXISTS pins (token TEXT, pin TEXT, PRIMARY KEY (token, pin))",
)


def prepare(db: StateDatabase) -> None:
    """Creates or upgrades the tables in one transaction, so that a crash changes nothing."""
    with db.transaction():
        found = db.format
        if found == 0:
            _create(db)
        elif found == 1:
            _upgrade_format_1(db)
    if found == 1:
        # Format 1 left dropped values in free pages. If the disk has no room to compact the file,
        # the file is still valid.
        with contextlib.suppress(sqlite3.OperationalError):
            db.execute("PRAGMA auto_vacuum = INCREMENTAL")
            db.execute("VACUUM")


def _create(db: StateDatabase) -> None:
    db.create_tables()
    for statement in _TABLES:
        db.execute(statement)


def _upgrade_format_1(db: StateDatabase) -> None:
    """In format 1, each version had an entry for every client, under its id as it was spelled."""
    db.execute("ALTER TABLE versions RENAME TO old_versions")
    db.execute("ALTER TABLE entries RENAME TO old_entries")
    _create(db)
    for layer, (token, used) in enumerate(db.execute("SELECT * FROM old_versions").fetchall(), 1):
        db.execute("INSERT INTO versions VALUES (?, NULL, ?)", token, layer)
        # Format 1 marked a forgotten version as last used in 1970, and kept others for a week.
        db.execute(
            "INSERT INTO leases VALUES (?, ?, ?, ?)", token, used, used + 7 * 24 * 3600, not used
        )
        # Where a client has values under both 7 and "7", the one that was written last counts.
        entries = "SELECT client, content FROM old_entries WHERE token = ? ORDER BY content"
        contents = {key_of(client): content for client, content in db.execute(entries, token)}
        for key, content in contents.items():
            db.execute("INSERT INTO entries VALUES (?, ?, ?)", layer, key, content)
    db.execute("DROP TABLE old_entries")
    db.execute("DROP TABLE old_versions")
    db.execute("DELETE FROM contents WHERE id NOT IN (SELECT content FROM entries)")
