"""Traces PyTorch functions into leaves, on the driver. `torch_capture` does the recording."""

import contextlib
import functools
import secrets
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from fedra.arrays.graph import Graph
from fedra.backends.torch import array_ops, devices
from fedra.errors import TypeCheckError
from fedra.formats.aten import graphs
from fedra.formats.effects import ATEN_FORMAT
from fedra.ir.leaf import require_local_data
from fedra.language import leaves
from fedra.language.arguments import Arguments, name_of
from fedra.language.python_draws import warn_of_python_draws
from fedra.language.torch_capture import checking, draws
from fedra.language.torch_capture.capturing import Code, Options, as_while_captured, capture
from fedra.language.tracing import Closure, Traced, in_leaf, type_of
from fedra.types import (
    FunctionType,
    StructType,
    TensorType,
    Type,
    containers,
    dtypes,
    torch_tensors,
)
from fedra.types.relations import require_assignable
from fedra.types.tensors import to_tensor

_HOW_TO_DRAW = "To draw anew each time, use PyTorch's own functions, such as torch.rand."


def trace_leaf(
    function: Callable[..., Any],
    arguments: Arguments,
    examples: Mapping[int, torch.Tensor] | None = None,
    is_for_batches: bool = False,
    has_rounding: bool = False,
) -> Closure:
    """Traces a function, and checks that its leaf gives what the function itself does.

    Args:
        examples: Values to check with, by their positions among the atoms of the parameter. Those
            of the others are made up.
        is_for_batches: Whether the unknown sizes are those of a batch: one number of rows, which is
            never 0, and one padded length, which is at least 8.
        has_rounding: Whether the function rounds to a grid. The last bit of a product can then move
            a result by a whole step, so the check compares only dtypes and shapes.
    """
    name = name_of(function)
    code = _Function(function, arguments)
    with warn_of_python_draws(function, _HOW_TO_DRAW):
        options = Options(name, examples or {}, is_for_batches, has_rounding)
        captured, result_type = capture(code, options)
    signature = FunctionType(arguments.parameter, result_type)
    payload, rerun = graphs.write(captured), functools.partial(_rerun, function, arguments)
    return leaves.closure_of(name, signature, ATEN_FORMAT, payload, code.captured, rerun)


@contextlib.contextmanager
def seeding(seed: torch.Tensor, number: torch.Tensor) -> Iterator[torch.Tensor]:
    with draws.seeded(seed, number):
        yield seed + number


def _rerun(
    function: Callable[..., Any], arguments: Arguments, closure: Closure, atoms: Sequence[Any]
) -> Sequence[Any]:
    code, inputs = _Function(function, arguments), list(map(from_numpy, atoms))
    code.captured = leaves.captured_in(closure, range(len(inputs)))
    with as_while_captured():
        results, _ = checking.run_eagerly(
            lambda: code.run(inputs.__getitem__), secrets.randbits(63)
        )
    return list(map(torch_tensors.to_numpy, results))


def from_numpy(array: Any) -> torch.Tensor:
    return devices.from_numpy(array).clone()


def run_graph(graph: Graph, arguments: Sequence[Any]) -> list[torch.Tensor]:
    tensors = [x if isinstance(x, torch.Tensor) else from_numpy(x) for x in arguments]
    return graph.evaluate(lambda node, operands: array_ops.function_of(node)(*operands), tensors)


class _Function(Code):
    """A user's function as one of flat tensors. It is also the scope of the leaf while it runs."""

    def __init__(self, function: Callable[..., Any], arguments: Arguments) -> None:
        self._function, self._arguments = function, arguments
        self._name, self._parameter = name_of(function), arguments.parameter or StructType([])
        require_local_data(self._parameter, f"The torch_computation {self._name}")
        self.inputs = [self._require_numbers(atom) for atom in self._parameter.atoms]
        # For each value of the enclosing computation that it uses, its position among the inputs.
        self.captured: dict[Traced, int] = {}

    def run(self, input_at: Callable[[int], torch.Tensor]) -> tuple[list[torch.Tensor], Type]:
        self._input_at, where = input_at, f"The result of {self._name}"
        with in_leaf(self):
            own = leaves.nested(self._parameter, map(input_at, range(len(self._parameter.atoms))))
            values = self._arguments.unpack(own, containers.elements_of)
            result = _with_tensors_for_sizes(self._arguments.invoke(self._function, values))
            type_ = type_of(result, where)
            require_local_data(type_, f"The torch_computation {self._name}")
            return list(leaves.flattened(result, type_, where, self._to_tensor)), type_

    def capture(self, value: Traced) -> torch.Tensor:
        if value not in self.captured:
            self.captured[value] = len(self.inputs)
            self.inputs.append(self._require_numbers(leaves.type_to_capture(value)))
        return self._input_at(self.captured[value])

    def call(self, closure: Closure, argument: Any) -> Any:
        return leaves.call_array_leaf(closure, argument, self._to_tensor, run_graph)

    def _to_tensor(self, value: Any, type_: Type, where: str) -> torch.Tensor:
        if isinstance(value, Traced):
            value = self.capture(value)
        if not isinstance(value, torch.Tensor):
            return devices.from_numpy(to_tensor(value, self._require_numbers(type_), where))
        require_assignable(type_, type_of(value, where), where)
        return value

    def _require_numbers(self, atom: Type) -> TensorType:
        if not isinstance(atom, TensorType) or atom.dtype == dtypes.STRING or atom.shape is None:
            raise TypeCheckError(
                f"The PyTorch code {self._name} works on tensors of numbers whose rank is known, "
                f"not on {atom}. Leave out text, and use sequence_reduce to go through a sequence."
            )
        return atom


def _with_tensors_for_sizes(result: Any) -> Any:
    """A result, with an int64 in place of each Python integer, which may be an unknown size."""
    if isinstance(result, int | torch.SymInt) and not isinstance(result, bool):
        return torch.full((), result, dtype=torch.int64)
    if (fields := containers.fields_of(result)) is None:
        return result
    struct = StructType(
        [(name, "bool") for name, _ in fields], container=containers.container_of(result)
    )
    return containers.build(struct, [_with_tensors_for_sizes(field) for _, field in fields])
