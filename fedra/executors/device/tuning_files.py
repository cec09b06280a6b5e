"""Keeps the winners of tuning in a JSON file, on a driver or a worker. Processes may share it."""

import json
from pathlib import Path
from typing import Any

from fedra.errors import FormatError
from fedra.paths import FilePath
from fedra.serialization.writing import write_atomically

FORMAT = "fedra.tuning/1"


class TuningFile:
    """A file of winners. Any other kind of file at its path is an error, and is not overwritten."""

    def __init__(self, path: FilePath, is_writable: bool) -> None:
        self._path = Path(path).expanduser().absolute()
        problem = f"Cannot use the tuning file {path}"
        if is_writable and not self._path.parent.is_dir():
            raise FileNotFoundError(f"{problem}: there is no folder {self._path.parent}.")
        if not is_writable and not self._path.exists():
            raise FileNotFoundError(f"{problem}: there is no such file.")
        self._entries = self._read()

    def winner(self, key: str) -> str:
        """The label of the winning route, or an empty string. It is compared, and never parsed."""
        return self._entries[key]["winner"] if key in self._entries else ""

    def record(self, key: str, entry: dict[str, Any]) -> None:
        from filelock import FileLock  # It is slow to import, and only tuning needs it.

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
