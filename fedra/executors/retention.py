"""Decides what a cache keeps."""

from collections import OrderedDict
from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")

# Even a tiny entry costs something at both ends, and this bounds how many there are.
_LEAST_COST = 2**16


class Retention(Generic[T]):
    """Keeps the most recently used entries within a number of bytes.

    Entries that have not been used a second time share an eighth of that, unless they are too
    large for it. So a fresh value each round neither fills memory nor pushes out the data.
    """

    def __init__(self, max_bytes: int, on_drop: Callable[[T], None]) -> None:
        self._max_bytes = max_bytes
        self._on_drop = on_drop
        self._new = _Segment[T]()
        self._proven = _Segment[T]()

    @property
    def size(self) -> int:
        return self._new.size + self._proven.size

    def __len__(self) -> int:
        return len(self._new.entries) + len(self._proven.entries)

    def get(self, key: str) -> T | None:
        entry = self._new.pop(key) or self._proven.pop(key)
        if entry is None:
            return None
        self._proven.add(key, entry)
        return entry[0]

    def put(self, key: str, item: T, size: int, *, will_be_reused: bool = False) -> None:
        self.discard(key)
        cost = max(size, _LEAST_COST)
        if cost > self._max_bytes:
            self._on_drop(item)
            return
        budget = self._max_bytes // 8
        is_on_trial = cost <= budget and not will_be_reused
        (self._new if is_on_trial else self._proven).add(key, (item, cost))
        while self._new.size > budget:
            self.discard(next(iter(self._new.entries)))
        while self.size > self._max_bytes:
            oldest = next(
                other for other in (*self._proven.oldest(), *self._new.oldest()) if other != key
            )
            self.discard(oldest)

    def discard(self, key: str) -> None:
        if entry := self._new.pop(key) or self._proven.pop(key):
            self._on_drop(entry[0])

    def clear(self) -> None:
        for key in [*self._new.entries, *self._proven.entries]:
            self.discard(key)


class _Segment(Generic[T]):
    def __init__(self) -> None:
        self.entries: OrderedDict[str, tuple[T, int]] = OrderedDict()
        self.size = 0

    def add(self, key: str, entry: tuple[T, int]) -> None:
        self.entries[key] = entry
        self.size += entry[1]

    def pop(self, key: str) -> tuple[T, int] | None:
        entry = self.entries.pop(key, None)
        self.size -= entry[1] if entry else 0
        return entry

    def oldest(self) -> list[str]:
        return [next(iter(self.entries))] if self.entries else []
