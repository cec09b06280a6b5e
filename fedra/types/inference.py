"""The type of a Python value, for when none is declared."""

import operator
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from fedra.errors import TypeCheckError
from fedra.types import containers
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


def infer_type(
    value: Any,
    where: str = "The value",
    declared: Callable[[Any], Type] = operator.attrgetter("type_signature"),
    depth: int = 1,
) -> Type:
    """Arrays are tensors, containers (lists too) are structs, and datasets are sequences.

    Anything that has a `type_signature` is given to `declared`.
    """
    if depth > MAX_DEPTH:
        raise TypeCheckError(f"A value may be nested at most {MAX_DEPTH} deep. Flatten it.")
    if isinstance(value, np.ndarray | np.generic):
        return TensorType(value.dtype, value.shape)
    if isinstance(value, int) and not isinstance(value, bool):
        return TensorType(
            "int32" if -(2**31) <= value < 2**31 else "int64" if value < 2**63 else "uint64"
        )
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
    fields = containers.fields_of(value)
    if fields is not None:
        elements = [
            (
                name,
                infer_type(
                    field, where + (f".{name}" if name else f"[{index}]"), declared, depth + 1
                ),
            )
            for index, (name, field) in enumerate(fields)
        ]
        return StructType(elements, container=containers.container_of(value))
    if hasattr(value, "__array__"):
        return infer_type(np.asarray(value), where, declared, depth)
    raise TypeCheckError(
        f"{where} is {'None' if value is None else f'a {type(value).__name__}'}, which has no "
        "Fedra type. Use numbers, strings, arrays, datasets, or tuples and dicts of those."
    )
