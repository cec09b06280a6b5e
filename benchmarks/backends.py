"""The latency of each backend on small models, through an ordinary call. Prints JSON."""

import json
import time

import keras
import numpy as np
import tensorflow as tf

import fedra as fd
from benchmarks.timing import median_seconds
from benchmarks.workloads import WORKLOADS

_BATCH, _LEARNING_RATE = 32, 0.05
_IMAGES = f"float32[{_BATCH},784]"


def training_step(model):
    @fd.tf_computation([tf.TensorSpec(w.shape) for w in model.weights], _IMAGES, f"int32[{_BATCH}]")
    def step(weights, pixels, labels):
        weights = list(weights)
        with tf.GradientTape() as tape:
            tape.watch(weights)
            logits, _ = model.stateless_call(weights, [], pixels)
            loss = tf.reduce_mean(
                tf.nn.softmax_cross_entropy_with_logits(tf.one_hot(labels, 10), logits)
            )
        pairs = zip(weights, tape.gradient(loss, weights), strict=True)
        return [weight - _LEARNING_RATE * gradient for weight, gradient in pairs]

    return step


def in_executorch(model, pixels):
    """The same layers and weights in PyTorch, as a .pte program that uses XNNPACK."""
    import torch
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
    from executorch.exir import to_edge_transform_and_lower
    from torch.nn import functional

    tensors = list(map(torch.tensor, model.get_weights()))
    *hidden, last = zip(tensors[::2], tensors[1::2], strict=True)
    windows = [(k.permute(3, 2, 0, 1).contiguous(), bias) for k, bias in hidden if k.ndim == 4]
    *dense, last = [(k.T.contiguous(), bias) for k, bias in (*hidden[len(windows) :], last)]

    class Twin(torch.nn.Module):
        def forward(self, x):
            if windows:
                x = x.reshape(-1, 1, 28, 28)
                for layer in windows:
                    x = functional.max_pool2d(functional.conv2d(x, *layer).relu(), 2, 2)
                x = x.permute(0, 2, 3, 1).flatten(1)
            for layer in dense:
                x = functional.linear(x, *layer).relu()
            return functional.linear(x, *last)

    exported = torch.export.export(Twin(), (torch.tensor(pixels),))
    lowered = to_edge_transform_and_lower(exported, partitioner=[XnnpackPartitioner()])
    return fd.from_model(lowered.to_executorch().buffer)


def timed(backend, computation, arguments, expected):
    """The seconds of the first call and of a warm one, or None if the backend does not take it."""
    with fd.local(backends=backend):
        started = time.perf_counter()
        try:
            results = computation(*arguments)
        except fd.errors.BackendError:
            return None
        first = time.perf_counter() - started
        for ours, theirs in zip(tf.nest.flatten(results), tf.nest.flatten(expected), strict=True):
            np.testing.assert_allclose(ours, theirs, atol=1e-4)
        repeats = 3 if backend == "armnn" else 50
        return {"first": first, "warm": median_seconds(lambda: computation(*arguments), repeats)}


def latencies():
    pixels, labels = (array[:_BATCH] for array in WORKLOADS["mlp"].test_set())
    figures = {name: {} for name in ("tensorflow", "xla", "litert", "iree", "armnn", "executorch")}
    for name in ("mlp", "cnn"):
        model = WORKLOADS[name].keras_model(keras)
        inference, step = fd.from_model(model), training_step(model)
        batch = model.get_weights(), pixels, labels
        for backend, row in figures.items():
            leaf = in_executorch(model, pixels) if backend == "executorch" else inference
            row[name] = timed(backend, leaf, [pixels], model(pixels))
            row[f"{name}, training step"] = timed(backend, step, batch, step(*batch))
    return figures


if __name__ == "__main__":
    print(json.dumps(latencies()))
