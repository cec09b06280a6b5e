"""Turns the ways in which people write a type into a `Type`, mostly on the driver."""

import sys
from typing import Any

import numpy as np

from fedra.errors import TypeCheckError
from fedra.types import containers, core, dtypes, notation
from fedra.types.core import MAX_DEPTH, SequenceType, StructType, TensorType, Type


def to_type(spec: Any) -> Type:
    """The type that `spec` describes.

    Args:
        spec: A type; its notation, as in `"{float32[?]}@CLIENTS"`; a dtype; a `tf.TensorSpec` or
            `tf.data.DatasetSpec`; or a tuple, list, dict, namedtuple, dataclass or attrs instance
            of those. An element of a tuple or list may be a `(name, spec)` pair.
    """
    return _to_type(spec, "", depth=1)


core.install_spec_reader(to_type)


def _to_type(spec: Any, path: str, depth: int) -> Type:
    if depth > MAX_DEPTH:
        raise TypeCheckError(f"A type may be nested at most {MAX_DEPTH} deep. Flatten it.")
    if isinstance(spec, Type):
        return spec
    tf = sys.modules.get("tensorflow")  # If nobody has imported it, the spec cannot come from it.
    if tf and isinstance(spec, tf.data.DatasetSpec):
        return SequenceType(_to_type(spec.element_spec, path, depth + 1))
    is_tensorflow_spec = tf and isinstance(spec, tf.TypeSpec)
    fields = None if is_tensorflow_spec else containers.fields_of(spec)
    if fields is None:
        try:
            return _single_type(spec)
        except TypeCheckError as error:
            if not path:
                raise
            raise TypeCheckError(f"Field {path[1:]!r}: {error.message}") from None
    container = containers.container_of(spec)
    if container in (tuple, list) and any(_is_named_pair(field) for _, field in fields):
        fields = [field if _is_named_pair(field) else (None, field) for _, field in fields]
        container = None
    elements = [
        (name, _to_type(field, f"{path}.{name or index}", depth + 1))
        for index, (name, field) in enumerate(fields)
    ]
    return StructType(elements, container=container)


def _single_type(spec: Any) -> Type:
    if isinstance(spec, str):
        return notation.parse(spec)
    if isinstance(spec, type | np.dtype) or hasattr(spec, "as_numpy_dtype"):
        return TensorType(spec)
    tf = sys.modules.get("tensorflow")
    if tf and isinstance(spec, tf.TensorSpec):
        return TensorType(spec.dtype, spec.shape)
    raise TypeCheckError(
        f"{spec!r:.80} does not describe a type. Give notation such as 'float32[?,3]', a dtype, "
        "a tf.TensorSpec, or a tuple or dict of those."
    )


def _is_named_pair(spec: Any) -> bool:
    """Tells a `(name, spec)` pair from a struct of two specs, such as `("int32", "bool")`."""
    if type(spec) is not tuple or len(spec) != 2:
        return False
    name = spec[0]
    return name is None or (
        isinstance(name, str) and name.isidentifier() and name not in dtypes.NAMES
    )
