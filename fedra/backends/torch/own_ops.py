"""The ops of a PyTorch leaf that are Fedra's own, on a driver or a worker.

Attention and recurrent layers are kept whole, because PyTorch has different kernels for them on
each kind of device. Such an op also gives a *pullback*, from which `fedra.pull_back` gets its
gradients.
"""

import math
import operator
import secrets
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from fedra.backends.torch import guards
from fedra.backends.torch.guards import require, require_sizes
from fedra.errors import InvalidValueError

# For each kind of recurrent layer, how many gates it has.
GATES = {"lstm": 4, "gru": 3, "rnn_tanh": 1, "rnn_relu": 1}
WITH_PULLBACK = ("fedra.attention", "fedra.recurrent_layer")
TAKING_THE_RUN = ("fedra.check",)
# No tensor has this many entries, and kernels can add such sizes without overflow.
LARGEST_SIZE = 2**40


class _Pullback(NamedTuple):
    inputs: Sequence[torch.Tensor]
    outputs: Sequence[torch.Tensor]


def _with_pullback(
    function: Callable[..., Sequence[Any]], inputs: Sequence[Any], needed: Sequence[bool]
) -> tuple[Any, ...]:
    """The function's results, and a pullback to the inputs whose gradients are `needed`."""
    if not any(needed):
        return (*function(*inputs), None)
    own = [x.detach().requires_grad_(flag) for x, flag in zip(inputs, needed, strict=True)]
    with torch.enable_grad():
        outputs = function(*own)
    return (*(x.detach() for x in outputs), _Pullback(own, outputs))


def _pull_back(pullback: _Pullback, gradients: Sequence[torch.Tensor]) -> tuple[Any, ...]:
    wanted = [x for x in pullback.inputs if x.requires_grad]
    found = iter(torch.autograd.grad(pullback.outputs, wanted, gradients, materialize_grads=True))
    return tuple(next(found) if x.requires_grad else None for x in pullback.inputs)


def _attention(
    inputs: Sequence[Any], mask: Any, is_causal: bool, scale: float | None, needed: Sequence[bool]
) -> tuple[Any, ...]:
    query, key, value = inputs
    require(query.ndim == key.ndim == 4 and key.shape[:3] == value.shape[:3] and value.ndim == 4)
    require(query.shape[0] == key.shape[0] and key.numel() and query.shape[1] % key.shape[1] == 0)
    require(query.shape[3] == key.shape[3] and value.numel())
    if mask is not None:
        mask = mask.expand(*mask.shape[:-2], query.shape[2], key.shape[2])
        scores = (*query.shape[:3], key.shape[2])
        require(torch.broadcast_shapes(mask.shape, scores) == scores)
    settings = {
        "is_causal": is_causal,
        "scale": scale,
        "enable_gqa": query.shape[1] != key.shape[1],
    }
    attend = torch.nn.functional.scaled_dot_product_attention
    return _with_pullback(lambda *own: [attend(*own, mask, **settings)], inputs, needed)


def _recurrent_layer(
    kind: str, inputs: Sequence[Any], has_biases: bool, needed: Sequence[bool]
) -> tuple[Any, ...]:
    """One layer, in one direction or both. The inputs are the steps, the states and the weights."""
    count = 2 if kind == "lstm" else 1
    _require_layer(GATES[kind], inputs[0], inputs[1 : 1 + count], inputs[1 + count :], has_biases)

    def run(steps: Any, *rest: Any) -> Sequence[Any]:
        states, weights = rest[:count], [weight.contiguous() for weight in rest[count:]]
        settings = has_biases, 1, 0.0, any(needed), len(states[0]) == 2, False
        return getattr(torch, kind)(steps, states if count == 2 else states[0], weights, *settings)

    return _with_pullback(run, inputs, needed)


def _require_layer(
    gates: int, steps: Any, states: Sequence[Any], weights: Sequence[Any], has_biases: bool
) -> None:
    _, rows, width = steps.shape
    directions, _, given = states[0].shape
    cells = states[-1].shape[2]
    shapes = [(gates * cells, width), (gates * cells, given), *[(gates * cells,)] * 2 * has_biases]
    if given != cells:
        shapes.append((given, cells))  # An LSTM's projection.
    require(directions in (1, 2) and all(x.shape[:2] == (directions, rows) for x in states))
    require([weight.shape for weight in weights] == shapes * directions and steps.numel() and given)
    require(cells and all(x.dtype == steps.dtype for x in (*states, *weights)))
    require(all(x.ndim == 3 for x in states))


def _batch_norm(x: Any, *operands: Any) -> tuple[Any, ...]:
    """ATen's op writes to the running statistics. This one gives new ones, as two more results."""
    weight, bias, mean, variance, is_training, momentum, epsilon = operands
    require(x.ndim > 1 and x.numel() and (mean is None) == (variance is None))
    require(
        (mean is not None or is_training) and all(v is None or v.ndim == 1 for v in operands[:4])
    )
    require_sizes(x.shape[1], weight, bias, mean, variance)
    if mean is not None:
        mean, variance = mean.clone(), variance.clone()
    results = torch.native_batch_norm(
        x, weight, bias, mean, variance, is_training, momentum, epsilon
    )
    return (*results, mean, variance)


def _fresh_key(device: torch.device) -> torch.Tensor:
    # With `torch.full`, a recording would take the key for a constant, and keep it.
    return torch.tensor(secrets.randbits(63), dtype=torch.int64, device=device)


def _require_size(condition: Any, message: str) -> None:
    if condition is not True:
        raise InvalidValueError(message)


def _bounded(function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*operands: Any) -> Any:
        result = function(*operands)
        require(
            abs(result) <= (2**63 if type(result) is float else LARGEST_SIZE),
            "A size is too large.",
        )
        return result

    return call


_SIZE_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "mul", "floordiv", "truediv", "mod")},
    **{name: getattr(operator, name) for name in ("eq", "ne", "lt", "le")},
    **{name: getattr(math, name) for name in ("ceil", "floor", "trunc", "pow")},
    **{function.__name__: function for function in (float, max, min)},
    "and": operator.and_,
    "or": operator.or_,
}

OPS: dict[str, Callable[..., Any]] = {
    **{f"size.{name}": _bounded(function) for name, function in _SIZE_FUNCTIONS.items()},
    "size.of": _bounded(torch.Tensor.size),
    "fedra.attention": _attention,
    "fedra.batch_norm": _batch_norm,
    "fedra.check": lambda run, condition, message: guards.check(run, condition.bool(), message),
    "fedra.fresh_key": _fresh_key,
    "fedra.pull_back": _pull_back,
    "fedra.recurrent_layer": _recurrent_layer,
    "fedra.require": _require_size,
}
