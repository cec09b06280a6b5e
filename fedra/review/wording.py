"""Puts numbers, types and a driver's names into words for a steward who is no programmer."""

import itertools
import json
import math
import unicodedata
from collections.abc import Iterable, Iterator

from fedra.types import FederatedType, SequenceType, StructType, TensorType, Type, dtypes

_LONGEST_NAME = 60
_MOST_LISTED = 6


def quoted(name: str) -> str:
    """A name from the driver, which can neither close its own quotes nor control a terminal."""
    shown = name if len(name) <= _LONGEST_NAME else f"{name[:_LONGEST_NAME]}..."
    # Only letters are left as they are outside ASCII, where some marks look like quotes.
    escaped = (c if _is_letter(c) else json.dumps(c)[1:-1] for c in shown)
    return '"' + "".join(escaped).replace("\x7f", "\\u007f") + '"'


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def listed(items: Iterable[str]) -> str:
    """Items as in "a, b and c". A long list ends with the number of the others."""
    distinct = list(dict.fromkeys(items))
    if len(distinct) > _MOST_LISTED:
        distinct[_MOST_LISTED - 1 :] = [f"{len(distinct) - _MOST_LISTED + 1:,} more"]
    return " and ".join(filter(None, [", ".join(distinct[:-1]), *distinct[-1:]]))


def first_lines(lines: Iterable[str], most: int, indent: str = "") -> Iterator[str]:
    remaining = iter(lines)
    yield from itertools.islice(remaining, most)
    if rest := sum(1 for _ in remaining):
        yield f"{indent}... and {rest:,} more"


def count_in(type_: Type) -> int | None:
    """The number of values in a tensor or a sequence, if that is fixed."""
    if not isinstance(type_, TensorType) or type_.static_shape is None:
        return None
    return math.prod(type_.static_shape)


def is_text(type_: Type) -> bool:
    if isinstance(type_, SequenceType):
        return any(map(is_text, type_.element.atoms))
    return isinstance(type_, TensorType) and type_.dtype == dtypes.STRING


def amount(*types: Type) -> str:
    """How much some tensors and sequences hold, as in "12 numbers (a table of 3 x 4)"."""
    phrases = []
    for noun, text in (("number", False), ("text", True)):
        counts = [count_in(type_) for type_ in types if is_text(type_) == text]
        if None in counts:
            phrases.append(f"a varying count of {noun}s")
        elif counts:
            phrases.append(counted(sum(filter(None, counts)), noun))
    match types:
        case (TensorType(static_shape=(_, _, *_) as shape),):
            return f"{phrases[0]} ({by(shape)})"
    return listed(phrases) or "nothing"


def by(shape: Iterable[object]) -> str:
    return " x ".join(map(str, shape))


def paths_in(type_: Type, path: str = "") -> Iterator[str]:
    """The path of each atom of a type, as in `weights.trainable[0]`."""
    if isinstance(type_, FederatedType):
        yield from paths_in(type_.member, path)
    elif isinstance(type_, StructType):
        for position, child in enumerate(type_.children):
            yield from paths_in(child, extended(path, type_, position))
    else:
        yield path


def extended(path: str, struct: StructType, position: int) -> str:
    """The path of one element. What is too long to be shown is left off."""
    return (path + struct.step(position)).removeprefix(".")[: _LONGEST_NAME + 1]


def _is_letter(character: str) -> bool:
    return unicodedata.category(character) in ("Ll", "Lo", "Lu")
