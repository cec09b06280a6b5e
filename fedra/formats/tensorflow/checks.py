"""Makes a TensorFlow leaf check its ops' preconditions, for engines that cannot raise errors.

The checked leaf has one more result, its status: 0, or the code of the first op that got a bad
value. Loops, branches and calls pass the status on, and a loop stops once it is not 0. This runs on
the driver or worker that compiles the leaf.
"""

import functools
from collections.abc import Hashable, Sequence
from typing import Any

import attrs
import tensorflow as tf
from tensorflow.core.framework.function_pb2 import FunctionDef

from fedra.errors import ExecutionError
from fedra.formats.tensorflow import graph_defs, protos
from fedra.formats.tensorflow.graph_defs import BRANCHES, CALLS, EFFECTS, LOOPS, OUTPUT
from fedra.formats.tensorflow.normalization import name_from_content
from fedra.formats.tensorflow.preconditions import PRECONDITIONS, Precondition, precondition_of
from fedra.formats.tensorflow.protos import NodeDef
from fedra.formats.tensorflow.scopes import Scope, Tensor
from fedra.ir.leaf import Leaf
from fedra.types import FunctionType, StructType, TensorType

_INT32, _BOOL = tf.int32.as_datatype_enum, tf.bool.as_datatype_enum
_STATUS = "fedra_status"
# The status of an op is its position here, counted from 1.
_OPS = sorted(PRECONDITIONS)


def with_status(leaf: Leaf) -> Leaf | None:
    """The leaf with its status after its other results, or None if it has nothing to check."""
    graph = graph_defs.parse(leaf.payload)
    scope, signature = Scope(graph), leaf.type_signature
    count = len(signature.result.atoms)
    checker = _Checker(graph)
    nodes = checker.to_check(scope, [EFFECTS, *map(OUTPUT.format, range(count))])
    if not nodes:
        return None
    status, _ = checker.check(scope, nodes)
    scope.add(protos.identity(OUTPUT.format(count), [status], _INT32))
    result = StructType([signature.result, TensorType("int32")])
    return attrs.evolve(
        leaf,
        type_signature=FunctionType(signature.parameter, result),
        payload=graph.SerializeToString(deterministic=True),
    )


def error_for(status: int) -> ExecutionError:
    op = _OPS[status - 1]
    return ExecutionError("An op failed.", detail=f"{op} got {PRECONDITIONS[op].problem}.")


class _Checker:
    """An editor that adds checks to one graph.

    It changes only copies of the graph's functions, since other nodes may call the originals.
    """

    def __init__(self, graph: protos.GraphDef) -> None:
        self._graph = graph
        self._functions = protos.functions_in(graph)
        self._has_checks = functools.cache(lambda name: bool(self._copy(name)[1]))
        self._giving_status = functools.cache(self._copy_giving_status)

    def to_check(self, scope: Scope, roots: Sequence[str]) -> list[NodeDef]:
        """The nodes needed by `roots` that have a precondition, or call a function with one."""
        return [
            node
            for node in scope.needed_by(roots)
            if (precondition_of(node) and not _reads_a_shape(scope, node))
            or any(map(self._has_checks, self._callees(node)))
        ]

    def check(self, scope: Scope, nodes: Sequence[NodeDef], status: Tensor | None = None) -> Tensor:
        """Adds checks for some nodes of a scope, and returns the status after them."""
        if status is None:
            (status,) = scope.apply(_all_is_well, [], _STATUS)
        for node in nodes:
            if precondition := precondition_of(node):
                (status,) = scope.apply(
                    _status_after,
                    [status, *scope.inputs_of(node)],
                    f"{node.name}/check",
                    precondition=precondition,
                    code=_OPS.index(node.op) + 1,
                    **precondition.settings_of(node),
                )
                continue
            if node.op in LOOPS:
                self._check_loop(scope, node)
            else:
                self._check_call(node)
            status = _either(scope, status, scope.outputs_of(node)[-1])
        return status

    def _check_call(self, node: NodeDef) -> None:
        if node.op in self._functions:
            node.op = self._giving_status(node.op)
        else:
            for callee in protos.function_references(node):
                callee.name = self._giving_status(callee.name)
            node.attr["Tout"].list.type.append(_INT32)
        _add_scalar_output(node)

    def _check_loop(self, scope: Scope, loop: NodeDef) -> None:
        """Adds the status to a loop's state, and makes the loop stop once the status is not 0.

        A loop's condition can have only one result, so it cannot return a status. Its checks run
        instead wherever a state is made: before the loop, and at the end of the body.
        """
        condition, body = loop.attr["cond"].func, loop.attr["body"].func

        def status_of_condition(scope: Scope, state: Sequence[str]) -> Tensor:
            if not self._has_checks(condition.name):
                return self.check(scope, [])
            checked = self._giving_status(condition.name)
            return scope.outputs_of(scope.add(NodeDef(name=_STATUS, op=checked, input=state)))[-1]

        inner, nodes = self._copy(body.name)
        function = inner.function
        following = [function.ret[result.name] for result in function.signature.output_arg]
        status = self.check(inner, nodes, _add_parameter(function))
        _add_result(function, _either(inner, status, status_of_condition(inner, following)))
        body.name = self._register(function)

        state = [edge for edge, _ in scope.inputs_of(loop)]
        loop.input.insert(len(state), status_of_condition(scope, state)[0])
        loop.attr["T"].list.type.append(_INT32)
        _add_scalar_output(loop)

        inner, _ = self._copy(condition.name)
        function = inner.function
        status, (result,) = _add_parameter(function), function.signature.output_arg
        if result.type == _BOOL:
            goes_on = (function.ret[result.name], _BOOL)
            ((checked, _),) = inner.apply(_unless_failed, [goes_on, status], _STATUS)
            function.ret[result.name] = checked
        condition.name = self._register(function)

    def _callees(self, node: NodeDef) -> list[str]:
        """The functions that a node calls, except a dataset's, which only TensorFlow can run."""
        is_control_flow = node.op in (*CALLS, *BRANCHES, *LOOPS)
        references = protos.function_references(node) if is_control_flow else ()
        names = [node.op, *(reference.name for reference in references)]
        return [name for name in names if name in self._functions]

    def _copy(self, name: str) -> tuple[Scope, list[NodeDef]]:
        """A copy of a function, and the nodes in it that are to be checked."""
        function = FunctionDef()
        function.CopyFrom(self._functions[name])
        scope = Scope(self._graph, function)
        return scope, self.to_check(scope, [*function.ret.values(), *function.control_ret.values()])

    def _copy_giving_status(self, name: str) -> str:
        scope, nodes = self._copy(name)
        _add_result(scope.function, self.check(scope, nodes))
        return self._register(scope.function)

    def _register(self, function: Any) -> str:
        """Adds a function to the library under a name that follows from its content."""
        name = name_from_content(function)
        if name not in self._functions:
            function.signature.name = name
            self._functions[name] = function
            self._graph.library.function.append(function)
        return name


def _reads_a_shape(scope: Scope, node: NodeDef) -> bool:
    """Whether a node is like `tf.shape(x)[0]`, which is common and which compilers evaluate."""
    if node.op != "StridedSlice":
        return False
    sources = (scope.source_of(edge) for edge in node.input[:2])
    return [source.op for source in sources if source is not None] == ["Shape", "Const"]


def _add_parameter(function: Any) -> Tensor:
    function.signature.input_arg.add(name=f"{_STATUS}_before", type=_INT32)
    if "_input_shapes" in function.attr:
        function.attr["_input_shapes"].list.shape.add()
    return f"{_STATUS}_before", _INT32


def _add_result(function: Any, status: Tensor) -> None:
    function.signature.output_arg.add(name=f"{_STATUS}_after", type=_INT32)
    function.ret[f"{_STATUS}_after"] = status[0]


def _add_scalar_output(node: NodeDef) -> None:
    for name in ("output_shapes", "_output_shapes"):
        if name in node.attr and node.attr[name].list.shape:
            node.attr[name].list.shape.add()
    node.ClearField("experimental_type")  # It lists the outputs too, and is only a hint.


def _either(scope: Scope, first: Tensor, second: Tensor) -> Tensor:
    return scope.apply(_first_failure, [first, second], _STATUS)[0]


def _all_is_well() -> tf.Tensor:
    return tf.constant(0)


def _status_after(
    status: tf.Tensor,
    *inputs: tf.Tensor,
    precondition: Precondition,
    code: int,
    **settings: Hashable,
) -> tf.Tensor:
    holds = tf.reduce_all(precondition.holds(*inputs, **settings))
    return _first_failure(status, tf.where(holds, 0, code))


def _first_failure(earlier: tf.Tensor, later: tf.Tensor) -> tf.Tensor:
    """The earlier status unless it is 0, since a later failure may be only a consequence."""
    return tf.where(tf.equal(earlier, 0), later, earlier)


def _unless_failed(goes_on: tf.Tensor, status: tf.Tensor) -> tf.Tensor:
    return goes_on & tf.equal(status, 0)
