"""Writes a file atomically, so that a crash of a driver or a worker leaves no partial file."""

import os
import secrets
from collections.abc import Iterable
from pathlib import Path

from fedra.paths import FilePath
from fedra.serialization.buffers import Buffer


def write_atomically(path: FilePath, pieces: Iterable[Buffer]) -> None:
    target = Path(path).expanduser().resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Cannot save {path}: there is no folder {target.parent}.")
    draft = target.with_name(f".fedra-{secrets.token_hex(8)}.tmp")
    try:
        with draft.open("xb") as file:
            if target.is_file():
                draft.chmod(target.stat().st_mode)
            file.writelines(pieces)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
