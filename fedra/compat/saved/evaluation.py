"""Evaluates TFF's nested expressions on traced values, which the driver records as a program."""

from __future__ import annotations

import functools

import attrs

from fedra.compat.saved import intrinsics, messages, operands
from fedra.compat.saved.messages import damaged, parse
from fedra.compat.saved.operands import Inlined, Operand, Struct, open_trace
from fedra.errors import FormatError
from fedra.extras import require
from fedra.ir.leaf import Leaf, require_local_data
from fedra.language.tracing import Closure, Traced
from fedra.serialization import tff_pb2 as pb
from fedra.types import FunctionType, StructType, Type

# Inlining can make a small file exponentially large.
MAX_STEPS = 500_000


@attrs.frozen(eq=False)
class _Scope:
    """A linked list of bound names, innermost first. A function keeps that of its definition."""

    name: str
    value: Operand
    outer: _Scope | None


class Evaluator:
    """The interpreter of one saved computation, which counts its steps and caches its leaves."""

    def __init__(self, field_order: str | None) -> None:
        self._field_order = field_order
        self._steps = 0
        # TFF repeats a function, and its type, at each use.
        self._type = functools.cache(messages.read_type)
        self._leaf = functools.cache(self._convert_leaf)

    def closure_of(self, data: bytes) -> Closure:
        root = parse(pb.Expression, data)
        signature = self._type(root.type)
        if not isinstance(signature, FunctionType):
            raise FormatError(f"It holds a value of {signature}. Save a function that returns it.")
        leaf = self._leaf(data) if root.WhichOneof("kind") in ("graph", "hlo") else None
        if isinstance(leaf, Leaf):
            return Closure(leaf, signature)
        whole = Inlined(
            _name_of(root.function),
            signature,
            lambda *argument: operands.call(self._evaluate(data, None), *argument),
        )
        return operands.program_of(whole, is_local=False)

    def _evaluate(self, data: bytes, scope: _Scope | None) -> Operand:
        self._steps += 1
        if self._steps > MAX_STEPS:
            raise FormatError(
                f"With its functions inlined, it has over {MAX_STEPS:,} steps. "
                "Move repeated work into a loop, such as sequence_reduce."
            )
        node = parse(pb.Expression, data)
        match node.WhichOneof("kind"):
            case "reference":
                return _look_up(node.reference.text, scope)
            case "block":
                for local in node.block.locals:
                    scope = _Scope(local.name, self._evaluate(local.value, scope), scope)
                return self._evaluate(node.block.result, scope)
            case "function":
                return self._function(node, scope)
            case "call":
                function = self._evaluate(node.call.function, scope)
                if not node.call.HasField("argument"):
                    return operands.call(function)
                return operands.call(function, self._evaluate(node.call.argument, scope))
            case "struct":
                fields = node.struct.fields
                elements = [self._evaluate(field.value, scope) for field in fields]
                return Struct(tuple(field.name or None for field in fields), tuple(elements))
            case "selection":
                return _select(self._evaluate(node.selection.source, scope), node.selection.index)
            case "literal":
                array = messages.read_array(node.literal.array)
                return open_trace().constant(array, self._type(node.type), "A literal")
            case "intrinsic":
                return intrinsics.operand_for(node.intrinsic.text, self._type(node.type))
            case "placement":
                return messages.read_placement(node.placement.text)
            case "graph" | "hlo":
                return self._leaf(data)
            case "data":
                raise FormatError(
                    f"It has a Data node of {self._type(node.type)}, which stands for a value "
                    "that only its own runtime can find. Make that value a parameter, "
                    "and pass it in the call or with fedra.held."
                )
        raise damaged("an expression is missing, or is of a kind that TFF 0.87 does not have")

    def _function(self, node: pb.Expression, scope: _Scope | None) -> Inlined:
        name, body = node.function.parameter, node.function.body
        return Inlined(
            _name_of(node.function),
            _as_function(self._type(node.type)),
            lambda *given: self._evaluate(body, _Scope(name, given[0], scope) if given else scope),
        )

    def _convert_leaf(self, data: bytes) -> Leaf | Inlined:
        node = parse(pb.Expression, data)
        signature = _as_function(self._type(node.type))
        for side in signature.children:
            require_local_data(side, "A leaf")
        if node.HasField("graph"):
            from fedra.compat.saved import graphs

            return graphs.leaf_of(node.graph, signature, self._field_order)
        require("jax", extra="xla", purpose="A computation that TFF made of JAX code")
        from fedra.compat.saved import hlo_modules

        return hlo_modules.function_of(node.hlo, signature)


def _as_function(type_: Type) -> FunctionType:
    if not isinstance(type_, FunctionType):
        raise damaged(f"a function has the type {type_}")
    return type_


def _name_of(function: pb.Lambda) -> str:
    """The name of the Python function that was traced, which TFF keeps in its parameter's name."""
    name, suffix, _ = function.parameter.rpartition("_arg")
    return name if suffix and name.isidentifier() else "computation"


def _look_up(name: str, scope: _Scope | None) -> Operand:
    while scope is not None:
        if scope.name == name:
            return scope.value
        scope = scope.outer
    raise damaged(f"it uses {name!r:.80} without defining it")


def _select(source: Operand, index: int) -> Operand:
    if isinstance(source, Struct) and 0 <= index < len(source.elements):
        return source.elements[index]
    if isinstance(source, Traced):
        struct = source.type_signature
        if isinstance(struct, StructType) and 0 <= index < len(struct.children):
            return source[index]
    raise damaged(f"it selects an element {index} that is not there")
