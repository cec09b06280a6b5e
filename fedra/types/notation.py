"""Parses the notation that `str` prints for a type, such as `{float32[?]}@CLIENTS`.

Users write it on the driver, and a worker reads it in the requests for its data.
"""

import re

from fedra.errors import TypeCheckError
from fedra.types import dtypes
from fedra.types.core import (
    LABEL_PATTERN,
    MAX_DEPTH,
    NAME_PATTERN,
    AbstractType,
    FederatedType,
    FunctionType,
    Placement,
    PlacementType,
    SequenceType,
    Shape,
    StructType,
    TensorType,
    Type,
)


def parse(text: str) -> Type:
    parser = _Parser(text)
    parsed = parser.type(depth=1)
    parser.expect(r"\Z", "the end")
    return parsed


class _Parser:
    """A recursive-descent parser. `accept` takes a token if it is next; `expect` requires it."""

    def __init__(self, text: str) -> None:
        self._text = text
        self._position = 0
        self._fields: list[str] = []  # The path to the field that is being read, for errors.

    def type(self, depth: int) -> Type:
        if depth > MAX_DEPTH:
            raise self._error(f"at most {MAX_DEPTH} levels of nesting")
        parsed = self._primary(depth + 1)
        while suffix := self.accept(r"[*@]"):
            if suffix == "*":
                parsed = SequenceType(parsed)
            else:
                parsed = FederatedType(parsed, self._placement(), all_equal=True)
        return parsed

    def accept(self, pattern: str) -> str | None:
        match = re.compile(rf"\s*+({pattern})").match(self._text, self._position)
        if match is None:
            return None
        self._position = match.end()
        return match[1]

    def expect(self, pattern: str, description: str) -> str:
        token = self.accept(pattern)
        if token is None:
            raise self._error(description)
        return token

    def _primary(self, depth: int) -> Type:
        if self.accept("<"):
            return self._struct(depth)
        if self.accept(r"\{"):
            member = self.type(depth)
            self.expect(r"\}\s*@", "'}@'")
            return FederatedType(member, self._placement(), all_equal=False)
        if self.accept(r"\("):
            return self._function(depth)
        if self.accept(r"placement\b"):
            return PlacementType()
        if label := self.accept(LABEL_PATTERN):
            return AbstractType(label)
        names = "|".join(dtypes.NAMES)
        dtype = self.expect(rf"(?:{names})\b", f"a dtype ({names.replace('|', ', ')})")
        return TensorType(dtype, self._shape())

    def _struct(self, depth: int) -> StructType:
        elements: list[tuple[str | None, Type]] = []
        while not self.accept(">"):
            if elements:
                self.expect(",", "',' or '>'")
            named = self.accept(rf"(?>{NAME_PATTERN})\s*=")
            name = named.removesuffix("=").rstrip() if named else None
            self._fields.append(name or str(len(elements)))
            elements.append((name, self.type(depth)))
            self._fields.pop()
        return StructType(elements)

    def _function(self, depth: int) -> FunctionType:
        parameter = None
        if not self.accept("->"):
            parameter = self.type(depth)
            self.expect("->", "'->'")
        result = self.type(depth)
        self.expect(r"\)", "')'")
        return FunctionType(parameter, result)

    def _shape(self) -> Shape:
        if not self.accept(r"\["):
            return ()
        if self.accept(r"\.\.\.\s*\]"):
            return None
        dims: list[int | None] = []
        while not self.accept(r"\]"):
            if dims:
                self.expect(",", "',' or ']'")
            dim = self.expect(
                r"\?|[0-9]{1,19}(?![0-9.])", "a size (a whole number from 0 up) or '?'"
            )
            dims.append(None if dim == "?" else int(dim))
        return tuple(dims)

    def _placement(self) -> Placement:
        return Placement(self.expect(r"(?:CLIENTS|SERVER)\b", "CLIENTS or SERVER"))

    def _error(self, expected: str) -> TypeCheckError:
        start = max(0, self._position - 60)
        excerpt = self._text[start : self._position + 40]
        field = f" in field {'.'.join(self._fields)!r}" if self._fields else ""
        return TypeCheckError(
            f"This is not a type: expected {expected}{field}.\n"
            f"  {excerpt}\n  {' ' * (self._position - start)}^"
        )
