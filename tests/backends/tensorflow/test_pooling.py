"""The rewritten gradient of max pooling gives what TensorFlow's own kernel does."""

import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_array_equal

import fedra as fd
from fedra.backends.tensorflow import onednn, pooling
from fedra.graph.structure import OpGraph


@pytest.mark.parametrize(
    ("shape", "window", "strides", "padding", "is_rewritten"),
    [
        ((3, 26, 26, 4), (2, 2), (2, 2), "VALID", True),
        ((2, 11, 13, 8), (2, 3), (2, 3), "VALID", True),
        ((1, 36, 36, 1), (3, 3), (3, 3), "SAME", True),
        ((0, 26, 26, 4), (2, 2), (2, 2), "VALID", True),
        ((2, 11, 13, 8), (2, 2), (2, 2), "SAME", False),
        ((2, 12, 12, 8), (3, 3), (2, 2), "VALID", False),
    ],
)
def test_ties_go_to_the_first_and_edges_get_nothing(
    shape, window, strides, padding, is_rewritten, monkeypatch
):
    monkeypatch.setattr(onednn, "is_on", lambda: False)

    def gradient(images):
        with tf.GradientTape() as tape:
            tape.watch(images)
            pooled = tf.nn.max_pool2d(images, window, strides, padding)
        weights = tf.reshape(tf.range(1, tf.size(pooled) + 1, dtype=tf.float32), tf.shape(pooled))
        return tape.gradient(pooled, images, weights)

    computation = fd.tf_computation(gradient, fd.TensorType("float32", (None, *shape[1:])))
    nodes = OpGraph(pooling.with_quick_gradients(computation.definition)).nodes.values()
    assert is_rewritten == all(node.op != "MaxPoolGrad" for node in nodes)
    images = np.random.default_rng(0).choice(np.float32([-1, 0, 0, 2, np.inf]), shape)
    assert_array_equal(computation(images), gradient(tf.constant(images)))


def test_an_empty_batch_in_a_fused_loop_has_an_empty_gradient():
    @fd.tf_computation("float32[?,4,4,1]")
    def gradient_sum(images):
        with tf.GradientTape() as tape:
            tape.watch(images)
            pooled = tf.nn.max_pool2d(images, 2, 2, "VALID")
        return tf.reduce_sum(tape.gradient(pooled, images))

    @fd.federated_computation("{float32[?,4,4,1]}@CLIENTS")
    def at_each_client(images):
        return fd.federated_map(gradient_sum, images)

    assert at_each_client([np.ones((rows, 4, 4, 1), np.float32) for rows in (2, 0)]) == [8, 0]
