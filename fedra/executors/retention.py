"""Decides which entries a cache keeps, and which it drops to stay within its size."""

from collections import OrderedDict
from typing import Generic, TypeVar

T = TypeVar("T")

# Even a tiny entry costs something at both ends, and this bounds how many there are.
_LEAST_COST = 2**16


class Retention(Generic[T]):
    """A mapping that keeps its most recently used entries within a number of bytes.

    An entry is on trial until it is used a second time. Those on trial share an eighth of the
    bytes, so a new model each round neither fills memory nor pushes out the clients' data. An
    entry that is too large for that eighth skips the trial.
    """

    def __init__(self, max_bytes: int) -> None:
        self.max_bytes = max_bytes
        self._on_trial = _Segment[T]()
        self._proven = _Segment[T]()

    @property
    def size(self) -> int:
        return self._on_trial.size + self._proven.size

    def __len__(self) -> int:
        return len(self._on_trial.entries) + len(self._proven.entries)

    def get(self, digest: str) -> T | None:
        if digest in self._on_trial.entries:
            self._proven.add(digest, self._on_trial.pop(digest))
        elif digest in self._proven.entries:
            self._proven.entries.move_to_end(digest)
        else:
            return None
        return self._proven.entries[digest][0]

    def put(self, digest: str, item: T, size: int, *, will_be_reused: bool = False) -> None:
        self.discard(digest)
        cost = max(size, _LEAST_COST)
        if cost > self.max_bytes:
            return
        trial_bytes = self.max_bytes // 8
        segment = self._on_trial if cost <= trial_bytes and not will_be_reused else self._proven
        segment.add(digest, (item, cost))
        while self._on_trial.size > trial_bytes:
            self._on_trial.pop(self._on_trial.oldest())
        while self.size > self.max_bytes:
            has_other_proven = self._proven.entries and self._proven.oldest() != digest
            victims = self._proven if has_other_proven else self._on_trial
            victims.pop(victims.oldest())

    def discard(self, digest: str) -> None:
        for segment in (self._on_trial, self._proven):
            if digest in segment.entries:
                segment.pop(digest)


class _Segment(Generic[T]):
    """Entries with their costs, the least recently used first."""

    def __init__(self) -> None:
        self.entries: OrderedDict[str, tuple[T, int]] = OrderedDict()
        self.size = 0

    def add(self, digest: str, entry: tuple[T, int]) -> None:
        self.entries[digest] = entry
        self.size += entry[1]

    def pop(self, digest: str) -> tuple[T, int]:
        entry = self.entries.pop(digest)
        self.size -= entry[1]
        return entry

    def oldest(self) -> str:
        return next(iter(self.entries))
