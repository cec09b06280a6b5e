"""The element types of tensors. A driver and a worker both represent them as NumPy dtypes."""

import functools
from typing import Any

import numpy as np

from fedra.errors import TypeCheckError

STRING = np.dtype(np.str_)

NAMES = (
    "bool",
    *("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    *("float16", "float32", "float64", "complex64", "complex128", "bfloat16", "str"),
)

# Python's numbers get 32 bits, as in TensorFlow and JAX, and not 64 bits as in NumPy.
_PYTHON_TYPES = {int: "int32", float: "float32", complex: "complex64"}


def to_dtype(spec: Any) -> np.dtype:
    """The dtype that a name, a Python type, or a NumPy or TensorFlow dtype stands for."""
    if isinstance(spec, str):
        name = spec
    elif isinstance(spec, type) and spec in _PYTHON_TYPES:
        name = _PYTHON_TYPES[spec]
    else:
        name = _numpy_name(getattr(spec, "as_numpy_dtype", spec))
    if name not in NAMES:
        raise TypeCheckError(f"{spec!r} is not a dtype. Use one of {', '.join(NAMES)}.")
    if name == "bfloat16":
        import ml_dtypes  # It takes several times as long to import as NumPy does.

        return np.dtype(ml_dtypes.bfloat16)
    return np.dtype(name)


def _numpy_name(spec: Any) -> str:
    """Fedra's name for a NumPy dtype or a scalar class, or "" if `spec` is neither."""
    if spec is np.object_ or spec is object:
        return "str"
    if isinstance(spec, type) and issubclass(spec, np.generic | bool | str | bytes):
        try:
            spec = np.dtype(spec)
        except TypeError:  # An abstract class, such as np.floating.
            return ""
    if not isinstance(spec, np.dtype):
        return ""
    return "str" if spec.kind in "OSUT" else spec.name


@functools.cache
def name_of(dtype: np.dtype) -> str:
    return "str" if dtype == STRING else dtype.name


def storage_of(dtype: np.dtype) -> np.dtype:
    """The dtype of the arrays that hold such tensors.

    Strings are kept as objects, because NumPy's string dtypes drop trailing zero bytes.
    """
    return np.dtype(object) if dtype == STRING else dtype


def is_integer(dtype: np.dtype) -> bool:
    return dtype.kind in "iu"


def is_floating(dtype: np.dtype) -> bool:
    return dtype.kind == "f" or dtype.type.__name__ == "bfloat16"


def is_real(dtype: np.dtype) -> bool:
    return is_integer(dtype) or is_floating(dtype)


def is_inexact(dtype: np.dtype) -> bool:
    return is_floating(dtype) or dtype.kind == "c"


def is_numeric(dtype: np.dtype) -> bool:
    return is_integer(dtype) or is_inexact(dtype)
