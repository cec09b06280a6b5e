"""What the front ends of all frameworks share, as the driver traces a function into a leaf."""

import contextvars
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from fedra.arrays.graph import Graph
from fedra.errors import TypeCheckError
from fedra.formats import array_graphs
from fedra.formats.effects import ARRAY_FORMAT
from fedra.ir.leaf import Leaf
from fedra.language.tracing import Closure, OperatorInLeafError, Traced
from fedra.types import FunctionType, StructType, TensorType, Type, containers
from fedra.types.relations import member_of, require_assignable, unplaced

# Takes a value, the type of the atom that it must be, and what an error should call it.
Convert = Callable[[Any, Any, str], Any]

# While the function of a leaf runs again, the values that it captured when it was traced.
_captured_before = contextvars.ContextVar[frozenset[Traced]]("captured", default=frozenset())


def closure_of(
    name: str,
    signature: FunctionType,
    format_: str,
    payload: bytes,
    captured: Iterable[Traced],
    rerun: Callable[[Closure, Sequence[Any]], Sequence[Any]],
) -> Closure:
    """A leaf whose payload takes the atoms of the parameter, and then the captured values."""
    values, leaf_type = tuple(captured), signature
    if values:
        members = StructType(member_of(value.type_signature) for value in values)
        own = signature.parameter or StructType([])
        leaf_type = FunctionType(StructType([own, members]), signature.result)
    return Closure(Leaf(name, leaf_type, format_, payload), signature, values, rerun)


def run_again(closure: Closure, atoms: Sequence[Any]) -> Sequence[Any]:
    """Runs the Python function of a leaf on NumPy values, for debugging."""
    assert closure.rerun is not None
    token = _captured_before.set(frozenset(closure.captured))
    try:
        return closure.rerun(closure, atoms)
    finally:
        _captured_before.reset(token)


def captured_in(closure: Closure, inputs: Sequence[Any]) -> dict[Traced, Any]:
    """What stands for each captured value, given something for each of the leaf's inputs."""
    return dict(zip(closure.captured, inputs[len(inputs) - len(closure.captured) :], strict=True))


def type_to_capture(value: Traced) -> TensorType:
    """The type that a value of the enclosing computation has inside a leaf."""
    if value not in _captured_before.get():
        value._owner()  # This raises an error if the value's computation has been traced already.
    type_ = member_of(value.type_signature)
    if not isinstance(type_, TensorType):
        raise TypeCheckError(
            f"A leaf can capture tensors, but not {value.type_signature}. "
            "Use its fields one by one, or pass it as an argument."
        )
    return type_


def nested(type_: Type, atoms: Iterable[Any]) -> Any:
    """Arranges a leaf's tensors as the Python value of a type."""
    return containers.nest(type_, iter(atoms), containers.build_for_leaf)


def flattened(value: Any, type_: Type, where: str, convert: Convert) -> Iterator[Any]:
    """The inverse of `nested`, which also checks the value against the type."""
    if not isinstance(type_, StructType):
        yield convert(value, type_, where)
        return
    if isinstance(value, Traced):
        require_assignable(type_, unplaced(value.type_signature), where)
        value = tuple(value)
    for index, field in enumerate(containers.match_fields(value, type_, where)):
        yield from flattened(field, type_.children[index], where + type_.step(index), convert)


def inputs_of(closure: Closure, argument: Any, convert: Convert) -> list[Any]:
    """The tensors that a leaf takes when another leaf calls it."""
    parameter, where = closure.type_signature.parameter, f"The argument of {closure.function.name}"
    given = [] if parameter is None else list(flattened(argument, parameter, where, convert))
    return given + [convert(value, type_to_capture(value), where) for value in closure.captured]


def call_array_leaf(
    closure: Closure,
    argument: Any,
    convert: Convert,
    run: Callable[[Graph, Sequence[Any]], Sequence[Any]],
) -> Any:
    """Calls an array computation from a leaf of any framework, whose own ops `run` uses."""
    leaf = closure.function
    if not isinstance(leaf, Leaf) or leaf.format != ARRAY_FORMAT:
        raise OperatorInLeafError(
            f"A leaf cannot call {leaf.name}: it can call only array_computations, and TensorFlow "
            "code can also call tf_computations. Call it from a federated_computation."
        )
    results = run(array_graphs.runnable(leaf), inputs_of(closure, argument, convert))
    return nested(leaf.type_signature.result, results)
