"""Maps a Python function's arguments to and from a computation's one parameter, on the driver."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from inspect import Parameter
from typing import Any

import attrs

from fedra.errors import TypeCheckError
from fedra.types import StructType, Type
from fedra.values.conversion import to_value
from fedra.values.reading import to_python
from fedra.values.value import Value

_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)

Names = tuple[str | None, ...]


@attrs.frozen(eq=False)
class Arguments:
    """The names and defaults of a computation's arguments, in the order of its Python function.

    A computation has at most one parameter. With one argument, the parameter is that argument.
    With several, it is a struct of them.
    """

    parameter: Type | None
    names: Names
    defaults: Mapping[str, Value] = attrs.field(factory=dict)

    @classmethod
    def of_types(cls, function: Callable[..., Any], types: Sequence[Type]) -> "Arguments":
        """Gives the types to the function's first parameters, or spreads one struct over them."""
        signature = inspect.signature(function)
        named = [p for p in signature.parameters.values() if p.kind not in _VARIADIC]
        names = [p.name for p in named]
        struct = types[0] if len(types) == 1 else None
        if isinstance(struct, StructType) and len(struct.names) > 1:
            if set(struct.names) <= set(names):  # The fields go to the parameters by name.
                return cls(struct, tuple(n for n in names if n in struct.names))._fitted(function)
            if sum(p.default is p.empty for p in named) > 1:  # They go by position.
                if any(n in names and names.index(n) != i for i, n in enumerate(struct.names)):
                    raise TypeCheckError(
                        f"The fields of {struct} do not match the parameters {signature}. "
                        "Give each field the name of its parameter."
                    )
                return cls(struct, _first_names(signature, len(struct.names)))._fitted(function)
        fields = zip(_first_names(signature, len(types)), types, strict=True)
        return cls.of_fields(list(fields))._fitted(function)

    @classmethod
    def of_fields(cls, fields: Sequence[tuple[str | None, Type]]) -> "Arguments":
        """An argument for each (name, type) pair."""
        names = tuple(name for name, _ in fields)
        if len(fields) > 1:
            return cls(StructType(fields), names)
        return cls(fields[0][1] if fields else None, names)

    @classmethod
    def of_parameter(cls, parameter: Type | None) -> "Arguments":
        """The parameter, if there is one, as one argument without a name."""
        return cls(parameter, () if parameter is None else (None,))

    def _fitted(self, function: Callable[..., Any]) -> "Arguments":
        """Checks that the function can take these arguments, and adds its defaults to them."""
        signature = inspect.signature(function)
        args, kwargs = _as_call(signature, self.names, self.names)
        try:
            signature.bind(*args, **kwargs)
        except TypeError as error:
            given = f"the types {self.parameter}" if self.parameter else "no types"
            raise TypeCheckError(
                f"{name_of(function)}{signature} cannot take {given}: {error}. "
                "Give one type for each parameter, or none at all."
            ) from None
        types = self.unpack(self.parameter, lambda struct: struct.children)
        defaults = {}
        for name, type_ in zip(self.names, types, strict=True):
            if name is not None and name in signature.parameters:
                default = signature.parameters[name].default
                if default is not None and default is not Parameter.empty:
                    defaults[name] = to_value(default, type_, name=f"The default of {name}")
        return attrs.evolve(self, defaults=defaults)

    def pack(self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """The Python value of the parameter, from the arguments in a call of `name`."""
        if len(self.names) == 1:
            is_field_by_field = len(args) > 1 or kwargs.keys() - self.names
            if is_field_by_field and isinstance(self.parameter, StructType):
                return tuple(self._bind(name, self.parameter.names, args, kwargs))
            return self._bind(name, self.names, args, kwargs)[0]
        if len(args) == 1 and not kwargs and len(self.names) - len(self.defaults) > 1:
            return args[0]  # The caller has passed all the arguments as one struct.
        values = self._bind(name, self.names, args, kwargs)
        return dict(zip(self.names, values, strict=True)) if self._goes_by_name else tuple(values)

    def unpack(self, value: Any, elements: Callable[[Any], Sequence[Any]]) -> Sequence[Any]:
        """The arguments in a value of the parameter. `elements` takes a struct apart."""
        if len(self.names) < 2:
            return [value] * len(self.names)
        assert isinstance(self.parameter, StructType)
        parts, positions = elements(value), self.parameter.positions
        return [parts[positions[str(name)]] for name in self.names] if self._goes_by_name else parts

    def invoke(
        self,
        function: Callable[..., Any],
        values: Sequence[Any],
        through: Callable[..., Any] | None = None,
    ) -> Any:
        """Calls the function with these values, or a wrapper of it that is given as `through`."""
        args, kwargs = _as_call(inspect.signature(function), self.names, values)
        result = (through or function)(*args, **kwargs)
        if result is None:
            raise TypeCheckError(
                f"{name_of(function)} returns None. Return a value, or () for none."
            )
        return result

    @property
    def _goes_by_name(self) -> bool:
        """Whether the parameter's fields have the arguments' names, perhaps in another order."""
        struct = self.parameter
        return (
            isinstance(struct, StructType)
            and struct.is_named
            and set(struct.names) == set(self.names)
        )

    def _bind(
        self, name: str, names: Names, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> list[Any]:
        """A value for each of `names`: from `args`, from `kwargs`, or else its default."""
        problem = None
        if len(args) > len(names):
            problem = f"takes {len(names)} arguments, but got {len(args)}"
        elif unexpected := [key for key in kwargs if key not in names[len(args) :]]:
            problem = f"got an unexpected or repeated argument {unexpected[0]!r}"
        values = list(args)
        for index, key in enumerate(names[len(args) :], len(args)):
            if key and key in kwargs:
                values.append(kwargs[key])
            elif key and key in self.defaults:
                values.append(to_python(self.defaults[key]))
            else:
                problem = problem or f"is missing the argument {key or index!r}"
        if problem:
            raise TypeCheckError(
                f"{name} {problem}. Its parameter is {self.parameter or 'nothing'}."
            )
        return values


def name_of(function: Callable[..., Any]) -> str:
    """The name that a function's computation gets. A partial has that of the function it wraps."""
    name: str = getattr(getattr(function, "func", function), "__name__", type(function).__name__)
    return name.strip("<>")


def named_arguments(
    function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[Names, list[Any]]:
    """The names and values of a call's arguments, in the same order however they were passed."""
    signature = inspect.signature(function)
    try:
        bound = signature.bind(*args, **kwargs)
    except TypeError as error:
        raise TypeCheckError(f"{name_of(function)}{signature}: {error}.") from None
    keywords = [name for name in signature.parameters if name in bound.kwargs]
    keywords += sorted(bound.kwargs.keys() - keywords)
    names = (*_first_names(signature, len(bound.args)), *keywords)
    return names, [*bound.args, *(bound.kwargs[name] for name in keywords)]


def _first_names(signature: inspect.Signature, count: int) -> Names:
    """The names of the first `count` parameters, with None for each one that `*args` takes."""
    names: list[str | None] = []
    for parameter in signature.parameters.values():
        if parameter.kind is Parameter.VAR_POSITIONAL:
            break
        if parameter.kind is not Parameter.VAR_KEYWORD:
            names.append(parameter.name)
    names += [None] * (count - len(names))
    return tuple(names[:count])


def _as_call(
    signature: inspect.Signature, names: Names, values: Sequence[Any]
) -> tuple[list[Any], dict[str, Any]]:
    """The `args` and `kwargs` that pass these values, by position wherever that is possible."""
    positional = [p.name for p in signature.parameters.values() if p.kind in _POSITIONAL]
    args: list[Any] = []
    kwargs = {}
    for name, value in zip(names, values, strict=True):
        is_next = len(args) < len(positional) and positional[len(args)] == name
        if name is None or is_next:
            args.append(value)
        else:
            kwargs[name] = value
    return args, kwargs
