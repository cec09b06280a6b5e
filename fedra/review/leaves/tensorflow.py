"""Follows values through a TensorFlow graph with its functions, and notes its layers.

It reads only the graph's messages. TensorFlow's own shape inference would run kernels on constants
that nobody has approved yet.
"""

import functools
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import attrs

from fedra import ordering
from fedra.arrays.printing import constant_text
from fedra.formats.tensorflow import graph_defs, protos
from fedra.formats.tensorflow.graph_defs import BRANCHES, CALLS, INPUT, LOOPS, OUTPUT
from fedra.formats.tensorflow.nodes import node_of, renamed
from fedra.formats.tensorflow.normalization import FUNCTION
from fedra.formats.tensorflow.protos import NodeDef
from fedra.ir.leaf import Effect, Leaf
from fedra.review import rules
from fedra.review.flows import Flow, Trait, either, mixed
from fedra.review.leaves import tensorflow_ops
from fedra.review.trail import Body, TooMuchWorkError, Trail
from fedra.review.wording import quoted
from fedra.values.digests import digest_of

_MOST_DEPTH = 32
# These read what other ops have stored, with no edge between them to show it.
_ITERATORS = ("IteratorGetNext", "IteratorGetNextAsOptional", "IteratorGetNextSync")


@attrs.frozen
class _Scope:
    """The top level of a graph or one of its functions, with its nodes in the order to run them.

    Attributes:
        results: The edges that it returns.
        outputs: For a function, the position of each result by its name.
    """

    name: str
    parameters: Sequence[str]
    nodes: Mapping[str, NodeDef]
    results: Sequence[str]
    outputs: Mapping[str, int] = attrs.Factory(dict)


@attrs.frozen
class _Graph:
    main: _Scope
    functions: Mapping[str, _Scope]
    constants: dict[tuple[str, str], Flow] = attrs.Factory(dict)


def read(leaf: Leaf) -> _Graph:
    graph, signature = graph_defs.parse(leaf.payload), leaf.type_signature
    inputs = map(INPUT.format, range(len(signature.parameter.atoms) if signature.parameter else 0))
    outputs = map(OUTPUT.format, range(len(signature.result.atoms)))
    functions = {}
    for name, function in protos.functions_in(graph).items():
        parameters = [argument.name for argument in function.signature.input_arg]
        results = [function.ret.get(result.name, "") for result in function.signature.output_arg]
        names = {result.name: at for at, result in enumerate(function.signature.output_arg)}
        functions[name] = _Scope(name, parameters, _in_order(function.node_def), results, names)
    main = _Scope("", list(inputs), _in_order(graph.node), list(outputs))
    return _Graph(main, functions)


def follow(graph: _Graph, arguments: Sequence[Flow], trail: Trail) -> list[Flow]:
    return _Follower(graph, arguments, trail).run(graph.main, arguments)


def contents(graph: _Graph) -> Iterator[str]:
    for scope in (graph.main, *graph.functions.values()):
        for node in scope.nodes.values():
            if node.op == "Const":
                yield f"the constant {_constant_text(node.attr['value'].tensor)}"
            elif node.op not in graph.functions:
                yield f"the operation {quoted(node.op)}"


def nameless(payload: bytes) -> bytes:
    """The graph with numbers for the names of its nodes and functions."""
    graph = graph_defs.parse(payload)
    own = re.compile(FUNCTION.format("[0-9a-f]+"))
    library = enumerate(protos.functions_in(graph))
    functions = {name: f"#{number}" for number, name in library if own.fullmatch(name)}
    _number_nodes(graph.node, functions)
    for function in graph.library.function:
        names, signature = _number_nodes(function.node_def, functions), function.signature
        signature.name = functions.get(signature.name, signature.name)
        for result, edge in list(function.ret.items()):
            function.ret[result] = renamed(edge, names)
        signature.control_output[:] = sorted(
            renamed(name, names) for name in function.control_ret.values()
        )
        function.control_ret.clear()
    return bytes(graph.SerializeToString(deterministic=True))


class _Follower:
    """One pass through a graph."""

    def __init__(self, graph: _Graph, arguments: Sequence[Flow], trail: Trail) -> None:
        self._graph, self._trail = graph, trail
        self._anything = rules.unfollowed(*arguments)
        self._depth = 0

    def run(self, scope: _Scope, arguments: Sequence[Flow]) -> list[Flow]:
        self._trail.spend(len(arguments) + len(scope.results))
        if self._depth > _MOST_DEPTH:
            raise TooMuchWorkError
        values = {name: [x] for name, x in zip(scope.parameters, arguments, strict=True)}
        self._depth += 1
        for name, node in scope.nodes.items():
            self._trail.spend(len(node.input))
            if name not in values:
                edges = (edge for edge in node.input if not edge.startswith("^"))
                operands = [self._read(edge, scope, values) for edge in edges]
                rule = functools.partial(self._apply, node, operands, (scope.name, name))
                values[name] = self._trail.apply(node.op, operands, rule)
        self._depth -= 1
        return [self._read(edge, scope, values) for edge in scope.results]

    def _read(self, edge: str, scope: _Scope, values: Mapping[str, list[Flow]]) -> Flow:
        """The flow of an edge such as `a:1`, or in a function, such as `a:output:1`."""
        name, *rest = edge.split(":")
        try:
            results, position = values[name], int(rest[-1]) if rest else 0
            if len(results) == 1:
                return results[0]
            if len(rest) == 2 and (function := self._graph.functions.get(scope.nodes[name].op)):
                position = function.outputs[rest[0]]
            elif len(rest) == 2 and rest[0] in tensorflow_ops.SECOND_OUTPUTS:
                position = 1
            return results[position]
        except (LookupError, ValueError):
            return self._anything

    def _apply(
        self, node: NodeDef, operands: list[Flow], key: tuple[str, str]
    ) -> Flow | list[Flow]:
        trail, op = self._trail, node.op
        if op in self._graph.functions and op not in tensorflow_ops.RULES:
            return self.run(self._graph.functions[op], operands)
        if op in CALLS:
            return list(self._body(node, "f")(operands))
        if op in BRANCHES:
            return self._branch(node, *operands)
        if op in LOOPS:
            return self._loop(node, operands)
        if op in ("MapDataset", "ParallelMapDatasetV2"):
            captured = operands[1 : 1 + len(node.attr["Targuments"].list.type)]
            return trail.map(self._body(node, "f", captured), _as_sequence(operands[0]))
        if op == "ReduceDataset":
            end = 1 + len(node.attr["Tstate"].list.type)
            body = self._body(node, "f", operands[end:])
            return trail.reduce(body, _as_sequence(operands[0]), operands[1:end])
        if op in _ITERATORS or graph_defs.effect_of(op) & (Effect.LOCAL_STATE | Effect.EXTERNAL):
            return mixed(self._anything, *operands)
        if op == "Assert":
            trail.check(operands[0])
            return Flow()
        if op == "Const":
            if key not in self._graph.constants:
                self._graph.constants[key] = tensorflow_ops.constant(node.attr["value"].tensor)
            return self._graph.constants[key]._replace(weight=key)
        tensorflow_ops.note_layer(node, operands, key, trail)
        return tensorflow_ops.RULES[op](node, *operands)

    def _body(self, node: NodeDef, attribute: str, captured: Sequence[Flow] = ()) -> Body:
        scope = self._graph.functions[node.attr[attribute].func.name]
        return lambda arguments: self.run(scope, [*arguments, *captured])

    def _branch(self, node: NodeDef, condition: Flow, *arguments: Flow) -> list[Flow]:
        scopes = (self._graph.functions[each.name] for each in protos.function_references(node))
        outcomes = zip(*(self.run(scope, arguments) for scope in scopes), strict=True)
        return [_decided_by(condition, functools.reduce(either, each)) for each in outcomes]

    def _loop(self, node: NodeDef, initial: Sequence[Flow]) -> list[Flow]:
        state = self._trail.repeat(self._body(node, "body"), initial)
        (goes_on,) = self._body(node, "cond")(state)
        return [_decided_by(goes_on, x) for x in state]


def _decided_by(condition: Flow, x: Flow) -> Flow:
    both = mixed(x, condition.without(Trait.ONE_ROW, Trait.CARRIED in x.traits), shape=x.shape)
    return both._replace(entries=x.entries, weight=x.weight, elements=x.elements)


def _as_sequence(x: Flow) -> Flow:
    if x.elements is None:
        raise ValueError("The elements of the dataset are not known.")
    return x


def _in_order(nodes: Sequence[NodeDef]) -> dict[str, NodeDef]:
    named = {node.name: node for node in nodes}
    needs = {
        name: [source for source in map(node_of, node.input) if source in named]
        for name, node in named.items()
    }
    return {name: named[name] for name in ordering.topological_order(needs)}


def _constant_text(tensor: Any) -> str:
    value = tensorflow_ops.small_value(tensor)
    if value is not None:
        return constant_text(value)
    return f"#{digest_of(tensor.SerializeToString(deterministic=True))[:8]}"


def _number_nodes(nodes: Sequence[NodeDef], functions: Mapping[str, str]) -> dict[str, str]:
    """Renames the nodes, apart from those whose names say which input or output they are."""
    names = {x.name: f"#{at}" for at, x in enumerate(nodes) if not x.name.startswith("fedra_")}
    for node in nodes:
        node.name, node.op = names.get(node.name, node.name), functions.get(node.op, node.op)
        edges = (renamed(edge, names) for edge in node.input)
        node.input[:] = sorted(edges, key=lambda edge: edge if edge.startswith("^") else "")
        for reference in protos.function_references(node):
            reference.name = functions.get(reference.name, reference.name)
    return names
