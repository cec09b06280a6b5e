"""Small models, with NumPy versions of them that serve as the expected values."""

import asyncio
import functools
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

import fedra as fd
from fedra.backends import registry

SAMPLES = Path(__file__).parent / "samples"
RANDOM = np.random.default_rng(0)


def normal(*shape):
    return (RANDOM.normal(size=shape) / np.sqrt(shape[0])).astype(np.float32)


def needs(name):
    """Skips a test if an optional backend is not installed."""
    backend = registry.to_backend(name)
    is_missing = isinstance(backend, registry.Missing)
    return pytest.mark.skipif(is_missing, reason=f"{name}: {backend.reason}" if is_missing else "")


ARMNN = pytest.param("armnn", marks=needs("armnn"))
COMPILERS = ["xla", "litert", "iree"]

W1, B1, W2 = normal(12, 16), normal(16), normal(16, 4)
KERNEL, KERNEL_BIAS, HEAD = normal(3, 3, 1, 4), normal(4), normal(36, 5)
ROWS, IMAGES = normal(6, 12) * 3, normal(3, 8, 8, 1)


@fd.tf_computation("float32[?,12]")
def mlp(x):
    return tf.nn.softmax(tf.matmul(tf.nn.relu(tf.nn.bias_add(tf.matmul(x, W1), B1)), W2))


def mlp_in_numpy(x):
    scores = np.exp(np.maximum(x @ W1 + B1, 0) @ W2)
    return scores / scores.sum(axis=1, keepdims=True)


@fd.tf_computation("float32[?,8,8,1]")
def conv_net(x):
    features = tf.nn.relu(tf.nn.bias_add(tf.nn.conv2d(x, KERNEL, 1, "VALID"), KERNEL_BIAS))
    return tf.matmul(tf.reshape(tf.nn.max_pool2d(features, 2, 2, "VALID"), [-1, 36]), HEAD)


def conv_net_in_numpy(x):
    windows = np.lib.stride_tricks.sliding_window_view(x[..., 0], (3, 3), axis=(1, 2))
    features = np.maximum(np.einsum("nhwij,ijc->nhwc", windows, KERNEL[:, :, 0]) + KERNEL_BIAS, 0)
    return features.reshape(-1, 3, 2, 3, 2, 4).max(axis=(2, 4)).reshape(-1, 36) @ HEAD


def at_clients(computation):
    @fd.federated_computation(fd.FederatedType(computation.type_signature.parameter, fd.CLIENTS))
    def mapped(values):
        return fd.federated_map(computation, values)

    return mapped


def run(backends, computation, *arguments, **options):
    """The value and the report of one call on a new runtime."""
    with fd.local(backends=backends, **options) as runtime:
        return run_on(runtime, computation, *arguments)


def run_on(runtime, computation, *arguments):

    result = asyncio.run(runtime.run(computation, *arguments))
    return result.value, result.report


def backends_in(report):
    return {name for stage in report.stages for name in stage.backends}


def assert_close(actual, expected, tolerance=1e-5):
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance)


def convert(function, *specs, trackable=None, **settings):
    traced = tf.function(function, autograph=False)
    converter = tf.lite.TFLiteConverter.from_concrete_functions(
        [traced.get_concrete_function(*specs)], traced if trackable is None else trackable
    )
    for name, value in settings.items():
        setattr(converter, name, value)
    return converter.convert()


@functools.cache
def int8_conv_net():
    return int8_of(conv_net, tf.int8)


def int8_of(network, ports):
    return convert(
        network,
        tf.TensorSpec([3, 8, 8, 1]),
        optimizations=[tf.lite.Optimize.DEFAULT],
        representative_dataset=lambda: [[IMAGES]],
        target_spec=tf.lite.TargetSpec([tf.lite.OpsSet.TFLITE_BUILTINS_INT8]),
        inference_input_type=ports,
        inference_output_type=ports,
    )
