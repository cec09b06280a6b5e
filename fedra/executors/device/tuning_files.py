"""The JSON file in which the winners of tuning are kept, which several processes may share."""

import json
from pathlib import Path
from typing import Any

from fedra.errors import FormatError
from fedra.paths import FilePath
from fedra.serialization.writing import write_atomically

FORMAT = "fedra.tuning/1"


class TuningFile:
    """A file that is not a tuning file is an error, and is never written over."""

    def __init__(self, path: FilePath, is_writable: bool) -> None:
        self._path = Path(path).expanduser().absolute()
        if not (self._path.parent.is_dir() if is_writable else self._path.exists()):
            missing = f"folder {self._path.parent}" if is_writable else "such file"
            raise FileNotFoundError(f"Cannot use the tuning file {path}: there is no {missing}.")
        self._entries = self._read()

    def winner(self, key: str) -> str:
        """The label of a route, or nothing. It is only ever compared with labels."""
        return self._entries[key]["winner"] if key in self._entries else ""

    def record(self, key: str, entry: dict[str, Any]) -> None:
        from filelock import FileLock

        with FileLock(self._path.with_name(f".{self._path.name}.lock")):
            self._entries = {**self._read(), key: entry}
            text = json.dumps({"format": FORMAT, "entries": self._entries}, indent=2)
            write_atomically(self._path, [f"{text}\n".encode()])

    def _read(self) -> dict[str, Any]:
        content = self._path.read_bytes() if self._path.exists() else b""
        if not content.strip():
            return {}
        try:
            document = json.loads(content)
            if not isinstance(document, dict) or document.get("format") != FORMAT:
                raise ValueError(f'its "format" should be "{FORMAT}"')
            entries = document.get("entries")
            if not isinstance(entries, dict) or not all(map(_is_entry, entries.values())):
                raise ValueError('each of its "entries" should have a "winner"')
        except ValueError as error:
            raise FormatError(
                f"Cannot read the tuning file {self._path}: {error}. "
                "Mend it, or delete it to tune again."
            ) from None
        return entries


def _is_entry(entry: Any) -> bool:
    return isinstance(entry, dict) and isinstance(entry.get("winner"), str)
