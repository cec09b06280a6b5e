"""Reconciles what users pass while tracing with the types that are expected."""

import abc
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from fedra.errors import TypeCheckError
from fedra.ir import requirements
from fedra.ir.program import Program
from fedra.language.arguments import Arguments, name_of
from fedra.language.python_draws import warning_of_draws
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
    """A computation, as far as tracing is concerned."""

    @property
    @abc.abstractmethod
    def type_signature(self) -> FunctionType: ...

    @abc.abstractmethod
    def _closure_for(self, parameter: Type | None) -> Closure:
        """Its closure, traced for a parameter if it has no type yet."""

    @abc.abstractmethod
    def _declared_type(self) -> FunctionType | None: ...


def to_traced(
    trace: Trace, value: Any, hint: Type | None = None, where: str = "The value"
) -> Traced:
    """A variable for any value. The hint guides the conversion of its Python parts."""
    if isinstance(value, Traced):
        return trace.adopt(value)
    if isinstance(hint, FunctionType) and callable(value):
        return to_function(trace, value, hint.parameter)
    if isinstance(value, Traceable):
        return to_function(trace, value, value.type_signature.parameter)
    if isinstance(hint, FederatedType):
        if hint.all_equal or is_traced(value):
            return to_placed(trace, value, hint.member, hint.placement, where)
        raise TypeCheckError(
            f"{where} should be {hint}. Inside a computation, take client values as a parameter, "
            "or give all clients one value with federated_value."
        )
    has_no_value = hint is not None and hint.contains(FederatedType, FunctionType)
    if not is_traced(value) and not has_no_value:
        return trace.constant(value, hint, where)
    return _struct(
        trace, value, hint, where, lambda field, child, at: to_traced(trace, field, child, at)
    )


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
    placements = {
        p
        for part in _traced_parts(value)
        if isinstance(part, Traced)
        for p in requirements.placements_in(trace.adopt(part).type_signature)
    }
    placement = min(placements, key=str, default=default)

    def convert(part: Any, hint: Type | None, at: str) -> Traced:
        if isinstance(part, Traced | Traceable) or placement is None:
            return to_traced(trace, part, hint, at)
        if is_traced(part):
            return _struct(trace, part, hint, at, convert)
        return trace.emit("federated_value", trace.constant(part, hint, at), attribute=placement)

    traced = convert(value, member, where)
    is_zippable = isinstance(traced.type_signature, StructType) and placements
    return trace.emit("federated_zip", traced) if is_zippable else traced


def is_traced(value: Any) -> bool:
    return next(_traced_parts(value), None) is not None


def _traced_parts(value: Any) -> Iterator[Any]:
    if isinstance(value, Traced | Traceable):
        yield value
    else:
        for _, field in containers.fields_of(value) or ():
            yield from _traced_parts(field)


def _struct(
    trace: Trace,
    value: Any,
    hint: Type | None,
    where: str,
    convert: Callable[[Any, Type | None, str], Traced],
) -> Traced:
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
    """A variable of exactly the given type."""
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


def call_closure(trace: Trace, closure: Closure, argument: Any) -> Traced:
    function, parameter = closure.function, closure.type_signature.parameter
    traced = (
        None
        if parameter is None
        else conform(trace, argument, parameter, f"The argument of {function.name}")
    )
    what = f"A value that {function.name} captures"
    if isinstance(function, Program):
        pairs = zip(closure.captured, function.capture_types, strict=True)
        return trace.inline(
            function, traced, [conform(trace, value, type_, what) for value, type_ in pairs]
        )
    if closure.captured:
        assert function.type_signature.parameter is not None
        pair = (() if traced is None else traced, closure.captured)
        traced = conform(trace, pair, function.type_signature.parameter, what)
    return trace.emit(
        "call", trace.emit("function", attribute=function), *([] if traced is None else [traced])
    )


def call_traced(function: Traced, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Traced:
    """Calls a parameter of function type."""
    trace, signature = require_trace("A computation that is a parameter"), function.type_signature
    if not isinstance(signature, FunctionType):
        raise TypeCheckError(f"{function!r} is not a computation, so it cannot be called.")
    parameter = signature.parameter
    argument = Arguments.of_parameter(parameter).pack(str(signature), args, kwargs)
    operands = [conform(trace, argument, parameter, "The argument")] if parameter else []
    return trace.emit("call", function, *operands)


def trace_program(
    function: Callable[..., Any], arguments: Arguments, trace: Trace | None = None
) -> Closure:
    trace = trace or Trace(name_of(function))
    advice = "To draw anew each time, use tf.random in a tf_computation."
    with warning_of_draws(function, advice), trace.opened():
        declared = arguments.parameter
        parameter = None if declared is None else trace.emit("parameter", attribute=declared)
        result = arguments.invoke(function, arguments.unpack(parameter, list))
        return trace.finish(to_traced(trace, result, where=f"The result of {name_of(function)}"))


def trace_leaf(function: Callable[..., Any], arguments: Arguments) -> Closure:
    from fedra.language import leaves

    return leaves.trace_leaf(function, arguments)


def declared_parameter(function: Any) -> Type | None:
    """The parameter of something given to an operator, if it has a type already."""
    declared: Type | None = function._declared_type() if isinstance(function, Traceable) else None
    declared = function.type_signature if isinstance(function, Traced) else declared
    return declared.parameter if isinstance(declared, FunctionType) else None


def to_function(trace: Trace, function: Any, parameter: Type | None) -> Traced:
    """A variable for a function that an operator will call on a `parameter`."""
    if isinstance(function, Traced) or not callable(function):
        return to_traced(trace, function)
    closure = to_closure(function, parameter)
    return trace.emit("function", *closure.captured, attribute=closure.function)


def to_closure(
    function: Callable[..., Any], parameter: Type | None, at: Placement | None = None
) -> Closure:
    """Traces a function to run at one participant. Its `captured` are operands of `function`."""
    closure = (
        function._closure_for(parameter)
        if isinstance(function, Traceable)
        else _trace_plain(function, parameter, at)
    )
    is_ready = isinstance(closure.function, Program) and not isinstance(function, Traceable)
    if is_ready or not closure.captured:
        return closure
    trace = Trace(closure.function.name, is_local=True, at=at)
    return trace_program(
        lambda *x: call_closure(trace, closure, next(iter(x), None)),
        Arguments.of_parameter(closure.type_signature.parameter),
        trace,
    )


def _trace_plain(
    function: Callable[..., Any], parameter: Type | None, at: Placement | None
) -> Closure:
    """A plain function is a program if it only routes and combines values, and otherwise a leaf."""
    arguments = Arguments.of_types(function, [parameter] if parameter else [])
    try:
        return trace_program(function, arguments, Trace(name_of(function), is_local=True, at=at))
    except Exception as error:
        # TensorFlow and Keras answer a traced value with errors of all kinds.
        if isinstance(error, TypeCheckError) and not isinstance(error, NeedsLeafError):
            raise
        as_program = error
    try:
        return trace_leaf(function, arguments)
    except OperatorInLeafError:
        raise as_program from None
