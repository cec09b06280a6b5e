"""A folder of checkpoints, from which a run resumes.

`round-000012.fedra` is a value in Fedra's own format, with the fields `checkpoint_format`, `round`,
`server`, `has_clients` and `history`, which is JSON. Clients' states are beside it, in
`round-000012.clients.fedra`, which is written first: a checkpoint exists once its main file does.
"""

import contextlib
import json
import re
import warnings
from pathlib import Path
from typing import Any

import numpy as np

from fedra.data.conversion import to_value
from fedra.data.reading import to_python
from fedra.errors import FormatError, TypeCheckError
from fedra.language.state import ClientState
from fedra.language.storage import load, save
from fedra.learning.history import History
from fedra.learning.state import State
from fedra.paths import FilePath
from fedra.types.inference import infer_type

FORMAT_VERSION = 1

_NAME = re.compile(r"round-(\d{6,})\.fedra")
_FIELDS = {"checkpoint_format", "round", "server", "has_clients", "history"}


class _DamageError(FormatError):
    """A checkpoint cannot be read, so an older one may stand in for it."""


class Checkpoints:
    def __init__(self, folder: FilePath, keep: int) -> None:
        self._folder, self._keep = Path(folder).expanduser(), keep
        self._folder.mkdir(parents=True, exist_ok=True)

    def save(self, history: History) -> None:
        state = history.state
        path = self._folder / f"round-{state.round:06d}.fedra"
        if path.exists():
            return
        if state.clients is not None:
            _remove_clients(path)  # A run may have died between the two files.
            save(state.clients, _clients_of(path))
        record = {
            "checkpoint_format": np.int32(FORMAT_VERSION),
            "round": np.int64(state.round),
            "server": state._server,
            "has_clients": state.clients is not None,
            "history": json.dumps(history.rows),
        }
        save(record, path)
        for old in self._newest_first()[self._keep :]:
            old.unlink()
            _remove_clients(old)

    def restore(self, first: State) -> History | None:
        """The newest checkpoint that is whole, if any. It must fit a process's `first` state."""
        damaged: dict[Path, _DamageError] = {}
        for path in self._newest_first():
            try:
                history = _read(path, first)
            except _DamageError as error:
                damaged[path] = error
                continue
            for broken, damage in damaged.items():
                aside = broken.replace(broken.with_suffix(".damaged"))
                warnings.warn(
                    f"{damage} It is set aside as {aside.name}, and {path.name} is used instead.",
                    stacklevel=3,
                )
            return history
        if damaged:
            raise FormatError(
                f"No checkpoint in {self._folder} is whole. To start again, choose another folder.",
                detail=" ".join(map(str, damaged.values())),
            )
        return None

    def _newest_first(self) -> list[Path]:
        matches = ((_NAME.fullmatch(path.name), path) for path in self._folder.iterdir())
        return [path for _, path in sorted((-int(m[1]), path) for m, path in matches if m)]


def _read(path: Path, first: State) -> History:
    record = _load(path)
    version = record.get("checkpoint_format") if isinstance(record, dict) else None
    if isinstance(version, np.integer) and version > FORMAT_VERSION:
        raise FormatError(
            f"{path} has checkpoint format {version}, but this version of Fedra reads up to "
            f"format {FORMAT_VERSION}. Upgrade Fedra."
        )
    if version is None or record.keys() != _FIELDS:
        raise _DamageError(f"{path} is not a checkpoint.")
    clients = _load(_clients_of(path)) if record["has_clients"] else None
    if clients is not None and not isinstance(clients, ClientState):
        raise _DamageError(f"{_clients_of(path)} is not a ClientState.")
    expected = infer_type(first._server)
    if _types(record["server"], clients) != _types(first._server, first.clients):
        raise TypeCheckError(
            f"{path} is from another model, optimizer, aggregator or algorithm. "
            "Use the ones that made it, or another checkpoint_dir.",
            detail=f"It holds {_types(record['server'], clients)!s:.400}, "
            f"but this process needs {_types(first._server, first.clients)!s:.400}.",
        )
    server = to_python(to_value(record["server"], expected))
    state = State(int(record["round"]), **server._asdict(), clients=clients)
    return History(state, tuple(json.loads(record["history"])))


def _types(server: Any, clients: ClientState | None) -> Any:
    return infer_type((server, () if clients is None else clients))


def _load(path: Path) -> Any:
    try:
        return load(path)
    except FormatError as error:
        raise _DamageError(error.message) from None
    except FileNotFoundError:
        raise _DamageError(f"{path} is missing.") from None


def _clients_of(path: Path) -> Path:
    return path.with_suffix(".clients.fedra")


def _remove_clients(path: Path) -> None:
    with contextlib.suppress(_DamageError):
        if isinstance(clients := _load(_clients_of(path)), ClientState):
            clients.release()
    _clients_of(path).unlink(missing_ok=True)
