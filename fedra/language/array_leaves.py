"""Traces functions that are written against the array API standard into leaves, on the driver."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fedra.arrays import array, graph
from fedra.arrays.array import Array
from fedra.arrays.graph import Graph, Node
from fedra.backends.numpy import ops
from fedra.errors import TypeCheckError
from fedra.formats import array_graphs
from fedra.formats.effects import ARRAY_FORMAT
from fedra.ir.leaf import Leaf, require_local_data
from fedra.language import leaves
from fedra.language.arguments import Arguments, name_of
from fedra.language.python_draws import warn_of_python_draws
from fedra.language.tracing import Closure, Traced, in_leaf, type_of
from fedra.types import FunctionType, StructType, TensorType, Type, containers
from fedra.types.relations import require_assignable
from fedra.types.tensors import to_tensor

_HOW_TO_DRAW = "To draw anew each time, use a framework's random ops in one of its computations."


def trace_leaf(function: Callable[..., Any], arguments: Arguments) -> Closure:
    name, own = name_of(function), arguments.parameter or StructType([])
    require_local_data(own, f"The array_computation {name}")
    inputs = [graph.placeholder(_require_tensor(atom, name)) for atom in own.atoms]
    scope = _Scope({})
    with warn_of_python_draws(function, _HOW_TO_DRAW):
        results, result_type = scope.record(function, arguments, list(map(Array, inputs)))
    traced = Graph([*inputs, *(x.node for x in scope.captured.values())], results)
    signature, rerun = (
        FunctionType(arguments.parameter, result_type),
        functools.partial(_rerun, function, arguments),
    )
    payload = array_graphs.write(traced)
    return leaves.closure_of(name, signature, ARRAY_FORMAT, payload, scope.captured, rerun)


def seeding(seed: Array, number: Array) -> contextlib.AbstractContextManager[Array]:
    """Array code has no random ops. The block gives it a seed that it can hash."""
    return contextlib.nullcontext(seed + number)


def _rerun(
    function: Callable[..., Any], arguments: Arguments, closure: Closure, atoms: Sequence[Any]
) -> Sequence[Any]:
    """Traces the function on constants, so that each of its arrays can show its value."""
    assert isinstance(closure.function, Leaf)
    if any(atom.dtype.hasobject for atom in atoms):
        return _computed(array_graphs.runnable(closure.function), atoms)
    inputs = [array.apply("constant", value=np.asarray(atom)) for atom in atoms]
    token = array.contents_of.set(lambda x: _computed(Graph([], [x.node]), [])[0])
    try:
        results, _ = _Scope(leaves.captured_in(closure, inputs)).record(function, arguments, inputs)
    finally:
        array.contents_of.reset(token)
    return _computed(Graph([], results), [])


def _computed(whole: Graph, arguments: Sequence[Any]) -> list[np.ndarray]:
    with ops.running():
        return list(map(np.asarray, whole.run(ops.OPS, arguments)))


class _Scope:
    """The array leaf that is being traced, with an input for each value that it has captured."""

    def __init__(self, captured: dict[Traced, Array]) -> None:
        self.captured = captured

    def record(
        self, function: Callable[..., Any], arguments: Arguments, inputs: Sequence[Array]
    ) -> tuple[list[Node], Type]:
        """The nodes of a function's result, and the type that they make up."""
        name = name_of(function)
        with in_leaf(self):
            own = leaves.nested(arguments.parameter or StructType([]), inputs)
            result = arguments.invoke(function, arguments.unpack(own, containers.elements_of))
            type_ = type_of(result, where := f"The result of {name}")
            require_local_data(type_, f"The array_computation {name}")
            return [x.node for x in leaves.flattened(result, type_, where, _to_array)], type_

    def capture(self, value: Traced) -> Array:
        if value not in self.captured:
            self.captured[value] = Array(graph.placeholder(leaves.type_to_capture(value)))
        return self.captured[value]

    def call(self, closure: Closure, argument: Any) -> Any:
        return leaves.call_array_leaf(closure, argument, _to_array, run_graph)


def run_graph(called: Graph, arguments: Sequence[Array]) -> list[Array]:
    return list(map(Array, called.evaluate(graph.rebind, [x.node for x in arguments])))


def _require_tensor(atom: Type, name: str) -> TensorType:
    if not isinstance(atom, TensorType):
        raise TypeCheckError(
            f"The array_computation {name} takes tensors, not {atom}. "
            "Use sequence_reduce or sequence_map to go through a sequence."
        )
    return atom


def _to_array(value: Any, type_: Type, where: str) -> Array:
    type_ = _require_tensor(type_, where)
    if not isinstance(value, Array | Traced):
        return array.to_array(to_tensor(value, type_, where))
    converted = array.to_array(value)
    require_assignable(type_, converted.type_signature, where)
    return converted
