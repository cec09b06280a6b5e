"""A folder of checkpoints, from which a run resumes.

`round-000012.fedra` is a value in Fedra's own format, with the fields `checkpoint_format`, `round`,
`server`, `has_clients`, and two of JSON text: `history`, and from format 2 on, `notes`. A large
frozen base is in a file `frozen-DIGEST.fedra` that the checkpoints share. That and the clients'
states are written first, so a checkpoint exists once its main file does.
"""

import json
import re
import warnings
from pathlib import Path
from typing import Any

import attrs
import numpy as np

from fedra.errors import FormatError, TypeCheckError
from fedra.language.state import ClientState
from fedra.language.storage import load, save
from fedra.learning import frozen
from fedra.learning.client_checkpoints import ClientCheckpoints
from fedra.learning.experiment import Experiment, Rates
from fedra.learning.history import History
from fedra.learning.model import Weights
from fedra.learning.privacy import Account
from fedra.learning.state import State
from fedra.types.inference import infer_type
from fedra.values import sealing
from fedra.values.conversion import to_value
from fedra.values.reading import to_python

FORMAT_VERSION = 2

_NAME = re.compile(r"round-(\d{6,})\.fedra")
_FIELDS = {"checkpoint_format", "round", "server", "has_clients", "history"}


class _DamageError(FormatError):
    """A checkpoint cannot be read, so an older one may stand in for it."""


@attrs.frozen
class Checkpoint:
    """A run so far, and what made it. One of format 1 has no experiment, and no rates."""

    history: History
    experiment: Experiment | None
    rates: Rates


class Checkpoints:
    """Keeps the newest `keep` checkpoints of one run."""

    def __init__(self, folder: Path, keep: int) -> None:
        self._folder, self._keep = folder, keep
        self._clients = ClientCheckpoints(folder)
        # The name of the frozen base's file, if any, for each checkpoint that this has saved.
        self._bases: dict[Path, str | None] = {}
        self._whole_base: str | None = None

    def save(self, checkpoint: Checkpoint) -> None:
        state, experiment = checkpoint.history.state, checkpoint.experiment
        path = self._folder / f"round-{state.round:06d}.fedra"
        if path.exists():
            return
        if state.clients is not None:
            self._clients.save(state.clients, path)
        base = frozen.lasting_base(state._weights)
        self._bases[path] = self._save_base(base) if base else None
        notes = {
            "experiment": experiment and attrs.asdict(experiment),
            "rates": checkpoint.rates.rows,
            "privacy": state._account and state._account.rows,
            "frozen": self._bases[path],
        }
        without_base = frozen.replaced(state._weights, dict.fromkeys(base, ()))
        record = {
            "checkpoint_format": np.int32(FORMAT_VERSION),
            "round": np.int64(state.round),
            "server": state._server._replace(weights=without_base),
            "has_clients": state.clients is not None,
            "history": json.dumps(checkpoint.history.rows),
            "notes": json.dumps(notes),
        }
        save(record, path)
        self._remove_old()

    def restore(self, first: State) -> Checkpoint | None:
        """The newest checkpoint that is whole, if any. It must fit a process's `first` state."""
        damaged: dict[Path, _DamageError] = {}
        for path in self._newest_first():
            try:
                checkpoint = self._read(path, first)
            except _DamageError as error:
                damaged[path] = error
                continue
            for broken, damage in damaged.items():
                aside = broken.replace(broken.with_suffix(".damaged"))
                warnings.warn(
                    f"{damage} It is set aside as {aside.name}, and {path.name} is used instead.",
                    stacklevel=4,
                )
            return checkpoint
        if damaged:
            raise FormatError(
                f"No checkpoint in {self._folder} is whole. To start again, choose another folder.",
                detail=" ".join(dict.fromkeys(map(str, damaged.values()))),
            )
        return None

    def _save_base(self, base: dict[int, np.ndarray]) -> str:
        """Gives the name of the base's file. A run writes it once, unless it has read it."""
        name = f"frozen-{frozen.digest_of_weights(base)[:16]}.fedra"
        if name != self._whole_base or not (self._folder / name).exists():
            record = {"positions": np.array(list(base)), "weights": tuple(base.values())}
            save(record, self._folder / name)
            self._whole_base = name
        return name

    def _remove_old(self) -> None:
        paths = self._newest_first()
        for old in paths[self._keep :]:
            old.unlink()
            self._clients.remove(old)
        self._bases = {p: self._bases[p] for p in paths[: self._keep] if p in self._bases}
        if len(self._bases) == len(paths[: self._keep]):  # An earlier run's may need any base.
            for base in self._folder.glob("frozen-*.fedra"):
                if base.name not in self._bases.values():
                    base.unlink()

    def _newest_first(self) -> list[Path]:
        matches = ((_NAME.fullmatch(path.name), path) for path in self._folder.iterdir())
        return [path for _, path in sorted((-int(m[1]), path) for m, path in matches if m)]

    def _read(self, path: Path, first: State) -> Checkpoint:
        record = _record_in(path)
        notes = json.loads(record.get("notes", "{}"))
        clients = self._read_clients(path) if record["has_clients"] else None
        weights = Weights(**record["server"]["weights"])
        if name := notes.get("frozen"):
            base = _load(self._folder / Path(name).name)
            lasting = map(sealing.lasting, base["weights"])
            weights = frozen.replaced(weights, dict(zip(base["positions"], lasting, strict=True)))
            self._whole_base = name
        stored = record["server"] | {"weights": weights}
        if _types(stored, clients) != _types(first._server, first.clients):
            raise TypeCheckError(
                f"{path} is from another model, optimizer, aggregator or algorithm. "
                "Use the ones that made it, or another checkpoint_dir.",
                detail=f"It holds {_types(stored, clients)!s:.400}, "
                f"but this process needs {_types(first._server, first.clients)!s:.400}.",
            )
        stored["weights"] = Weights(*(tuple(map(sealing.sealed, group)) for group in weights))
        server = to_python(to_value(stored, infer_type(first._server)))
        account = Account.of_rows(notes["privacy"]) if notes.get("privacy") else None
        state = State._of(int(record["round"]), server, clients, account)
        return Checkpoint(
            History(state, tuple(json.loads(record["history"]))),
            Experiment(**notes["experiment"]) if notes.get("experiment") else None,
            Rates.of_rows(notes.get("rates", [])),
        )

    def _read_clients(self, path: Path) -> ClientState:
        try:
            return self._clients.load(path)
        except FormatError as error:
            raise _DamageError(error.message) from None


def _record_in(path: Path) -> dict[str, Any]:
    record = _load(path)
    version = record.get("checkpoint_format") if isinstance(record, dict) else None
    if isinstance(version, np.integer) and version > FORMAT_VERSION:
        raise FormatError(
            f"{path} has checkpoint format {version}, but this version of Fedra reads up to "
            f"format {FORMAT_VERSION}. Upgrade Fedra."
        )
    if version is None or record.keys() - {"notes"} != _FIELDS:
        raise _DamageError(f"{path} is not a checkpoint.")
    return record


def _types(server: Any, clients: ClientState | None) -> Any:
    return infer_type((server, () if clients is None else clients))


def _load(path: Path) -> Any:
    try:
        return load(path)
    except FormatError as error:
        raise _DamageError(error.message) from None
    except FileNotFoundError:
        raise _DamageError(f"{path} is missing.") from None
