"""Takes a step of gradient descent in one pass over the weights, on a driver or a worker."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from fedra.backends.eager.tape import Register, Tape
from fedra.backends.torch.guards import require

_subtract_scaled: Callable[..., Any] = functools.partial(torch.addcmul, value=-1)


def add_step(tape: Tape, weight: Register, rate: Register, gradient: Register) -> Register:
    """Adds `weight - rate * gradient`, for a scalar rate and two tensors of one known shape."""
    if gradient.factors and weight not in gradient.factors:
        operands = (weight, rate, *gradient.factors)
        return tape.call(_subtract_product, operands, overwrites=[0], may_broadcast=False)
    operands = (weight, gradient, rate)
    return tape.call(_subtract_scaled, operands, overwrites=[0, 1], may_broadcast=False)


def _subtract_product(weight: Any, rate: Any, left: Any, right: Any, out: Any = None) -> Any:
    """A dense layer's gradient is a product of two matrices, which need never be formed."""
    require(weight.shape == (len(left), right.shape[-1]) and left.dtype == weight.dtype)
    return torch.addmm(weight, left * rate, right, alpha=-1, out=out)
