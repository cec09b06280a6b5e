"""Saves and loads the clients' state for each checkpoint in a folder, on the driver.

Beside the checkpoint `round-000012.fedra` is `round-000012.clients.fedra`, which `fd.load` reads as
a `ClientState`. That file has no values. It names the versions of the state that workers keep, and
a version in the folder's database, `clients.sqlite`. The database has the state's default and the
values that the driver keeps, each stored once for all the checkpoints.

Earlier versions of Fedra put those values in each checkpoint's own file. Such files still load.
"""

import contextlib
import itertools
import secrets
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path

import attrs

from fedra.data.state.persistent_map import Key, PersistentMap
from fedra.errors import FormatError
from fedra.language import pinning, state_storage
from fedra.language.state import ClientState
from fedra.language.storage import load
from fedra.serialization import container
from fedra.serialization import stored_pb2 as pb
from fedra.serialization.buffers import Buffers
from fedra.serialization.state_database import EntryKey, StateDatabase
from fedra.serialization.writing import write_atomically
from fedra.values.value import Value

_SUFFIX = ".clients.fedra"


@attrs.frozen
class _StoredVersion:
    """A version in the database, with what is needed to tell how another state differs from it."""

    token: str
    default_digest: str
    writes: PersistentMap[object]

    @classmethod
    def of(cls, state: ClientState, token: str) -> "_StoredVersion":
        return cls(token, state_storage.default_of(state).digest, state._memory.writes)

    def changes(self, earlier: "_StoredVersion") -> list[Key] | None:
        """The clients whose values differ from `earlier`.

        It is None if updating those clients would not turn `earlier` into this state.
        """
        changed = list(self.writes.changed_since(earlier.writes))
        added = sum(key not in earlier.writes for key in changed)
        has_all_clients = len(self.writes) == len(earlier.writes) + added
        has_same_default = self.default_digest == earlier.default_digest
        return changed if has_all_clients and has_same_default else None


class ClientCheckpoints:
    """The store of each checkpoint's `ClientState`. Its methods take the checkpoint's own path.

    Keep one object for a whole run: a save writes only what has changed since the state that the
    same object last saved or loaded. Use it on the runtime whose workers keep the state, if any do.

    A checkpoint exists once its own file does. So call `save` before writing that file, and
    `remove` after deleting it. The next `save` clears away what a crash in between leaves behind.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._latest: _StoredVersion | None = None

    def save(self, state: ClientState, checkpoint: Path) -> None:
        """Saves a state in place of any that the checkpoint had.

        A worker that is unreachable does not delay the save. There is a warning, and the worker is
        asked to keep its part of the state when it is back. That happens even if it only comes back
        after another process has called `load`.
        """
        for leftover in {checkpoint, *self._checkpoints_that_are_gone()}:
            self._remove_file(leftover)
        path, memory = _file_of(checkpoint), state._memory
        stored = _StoredVersion.of(state, f"{path.name}/{secrets.token_hex(8)}")
        with self._database() as db:
            self._drop_unused(db)
            self._add(db, state, stored)
        self._latest = stored
        message = state_storage.reference_to(state, pinning.new_pin(memory.versions))
        message.database.token = stored.token
        message.database.clients = len(memory.local)
        message.database.is_written = memory.member is not None
        # A pin makes a worker keep a version. The file is written before the pins are set, so
        # that a crash cannot leave a pin that no file records.
        write_atomically(path, container.wrap(pb.Document(client_state=message), Buffers()))
        if away := pinning.set_where_possible(memory.versions, message.pin, is_kept=True):
            warnings.warn(
                f"A checkpoint is saved while {', '.join(away)} is away. The clients' state there "
                "is kept if the run goes on within a week of that worker's return.",
                stacklevel=2,
            )

    def load(self, checkpoint: Path) -> ClientState:
        """The state of a checkpoint. Raises `FormatError` if it is missing or damaged."""
        path = _file_of(checkpoint)
        try:
            state = load(path)
        except FileNotFoundError:
            raise FormatError(f"{path} is missing.") from None
        if not isinstance(state, ClientState):
            raise FormatError(f"{path} is not a ClientState.")
        message = _message_in(path)
        if message.HasField("database"):
            self._latest = _StoredVersion.of(state, message.database.token)
        # A worker that was unreachable when this was saved has not set its pin yet.
        pinning.set_later(state._memory.versions, message.pin, is_kept=True)
        return state

    def remove(self, checkpoint: Path) -> None:
        """Frees a checkpoint's state, here and at workers. It may be absent or damaged."""
        self._remove_file(checkpoint)
        if (self._folder / state_storage.DATABASE_NAME).exists():
            with self._database() as db:
                self._drop_unused(db)

    def _remove_file(self, checkpoint: Path) -> None:
        path = _file_of(checkpoint)
        with contextlib.suppress(FileNotFoundError, FormatError):
            message = _message_in(path)
            versions = state_storage.versions_of(message)
            pinning.set_where_possible(versions, message.pin, is_kept=False)
        path.unlink(missing_ok=True)

    def _checkpoints_that_are_gone(self) -> Iterator[Path]:
        for path in self._folder.glob(f"round-*{_SUFFIX}"):
            checkpoint = path.with_name(f"{path.name.removesuffix(_SUFFIX)}.fedra")
            if not (checkpoint.exists() or checkpoint.with_suffix(".damaged").exists()):
                yield checkpoint

    def _drop_unused(self, db: StateDatabase) -> None:
        """Drops the versions whose files are gone. A token starts with the name of its file."""
        for token in db.versions():
            if not (self._folder / token.partition("/")[0]).exists():
                db.drop(token)

    def _add(self, db: StateDatabase, state: ClientState, stored: _StoredVersion) -> None:
        """Stores only the changes since the latest version if it can, and otherwise all values."""
        default, local = state_storage.default_of(state), state._memory.local

        def values(keys: Iterable[Key]) -> Iterator[tuple[EntryKey, Value]]:
            return ((key, Value(default.type_signature, local[key])) for key in keys)

        base = self._latest
        if base is not None and base.token in db.versions():
            changed = stored.changes(base)
            if changed is not None:
                db.add(stored.token, base.token, values(changed))
                return
        everything = itertools.chain([(state_storage.DEFAULT_KEY, default)], values(local))
        db.add(stored.token, None, everything)

    @contextlib.contextmanager
    def _database(self) -> Iterator[StateDatabase]:
        db = StateDatabase(self._folder / state_storage.DATABASE_NAME)
        with contextlib.closing(db), db.transaction():
            if not db.format:
                db.create_tables()
            yield db


def _file_of(checkpoint: Path) -> Path:
    return checkpoint.with_suffix(_SUFFIX)


def _message_in(path: Path) -> pb.ClientState:
    return container.unwrap(path.read_bytes())[0].client_state
