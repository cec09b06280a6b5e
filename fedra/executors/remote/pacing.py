"""Limits how much of a large transfer is on its way at once, so that pings get through in time.

A ping waits behind all that the operating system and the network have buffered. That can be
megabytes, which a slow link takes longer than the timeout to deliver. So a sender puts marks among
its frames, the receiver returns a receipt for each, and the sender stays near its last receipt.
"""

import collections
import time
from typing import NamedTuple

# Until it has measured a link, a sender assumes this many bytes a second.
_ASSUMED_RATE = 50_000
_SMALLEST_WINDOW = 2**12


class _Mark(NamedTuple):
    position: int
    bytes_covered: int
    sent_at: float


class Pace:
    """One sender's count of the bytes that it has sent, and of those that have arrived.

    The window is how many bytes may be on their way: about what the link delivers in a quarter of
    the timeout. On a fast link it grows with each round trip, and soon holds nothing back.
    """

    def __init__(self, timeout: float) -> None:
        self._horizon = timeout / 4
        self._first_window = max(int(_ASSUMED_RATE * self._horizon), _SMALLEST_WINDOW)
        self._sent = self._marked = self._arrived = 0
        self._awaited = collections.deque[_Mark]()
        # The marks that were both sent and answered within the horizon.
        self._recent = collections.deque[_Mark]()
        self._recent_bytes = 0

    @property
    def frame_bytes(self) -> int:
        """The most that the next frame may hold."""
        return self._window() // 2

    @property
    def must_wait(self) -> bool:
        """Whether the next frame has to wait for a receipt, which is then sure to be on its way."""
        return bool(self._awaited) and self._sent - self._arrived > self._window() // 2

    def count_sent(self, size: int) -> None:
        self._sent += size

    def new_mark(self, *, is_between_messages: bool) -> int | None:
        """The mark to send now, if one is due."""
        # The window shrinks while the link is idle. Bytes left unmarked would then seem to fill it.
        window = self._first_window if is_between_messages else self._window()
        if self._sent - self._marked < window // 4:
            return None
        self._awaited.append(_Mark(self._sent, self._sent - self._marked, time.monotonic()))
        self._marked = self._sent
        return self._marked

    def count_receipt(self, position: int) -> None:
        while self._awaited and self._awaited[0].position <= position:
            mark = self._awaited.popleft()
            self._arrived = mark.position
            self._recent.append(mark)
            self._recent_bytes += mark.bytes_covered

    def _window(self) -> int:
        earliest = time.monotonic() - self._horizon
        while self._recent and self._recent[0].sent_at < earliest:
            self._recent_bytes -= self._recent.popleft().bytes_covered
        return self._first_window + self._recent_bytes
