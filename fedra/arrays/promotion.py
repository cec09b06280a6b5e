"""Finds the dtype in which arrays and numbers are combined, while the driver traces array code.

Arrays promote as the array API standard says. A number or a NumPy array beside an array takes that
array's dtype, as it does in TensorFlow, so that a float64 constant never widens a float32 model.
"""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from fedra.errors import TypeCheckError
from fedra.types import TensorType, dtypes
from fedra.types.tensors import to_tensor

FLOAT, INTEGER, COMPLEX = np.dtype(np.float32), np.dtype(np.int64), np.dtype(np.complex64)


def common_dtype(of_arrays: Sequence[np.dtype], constants: Sequence[Any] = ()) -> np.dtype:
    if not of_arrays:
        return common_dtype([_own_dtype(constants[0])], constants[1:])
    dtype = functools.reduce(_promoted, of_arrays)
    for own in map(_own_dtype, constants):
        if own.kind == "c" and dtype.kind != "c":
            dtype = _promoted(floating(dtype), COMPLEX)
        elif dtypes.is_floating(own):
            dtype = floating(dtype)
        elif dtype.kind == "b":
            dtype = own
    return dtype


def floating(dtype: np.dtype) -> np.dtype:
    """The dtype in which numbers of a dtype are divided."""
    if dtype.kind not in "iub":
        return dtype
    return FLOAT if dtype.itemsize < 4 else np.dtype(np.float64)


def to_numbers(constant: Any, dtype: np.dtype | None = None) -> np.ndarray:
    """A read-only copy of a constant. Floats are rounded, but an integer must fit."""
    own = _own_dtype(constant)
    dtype = own if dtype is None else dtype
    if dtypes.is_inexact(dtype) and (own.kind != "c" or dtype.kind == "c"):
        with np.errstate(over="ignore"):
            numbers = np.array(constant).astype(dtype)
    else:
        numbers = np.array(to_tensor(constant, TensorType(dtype, None), "A constant"))
    numbers.flags.writeable = False
    return numbers


def _own_dtype(constant: Any) -> np.dtype:
    """A NumPy value's dtype, or the default dtype for Python's numbers of that kind."""
    if isinstance(constant, np.ndarray | np.generic):
        dtype = constant.dtype
    elif isinstance(constant, int | float | complex | list | tuple):
        dtype = np.asarray(constant).dtype
        dtype = {"f": FLOAT, "c": COMPLEX}.get(dtype.kind, dtype)
    else:
        dtype = dtypes.STRING
    if dtype.kind != "b" and not dtypes.is_numeric(dtype):
        raise TypeCheckError(
            f"Array code cannot use a {type(constant).__name__} like this one. "
            "Use numbers, NumPy arrays, or the functions of x.__array_namespace__()."
        )
    return dtype


def _promoted(left: np.dtype, right: np.dtype) -> np.dtype:
    if left == right:
        return left
    if dtypes.is_inexact(left) and dtypes.is_inexact(right):
        return np.promote_types(*(FLOAT if x.itemsize == 2 else x for x in (left, right)))
    if dtypes.is_integer(left) and dtypes.is_integer(right):
        promoted = np.promote_types(left, right)
        if dtypes.is_integer(promoted):
            return promoted
    raise TypeCheckError(
        f"Arrays of {dtypes.name_of(left)} and {dtypes.name_of(right)} cannot be combined. "
        "Cast one of them with xp.astype."
    )
