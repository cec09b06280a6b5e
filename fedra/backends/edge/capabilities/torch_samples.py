"""Sample calls of PyTorch ops and their expected results, for the probe's child process."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from executorch import exir

from fedra.backends.edge.capabilities.inputs import Case, Input
from fedra.formats.effects import EXECUTORCH_FORMAT
from fedra.formats.operations import operations_in
from fedra.ir.leaf import Leaf
from fedra.types import FunctionType, StructType, TensorType

_X, _POSITIVE = Input(2, 3), Input(2, 3, is_positive=True)
_IMAGES = Input(1, 2, 4, 4)

_SAMPLES: dict[str, tuple[Callable[..., Any], list[Input]]] = {
    **{op: (getattr(torch, op), [_X]) for op in ["abs", "exp", "neg", "relu", "sigmoid", "tanh"]},
    **{op: (getattr(torch, op), [_POSITIVE]) for op in ["log", "sqrt"]},
    **{op: (getattr(torch, op), [_X, _X]) for op in ["add", "div", "maximum", "mul", "sub"]},
    "_softmax": (lambda x: torch.softmax(x, 1), [_X]),
    "addmm": (torch.addmm, [Input(4), _X, Input(3, 4)]),
    "argmax": (lambda x: torch.argmax(x, 1), [_X]),
    "cat": (lambda x, y: torch.cat([x, y]), [_X, _X]),
    "convolution": (torch.conv2d, [_IMAGES, Input(3, 2, 2, 2)]),
    "max_pool2d_with_indices": (lambda x: torch.max_pool2d(x, 2), [_IMAGES]),
    "mean": (lambda x: torch.mean(x, 1), [_X]),
    "mm": (torch.mm, [_X, Input(3, 4)]),
    "permute_copy": (lambda x: x.permute(1, 0), [_X]),
    "sum": (lambda x: torch.sum(x, 1), [_X]),
}
_NAMESPACE = "aten::"

OPS = sorted(_NAMESPACE + op for op in _SAMPLES)


class _Call(torch.nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self._function = function

    def forward(self, *tensors: Any) -> Any:
        return self._function(*tensors)


def attributes_of(op: str) -> list[str] | None:
    return ["T"] if op in OPS else None


def cases_of(op: str, dtypes: Mapping[str, str]) -> list[Case]:
    """The cases to try, as ExecuTorch programs.

    There are none if PyTorch does not run the op with this dtype, or does not export it as that op.
    """
    function, inputs = _SAMPLES[op.removeprefix(_NAMESPACE)]
    arguments: list[Any] = [input_.draw(dtypes["T"], seed) for seed, input_ in enumerate(inputs)]
    try:
        tensors = tuple(map(torch.from_numpy, arguments))
        expected = function(*tensors).numpy()
        unchecked = exir.EdgeCompileConfig(_check_ir_validity=False)
        edge = exir.to_edge(torch.export.export(_Call(function), tensors), compile_config=unchecked)
        payload = edge.to_executorch().buffer
    except Exception:  # PyTorch has many exception classes.
        return []
    parameter = StructType(TensorType(array.dtype, array.shape) for array in arguments)
    signature = FunctionType(parameter, TensorType(expected.dtype, expected.shape))
    leaf = Leaf(op, signature, EXECUTORCH_FORMAT, payload)
    is_that_op = any(
        found.op == op and dict(found.dtypes) == dtypes for found in operations_in(leaf)
    )
    return [Case(leaf, arguments, [expected])] if is_that_op else []
