"""Small networks with named nodes, and NumPy versions of what the compiler does to them."""

import numpy as np
import pytest
import tensorflow as tf

import fedra as fd

RANDOM = np.random.default_rng(1)


def slowly(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def normal(*shape):
    return RANDOM.normal(size=shape).astype(np.float32)


W1, B1, W2 = normal(12, 40) / 3, normal(40), normal(40, 4) / 6
CLIENTS = [normal(n, 12) for n in (70, 3, 130)]
POOLED, DATA = np.concatenate(CLIENTS), fd.ClientData(CLIENTS)
INPUT, HIDDEN, SCORES = "fedra_input_0:0", "hidden:0", "second:0"


@fd.tf_computation("float32[?,12]")
@tf.autograph.experimental.do_not_convert
def mlp(x):
    hidden = tf.nn.relu(tf.nn.bias_add(tf.matmul(x, W1, name="first"), B1), name="hidden")
    return tf.matmul(hidden, W2, name="second")


def mlp_in_numpy(x):
    return np.maximum(x @ W1 + B1, 0) @ W2


def on_grid(x, grid):
    integers = np.clip(np.rint(x / grid.scale) + grid.zero_point, grid.least, grid.most)
    return (integers - grid.zero_point) * grid.scale


def rounded(weights, tile, bits=8):
    """A matrix with each tile rounded to its own grid, and the scales."""
    result, scales = np.empty_like(weights), []
    for row in range(0, weights.shape[0], tile[0]):
        scales.append([])
        for column in range(0, weights.shape[1], tile[1]):
            part = np.s_[row : row + tile[0], column : column + tile[1]]
            scales[-1].append(np.abs(weights[part]).max() / np.float32(2 ** (bits - 1) - 1))
            result[part] = np.rint(weights[part] / scales[-1][-1]) * scales[-1][-1]
    return result, np.array(scales)


def assert_within_steps(actual, expected, scale, steps=1, share=0.97):
    """A value that lies at the middle of a step may be rounded either way."""
    off = np.abs(actual - expected) / scale
    assert off.max() < steps + 0.01
    assert (off < 0.01).mean() >= share
