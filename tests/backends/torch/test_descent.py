"""A step of gradient descent is one call, which may write over the weight."""

import numpy as np
import pytest
import torch

import fedra as fd

SQUARE = fd.TensorType("float32", [96, 96])
GRADIENTS = {
    "of other matrices": lambda w, x: x.T @ x,
    "of the weight itself": lambda w, x: x @ w,
    "of its transpose": lambda w, x: x @ w.T,
    "that is no product": lambda w, x: w + x,
}


@pytest.mark.parametrize("name", GRADIENTS)
def test_steps_equal_numpys(name):
    gradient = fd.torch_computation(GRADIENTS[name], SQUARE, SQUARE)
    descend = fd.array_computation(lambda w, g: w - 0.01 * g, SQUARE, SQUARE)
    step = fd.federated_computation(lambda w, x: descend(w, gradient(w, x)), SQUARE, SQUARE)
    train = fd.federated_computation(
        lambda w, xs: fd.sequence_reduce(xs, w, step), SQUARE, fd.SequenceType(SQUARE)
    )
    first, *batches = np.random.default_rng(0).standard_normal((20, 96, 96), np.float32)
    expected = first.astype(np.float64)
    for x in batches:
        expected = expected - 0.01 * GRADIENTS[name](expected, x)
    with fd.local(backends=["torch"]):
        found = train(first, batches)
    torch.testing.assert_close(np.asarray(found, np.float64), expected, rtol=1e-4, atol=1e-4)
