"""The driver's folder of checkpoints, from which a run resumes.

A checkpoint's main file, such as `round-000012.fedra`, is a value in Fedra's own format. Its fields
are `checkpoint_format`, `round`, `server`, `has_clients`, `history` and, from format 2 on, `notes`.
The last two are JSON text.

Large frozen weights, called the base, are in a file `frozen-DIGEST.fedra` that the checkpoints
share. The base and the clients' states are written first, so a checkpoint is complete as soon as
its main file exists.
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
from fedra.learning.experiment import Experiment, LearningRates
from fedra.learning.history import History
from fedra.learning.model import Weights, map_weights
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
    """The error for a checkpoint that cannot be read. An older checkpoint may be used instead."""


@attrs.frozen
class Checkpoint:
    """A run's history and state, with the experiment and the learning rates that produced them.

    A checkpoint of format 1 has no experiment and no learning rates.
    """

    history: History
    experiment: Experiment | None
    rates: LearningRates


class Checkpoints:
    """The checkpoints of one run. Only the newest `keep` of them stay in the folder."""

    def __init__(self, folder: Path, keep: int) -> None:
        self._folder, self._keep = folder, keep
        self._clients = ClientCheckpoints(folder)
        # For each checkpoint that this object has saved, the name of its base's file, if any.
        self._base_names: dict[Path, str | None] = {}
        # The name of the base's file that this object last wrote or read.
        self._intact_base: str | None = None

    def save(self, checkpoint: Checkpoint) -> None:
        state, experiment = checkpoint.history.state, checkpoint.experiment
        path = self._folder / f"round-{state.round:06d}.fedra"
        if path.exists():
            return
        if state.clients is not None:
            self._clients.save(state.clients, path)
        account = state._account
        base = frozen.lasting_base(state._weights)
        self._base_names[path] = self._save_base(base) if base else None
        notes = {
            "experiment": None if experiment is None else attrs.asdict(experiment),
            "rates": checkpoint.rates.rows,
            "privacy": None if account is None else account.rows,
            "frozen": self._base_names[path],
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
        """The newest checkpoint that is not damaged, or None if the folder has no checkpoints.

        Its types must be those of `first`, the initial state of the process.
        """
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
        """Writes the base unless this run has already written or read it. Gives the file's name."""
        name = f"frozen-{frozen.digest_of_weights(base)[:16]}.fedra"
        if name != self._intact_base or not (self._folder / name).exists():
            record = {"positions": np.array(list(base)), "weights": tuple(base.values())}
            save(record, self._folder / name)
            self._intact_base = name
        return name

    def _remove_old(self) -> None:
        paths = self._newest_first()
        kept = paths[: self._keep]
        for old in paths[self._keep :]:
            old.unlink()
            self._clients.remove(old)
        self._base_names = {p: self._base_names[p] for p in kept if p in self._base_names}
        # A checkpoint from an earlier run may need any of the bases, so they stay while it does.
        if len(self._base_names) == len(kept):
            for base in self._folder.glob("frozen-*.fedra"):
                if base.name not in self._base_names.values():
                    base.unlink()

    def _newest_first(self) -> list[Path]:
        rounds = {
            path: int(match[1])
            for path in sorted(self._folder.iterdir())
            if (match := _NAME.fullmatch(path.name))
        }
        return sorted(rounds, key=lambda path: rounds[path], reverse=True)

    def _read(self, path: Path, first: State) -> Checkpoint:
        record = _record_in(path)
        notes = json.loads(record.get("notes", "{}"))
        clients = self._read_clients(path) if record["has_clients"] else None
        weights = Weights(**record["server"]["weights"])
        if name := notes.get("frozen"):
            base = _load(self._folder / Path(name).name)
            lasting = map(sealing.lasting, base["weights"])
            weights = frozen.replaced(weights, dict(zip(base["positions"], lasting, strict=True)))
            self._intact_base = name
        stored = record["server"] | {"weights": weights}
        found, needed = _types(stored, clients), _types(first._server, first.clients)
        if found != needed:
            raise TypeCheckError(
                f"{path} is from another model, optimizer, aggregator or algorithm. "
                "Use the ones that made it, or another checkpoint_dir.",
                detail=f"It holds {found!s:.400}, but this process needs {needed!s:.400}.",
            )
        stored["weights"] = map_weights(sealing.sealed, weights)
        server = to_python(to_value(stored, infer_type(first._server)))
        account = Account.of_rows(notes["privacy"]) if notes.get("privacy") else None
        state = State._of(int(record["round"]), server, clients, account)
        return Checkpoint(
            History(state, tuple(json.loads(record["history"]))),
            Experiment(**notes["experiment"]) if notes.get("experiment") else None,
            LearningRates.of_rows(notes.get("rates", [])),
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
