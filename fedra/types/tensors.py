"""Converts a Python value to a tensor of a declared type, and refuses if that would change it.

The driver does this to arguments, and a worker to the data that it holds.
"""

import contextlib
from typing import Any

import numpy as np

from fedra.errors import TypeCheckError
from fedra.types import dtypes, torch_tensors
from fedra.types.core import TensorType

_BFLOAT16_DIGITS = 7
_NUMBERS = bool | int | float | complex | np.number | np.bool_


class _CannotConvert(Exception):
    """A failed conversion. Its arguments are the reason and, optionally, the entry at fault."""


def to_tensor(value: Any, type_: TensorType, where: str) -> np.ndarray:
    """An array of the given type, which may share memory with `value`.

    Floats are rounded to the dtype. Anything else that would change a number is refused.
    """
    value = torch_tensors.to_numpy(value)
    try:
        is_text = type_.dtype == dtypes.STRING
        array = _to_strings(value) if is_text else _to_numbers(value, type_.dtype)
    except _CannotConvert as failure:
        reason, *examples = failure.args
        detail = f"The first such value is {examples[0]!r:.80}." if examples else ""
        raise TypeCheckError(f"{where} should be {type_}, but {reason}.", detail=detail) from None
    if array.shape == (0,) and type_.shape and type_.shape[0] in (0, None):
        array = array.reshape([dim or 0 for dim in type_.shape])  # `[]` cannot show its rank.
    if not type_.admits_shape(array.shape):
        actual = TensorType(type_.dtype, array.shape)
        raise TypeCheckError(f"{where} should be {type_}, but has the shape of {actual}.")
    return array


def _as_array(value: Any, dtype: type | None = None) -> np.ndarray:
    if isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
        raise _CannotConvert("has masked entries. Fill or drop them")
    try:
        return np.asarray(value, dtype)
    except ValueError:
        raise _CannotConvert("its rows differ in length") from None


def _to_strings(value: Any) -> np.ndarray:
    entries = _as_array(value, object)
    strings = np.empty(entries.size, object)
    for index, entry in enumerate(entries.flat):
        if not isinstance(entry, str | bytes):
            raise _CannotConvert(f"holds a value of type {type(entry).__name__}", entry)
        try:
            strings[index] = entry.encode() if isinstance(entry, str) else bytes(entry)
        except UnicodeEncodeError:
            raise _CannotConvert(
                "holds text that is not valid Unicode. Pass bytes", entry
            ) from None
    return strings.reshape(entries.shape)


def _to_numbers(value: Any, dtype: np.dtype) -> np.ndarray:
    # Python's integers, alone or in a flat list, take a fast path.
    entries = value if type(value) is list else [value]
    if dtypes.is_integer(dtype) and all(type(entry) is int for entry in entries):
        with contextlib.suppress(OverflowError):
            if (array := np.array(value, dtype)).tolist() == value:
                return array
    array = _as_array(value)
    if array.dtype == dtype and isinstance(value, np.ndarray | np.generic):
        return array
    if array.dtype.kind in "SUT":
        raise _CannotConvert("holds text", *array.flat[:1].tolist())
    if array.dtype == object or _may_hide_integers(value, array, dtype):
        return _convert_one_by_one(_as_array(value, object), dtype)
    if array.dtype != bool and not dtypes.is_numeric(array.dtype):
        raise _CannotConvert(f"holds {array.dtype} values")
    return _cast(array, dtype)


def _may_hide_integers(value: Any, array: np.ndarray, dtype: np.dtype) -> bool:
    """Whether NumPy may have rounded large integers of a list, by making floats of them."""
    if not isinstance(value, list | tuple) or not dtypes.is_inexact(array.dtype):
        return False
    target = dtype if dtypes.is_inexact(dtype) else array.dtype
    digits = _BFLOAT16_DIGITS if dtypes.name_of(target) == "bfloat16" else np.finfo(target).nmant
    return bool((np.abs(array) >= 2.0 ** (min(digits, 52) + 1)).any())


def _convert_one_by_one(entries: np.ndarray, dtype: np.dtype) -> np.ndarray:
    converted = np.empty(entries.size, dtype)
    for index, entry in enumerate(entries.flat):
        array = np.asarray(entry)
        if isinstance(entry, int) and array.dtype == object:
            # It has over 64 bits, so only a float could hold it.
            if not (dtypes.is_inexact(dtype) and abs(entry) < 2**1023 and float(entry) == entry):
                raise _CannotConvert("holds an integer that the dtype cannot represent")
            array = np.asarray(float(entry))
            if _cast(array, dtype).astype(np.complex128) != array:
                raise _CannotConvert("holds an integer that the dtype cannot represent")
        elif not (isinstance(entry, _NUMBERS) or _is_scalar(array)):
            raise _CannotConvert(f"holds a value of type {type(entry).__name__}", entry)
        converted[index] = _cast(array, dtype)
    return converted.reshape(entries.shape)


def _is_scalar(array: np.ndarray) -> bool:
    return array.ndim == 0 and dtypes.is_numeric(array.dtype)


def _cast(array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    if array.dtype.kind == "c" and dtype.kind != "c":
        raise _CannotConvert("holds complex numbers")
    with np.errstate(all="ignore"):
        converted = array.astype(dtype)
        if array.dtype == bool:
            return converted
        if dtypes.is_inexact(array.dtype) and dtypes.is_inexact(dtype):
            is_changed = np.isfinite(array) & ~np.isfinite(converted)
            reason = "holds a number too large for the dtype"
        elif dtypes.is_inexact(array.dtype):
            is_changed = ~_equals_integers(array, converted)
            reason = "holds a number that the dtype cannot represent. Round it, or declare a float"
        else:
            is_changed = ~_equals_integers(converted, array)
            reason = "holds an integer that the dtype cannot represent. Declare a wider one"
    if is_changed.any():
        raise _CannotConvert(reason, array[is_changed].flat[0].item())
    return converted


def _equals_integers(numbers: np.ndarray, integers: np.ndarray) -> np.ndarray:
    """Exact equality, which NumPy's promotion of 64-bit integers to float64 would lose."""
    if dtypes.is_inexact(numbers.dtype):
        numbers = np.real(numbers).astype(np.float64)
        limit = 2.0 if integers.dtype == bool else float(np.iinfo(integers.dtype).max + 1)
        in_range = (numbers < limit) & (numbers == integers)
    else:
        in_range = (numbers < 0) == (integers < 0)
    same = in_range & (numbers.astype(integers.dtype) == integers)
    return np.asarray(same & (integers.astype(numbers.dtype) == numbers))
