"""The type system: type classes, their relations and notation, and the types of Python values.

A driver and a worker both use it, since each checks the types of a program for itself.
"""

from fedra.types.core import (
    CLIENTS,
    SERVER,
    AbstractType,
    FederatedType,
    FunctionType,
    Placement,
    PlacementType,
    SequenceType,
    StructType,
    TensorType,
    Type,
)
from fedra.types.specs import to_type

__all__ = [
    "CLIENTS",
    "SERVER",
    "AbstractType",
    "FederatedType",
    "FunctionType",
    "Placement",
    "PlacementType",
    "SequenceType",
    "StructType",
    "TensorType",
    "Type",
    "to_type",
]
