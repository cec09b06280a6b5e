"""Tests of a node, which combine and can be saved."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NoReturn

import attrs

from fedra.formats.tensorflow.nodes import Node
from fedra.paths import FilePath
from fedra.serialization import documents
from fedra.types.dtypes import name_of, to_dtype

FORMAT = "fedra.filter/1"

_TESTS = ("name", "prefix", "op", "dtype")
_SIGNS = {"all": "&", "any": "|"}
_OPAQUE_DTYPES = ("resource", "variant")


@attrs.frozen(repr=False)
class Filter:
    """Says whether a node matches: `filter(node)`. Filters combine with `&`, `|` and `~`.

    `by_name`, `by_prefix`, `by_op` and `by_dtype` make one.
    """

    _kind: str
    _words: frozenset[str] = frozenset()
    _parts: tuple[Filter, ...] = ()

    def __call__(self, node: Node) -> bool:
        match self._kind:
            case "name" | "op":
                return getattr(node, self._kind) in self._words
            case "prefix":
                return any(map(node.name.startswith, self._words))
            case "dtype":
                return not self._words.isdisjoint(node.dtypes)
            case "not":
                return not self._parts[0](node)
        return (all if self._kind == "all" else any)(part(node) for part in self._parts)

    def __and__(self, other: Filter) -> Filter:
        return _joined("all", [self, other]) if isinstance(other, Filter) else NotImplemented

    def __or__(self, other: Filter) -> Filter:
        return _joined("any", [self, other]) if isinstance(other, Filter) else NotImplemented

    def __invert__(self) -> Filter:
        return self._parts[0] if self._kind == "not" else Filter("not", parts=(self,))

    def __bool__(self) -> NoReturn:
        raise TypeError("Combine filters with &, | and ~, not with `and`, `or` and `not`.")

    def __repr__(self) -> str:
        if self._kind in _TESTS:
            return f"by_{self._kind}({', '.join(map(repr, sorted(self._words)))})"
        parts = [f"({part})" if part._kind in _SIGNS else repr(part) for part in self._parts]
        return f"~{parts[0]}" if self._kind == "not" else f" {_SIGNS[self._kind]} ".join(parts)

    def save(self, path: FilePath) -> None:
        """Writes it as YAML."""
        documents.write(path, FORMAT, to_document(self))

    @staticmethod
    def load(path: FilePath) -> Filter:
        """Reads what `save` wrote."""
        return documents.read(path, FORMAT, "filter", from_document)


def by_name(*names: str) -> Filter:
    """Matches the nodes that have one of these names."""
    return _test("name", names)


def by_prefix(*prefixes: str) -> Filter:
    """Matches the nodes whose name starts with one of these, such as a layer's `"dense_1/"`."""
    return _test("prefix", prefixes)


def by_op(*ops: str) -> Filter:
    """Matches the nodes that run one of these TensorFlow ops, such as `"Conv2D"`."""
    return _test("op", ops)


def by_dtype(*dtypes: Any) -> Filter:
    """Matches the nodes that have an output of one of these dtypes."""
    return _test("dtype", map(_dtype_name, dtypes))


def require_filter(given: Any, what: str) -> Filter:
    if not isinstance(given, Filter):
        raise TypeError(
            f"{what} must be a filter, such as fd.graph.by_name(...), not {given!r:.80}."
        )
    return given


def words_in(filter_: Filter, kind: str) -> set[str]:
    """All that it tests for of one kind, such as "name"."""
    own = filter_._words if filter_._kind == kind else ()
    return {*own, *(word for part in filter_._parts for word in words_in(part, kind))}


def to_document(filter_: Filter) -> dict[str, Any]:
    parts = list(map(to_document, filter_._parts))
    return {filter_._kind: parts[0] if filter_._kind == "not" else parts or sorted(filter_._words)}


def from_document(document: Any) -> Filter:
    kinds = (*_TESTS, *_SIGNS, "not")
    if not isinstance(document, dict) or len(document) != 1 or next(iter(document)) not in kinds:
        raise ValueError(
            f"a filter has exactly one of the keys {', '.join(kinds)}, unlike {document!r:.80}."
        )
    ((kind, content),) = document.items()
    items = content if isinstance(content, list) else [content]
    if kind == "not":
        return ~from_document(content)
    if kind in _SIGNS and not items:
        raise ValueError(f"{kind} needs at least one filter.")
    if kind in _SIGNS:
        return _joined(kind, map(from_document, items))
    return by_dtype(*items) if kind == "dtype" else _test(kind, items)


def _test(kind: str, given: Iterable[Any]) -> Filter:
    words = list(given)
    if wrong := [word for word in words if not isinstance(word, str)]:
        raise TypeError(f"Give each {kind} as text of its own, not as {wrong[0]!r:.80}.")
    return Filter(kind, frozenset(words))


def _dtype_name(spec: Any) -> str:
    name = getattr(spec, "name", spec)
    return name if name in _OPAQUE_DTYPES else name_of(to_dtype(spec))


def _joined(kind: str, filters: Iterable[Filter]) -> Filter:
    """Stays flat, so that a filter that a loop builds up needs no deep recursion."""
    parts = tuple(part for f in filters for part in (f._parts if f._kind == kind else [f]))
    return parts[0] if len(parts) == 1 else Filter(kind, parts=parts)
