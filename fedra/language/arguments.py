"""Packs a call's arguments into a computation's one parameter, and unpacks them again."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import attrs

from fedra.errors import TypeCheckError
from fedra.types import StructType, Type
from fedra.values.conversion import to_value
from fedra.values.reading import to_python
from fedra.values.value import Value

_Kind = inspect.Parameter
_VARIADIC = (_Kind.VAR_POSITIONAL, _Kind.VAR_KEYWORD)
_POSITIONAL = (_Kind.POSITIONAL_ONLY, _Kind.POSITIONAL_OR_KEYWORD)

Names = tuple[str | None, ...]


@attrs.frozen(eq=False)
class Arguments:
    """The arguments of a computation, in the order of its Python function.

    With one, the parameter is that argument. With several, it is a struct of them.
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
            if set(struct.names) <= set(names):
                return cls._checked(function, struct, tuple(n for n in names if n in struct.names))
            if sum(p.default is p.empty for p in named) > 1:
                if any(n in names and names.index(n) != i for i, n in enumerate(struct.names)):
                    raise TypeCheckError(
                        f"The fields of {struct} do not match the parameters {signature}."
                    )
                return cls._checked(function, struct, _first(signature, len(struct.names)))
        given = cls.of_fields(list(zip(_first(signature, len(types)), types, strict=True)))
        return cls._checked(function, given.parameter, given.names)

    @classmethod
    def of_fields(cls, fields: Sequence[tuple[str | None, Type]]) -> "Arguments":
        """An argument for each (name, type) pair."""
        only = fields[0][1] if fields else None
        return cls(StructType(fields) if len(fields) > 1 else only, tuple(n for n, _ in fields))

    @classmethod
    def of_parameter(cls, parameter: Type | None) -> "Arguments":
        """The parameter, if there is one, as one argument without a name."""
        return cls(parameter, () if parameter is None else (None,))

    @classmethod
    def _checked(
        cls, function: Callable[..., Any], parameter: Type | None, names: Names
    ) -> "Arguments":
        signature = inspect.signature(function)
        args, kwargs = _spread(signature, names, names)
        try:
            signature.bind(*args, **kwargs)
        except TypeError as error:
            given = f"the types {parameter}" if parameter else "no types"
            raise TypeCheckError(
                f"{name_of(function)}{signature} cannot take {given}: {error}. "
                "Give one type for each parameter, or none at all."
            ) from None
        types = cls(parameter, names).unpack(parameter, lambda struct: struct.children)
        defaults = {}
        for name, type_ in zip(names, types, strict=True):
            default = (
                signature.parameters[name].default
                if name and name in signature.parameters
                else None
            )
            if default is not None and default is not _Kind.empty:
                defaults[str(name)] = to_value(default, type_, name=f"The default of {name}")
        return cls(parameter, names, defaults)

    def pack(self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """The Python value of the parameter."""
        struct = self.parameter if isinstance(self.parameter, StructType) else None
        if len(self.names) == 1:
            if struct and (len(args) > 1 or kwargs.keys() - self.names):
                return tuple(self._bind(name, struct.names, args, kwargs))
            return self._bind(name, self.names, args, kwargs)[0]
        if len(args) == 1 and not kwargs and len(self.names) - len(self.defaults) > 1:
            return args[0]  # The struct of all arguments.
        values = self._bind(name, self.names, args, kwargs)
        return dict(zip(self.names, values, strict=True)) if self._goes_by_name else tuple(values)

    def unpack(self, value: Any, elements: Callable[[Any], Sequence[Any]]) -> Sequence[Any]:
        """The arguments within a value of the parameter, given how to take a struct apart."""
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
        args, kwargs = _spread(inspect.signature(function), self.names, values)
        result = (through or function)(*args, **kwargs)
        if result is None:
            raise TypeCheckError(
                f"{name_of(function)} returns None. Return a value, or () for none."
            )
        return result

    @property
    def _goes_by_name(self) -> bool:
        struct = self.parameter
        return (
            isinstance(struct, StructType)
            and struct.is_named
            and set(struct.names) == set(self.names)
        )

    def _bind(
        self, name: str, names: Names, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> list[Any]:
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
    name: str = getattr(getattr(function, "func", function), "__name__", type(function).__name__)
    return name.strip("<>")


def named_arguments(
    function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[Names, list[Any]]:
    """The arguments of a call and their names, in one order however they were given."""
    signature = inspect.signature(function)
    try:
        bound = signature.bind(*args, **kwargs)
    except TypeError as error:
        raise TypeCheckError(f"{name_of(function)}{signature}: {error}.") from None
    keywords = [name for name in signature.parameters if name in bound.kwargs]
    keywords += sorted(bound.kwargs.keys() - keywords)
    names = (*_first(signature, len(bound.args)), *keywords)
    return names, [*bound.args, *(bound.kwargs[name] for name in keywords)]


def _first(signature: inspect.Signature, count: int) -> Names:
    """The names of the parameters that `count` types go to. Those for `*args` have none."""
    names: list[str | None] = []
    for parameter in signature.parameters.values():
        if parameter.kind is _Kind.VAR_POSITIONAL:
            break
        if parameter.kind is not _Kind.VAR_KEYWORD:
            names.append(parameter.name)
    return (*names, *[None] * count)[:count]


def _spread(
    signature: inspect.Signature, names: Names, values: Sequence[Any]
) -> tuple[list[Any], dict[str, Any]]:
    positional = [p.name for p in signature.parameters.values() if p.kind in _POSITIONAL]
    args: list[Any] = []
    kwargs = {}
    for name, value in zip(names, values, strict=True):
        if name is None or positional[len(args) : len(args) + 1] == [name]:
            args.append(value)
        else:
            kwargs[name] = value
    return args, kwargs
