"""TensorFlow Federated's ways to write a type and to give types to a decorator, on the driver."""

import collections
import inspect
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

import fedra as fd
from fedra.errors import TypeCheckError
from fedra.language.decorators import split_function
from fedra.types import containers
from fedra.types.core import MAX_DEPTH


def to_type(obj: Any) -> fd.Type:
    """Like `fedra.to_type`, but also takes `(dtype, shape)`, and `(name, type)` with any name."""
    return _to_type(obj, depth=1)


def to_struct(elements: Any, container: type | None = None, depth: int = 1) -> fd.StructType:
    """A struct of a container of types, of `(name, type)` pairs, or of one such pair."""
    if isinstance(elements, fd.StructType):
        return fd.StructType(elements.elements, container=container)
    entries = [elements] if _is_named_pair(elements) else elements
    fields = containers.fields_of(entries) or [(None, entry) for entry in entries]
    pairs = (
        spec if name is None and _is_named_pair(spec) else (name, spec) for name, spec in fields
    )
    typed = [(name, _to_type(spec, depth + 1)) for name, spec in pairs]
    return fd.StructType(typed, container=container)


def tff_style_decorator(decorate: Callable[..., Any]) -> Callable[..., Any]:
    def computation(*args: Any) -> Any:
        """Fedra's decorator, with the types spread over the parameters as TFF spreads them."""
        given, specs = split_function(args)
        types = [to_type(spec) for spec in specs if spec is not None]

        def decorator(function: Callable[..., Any]) -> Any:
            return decorate(function, *_for_parameters(function, types))

        return decorator if given is None else decorator(given)

    return computation


def _for_parameters(function: Callable[..., Any], types: list[fd.Type]) -> list[fd.Type]:
    """Packs or spreads the types over the function's parameters, as TFF does."""
    names = list(inspect.signature(function).parameters)
    if len(names) == 1 and len(types) > 1:
        return [fd.StructType(types)]
    only = types[0] if len(types) == 1 else None
    if isinstance(only, fd.StructType) and not only.positions and len(only.names) == len(names) > 1:
        types = list(only.children)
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
    unnamed = [field for name, field in fields if name is None]
    has_pairs = any(map(_is_named_pair, [spec, *unnamed]))
    return to_struct(spec, None if has_pairs else containers.container_of(spec), depth)


def _is_named_pair(spec: Any) -> bool:
    return type(spec) in (tuple, list) and len(spec) == 2 and isinstance(spec[0], str | None)


def _is_dtype(spec: Any) -> bool:
    return isinstance(spec, type | np.dtype) or hasattr(type(spec), "as_numpy_dtype")


def _is_shape(spec: Any) -> bool:
    if isinstance(spec, tuple | list):
        return all(isinstance(size, int | np.integer | None) for size in spec)
    return spec is None or hasattr(type(spec), "as_list")
