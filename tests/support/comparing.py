"""Compares nested results, with their containers, dtypes and shapes."""

import ml_dtypes
import numpy as np


def assert_same(actual, expected, tolerance=0.0):
    if isinstance(expected, dict):
        assert type(actual) is type(expected)
        assert list(actual) == list(expected)
        assert_same(list(actual.values()), list(expected.values()), tolerance)
    elif isinstance(expected, list | tuple):
        assert type(actual) is type(expected)
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair, tolerance)
    elif isinstance(expected, bytes):
        assert actual == expected
    else:
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        if expected.dtype.kind in "fc" or expected.dtype == ml_dtypes.bfloat16:
            wide = [array.astype(np.complex128) for array in (actual, expected)]
            np.testing.assert_allclose(*wide, rtol=tolerance, atol=tolerance)
        else:
            np.testing.assert_array_equal(actual, expected)
