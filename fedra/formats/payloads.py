"""The layout of the payloads that Fedra defines itself, as a driver writes and a worker reads them.

A payload is a JSON document, a zero byte, and then the bytes of some constant arrays. The document
lists their types under the key `constants`.
"""

import contextlib
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from fedra.errors import FormatError, TypeCheckError
from fedra.types import TensorType, dtypes, to_type
from fedra.values import arrays

# This has room for 64 axes. The time to multiply sizes grows with the square of their number.
_LONGEST_TYPE = 1300


def pack(document: Mapping[str, Any], constants: Sequence[np.ndarray]) -> bytes:
    types = [str(TensorType(constant.dtype, constant.shape)) for constant in constants]
    text = json.dumps({**document, "constants": types}, separators=(",", ":"), sort_keys=True)
    return b"".join([text.encode(), b"\0", *map(arrays.bytes_of, constants)])


def unpack(payload: bytes) -> tuple[dict[str, Any], list[np.ndarray]]:
    """The document, with tuples for its lists, and the read-only constants."""
    start = payload.index(b"\0") + 1
    document = {key: _frozen(part) for key, part in json.loads(payload[: start - 1]).items()}
    constants = []
    for type_ in map(tensor_type, document["constants"]):
        shape, stored = type_.static_shape, np.uint8 if type_.dtype == bool else type_.dtype
        if shape is None or type_.dtype == dtypes.STRING:
            raise ValueError(f"a constant is {type_}")
        entries = np.frombuffer(payload, stored, math.prod(shape), start).reshape(shape)
        constants.append(arrays.snapshot(entries.astype(type_.dtype, copy=False)))
        start += entries.nbytes
    if start != len(payload):
        raise ValueError("it has bytes after its constants")
    return document, constants


def tensor_type(text: Any) -> TensorType:
    type_ = to_type(text) if isinstance(text, str) and len(text) <= _LONGEST_TYPE else None
    if not isinstance(type_, TensorType):
        raise ValueError(f"{text!r:.40} is not the type of a tensor")
    return type_


def item(items: Sequence[Any], number: Any) -> Any:
    """The item that a document refers to by its number."""
    if type(number) is not int or not 0 <= number < len(items):
        raise ValueError(f"there is no item {number!r:.20}")
    return items[number]


@contextlib.contextmanager
def reading(what: str) -> Iterator[None]:
    """Turns the errors that a document of the wrong form causes into a `FormatError`."""
    try:
        yield
    except FormatError:
        raise
    except (
        ArithmeticError,
        AttributeError,
        LookupError,
        RecursionError,
        TypeError,
        ValueError,
    ) as error:
        reason = error.message if isinstance(error, TypeCheckError) else str(error)
        raise FormatError(
            f"A leaf is damaged: it cannot be read as {what}.", detail=f"{reason!s:.200}"
        ) from None


def _frozen(part: Any) -> Any:
    if isinstance(part, dict):
        return {key: _frozen(value) for key, value in part.items()}
    return tuple(map(_frozen, part)) if isinstance(part, list) else part
