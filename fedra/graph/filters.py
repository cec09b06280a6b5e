"""Filters, which select nodes of a graph and can be combined and saved. They run on the driver."""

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
_OPERATORS = {"all": "&", "any": "|"}
_OPAQUE_DTYPES = ("resource", "variant")


@attrs.frozen(repr=False)
class Filter:
    """A test of a node, called as `filter(node)`. Filters combine with `&`, `|` and `~`.

    `by_name`, `by_prefix`, `by_op` and `by_dtype` make one.
    """

    _kind: str
    _values: frozenset[str] = frozenset()
    _parts: tuple[Filter, ...] = ()

    def __call__(self, node: Node) -> bool:
        match self._kind:
            case "name":
                return node.name in self._values
            case "op":
                return node.op in self._values
            case "prefix":
                return any(map(node.name.startswith, self._values))
            case "dtype":
                return not self._values.isdisjoint(node.dtypes)
            case "not":
                return not self._parts[0](node)
            case "all":
                return all(part(node) for part in self._parts)
        return any(part(node) for part in self._parts)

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
            return f"by_{self._kind}({', '.join(map(repr, sorted(self._values)))})"
        parts = [f"({part})" if part._kind in _OPERATORS else repr(part) for part in self._parts]
        if self._kind == "not":
            return f"~{parts[0]}"
        return f" {_OPERATORS[self._kind]} ".join(parts)

    def save(self, path: FilePath) -> None:
        """Writes the filter to a YAML file."""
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


def values_in(filter_: Filter, kind: str) -> set[str]:
    """All the values of one kind, such as "name" or "op", that a filter tests for."""
    own = filter_._values if filter_._kind == kind else ()
    return {*own, *(value for part in filter_._parts for value in values_in(part, kind))}


def to_document(filter_: Filter) -> dict[str, Any]:
    parts = list(map(to_document, filter_._parts))
    if filter_._kind == "not":
        return {"not": parts[0]}
    if filter_._kind in _OPERATORS:
        return {filter_._kind: parts}
    return {filter_._kind: sorted(filter_._values)}


def from_document(document: Any) -> Filter:
    kinds = (*_TESTS, *_OPERATORS, "not")
    if not isinstance(document, dict) or len(document) != 1 or next(iter(document)) not in kinds:
        raise ValueError(
            f"a filter has exactly one of the keys {', '.join(kinds)}, unlike {document!r:.80}."
        )
    ((kind, content),) = document.items()
    items = content if isinstance(content, list) else [content]
    if kind == "not":
        return ~from_document(content)
    if kind in _OPERATORS:
        if not items:
            raise ValueError(f"{kind} needs at least one filter.")
        return _joined(kind, map(from_document, items))
    return by_dtype(*items) if kind == "dtype" else _test(kind, items)


def _test(kind: str, given: Iterable[Any]) -> Filter:
    values = list(given)
    if wrong := [value for value in values if not isinstance(value, str)]:
        raise TypeError(f"Give each {kind} as text of its own, not as {wrong[0]!r:.80}.")
    return Filter(kind, frozenset(values))


def _dtype_name(spec: Any) -> str:
    name = getattr(spec, "name", spec)
    return name if name in _OPAQUE_DTYPES else name_of(to_dtype(spec))


def _joined(kind: str, filters: Iterable[Filter]) -> Filter:
    """Joins filters without nesting, so that one built up in a loop needs no deep recursion."""
    parts = tuple(part for f in filters for part in (f._parts if f._kind == kind else [f]))
    return parts[0] if len(parts) == 1 else Filter(kind, parts=parts)
