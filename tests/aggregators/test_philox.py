import numpy as np
import pytest
import tensorflow as tf

import fedra as fd
from fedra.aggregators import philox


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_draws_are_tensorflows(dtype):
    @fd.array_computation("int64[2]")
    def draw(seed):
        return [philox.uniform(stream, (3, 5), dtype) for stream in philox.streams(seed, 3)]

    seed = np.int64([-(2**62) + 12345, 2**40 + 7])
    expected = [
        tf.random.stateless_uniform([3, 5], s, dtype=dtype) for s in tf.random.split(seed, 3)
    ]
    np.testing.assert_array_equal(draw(seed), expected, strict=True)
