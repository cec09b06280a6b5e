"""TensorFlow Federated's ways to write a type, and to give types to a function."""

import collections
import inspect
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

import fedra as fd
from fedra.errors import TypeCheckError
from fedra.language.decorators import starts_with_function
from fedra.types import containers
from fedra.types.core import MAX_DEPTH


def to_type(obj: Any) -> fd.Type:
    """Like `fedra.to_type`, with `(dtype, shape)` pairs, and any text as the name in a pair."""
    return _to_type(obj, depth=1)


def to_struct(elements: Any, container: type | None = None, depth: int = 1) -> fd.StructType:
    if isinstance(elements, fd.StructType):
        return fd.StructType(elements.elements, container=container)
    entries = [elements] if _is_named(elements) else elements
    fields = containers.fields_of(entries) or [(None, entry) for entry in entries]
    named = (
        field if name is None and _is_named(field) else (name, field) for name, field in fields
    )
    return fd.StructType([(n, _to_type(t, depth + 1)) for n, t in named], container=container)


def decorator_like_tffs(decorate: Callable[..., Any]) -> Callable[..., Any]:
    def computation(*args: Any) -> Any:
        """Fedra's decorator, with the types spread over the parameters as TFF spreads them."""
        has_function = starts_with_function(args)
        types = [to_type(spec) for spec in args[has_function:] if spec is not None]

        def decorator(function: Callable[..., Any]) -> Any:
            return decorate(function, *_for_parameters(function, types))

        return decorator(args[0]) if has_function else decorator

    return computation


def _for_parameters(function: Callable[..., Any], types: list[fd.Type]) -> list[fd.Type]:
    names = list(inspect.signature(function).parameters)
    if len(names) == 1 and len(types) > 1:
        return [fd.StructType(types)]
    if len(types) == 1 and isinstance(struct := types[0], fd.StructType) and not struct.positions:
        types = list(struct.children) if len(struct.names) == len(names) > 1 else types
    if len(names) == len(types) > 1:
        return [fd.StructType(zip(names, types, strict=True), container=collections.OrderedDict)]
    return types


def _to_type(spec: Any, depth: int) -> fd.Type:
    if depth > MAX_DEPTH:
        raise TypeCheckError(f"A type may be nested at most {MAX_DEPTH} deep. Flatten it.")
    tf = sys.modules.get("tensorflow")
    if isinstance(spec, fd.Type) or (tf and isinstance(spec, tf.TypeSpec)):
        return fd.to_type(spec)
    if type(spec) is tuple and len(spec) == 2 and _is_dtype(spec[0]) and _is_shape(spec[1]):
        return fd.TensorType(*spec)
    fields = containers.fields_of(spec)
    if fields is None:
        return fd.to_type(spec)
    has_pairs = _is_named(spec) or any(name is None and _is_named(f) for name, f in fields)
    return to_struct(spec, None if has_pairs else containers.container_of(spec), depth)


def _is_named(spec: Any) -> bool:
    return type(spec) in (tuple, list) and len(spec) == 2 and isinstance(spec[0], str | None)


def _is_dtype(spec: Any) -> bool:
    return isinstance(spec, type | np.dtype) or hasattr(type(spec), "as_numpy_dtype")


def _is_shape(spec: Any) -> bool:
    if isinstance(spec, tuple | list):
        return all(isinstance(size, int | np.integer | None) for size in spec)
    return spec is None or hasattr(type(spec), "as_list")
