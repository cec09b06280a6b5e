"""Infers the type of a Python value on the driver, for when the user has declared none."""

import functools
import operator
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from fedra.errors import TypeCheckError
from fedra.types import containers, torch_tensors
from fedra.types.core import (
    MAX_DEPTH,
    Placement,
    PlacementType,
    SequenceType,
    StructType,
    TensorType,
    Type,
)
from fedra.types.specs import to_type

# A model's weights have the same types in every round.
_tensor_type = functools.lru_cache(1024)(TensorType)


def infer_type(
    value: Any,
    where: str = "The value",
    declared: Callable[[Any], Type] = operator.attrgetter("type_signature"),
    depth: int = 1,
) -> Type:
    """An array is a tensor, a container (even a list) is a struct, and a dataset is a sequence.

    Args:
        where: What an error calls the value.
        declared: Gives the type of anything that has a `type_signature`.
    """
    if depth > MAX_DEPTH:
        raise TypeCheckError(f"A value may be nested at most {MAX_DEPTH} deep. Flatten it.")
    if isinstance(value, np.ndarray | np.generic):
        return _tensor_type(value.dtype, value.shape)
    if isinstance(value, int) and not isinstance(value, bool):
        if -(2**31) <= value < 2**31:
            return TensorType("int32")
        return TensorType("int64" if value < 2**63 else "uint64")
    for kind in (bool, float, complex, str, bytes):
        if isinstance(value, kind):
            return TensorType(kind)
    if isinstance(value, Placement):
        return PlacementType()
    if hasattr(type(value), "type_signature"):
        return declared(value)
    tf = sys.modules.get("tensorflow")
    if tf and isinstance(value, tf.data.Dataset):
        return SequenceType(to_type(value.element_spec))
    if tf and isinstance(value, tf.RaggedTensor | tf.SparseTensor):
        raise TypeCheckError(f"{where} is a {type(value).__name__}. Use its dense parts instead.")
    if tf and tf.is_tensor(value):
        tensor = tf.convert_to_tensor(value)
        return TensorType(tensor.dtype, tensor.shape)
    if torch_tensors.is_tensor(value):
        return TensorType(torch_tensors.dtype_of(value), _known_sizes(value.shape))
    if hasattr(value, "aval"):  # A JAX array, which may be a placeholder.
        return TensorType(np.dtype(value.dtype), _known_sizes(value.shape))
    if hasattr(type(value), "on_host"):  # It is on a device, and need not be copied.
        return TensorType(value.dtype, value.shape)
    fields = containers.fields_of(value)
    if fields is not None:
        elements = []
        for index, (name, field) in enumerate(fields):
            step = f".{name}" if name else f"[{index}]"
            elements.append((name, infer_type(field, where + step, declared, depth + 1)))
        return StructType(elements, container=containers.container_of(value))
    if hasattr(value, "__array__"):
        return infer_type(np.asarray(value), where, declared, depth)
    found = "None" if value is None else f"a {type(value).__name__}"
    raise TypeCheckError(
        f"{where} is {found}, which has no Fedra type. "
        "Use numbers, strings, arrays, datasets, or tuples and dicts of those."
    )


def _known_sizes(shape: Any) -> list[int | None]:
    """A shape with None for each size that is symbolic."""
    return [size if isinstance(size, int) else None for size in shape]
