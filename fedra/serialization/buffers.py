"""The bulk bytes that go with a protobuf message, in a file or between a driver and a worker.

They lie outside the message, which keeps them clear of protobuf's copies and its limit of 2 GB.
"""

from collections.abc import Iterable

from fedra.errors import FormatError

Buffer = bytes | memoryview


class Buffers:
    """A numbered list of byte strings. A message refers to each by its number, at most once."""

    def __init__(self, items: Iterable[Buffer] = ()) -> None:
        self.items = list(items)
        self._taken: set[int] = set()

    @property
    def size(self) -> int:
        return sum(map(len, self.items))

    def add(self, buffer: Buffer) -> int:
        self.items.append(buffer)
        return len(self.items) - 1

    def take(self, number: int) -> Buffer:
        # If buffers could be shared, a small input could stand for a huge value.
        if number >= len(self.items) or number in self._taken:
            raise FormatError("The data is damaged: a buffer is missing.")
        self._taken.add(number)
        return self.items[number]
