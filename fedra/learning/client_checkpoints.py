"""The clients' half of the checkpoints in a folder.

Beside the checkpoint `round-000012.fedra` is `round-000012.clients.fedra`, which `fd.load` reads as
a `ClientState`. It names the versions that workers keep, and a version in `clients.sqlite`. That
has the default and the values that the driver keeps, each once for all the folder's checkpoints.
An earlier Fedra put those in each checkpoint's own file, which is read just as well.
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
class _Stored:
    """A version in the database, with just enough to tell how another state differs from it."""

    token: str
    default_digest: str
    writes: PersistentMap[object]

    @classmethod
    def of(cls, state: ClientState, token: str) -> "_Stored":
        return cls(token, state_storage.default_of(state).digest, state._memory.writes)

    def changes(self, earlier: "_Stored") -> list[Key] | None:
        """The clients whose values differ, or None if setting those would not give this state."""
        changed = list(self.writes.changed_since(earlier.writes))
        added = sum(key not in earlier.writes for key in changed)
        has_all_clients = len(self.writes) == len(earlier.writes) + added
        has_same_default = self.default_digest == earlier.default_digest
        return changed if has_all_clients and has_same_default else None


class ClientCheckpoints:
    """Saves, loads and removes the `ClientState` of a checkpoint, given the checkpoint's own path.

    Keep one object for a whole run: a save writes only what has changed since the state that the
    same object last saved or loaded. Use it on the runtime whose workers keep the state, if any do.

    A checkpoint exists once its own file does. So call `save` before writing that file, and
    `remove` after deleting it. The next `save` clears away what a crash in between leaves behind.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._latest: _Stored | None = None

    def save(self, state: ClientState, checkpoint: Path) -> None:
        """Saves a state in place of any that the checkpoint had.

        A worker that is away does not hold it up. There is a warning, and the worker is asked to
        keep its part when it is back, also if that is only after `load` in another process.
        """
        for leftover in {checkpoint, *self._checkpoints_that_are_gone()}:
            self._remove_file(leftover)
        path, memory = _file_of(checkpoint), state._memory
        stored = _Stored.of(state, f"{path.name}/{secrets.token_hex(8)}")
        with self._database() as db:
            self._drop_unused(db)
            self._add(db, state, stored)
        self._latest = stored
        message = state_storage.reference_to(state, pinning.new_pin(memory.versions))
        message.database.token = stored.token
        message.database.clients = len(memory.local)
        message.database.is_written = memory.member is not None
        # The file comes first, so that no crash leaves a pin that nothing here knows of.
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
            self._latest = _Stored.of(state, message.database.token)
        # A worker may have been away when this was saved.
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
        """A version's token starts with the name of its file."""
        for token in db.versions():
            if not (self._folder / token.partition("/")[0]).exists():
                db.drop(token)

    def _add(self, db: StateDatabase, state: ClientState, stored: _Stored) -> None:
        default, local = state_storage.default_of(state), state._memory.local

        def values(keys: Iterable[Key]) -> Iterator[tuple[EntryKey, Value]]:
            return ((key, Value(default.type_signature, local[key])) for key in keys)

        base = self._latest
        if base and base.token in db.versions() and (keys := stored.changes(base)) is not None:
            db.add(stored.token, base.token, values(keys))
        else:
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
