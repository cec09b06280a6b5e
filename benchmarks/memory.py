"""The peak memory of a process, as Linux counts it."""

import re
from pathlib import Path


class PeakMemory:
    """Measures how far the resident memory of a process rises above what it is now."""

    def __init__(self, pid="self"):
        self._folder = Path("/proc", str(pid))
        (self._folder / "clear_refs").write_text("5")  # Starts the peak afresh.
        self._before = self._bytes("VmRSS")

    def rise(self):
        return self._bytes("VmHWM") - self._before

    def _bytes(self, field):
        return 1024 * int(re.search(rf"{field}:\s*(\d+)", (self._folder / "status").read_text())[1])
