"""Keeps compiled artifacts on the disk of a driver or a worker. Processes may share the folder."""

import functools
import logging
import platform
from pathlib import Path

import attrs

from fedra.serialization.writing import write_atomically
from fedra.values.digests import digest_of

_FORMAT = b"fedra.artifact/1\n"

_log = logging.getLogger("fedra.backends")


@attrs.frozen
class DiskCache:
    """A folder with a file for each key.

    A file holds the name of the format, a digest of the key and the content, and then the content.
    """

    folder: Path

    def read(self, key: str) -> bytes | None:
        """The content for a key, or None if it is missing or damaged."""
        try:
            entry = (self.folder / key).read_bytes()
        except OSError:
            return None
        content = entry[len(_header(key, b"")) :]
        return content if entry.startswith(_header(key, content)) else None

    def write(self, key: str, content: bytes) -> None:
        """Writes an entry atomically. If that fails, it only logs a warning."""
        try:
            self.folder.mkdir(0o700, parents=True, exist_ok=True)
            write_atomically(self.folder / key, [_header(key, content), content])
        except OSError as error:
            _log.warning("Cannot write to the cache in %s: %s.", self.folder, error.strerror)


def _header(key: str, content: bytes) -> bytes:
    return _FORMAT + digest_of(key, content).encode()


@functools.cache
def processor() -> str:
    """A name for the CPU's model and features, on which machine code and its speed depend."""
    try:
        lines = Path("/proc/cpuinfo").read_text().partition("\n\n")[0].splitlines()
    except OSError:
        lines = []
    facts = [line for line in lines if line.startswith(("model", "flags", "Features", "CPU part"))]
    return f"{platform.machine()} {digest_of(platform.system(), platform.processor(), *facts)[:16]}"
