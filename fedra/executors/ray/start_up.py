"""What the driver and an actor tell each other before a session opens."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import attrs

from fedra.backends import registry
from fedra.data.tables.file_shares import FileShare


@attrs.frozen(kw_only=True)
class Settings:
    """All that an actor needs to start, or to start again."""

    backends: registry.BackendSpec
    threads: int
    datasets: Mapping[str, Sequence[FileShare]]
    state_dir: Path | None


class Greeting(NamedTuple):
    """An actor's word that it is ready.

    Attributes:
        token: The name of the new session.
        stamps: The size and time of each file that it read.
    """

    token: str
    backends: Sequence[str]
    stamps: Mapping[str, tuple[int, int]]
