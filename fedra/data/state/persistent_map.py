"""An immutable map that is cheap to update, and cheap to compare with its earlier versions.

The driver keeps client state in it, so that a round and a checkpoint cost only what has changed.
"""

from __future__ import annotations

import collections
import zlib
from collections.abc import Iterator, Mapping
from typing import Any, Generic, TypeVar

import attrs

V = TypeVar("V")
Key = int | str
# A node of a hash trie: either entries, or a child for each value of the next bits of the hash.
_Node = dict[Key, Any] | tuple["_Node", ...]

_BITS = 4
_CHILDREN = 2**_BITS
_MAX_DEPTH = 32 // _BITS
_MAX_ENTRIES = 32


@attrs.frozen(eq=False, repr=False)
class PersistentMap(Mapping[Key, V], Generic[V]):
    """A hash trie. An update copies only the nodes above the keys it sets, and shares the rest."""

    _root: _Node = attrs.field(factory=dict)
    _count: int = 0

    def updated(self, entries: Mapping[Key, V]) -> PersistentMap[V]:
        added = sum(key not in self for key in entries)
        return PersistentMap(_updated(self._root, entries, 0), self._count + added)

    def changed_since(self, earlier: PersistentMap[V]) -> Iterator[Key]:
        """The keys that `earlier` lacks, or for which it has another object."""
        for entries in _unshared(self._root, earlier._root):
            yield from (key for key, value in entries.items() if earlier.get(key) is not value)

    def __getitem__(self, key: Key) -> V:
        node, bits = self._root, _hash(key)
        while isinstance(node, tuple):
            node, bits = node[bits % _CHILDREN], bits >> _BITS
        return node[key]

    def __iter__(self) -> Iterator[Key]:
        for entries in _unshared(self._root, None):
            yield from entries

    def __len__(self) -> int:
        return self._count


def _hash(key: Key) -> int:
    """Python's own hash of text differs between processes, which would break a pickled map."""
    return zlib.crc32(str(key).encode(errors="backslashreplace"))


def _updated(node: _Node, entries: Mapping[Key, Any], depth: int) -> _Node:
    if isinstance(node, dict):
        entries = {**node, **entries}
        if len(entries) <= _MAX_ENTRIES or depth == _MAX_DEPTH:
            return entries
        node = ({},) * _CHILDREN
    groups: dict[int, dict[Key, Any]] = collections.defaultdict(dict)
    for key, value in entries.items():
        groups[(_hash(key) >> (depth * _BITS)) % _CHILDREN][key] = value
    children = list(node)
    for index, group in groups.items():
        children[index] = _updated(children[index], group, depth + 1)
    return tuple(children)


def _unshared(node: _Node, other: _Node | None) -> Iterator[dict[Key, Any]]:
    """The entries under a node, except those under the nodes that it shares with `other`."""
    if node is other:
        return
    if isinstance(node, dict):
        yield node
        return
    for index, child in enumerate(node):
        yield from _unshared(child, other[index] if isinstance(other, tuple) else None)
