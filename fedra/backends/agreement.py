"""Compares the results of two engines, on a driver or a worker."""

import numpy as np

from fedra.types import dtypes


def agree(actual: np.ndarray, expected: np.ndarray, tolerance: float) -> bool:
    """Whether two arrays are equal, or close if they hold floats.

    The tolerance is relative to the largest expected number, because a small number may be the
    difference of two large ones.
    """
    if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
        return False
    if not dtypes.is_inexact(expected.dtype):
        return np.array_equal(actual, expected)
    actual, expected = actual.astype(np.complex128), expected.astype(np.complex128)
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    return np.allclose(actual, expected, rtol=0, atol=tolerance * scale, equal_nan=True)
