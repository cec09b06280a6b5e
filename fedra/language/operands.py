"""Converts what users pass to operators into variables of the open trace, on the driver.

An operand may be a traced value, a Python constant, a function, or a container of these. A function
is traced in turn, and its result is converted likewise, so both halves are in this one module.
"""

import abc
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from fedra.errors import TypeCheckError
from fedra.ir import requirements
from fedra.ir.program import Program
from fedra.language import front_ends
from fedra.language.arguments import Arguments, name_of
from fedra.language.python_draws import warn_of_python_draws
from fedra.language.tracing import (
    Closure,
    NeedsLeafError,
    OperatorInLeafError,
    Trace,
    Traced,
    require_trace,
)
from fedra.types import FederatedType, FunctionType, Placement, StructType, Type, containers
from fedra.types.relations import require_assignable


class Traceable(abc.ABC):
    """The part of a `Computation` that tracing needs."""

    @property
    @abc.abstractmethod
    def type_signature(self) -> FunctionType: ...

    @abc.abstractmethod
    def _closure_for(self, parameter: Type | None) -> Closure:
        """Its closure. If it has no type yet, it is first traced for this parameter."""

    @abc.abstractmethod
    def _declared_parameter(self) -> Type | None:
        """The type of its parameter, or None if it takes none or has no type yet."""


def to_traced(
    trace: Trace, value: Any, hint: Type | None = None, where: str = "The value"
) -> Traced:
    """Converts any operand to a variable. `hint` is the type to try for its Python parts."""
    if isinstance(value, Traced):
        return trace.adopt(value)
    if isinstance(hint, FunctionType) and callable(value):
        return to_function(trace, value, hint.parameter)
    if isinstance(value, Traceable):
        return to_function(trace, value, value.type_signature.parameter)
    if isinstance(hint, FederatedType):
        if hint.all_equal or _has_traced_parts(value):
            return to_placed(trace, value, hint.member, hint.placement, where)
        raise TypeCheckError(
            f"{where} should be {hint}. Inside a computation, take client values as a parameter, "
            "or give all clients one value with federated_value."
        )
    may_be_constant = hint is None or not hint.contains(FederatedType, FunctionType)
    if may_be_constant and not _has_traced_parts(value):
        return trace.constant(value, hint, where)
    return _struct(trace, value, hint, where, functools.partial(to_traced, trace))


def to_placed(
    trace: Trace,
    value: Any,
    member: Type | None = None,
    default: Placement | None = None,
    where: str = "The value",
) -> Traced:
    """Like `to_traced`, but zips a struct of placed values.

    Python constants go where the placed values beside them are, or else to `default`.
    """
    placements: set[Placement] = set()
    for part in _traced_parts(value):
        if isinstance(part, Traced):
            placements |= requirements.placements_in(trace.adopt(part).type_signature)
    placement = min(placements, key=str, default=default)

    def convert(part: Any, hint: Type | None, at: str) -> Traced:
        if isinstance(part, Traced | Traceable) or placement is None:
            return to_traced(trace, part, hint, at)
        if _has_traced_parts(part):
            return _struct(trace, part, hint, at, convert)
        return trace.emit("federated_value", trace.constant(part, hint, at), attribute=placement)

    traced = convert(value, member, where)
    is_zippable = isinstance(traced.type_signature, StructType) and placements
    return trace.emit("federated_zip", traced) if is_zippable else traced


def _has_traced_parts(value: Any) -> bool:
    return next(_traced_parts(value), None) is not None


def _traced_parts(value: Any) -> Iterator[Any]:
    if isinstance(value, Traced | Traceable):
        yield value
    else:
        for field in containers.elements_of(value):
            yield from _traced_parts(field)


def _struct(
    trace: Trace,
    value: Any,
    hint: Type | None,
    where: str,
    convert: Callable[[Any, Type | None, str], Traced],
) -> Traced:
    """Makes a struct of a Python container, with `convert(field, hint, where)` for each field."""
    if isinstance(hint, StructType):
        fields = enumerate(containers.match_fields(value, hint, where))
        elements = [convert(field, hint.children[i], where + hint.step(i)) for i, field in fields]
        return trace.struct(hint.names, elements, hint.container)
    named = containers.fields_of(value)
    if named is None:
        raise TypeCheckError(f"{where} should be {hint}, but is a {type(value).__name__}.")
    elements = [convert(field, None, where) for _, field in named]
    return trace.struct([name for name, _ in named], elements, containers.container_of(value))


def conform(trace: Trace, value: Any, type_: Type, where: str) -> Traced:
    """Converts an operand to a variable of exactly the given type."""
    traced = to_traced(trace, value, type_, where)
    if isinstance(type_, FederatedType):
        traced = to_placed(trace, traced)
    actual = traced.type_signature
    if actual == type_ and actual.containers == type_.containers:
        return traced
    if actual.contains(FederatedType) and not type_.contains(FederatedType):
        raise TypeCheckError(
            f"{where} should be {type_}, but is {actual}. "
            "To apply a computation to placed values, use federated_map."
        )
    require_assignable(type_, actual, where)
    return trace.emit("cast", traced, attribute=type_)


def call_closure(closure: Closure, argument: Any = None) -> Traced:
    """Adds a call to the open trace. A program is inlined, and a leaf gets a `call` equation."""
    function, parameter = closure.function, closure.type_signature.parameter
    trace = require_trace(function.name)
    trace.note_use(closure)
    traced = None
    if parameter is not None:
        traced = conform(trace, argument, parameter, f"The argument of {function.name}")
    what = f"A value that {function.name} captures"
    if isinstance(function, Program):
        pairs = zip(closure.captured, function.capture_types, strict=True)
        captured = [conform(trace, value, type_, what) for value, type_ in pairs]
        return trace.inline(function, traced, captured)
    if closure.captured:
        assert function.type_signature.parameter is not None
        pair = (() if traced is None else traced, closure.captured)
        traced = conform(trace, pair, function.type_signature.parameter, what)
    operands = [] if traced is None else [traced]
    return trace.emit("call", trace.emit("function", attribute=function), *operands)


def _call_traced(
    trace: Trace, function: Traced, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Traced:
    """Adds a call of a traced value, such as a parameter that has a function type."""
    signature = function.type_signature
    if not isinstance(signature, FunctionType):
        raise TypeCheckError(f"{function!r} is not a computation, so it cannot be called.")
    parameter = signature.parameter
    argument = Arguments.of_parameter(parameter).pack(str(signature), args, kwargs)
    operands = [conform(trace, argument, parameter, "The argument")] if parameter else []
    return trace.emit("call", function, *operands)


def trace_program(
    function: Callable[..., Any],
    arguments: Arguments,
    name: str | None = None,
    *,
    is_local: bool = False,
    at: Placement | None = None,
) -> Closure:
    """Runs a function on traced values and records its program. The options are `Trace`'s."""
    trace = Trace(name_of(function) if name is None else name, _call_traced, is_local, at)
    advice = "To draw anew each time, use tf.random in a tf_computation."
    with warn_of_python_draws(function, advice), trace.opened():
        declared = arguments.parameter
        parameter = None if declared is None else trace.emit("parameter", attribute=declared)
        result = arguments.invoke(function, arguments.unpack(parameter, list))
        return trace.finish(to_traced(trace, result, where=f"The result of {name_of(function)}"))


def declared_parameter(function: Any) -> Type | None:
    """The parameter type of a function that was given to an operator, if it has one already."""
    if isinstance(function, Traceable):
        return function._declared_parameter()
    if isinstance(function, Traced) and isinstance(function.type_signature, FunctionType):
        return function.type_signature.parameter
    return None


def to_function(trace: Trace, function: Any, parameter: Type | None) -> Traced:
    """Converts a function to a variable, for an operator that will call it on a `parameter`."""
    if isinstance(function, Traced) or not callable(function):
        return to_traced(trace, function)
    return trace.function(to_closure(function, parameter))


def to_closure(
    function: Callable[..., Any], parameter: Type | None, at: Placement | None = None
) -> Closure:
    """Traces a function to run at one participant, in the form that `Trace.function` takes."""
    if isinstance(function, Traceable):
        closure = function._closure_for(parameter)
    else:
        closure = _trace_plain(function, parameter, at)
        if isinstance(closure.function, Program):
            return closure
    if not closure.captured:
        return closure
    # Only a program that was traced for this place can be given captured values by an operator.
    arguments = Arguments.of_parameter(closure.type_signature.parameter)
    body = functools.partial(call_closure, closure)
    return trace_program(body, arguments, closure.function.name, is_local=True, at=at)


def _trace_plain(
    function: Callable[..., Any], parameter: Type | None, at: Placement | None
) -> Closure:
    """Traces an undecorated function: as a program if it only routes values, or else as a leaf."""
    arguments = Arguments.of_types(function, [parameter] if parameter else [])
    try:
        return trace_program(function, arguments, is_local=True, at=at)
    except Exception as error:
        # Frameworks raise errors of all kinds when they are given a traced value.
        if isinstance(error, TypeCheckError) and not isinstance(error, NeedsLeafError):
            raise
        program_error = error
    try:
        return front_ends.first_that_works(front_ends.frameworks_for([function]))(
            function, arguments
        )
    except OperatorInLeafError:
        raise program_error from None
