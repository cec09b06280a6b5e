"""Limits the memory that a worker's plans and compiled programs take between calls."""

import collections
import gc
import threading
from collections.abc import Callable, Hashable

import attrs
import cachetools

from fedra.formats.effects import TENSORFLOW_FORMAT
from fedra.ir.leaf import Leaf
from fedra.ir.program import Function, functions_in
from fedra.planner.plans import forget_plan
from fedra.planner.stages import Stage
from fedra.values.value import Value

DEFAULT_MAX_BYTES = 2**34

# No engine reports what it has allocated, so these estimate what TensorFlow and XLA take, or more.
_BYTES_PER_EXECUTABLE = 2**20
_BYTES_PER_OP = 20_000
_COPIES_OF_PAYLOAD = 12
_BYTES_PER_EQUATION = 1000
# If a payload's ops cannot be counted, this much of it is assumed to be ops, and the rest weights.
_CODE_BYTES = 2**16
_CODE_BYTES_PER_OP = 32
# Evicting more than is needed saves a garbage collection for each new program.
_FILL_AFTER_EVICTION = 0.75


@attrs.frozen
class _Item:
    size: int
    drop: Callable[[], object]


class ProgramMemory:
    """An account of the memory kept for each program, which evicts the least recently used ones.

    It never evicts the latest program, which would then be compiled again for each call.

    Args:
        room: Returns how many bytes the programs may take at the moment.
    """

    def __init__(self, room: Callable[[], int]) -> None:
        self.size = 0
        self._room = room
        self._programs = collections.OrderedDict[str, dict[Hashable, _Item]]()
        self._lock = threading.Lock()

    def use(
        self, program: Function, key: Hashable, size: Callable[[], int], drop: Callable[[], object]
    ) -> None:
        """Notes that a program uses something that is kept under `key` until `drop` is called."""
        with self._lock:
            if key in self._programs.get(program.digest, ()):
                self._programs.move_to_end(program.digest)
                return
        item = _Item(size(), drop)
        with self._lock:
            if self._programs.setdefault(program.digest, {}).setdefault(key, item) is item:
                self.size += item.size
            self._programs.move_to_end(program.digest)
        self.trim()

    def use_plan(self, program: Function) -> None:
        """Notes that a program's plan is in use. The plan keeps the program in memory too."""
        digest = program.digest
        self.use(program, "plan", lambda: size_of(program), lambda: forget_plan(digest))

    def trim(self) -> None:
        """Evicts programs if they take more than there is room for."""
        room = self._room()
        if self.size <= room:
            return
        evicted: list[_Item] = []
        with self._lock:
            while self.size > _FILL_AFTER_EVICTION * room and len(self._programs) > 1:
                items = self._programs.popitem(last=False)[1].values()
                self.size -= sum(item.size for item in items)
                evicted += items
        for item in evicted:
            item.drop()
        if evicted:
            gc.collect()  # A TensorFlow graph has reference cycles, so only this frees it.


@cachetools.cached(cachetools.LRUCache(1024), lambda program: program.digest, threading.Lock())
def size_of(program: Function) -> int:
    """An estimate of the bytes that a program takes before it is compiled."""
    size = 0
    for function in functions_in(program):
        if isinstance(function, Leaf):
            size += len(function.payload)
            continue
        constants = (e.attribute for e in function.equations if isinstance(e.attribute, Value))
        size += _BYTES_PER_EQUATION * len(function.equations) + sum(c.size for c in constants)
    return size


@cachetools.cached(cachetools.LRUCache(1024), lambda source: source.digest, threading.Lock())
def compiled_size_of(source: Leaf | Stage) -> int:
    """A high estimate of the bytes that one executable of a leaf, or of a whole stage, takes."""
    size = _BYTES_PER_EXECUTABLE
    if isinstance(source, Stage):
        size += _BYTES_PER_OP * sum(len(block.steps) for block in source.blocks)
    for leaf in source.leaves if isinstance(source, Stage) else [source]:
        size += _COPIES_OF_PAYLOAD * len(leaf.payload) + _BYTES_PER_OP * _op_count(leaf)
    return size


def _op_count(leaf: Leaf) -> int:
    if leaf.format == TENSORFLOW_FORMAT:
        from fedra.formats.tensorflow import graph_defs, protos

        return sum(1 for _ in protos.nodes_in(graph_defs.parse(leaf.payload)))
    return min(len(leaf.payload), _CODE_BYTES) // _CODE_BYTES_PER_OP
