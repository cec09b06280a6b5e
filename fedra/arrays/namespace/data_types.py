"""The standard's dtypes and its functions about them, which the driver traces array code with."""

import builtins
from typing import Any

import numpy as np

from fedra.arrays import promotion
from fedra.arrays.array import Array, to_array
from fedra.errors import TypeCheckError
from fedra.types import dtypes

__all__ = [
    "astype",
    "bool",
    "can_cast",
    "complex64",
    "complex128",
    "finfo",
    "float16",
    "float32",
    "float64",
    "iinfo",
    "int8",
    "int16",
    "int32",
    "int64",
    "isdtype",
    "result_type",
    "uint8",
    "uint16",
    "uint32",
    "uint64",
]  # fmt: skip

bool = np.dtype("bool")  # noqa: A001 - the standard names it
int8, int16, int32, int64 = (np.dtype(f"int{bits}") for bits in (8, 16, 32, 64))
uint8, uint16, uint32, uint64 = (np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64))
float16, float32, float64 = (np.dtype(f"float{bits}") for bits in (16, 32, 64))
complex64, complex128 = np.dtype("complex64"), np.dtype("complex128")

_KINDS = {
    "bool": lambda dtype: dtype.kind == "b",
    "signed integer": lambda dtype: dtype.kind == "i",
    "unsigned integer": lambda dtype: dtype.kind == "u",
    "integral": dtypes.is_integer,
    "real floating": dtypes.is_floating,
    "complex floating": lambda dtype: dtype.kind == "c",
    "numeric": dtypes.is_numeric,
}


def astype(x: Any, dtype: Any, /, *, copy: Any = True, device: Any = None) -> Array:
    return to_array(to_array(x), dtypes.to_dtype(dtype))


def can_cast(from_: Any, to: Any, /) -> builtins.bool:
    try:
        return result_type(from_, to) == to
    except TypeCheckError:
        return False


def finfo(type_: Any, /) -> Any:
    dtype = _dtype_of(type_)
    if dtype.name != "bfloat16":
        return np.finfo(dtype)
    import ml_dtypes  # It takes several times as long to import as NumPy does.

    return ml_dtypes.finfo(dtype)


def iinfo(type_: Any, /) -> Any:
    return np.iinfo(_dtype_of(type_))


def isdtype(dtype: Any, kind: Any) -> builtins.bool:
    if isinstance(kind, tuple):
        return any(isdtype(dtype, each) for each in kind)
    return _KINDS[kind](dtype) if isinstance(kind, str) else dtype == kind


def result_type(*values: Any) -> np.dtype:
    numbers = [x for x in values if isinstance(x, int | float | complex)]
    others = [_dtype_of(x) for x in values if not isinstance(x, int | float | complex)]
    return promotion.common_dtype(others, numbers)


def _dtype_of(value: Any) -> np.dtype:
    return dtypes.to_dtype(value if isinstance(value, type) else getattr(value, "dtype", value))
