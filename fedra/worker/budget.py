"""The limits on what all the drivers together may keep at a worker."""

import attrs

from fedra.errors import RefusedError
from fedra.executors.device.program_memory import DEFAULT_MAX_BYTES, ProgramMemory
from fedra.executors.remote.link import DEFAULT_MAX_MESSAGE_BYTES


@attrs.define
class Budget:
    """What all the sessions of a worker may use, and how much of it they do.

    Attributes:
        used_bytes: What drivers have sent and still hold.
        programs: What is planned and compiled. It has the room that those bytes leave.
    """

    max_message_bytes: int = DEFAULT_MAX_MESSAGE_BYTES
    max_handles: int = 100_000
    max_bytes: int = DEFAULT_MAX_BYTES
    used_bytes: int = 0
    programs: ProgramMemory = attrs.field(init=False)

    def __attrs_post_init__(self) -> None:
        self.programs = ProgramMemory(lambda: self.max_bytes - self.used_bytes)

    def take(self, size: int) -> int:
        """Counts `size` more bytes as used, and gives that number back."""
        if self.used_bytes + size > self.max_bytes:
            raise RefusedError(
                f"A value of {size:,} bytes would take what drivers keep here over the limit of "
                f"{self.max_bytes:,}. Send less, or raise the worker's --max-memory."
            )
        self.used_bytes += size
        self.programs.trim()
        return size
