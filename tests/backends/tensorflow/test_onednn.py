"""In a fused loop, oneDNN's kernels give the convolutions and gradients that others do."""

import platform

import keras
import numpy as np
import pytest
import tensorflow as tf
import torch
from numpy.testing import assert_allclose, assert_equal

import fedra as fd
from fedra.backends.tensorflow import onednn
from fedra.formats.tensorflow import graph_defs


@pytest.mark.parametrize(
    ("padding", "stride", "dtype", "is_rewritten"),
    [
        ("VALID", 1, "float32", True),
        ("VALID", 2, "float32", True),
        ("SAME", 1, "float32", True),
        (2, 1, "float32", False),
        ("VALID", 1, "float64", False),
    ],
)
def test_batches_of_any_length_get_the_right_gradients(padding, stride, dtype, is_rewritten):
    chance = np.random.default_rng(0)
    kernel = chance.standard_normal((3, 3, 2, 5)).astype(dtype)
    batches = [chance.standard_normal((rows, 9, 8, 2)).astype(dtype) for rows in (4, 0, 1, 4)]
    is_named = isinstance(padding, str)
    edges = padding if is_named else [[0, 0], [padding] * 2, [padding] * 2, [0, 0]]

    @fd.tf_computation(f"{dtype}[?,9,8,2]")
    def gradients(images):
        weights = tf.constant(kernel)
        with tf.GradientTape() as tape:
            tape.watch([images, weights])
            loss = tf.nn.l2_loss(tf.nn.conv2d(images, weights, stride, edges))
        return tuple(tape.gradient(loss, [images, weights]))

    @fd.federated_computation(f"{{{dtype}[?,9,8,2]}}@CLIENTS")
    def at_each_client(images):
        return fd.federated_map(gradients, images)

    with tf.Graph().as_default() as graph:
        given = tf.compat.v1.placeholder(dtype, [None, 9, 8, 2])
        outputs, _ = graph_defs.inline(gradients.definition, [given])
        onednn.replace(graph.get_operations())
    needed = tf.compat.v1.graph_util.extract_sub_graph(
        graph.as_graph_def(), [output.op.name for output in outputs]
    )
    ops = {node.op for node in needed.node}
    assert is_rewritten == ops.isdisjoint(["Conv2D", "Conv2DBackpropFilter", "Conv2DBackpropInput"])
    for batch, (of_images, of_kernel) in zip(batches, at_each_client(batches), strict=True):
        images, weights = (torch.tensor(x, requires_grad=True) for x in (batch, kernel))
        features = torch.nn.functional.conv2d(
            images.permute(0, 3, 1, 2),
            weights.permute(3, 2, 0, 1),
            stride=stride,
            padding=padding.lower() if is_named else padding,
        )
        (features.square().sum() / 2).backward()
        assert_allclose(of_images, images.grad, atol=1e-3)
        assert_allclose(of_kernel, weights.grad, atol=1e-3, rtol=1e-5)


@pytest.mark.parametrize(
    ("convolve", "given", "kernel", "result"),
    [
        (tf.nn.conv2d, (None, 8, 9, 2), (3, 3, 2, 4), (6, 7, 4)),
        (tf.nn.conv2d, (0, 8, 9, 2), (3, 3, 2, 4), (6, 7, 4)),
        (tf.nn.conv2d, (None, None, None, 2), (3, 3, 2, 4), (6, 7, 4)),
        (tf.nn.depthwise_conv2d, (None, 8, 9, 2), (3, 3, 2, 3), (6, 7, 6)),
        (tf.nn.conv3d, (None, 5, 8, 9, 2), (2, 3, 3, 2, 4), (4, 6, 7, 4)),
    ],
)
def test_the_convolution_of_an_empty_batch_has_the_shape_of_any_other(
    convolve, given, kernel, result
):
    @fd.tf_computation(fd.TensorType("float32", given))
    def total(images):
        return tf.reduce_sum(convolve(images, tf.ones(kernel), [1] * len(given), "VALID"), 0) + 1

    @fd.federated_computation(f"{{{fd.TensorType('float32', given)}}}@CLIENTS")
    def totals(images):
        return fd.federated_map(total, images)

    empty = np.zeros((0, *(5, 8, 9, 2)[1 - len(given) :]), np.float32)
    assert_equal(totals([empty, empty])[0], np.ones(result, np.float32), strict=True)


def process_with(layer, shape):
    keras.utils.set_random_seed(0)
    given = keras.Input(shape)
    logits = keras.layers.Dense(3)(keras.layers.Flatten()(layer(given)))
    return fd.learning.fed_avg(
        keras.Model(given, logits),
        loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        client_optimizer=fd.learning.sgd(0.1),
    )


def random_clients(sizes, shape):
    chance = np.random.default_rng(0)
    return fd.ClientData(
        [(chance.random((n, *shape), np.float32), chance.integers(3, size=n)) for n in sizes]
    )


def after_a_round(process, data):
    return process.weights(process.next(process.initialize(), data)[0])


LAYERS = {
    "3D": (lambda x: keras.layers.Conv3D(2, 2, activation="tanh")(x), (4, 4, 4, 2)),
    "depthwise": (lambda x: keras.layers.DepthwiseConv2D(3, activation="relu")(x), (6, 6, 2)),
    "separable": (
        lambda x: keras.layers.SeparableConv2D(3, 3, 2, depth_multiplier=2)(x),
        (7, 7, 2),
    ),
    "mean pooling": (lambda x: keras.layers.AveragePooling2D(3, 2, "same")(x), (6, 7, 2)),
    "3D mean pooling": (lambda x: keras.layers.AveragePooling3D(2)(x), (4, 5, 4, 2)),
    "dilated": (lambda x: keras.layers.Conv2D(2, 2, dilation_rate=2)(x), (6, 6, 2)),
    "transposed": (lambda x: keras.layers.Conv2DTranspose(2, 3, 2, "same")(x), (3, 3, 2)),
    "attention": (lambda x: keras.layers.MultiHeadAttention(2, 4)(x, x), (5, 6)),
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_trains_in_a_fused_loop_as_it_does_outside_one(name):
    layer, shape = LAYERS[name]
    process = process_with(lambda x: layer(keras.layers.Dense(shape[-1])(x)), shape)
    data = random_clients([9, 6], shape).batch(4)
    with fd.local(backends=["tensorflow:fuse=false", "numpy"]):
        expected = after_a_round(process, data)
    for found, wanted in zip(after_a_round(process, data), expected, strict=True):
        assert_allclose(found, wanted, atol=2e-6)


def test_a_convolution_beside_a_weight_that_is_kept_as_factors():
    shape, layers = (18, 18, 1), keras.layers
    hidden = keras.Sequential([layers.Conv2D(4, 3), layers.Flatten(), layers.Dense(1024, "tanh")])
    process, data = process_with(hidden, shape), random_clients([9, 6], shape).batch(4)
    with fd.local() as runtime:
        stages = runtime.explain(process.computation(data)).stages
    assert "factors" in {weight.method for stage in stages for weight in stage.weights}
    with fd.local(backends=["tensorflow:fuse=false", "numpy"]):
        expected = after_a_round(process, data)
    for found, wanted in zip(after_a_round(process, data), expected, strict=True):
        assert_allclose(found, wanted, atol=1e-5)


@pytest.mark.parametrize("padding", ["VALID", [[0, 0], [0, 0], [0, 0], [0, 0]]])
def test_a_depthwise_convolution_with_a_bias_is_not_empty(padding):
    @fd.tf_computation("float32[?,3,3,2]")
    def total(images):
        summed = tf.nn.depthwise_conv2d(images, tf.ones([3, 3, 2, 1]), [1] * 4, padding)
        return tf.reduce_sum(tf.nn.bias_add(summed, [1.0, 2.0]))

    @fd.federated_computation("{float32[?,3,3,2]}@CLIENTS")
    def totals(images):
        return fd.federated_map(total, images)

    assert totals([np.ones((rows, 3, 3, 2), np.float32) for rows in (1, 2, 3)]) == [21, 42, 63]


def test_a_round_gives_the_same_bits_whether_or_not_a_lone_client_had_all_the_cores_before():
    shape = (28, 28, 1)
    process = process_with(keras.layers.Conv2D(6, 5), shape)
    lone, several = (random_clients(sizes, shape).batch(64) for sizes in ([64], [64] * 2))
    with fd.local(threads=2):
        expected = after_a_round(process, several)
    with fd.local(threads=2):
        after_a_round(process, lone)
        assert_equal(after_a_round(process, several), expected)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="It needs an x86 processor.")
@pytest.mark.parametrize("is_turned_off", [False, True])
def test_loops_get_the_kernels_that_tensorflow_leaves_off_unless_the_user_has_turned_them_off(
    is_turned_off, monkeypatch
):
    monkeypatch.setenv("TF_ENABLE_ONEDNN_OPTS", "0")
    if not is_turned_off:
        monkeypatch.delenv("TF_ENABLE_ONEDNN_OPTS")
    monkeypatch.setattr(onednn, "is_on", lambda: False)
    found, is_in = [], onednn.is_in
    monkeypatch.setattr(onednn, "is_in", lambda graph: found.append(is_in(graph)) or found[-1])
    square = fd.tf_computation(lambda x: x @ x, "float32[2,2]")
    squares = fd.federated_computation(
        lambda x: fd.federated_map(square, x), "{float32[2,2]}@CLIENTS"
    )
    with fd.local():
        assert_equal(squares([np.float32([[1, 2], [3, 4]])] * 2)[1], [[7, 10], [15, 22]])
    assert set(found) == {not is_turned_off}
