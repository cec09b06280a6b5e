"""Traces functions that are written against the array API standard into leaves, on the driver."""

from collections.abc import Callable, Sequence
from typing import Any

from fedra.arrays import array, graph
from fedra.arrays.array import Array
from fedra.arrays.graph import Graph
from fedra.errors import TypeCheckError
from fedra.formats import array_graphs
from fedra.formats.effects import ARRAY_FORMAT
from fedra.ir.leaf import require_local_data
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
    scope, where = _Scope(), f"The result of {name}"
    with warn_of_python_draws(function, _HOW_TO_DRAW), in_leaf(scope):
        values = arguments.unpack(leaves.nested(own, map(Array, inputs)), containers.elements_of)
        result = arguments.invoke(function, values)
        result_type = type_of(result, where)
        require_local_data(result_type, f"The array_computation {name}")
        results = [x.node for x in leaves.flattened(result, result_type, where, _to_array)]
    traced = Graph([*inputs, *(x.node for x in scope.captured.values())], results)
    signature = FunctionType(arguments.parameter, result_type)
    payload = array_graphs.write(traced)
    return leaves.closure_of(name, signature, ARRAY_FORMAT, payload, scope.captured)


class _Scope:
    """The array leaf that is being traced, with an input for each value that it has captured."""

    def __init__(self) -> None:
        self.captured: dict[Traced, Array] = {}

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
