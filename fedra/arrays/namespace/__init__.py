"""The functions of the Python array API standard, for the arrays of a function that is traced.

This is what `x.__array_namespace__()` gives in an `array_computation`, on the driver. The default
dtypes are float32 and int64.
"""

from math import e, inf, nan, pi  # noqa: F401
from typing import Any

from fedra.arrays.namespace import indexing  # noqa: F401 - an array's `[]` is there
from fedra.arrays.namespace.creation import *  # noqa: F403
from fedra.arrays.namespace.data_types import *  # noqa: F403
from fedra.arrays.namespace.elementwise import *  # noqa: F403
from fedra.arrays.namespace.indexing import nonzero, take, take_along_axis  # noqa: F401
from fedra.arrays.namespace.manipulation import *  # noqa: F403
from fedra.arrays.namespace.products import *  # noqa: F403
from fedra.arrays.namespace.statistics import *  # noqa: F403
from fedra.types import dtypes

__array_api_version__ = "2024.12"
newaxis = None


def __getattr__(name: str) -> Any:
    if name == "bfloat16":  # Its library is slow to import.
        return dtypes.to_dtype(name)
    raise AttributeError(
        f"Array computations have no xp.{name}. Use other functions of the array API standard, or "
        "write this part as a torch_computation, a jax_computation or a tf_computation."
    )
