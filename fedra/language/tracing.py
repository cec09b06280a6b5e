"""The recorder that turns a Python function into a program, on the driver.

While a `Trace` is open, the user's function runs on `Traced` values, which have a type but no
contents. Each operator that it applies to them adds one equation to the trace.
"""

from __future__ import annotations

import contextlib
import contextvars
import itertools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Protocol

import attrs
import numpy as np

from fedra.errors import TypeCheckError
from fedra.ir import operators
from fedra.ir.program import Equation, Function, Program
from fedra.types import (
    FederatedType,
    FunctionType,
    Placement,
    StructType,
    TensorType,
    Type,
    containers,
)
from fedra.types.inference import infer_type
from fedra.types.relations import map_tensors, member_of, unplaced
from fedra.values.conversion import to_value

_A_LEAF = "a leaf, such as an array_computation or a tf_computation"


class NeedsLeafError(TypeCheckError):
    """The error for tensor operations on a traced value, which belong in a leaf."""


class OperatorInLeafError(TypeCheckError):
    """The error for a federated operator or computation that is used inside a leaf."""


class LeafScope(Protocol):
    """The leaf that is being traced, as values of the enclosing computation see it."""

    def capture(self, value: Traced) -> Any:
        """The tensor that stands for `value` inside the leaf."""

    def call(self, closure: Closure, argument: Any) -> Any:
        """Adds the ops of another leaf to this one, and returns its result."""


current_trace: contextvars.ContextVar[Trace | None] = contextvars.ContextVar("trace", default=None)
current_leaf: contextvars.ContextVar[LeafScope | None] = contextvars.ContextVar(
    "leaf", default=None
)


@contextlib.contextmanager
def in_leaf(scope: LeafScope) -> Iterator[None]:
    token = current_leaf.set(scope)
    try:
        yield
    finally:
        current_leaf.reset(token)


@attrs.frozen(eq=False)
class Closure:
    """A traced function, with the values of an enclosing trace that it captured.

    A leaf with captured values takes a pair: its own argument, and a struct of those values.
    `type_signature` is the type that callers see, which leaves the captured values out.

    Attributes:
        rerun: For a leaf, runs its Python function on values. It takes this closure, and the atoms
            of the leaf's own parameter.
        inner_leaves: For a program, the closures with a `rerun` of all the leaves in it.
    """

    function: Function
    type_signature: FunctionType
    captured: tuple[Traced, ...] = ()
    rerun: Callable[[Closure, Sequence[Any]], Sequence[Any]] | None = None
    inner_leaves: tuple[Closure, ...] = ()

    @property
    def traced_leaves(self) -> tuple[Closure, ...]:
        return self.inner_leaves if self.rerun is None else (self,)


class Trace:
    """The equations recorded so far for one program. `operands.trace_program` makes each trace.

    Args:
        name: The name of the program.
        call: What calling a traced value does. That converts the arguments, which may mean tracing
            more functions, so it is defined in `operands`, above this module.
        is_local: Whether the program runs at a single participant.
        at: Where it runs, if that is known. It sees values placed there as their members.
    """

    def __init__(
        self,
        name: str,
        call: Callable[[Trace, Traced, Sequence[Any], Mapping[str, Any]], Traced],
        is_local: bool,
        at: Placement | None,
    ) -> None:
        self.call = call
        self.is_local = is_local
        self.is_open = False
        self._name = name
        self._at = at
        self._parent = current_trace.get()
        self._equations: list[Equation] = []
        self._captures: dict[Traced, Traced] = {}
        self._leaves: dict[Closure, None] = {}

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        trace_token, leaf_token = current_trace.set(self), current_leaf.set(None)
        self.is_open = True
        try:
            yield
        finally:
            self.is_open = False
            current_trace.reset(trace_token)
            current_leaf.reset(leaf_token)

    def emit(self, name: str, *operands: Traced, attribute: Any = None) -> Traced:
        """Adds an equation for the operator `name`, checks its types, and returns its result."""
        numbers = [self.adopt(operand)._number for operand in operands]
        equation = operators.equation(name, attribute, numbers, self._equations)
        if self.is_local and equation.type.contains(FederatedType):
            raise TypeCheckError(
                f"{self._name} runs at one participant, so it cannot make {equation.type}. "
                f"Move the {name} out of it."
            )
        self._equations.append(equation)
        return Traced(self, len(self._equations) - 1, equation.type)

    def constant(self, value: Any, type_: Type | None, where: str) -> Traced:
        if self.is_local and _has_framework_object(value):
            # It may be a random draw, which must not become the same constant for everyone.
            raise NeedsLeafError(f"{self._name} uses a framework. Do that part in {_A_LEAF}.")
        return self.emit("constant", attribute=to_value(value, type_, name=where))

    def note_use(self, closure: Closure) -> None:
        """Remembers the Python functions behind a closure, so that they can be debugged."""
        self._leaves.update(dict.fromkeys(closure.traced_leaves))

    def function(self, closure: Closure) -> Traced:
        self.note_use(closure)
        return self.emit("function", *closure.captured, attribute=closure.function)

    def struct(
        self, names: Sequence[str | None], elements: Sequence[Traced], container: type | None = None
    ) -> Traced:
        return self.emit("struct", *elements, attribute=operators.Names(tuple(names), container))

    def adopt(self, value: Traced) -> Traced:
        """Returns `value` as a variable of this trace, capturing it if an enclosing one owns it."""
        if value._trace is self:
            return value
        if self._parent is None or not value._trace.is_open:
            raise _escaped_value_error(value)
        outer = self._parent.adopt(value)
        if outer not in self._captures:
            type_ = self._type_when_captured(outer.type_signature)
            self._captures[outer] = self.emit("capture", attribute=type_)
        return self._captures[outer]

    def inline(
        self, program: Program, argument: Traced | None, captured: Sequence[Traced]
    ) -> Traced:
        """Copies a program's equations here. The inputs must have exactly its declared types."""
        captures = iter(captured)
        numbers: list[int] = []
        for equation in program.equations:
            if equation.operator in ("parameter", "capture"):
                given = argument if equation.operator == "parameter" else next(captures)
                assert given is not None
                numbers.append(self.adopt(given)._number)
            else:
                operands = tuple(numbers[number] for number in equation.operands)
                numbers.append(len(self._equations))
                self._equations.append(attrs.evolve(equation, operands=operands))
        return Traced(self, numbers[program.result], program.type_signature.result)

    def finish(self, result: Traced) -> Closure:
        number = self.adopt(result)._number
        program = Program(self._name, self._equations, number)
        return Closure(
            program, program.type_signature, tuple(self._captures), None, tuple(self._leaves)
        )

    def _type_when_captured(self, type_: Type) -> Type:
        if not (self.is_local and type_.contains(FederatedType)):
            return type_
        if isinstance(type_, FederatedType) and type_.placement is self._at:
            return type_.member
        raise TypeCheckError(
            f"{self._name} cannot capture {type_}. A function can capture unplaced values, and "
            "one that is mapped can also capture values placed where it runs. "
            "Move the value there, for example with federated_broadcast."
        )


def require_trace(what: str) -> Trace:
    """The trace that is open. `what` names the thing that needs one, for the error if none is."""
    if current_leaf.get() is not None:
        raise OperatorInLeafError(
            f"{what} cannot be used in a leaf, which works on one participant's tensors. "
            "Keep the code on tensors in the leaf, and the rest in a federated_computation."
        )
    trace = current_trace.get()
    if trace is None:
        raise TypeCheckError(
            f"{what} describes a step of a federated computation. "
            "Use it in a function decorated with federated_computation, and then call that."
        )
    return trace


def type_of(value: Any, where: str) -> Type:
    """The type of a value as the function being traced sees it, which may be without placements."""

    def declared(part: Any) -> Type:
        trace = current_trace.get()
        if not isinstance(part, Traced) or trace is None:
            return part.type_signature
        if current_leaf.get() is not None:
            return unplaced(part.type_signature)
        return trace.adopt(part).type_signature

    return infer_type(value, where, declared)


def _escaped_value_error(value: Traced) -> TypeCheckError:
    return TypeCheckError(
        f"{value!r} is used outside the computation that it belongs to. "
        "Return it from that computation, or pass it as an argument."
    )


def _has_framework_object(value: Any) -> bool:
    if type(value).__module__.partition(".")[0] in ("tensorflow", "keras", "torch"):
        return True
    return any(map(_has_framework_object, containers.elements_of(value)))


def _in_leaf(function: Callable[..., Any], what: str) -> Callable[..., Any]:
    """A method of `Traced` that works only inside a leaf, on the tensor that the leaf captures."""
    return lambda self, *others: function(self._tensor(what), *others)


def _binary_in_leaf(function: Callable[..., Any], what: str) -> tuple[Callable[..., Any], ...]:
    """Such a method and its reflection, like `__pow__` and `__rpow__`."""
    return _in_leaf(function, what), _in_leaf(lambda own, other: function(other, own), what)


def _arithmetic(name: str, function: Callable[..., Any]) -> tuple[Callable[..., Any], ...]:
    """A method and its reflection that add the equation `name`, or use `function` in a leaf."""

    def operands(own: Traced, other: Any) -> tuple[Any, Any]:
        if current_leaf.get() is not None:
            return own._tensor(name), other
        trace = require_trace("Arithmetic on traced values")
        own = trace.adopt(own)
        return own, _operand_like(trace, own.type_signature, other, name)

    def apply(left: Any, right: Any) -> Any:
        if current_leaf.get() is not None:
            return function(left, right)
        return require_trace(name).emit(name, left, right)

    return (
        lambda own, other: apply(*operands(own, other)),
        lambda own, other: apply(*reversed(operands(own, other))),
    )


def _operand_like(trace: Trace, model: Type, operand: Any, name: str) -> Traced:
    """The other operand of arithmetic on a value of type `model`. A number fills every tensor."""
    member = member_of(model)
    if isinstance(operand, Traced):
        operand = trace.adopt(operand)
        if not member.is_equivalent_to(member_of(operand.type_signature)):
            raise NeedsLeafError(
                f"{name}: the operands must have equivalent types, but are {model} and "
                f"{operand.type_signature}. To broadcast or cast, use {_A_LEAF}."
            )
        return operand
    if _has_framework_object(operand):
        raise NeedsLeafError(
            f"{name}: a framework's code here runs only once, so a random draw would never change. "
            f"Do this in {_A_LEAF}, or use a NumPy value for a constant."
        )
    if isinstance(operand, int | float | complex | np.number):
        member = map_tensors(lambda tensor: TensorType(tensor.dtype), member)
        operand = containers.nest(member, itertools.repeat(operand), lambda _, parts: tuple(parts))
    constant = trace.constant(operand, member, f"The operand of {name}")
    if isinstance(model, FederatedType):
        return trace.emit("federated_value", constant, attribute=model.placement)
    return constant


class Traced:
    """The placeholder for a value while a federated computation is traced.

    A struct, placed or not, has its fields as attributes, and can be indexed and unpacked.
    Values of equivalent types can be combined with `+`, `-`, `*` and `/`.
    """

    autograph_info__ = None  # Keeps AutoGraph out of these methods.
    __array_ufunc__ = None  # Makes NumPy leave `array + traced` to this class.

    def __init__(self, trace: Trace, number: int, type_: Type) -> None:
        self._trace = trace
        self._number = number
        self._type = type_
        self._elements: dict[int, Traced] = {}

    @property
    def type_signature(self) -> Type:
        return self._type

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        struct = member_of(self._type)
        if not isinstance(struct, StructType):
            if current_leaf.get() is not None:
                return getattr(self._tensor(f".{name}"), name)
            raise AttributeError(f"{self!r} has no .{name}. Do this in {_A_LEAF}.")
        if name not in struct.positions:
            raise AttributeError(f"There is no field {name!r} in {self._type}.")
        return self[name]

    def __getitem__(self, key: Any) -> Any:
        struct = member_of(self._type)
        if not isinstance(struct, StructType):
            return self._tensor("indexing")[key]
        if isinstance(key, slice):
            part = self._owner().struct(struct.names[key], list(self)[key])
            if isinstance(self._type, FederatedType) and len(part):
                return self._owner().emit("federated_zip", part)
            return part
        if isinstance(key, str):
            if key not in struct.positions:
                raise KeyError(f"There is no field {key!r} in {self._type}.")
            key = struct.positions[key]
        if not -len(self) <= operator.index(key) < len(self):
            raise IndexError(f"There is no element {key} in {self._type}.")
        index = operator.index(key) % len(self)
        if index not in self._elements:
            # This goes in the value's own trace, so that a function captures only this field.
            self._elements[index] = self._owner().emit("select", self, attribute=index)
        return self._elements[index]

    def __len__(self) -> int:
        struct = member_of(self._type)
        return len(struct.names) if isinstance(struct, StructType) else len(self._tensor("len()"))

    def __iter__(self) -> Iterator[Any]:
        if not isinstance(member_of(self._type), StructType):
            self._tensor("iteration")  # This raises an error, except inside a leaf.
        return (self[index] for index in range(len(self)))

    def __call__(self, *args: Any, **kwargs: Any) -> Traced:
        trace = require_trace("A computation that is a parameter")
        return trace.call(trace, self, args, kwargs)

    def __tf_tensor__(self, dtype: Any = None, name: str | None = None) -> Any:
        return self._tensor("TensorFlow ops")

    def __leaf_tensor__(self) -> Any:
        return self._tensor("array functions")

    def __jax_array__(self) -> Any:
        return self._tensor("JAX functions")

    def __array_namespace__(self, *, api_version: str | None = None) -> Any:
        return self._tensor("array functions").__array_namespace__()

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        def captured(value: Any) -> Any:
            if type(value) in (list, tuple):
                return type(value)(map(captured, value))
            return value._tensor("PyTorch functions") if isinstance(value, Traced) else value

        return function(*captured(args), **{k: captured(v) for k, v in (kwargs or {}).items()})

    def __array__(self, *args: Any, **kwargs: Any) -> np.ndarray:
        raise NeedsLeafError(f"{self!r} has no contents yet. Compute on it in {_A_LEAF}.")

    def __repr__(self) -> str:
        return f"<traced {self._type}>"

    __hash__ = object.__hash__
    __add__, __radd__ = _arithmetic("add", operator.add)
    __sub__, __rsub__ = _arithmetic("subtract", operator.sub)
    __mul__, __rmul__ = _arithmetic("multiply", operator.mul)
    __truediv__, __rtruediv__ = _arithmetic("divide", operator.truediv)
    __bool__ = _in_leaf(bool, "if and while")
    __eq__ = _in_leaf(operator.eq, "==")
    __ne__ = _in_leaf(operator.ne, "!=")
    __lt__ = _in_leaf(operator.lt, "<")
    __le__ = _in_leaf(operator.le, "<=")
    __gt__ = _in_leaf(operator.gt, ">")
    __ge__ = _in_leaf(operator.ge, ">=")
    __neg__ = _in_leaf(operator.neg, "negation")
    __abs__ = _in_leaf(operator.abs, "abs()")
    __invert__ = _in_leaf(operator.invert, "~")
    __pow__, __rpow__ = _binary_in_leaf(operator.pow, "**")
    __mod__, __rmod__ = _binary_in_leaf(operator.mod, "%")
    __floordiv__, __rfloordiv__ = _binary_in_leaf(operator.floordiv, "//")
    __matmul__, __rmatmul__ = _binary_in_leaf(operator.matmul, "@")
    __and__, __rand__ = _binary_in_leaf(operator.and_, "&")
    __or__, __ror__ = _binary_in_leaf(operator.or_, "|")
    __xor__, __rxor__ = _binary_in_leaf(operator.xor, "^")

    def _owner(self) -> Trace:
        """The trace that this value belongs to, which must still be open."""
        if not self._trace.is_open:
            raise _escaped_value_error(self)
        return self._trace

    def _tensor(self, what: str) -> Any:
        """This value as a tensor of the leaf being traced. Outside a leaf, `what` is an error."""
        leaf = current_leaf.get()
        if leaf is not None:
            return leaf.capture(self)
        advice = f"Do this in {_A_LEAF}, and call or map that."
        if isinstance(self._type, FederatedType) and self._type.is_per_client:
            advice += " To combine the clients' values, use an operator such as federated_sum."
        raise NeedsLeafError(
            f"{self!r} does not support {what}: a federated computation only routes values. "
            + advice
        )
