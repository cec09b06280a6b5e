"""Computations: typed functions that can be called, composed, saved and sent to workers.

This is where a call starts on the driver. `Computation.__call__` checks and copies the arguments,
and `calling.run` hands them to the current runtime.
"""

from __future__ import annotations

import abc
import functools
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import cachetools

from fedra.data.row_maps import RowFunction
from fedra.data.viewable import Mapped, Viewable
from fedra.errors import FedraError, TypeCheckError
from fedra.ir import requirements
from fedra.ir.printing import describe
from fedra.ir.program import Function
from fedra.language import calling, display, operands, row_maps
from fedra.language.arguments import Arguments, Names, name_of, named_arguments
from fedra.language.front_ends import TENSORFLOW, FrontEndTracer, Tracer, front_end
from fedra.language.tracing import Closure, current_leaf, current_trace, type_of
from fedra.types import FunctionType, StructType, Type, containers, to_type
from fedra.values.conversion import to_value
from fedra.values.value import Value, part_types

_MAPPED_PROGRAMS_KEPT = 8
_lock = threading.Lock()


class Computation(operands.Traceable, RowFunction):
    """A typed function, made by a decorator such as `tf_computation`, or by `load`.

    Calling it runs it on the current runtime. Inside another computation, the call becomes part
    of that one. Its `repr` is its program, and a notebook shows a diagram of its stages.
    """

    autograph_info__ = None  # Keeps AutoGraph out of these methods.
    __name__: str

    @property
    def type_signature(self) -> FunctionType:
        """Its function type. If its decorator was given no types, call `specialize` first."""
        return self._typed().closure.type_signature

    @property
    def definition(self) -> Function:
        """Its leaf or program, in the form that executors take."""
        closure = self._typed().closure
        if closure.captured:
            raise TypeCheckError(
                f"{self.__name__} uses values of the computation that it is defined in, so it "
                "cannot run or be saved by itself. Pass those values as arguments."
            )
        return closure.function

    @abc.abstractmethod
    def specialize(self, *types: Any) -> Computation:
        """The computation for arguments of these types, traced for them if it has no type yet."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if (scope := current_leaf.get()) is not None:
            typed, argument = self._resolve(args, kwargs)
            return scope.call(typed.closure, argument)
        if _is_in_tf_function():
            typed, argument = self._resolve(args, kwargs)
            return front_end(TENSORFLOW).call_in_graph(typed.closure, argument)
        if current_trace.get() is not None:
            typed, argument = self._resolve(args, kwargs)
            return operands.call_closure(typed.closure, argument)
        return calling.run(self._prepare(args, kwargs))

    @abc.abstractmethod
    def _typed(self) -> TypedComputation: ...

    @abc.abstractmethod
    def _resolve(
        self, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple[TypedComputation, Any]:
        """The typed computation for a call, and the Python value of its parameter."""

    def _derived(self, function: Function, names: Names | None = None) -> TypedComputation:
        """Wraps a function that was made from this one's, by default with the same arguments."""
        if names is None:
            return TypedComputation.of_definition(function, self._typed().arguments)
        arguments = Arguments(function.type_signature.parameter, names)
        return TypedComputation.of_definition(function, arguments)

    def _prepare(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> calling.Invocation:
        """Checks a call's arguments against the parameter, and copies them into one `Value`."""
        typed, argument = self._resolve(args, kwargs)
        typed.definition  # noqa: B018 - this refuses one that has captured values
        closure, signature, value = typed.closure, typed.type_signature, None
        try:
            if (parameter := signature.parameter) is not None:
                if parameter.contains(FunctionType):
                    closure, parameter, argument = _bind_functions(closure, parameter, argument)
                name = typed.arguments.names[0] if len(typed.arguments.names) == 1 else None
                value = to_value(argument, parameter, name=name or "argument")
                if Mapped in map(type, value.parts):
                    closure, value = typed._bind_maps(closure, value)
        except FedraError as error:
            raise error.at(computation=self.__name__) from None
        return calling.Invocation(
            closure.function, value, signature.result, traced_leaves=closure.traced_leaves
        )

    def _for_view(self, data: Any, argument: int) -> Computation:
        """What really runs if one of its several arguments is `data`, which may have maps."""
        typed = self._typed()
        if not getattr(data, "_maps", ()):
            return typed
        earlier = typed.type_signature.children[0].children[:argument]
        closure = typed._after_maps(typed.closure, {len(part_types(StructType(earlier))): data})
        arguments = Arguments(closure.type_signature.parameter, typed.arguments.names)
        return TypedComputation(closure, arguments, typed.__doc__)

    def _type_to_map(self, rows: Type) -> Type:
        return self._declared_parameter() or rows

    def _type_after_map(self, rows: Type) -> Type:
        return self._closure_for(rows).type_signature.result

    def _map_rows(self, seed: Any, number: Any, rows: Any) -> Any:
        return operands.call_closure(self._closure_for(rows.type_signature), rows)

    def _values_of(self, mapped: Any) -> Iterator[Any]:
        arguments = Arguments.of_parameter(mapped.type_signature)
        same = operands.trace_program(lambda values: values, arguments, "map")
        return iter(TypedComputation(same, arguments, None)(mapped))


class TypedComputation(Computation):
    """A computation that has been traced, and so has one type."""

    def __init__(self, closure: Closure, arguments: Arguments, doc: str | None) -> None:
        self.closure = closure
        self.arguments = arguments
        self.__name__ = self.__qualname__ = closure.function.name
        self.__doc__ = doc
        self._with_maps = cachetools.LRUCache[object, Closure](_MAPPED_PROGRAMS_KEPT)

    @classmethod
    def of_function(
        cls, function: Callable[..., Any], arguments: Arguments, tracer: Tracer
    ) -> TypedComputation:
        computation = cls(tracer(function, arguments), arguments, None)
        functools.update_wrapper(computation, function, updated=())
        return computation

    @classmethod
    def of_definition(
        cls, function: Function, arguments: Arguments, doc: str | None = None
    ) -> TypedComputation:
        return cls(Closure(function, function.type_signature), arguments, doc)

    def specialize(self, *types: Any) -> Computation:
        parameter = Arguments.of_fields([(None, to_type(spec)) for spec in types]).parameter
        requirements.application(self.type_signature, parameter, f"computation {self.__name__}")
        return self

    def __repr__(self) -> str:
        return describe(self.closure.function)

    def _repr_html_(self) -> str:
        function = None if self.closure.captured else self.closure.function
        return display.html_of(self.__name__, self.type_signature, function)

    def _typed(self) -> TypedComputation:
        return self

    def _resolve(
        self, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple[TypedComputation, Any]:
        return self, self.arguments.pack(self.__name__, args, kwargs)

    def _closure_for(self, parameter: Type | None) -> Closure:
        return self.closure

    def _declared_parameter(self) -> Type | None:
        return self.type_signature.parameter

    def _after_maps(self, closure: Closure, views: Mapping[int, Viewable]) -> Closure:
        """A closure of this computation that first applies the maps of some of its parts."""
        facts = ((at, x._maps, row_maps.type_before_maps(x)) for at, x in views.items())
        key = (closure.function.digest, *facts)
        with _lock:
            mapped = self._with_maps.get(key)
        mapped = mapped or row_maps.with_maps(closure, views)
        with _lock:
            self._with_maps[key] = mapped
        return mapped

    def _bind_maps(self, closure: Closure, value: Value) -> tuple[Closure, Value]:
        """Moves the maps of the views in an argument into the program."""
        parts = list(value.parts)
        views = {at: part.data for at, part in enumerate(parts) if isinstance(part, Mapped)}
        closure = self._after_maps(closure, views)
        (parameter, _) = closure.type_signature.children
        for at, data in views.items():
            (member,) = part_types(parameter)[at].children
            parts[at] = data._before_maps()._bind(member, parts[at].where)
        return closure, Value(parameter, parts)


class PolymorphicComputation(Computation):
    """A computation without declared types, which is traced once for each type of argument."""

    def __init__(self, function: Callable[..., Any], tracer: Tracer) -> None:
        self.__name__ = name_of(function)
        functools.update_wrapper(self, function, updated=())
        self._function = function
        self._tracer = tracer
        self._traces: dict[object, TypedComputation] = {}
        self._seeded: dict[object, Closure] = {}

    def specialize(self, *types: Any) -> TypedComputation:
        return self._traced(Arguments.of_types(self._function, [to_type(spec) for spec in types]))

    def __repr__(self) -> str:
        return f"<polymorphic computation {self.__name__}>"

    def _resolve(
        self, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple[TypedComputation, Any]:
        names, values = named_arguments(self._function, args, kwargs)
        fields = [
            (name, type_of(value, f"The argument {name or index!r} of {self.__name__}"))
            for index, (name, value) in enumerate(zip(names, values, strict=True))
        ]
        argument = values[0] if len(values) == 1 else tuple(values)
        return self._traced(Arguments.of_fields(fields)), argument

    def _closure_for(self, parameter: Type | None) -> Closure:
        types = [] if parameter is None else [parameter]
        return self.specialize(*types).closure

    def _declared_parameter(self) -> None:
        return None

    def _type_after_map(self, rows: Type) -> Type:
        return (self._seeded_for(rows) or self._closure_for(rows)).type_signature.result

    def _map_rows(self, seed: Any, number: Any, rows: Any) -> Any:
        if (leaf := self._seeded_for(rows.type_signature)) is None:
            return super()._map_rows(seed, number, rows)
        return operands.call_closure(leaf, (seed, number, rows))

    def _seeded_for(self, rows: Type) -> Closure | None:
        """The leaf that a map makes of the function, unless that is a federated computation."""
        if not isinstance(self._tracer, FrontEndTracer):
            return None
        if (key := (rows, rows.containers)) not in self._seeded:
            self._seeded[key] = row_maps.seeded_leaf(self._function, self._tracer.framework, rows)
        return self._seeded[key]

    def _traced(self, arguments: Arguments) -> TypedComputation:
        parameter = arguments.parameter
        # Equal types may differ in their Python containers, which the function gets to see.
        struct_containers = None if parameter is None else parameter.containers
        key = (arguments.names, tuple(arguments.defaults), parameter, struct_containers)
        if key in self._traces:
            return self._traces[key]
        typed = TypedComputation.of_function(self._function, arguments, self._tracer)
        if not typed.closure.captured:  # Captured values are valid only in the current trace.
            self._traces[key] = typed
        return typed

    def _typed(self) -> TypedComputation:
        raise TypeCheckError(
            f"{self.__name__} has no type until it gets an argument. "
            f"Give its decorator types, or use {self.__name__}.specialize(types...)."
        )


def _is_in_tf_function() -> bool:
    """Whether the caller is building a graph, so that a call must become ops of that graph."""
    tf: Any = sys.modules.get("tensorflow")  # Another thread may be halfway through importing it.
    return current_trace.get() is None and hasattr(tf, "inside_function") and tf.inside_function()


def _bind_functions(closure: Closure, parameter: Type, argument: Any) -> tuple[Closure, Type, Any]:
    """Builds the computations in an argument into a new program, since only data can be sent.

    Returns that program, its parameter and its argument, where empty structs take their place.
    """

    def split(type_: Type, value: Any) -> tuple[Type, Any, Callable[[Any], Any]]:
        """The type of the data, the data, and a function that puts the computations back."""
        if isinstance(type_, FunctionType):
            return StructType([]), (), lambda _: value
        if not (isinstance(type_, StructType) and type_.contains(FunctionType)):
            return type_, value, lambda traced: traced
        fields = containers.match_fields(value, type_, "The argument")
        types, data, joins = zip(*map(split, type_.children, fields), strict=True)

        def join_fields(traced: Any) -> tuple[Any, ...]:
            return tuple(join(part) for join, part in zip(joins, traced, strict=True))

        return type_.with_children(types), data, join_fields

    data_type, data, join = split(parameter, argument)
    bound = operands.trace_program(
        lambda traced: operands.call_closure(closure, join(traced)),
        Arguments.of_parameter(data_type),
        closure.function.name,
    )
    return bound, data_type, data
