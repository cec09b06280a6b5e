"""Programs: flat, typed lists of equations in single-assignment form.

A program is what tracing a federated computation gives, and what a driver sends to its workers.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import attrs

from fedra.attributes import as_tuple, cached_property
from fedra.errors import TypeCheckError
from fedra.ir.leaf import Leaf
from fedra.types import FunctionType, Type
from fedra.values.digests import digest_of

MAX_NESTING = 32


@attrs.frozen(eq=False)
class Equation:
    """One statement of a program. It defines a variable, whose number is the equation's position.

    Attributes:
        operator: A key of `fedra.ir.operators.OPERATORS`.
        attribute: What the operator needs to know besides its operands, if anything.
        operands: The numbers of earlier variables.
        type: The type of the variable, which the operator's typing rule gives.
    """

    operator: str
    attribute: Any
    operands: tuple[int, ...]
    type: Type

    @property
    def attribute_key(self) -> str:
        """Text that identifies the attribute, for the digest of the program."""
        if hasattr(type(self.attribute), "digest"):
            return self.attribute.digest
        return "" if self.attribute is None else str(self.attribute)


@attrs.frozen(slots=False, eq=False, repr=False)
class Program:
    """A function made of equations. `result` is the number of the variable that it returns.

    At most one equation is a `parameter`. Any number are a `capture`, which stands for a variable
    of the enclosing program.
    """

    name: str
    equations: tuple[Equation, ...] = attrs.field(converter=as_tuple)
    result: int

    def __attrs_post_init__(self) -> None:
        if not 0 <= self.result < len(self.equations) or len(self._types_of("parameter")) > 1:
            raise TypeCheckError(f"{self.name} needs one result and at most one parameter.")
        if self.type_signature.result.contains(FunctionType):
            raise TypeCheckError(f"{self.name} returns a function. Return what calling it gives.")
        if self.nesting > MAX_NESTING:
            raise TypeCheckError(f"Functions may be nested at most {MAX_NESTING} deep.")

    @cached_property
    def type_signature(self) -> FunctionType:
        parameter = next(iter(self._types_of("parameter")), None)
        return FunctionType(parameter, self.equations[self.result].type)

    @cached_property
    def capture_types(self) -> tuple[Type, ...]:
        return self._types_of("capture")

    @cached_property
    def functions(self) -> tuple[Function, ...]:
        """The functions that the equations name."""
        return tuple(e.attribute for e in self.equations if e.operator == "function")

    @cached_property
    def nesting(self) -> int:
        """How many levels of programs it has, counting itself."""
        return 1 + max((f.nesting for f in self.functions if isinstance(f, Program)), default=0)

    @cached_property
    def digest(self) -> str:
        texts: list[str] = []
        for equation in self.equations:
            texts += equation.operator, equation.attribute_key, str(equation.operands)
        return digest_of("program", self.name, str(self.result), *texts)

    def _types_of(self, operator: str) -> tuple[Type, ...]:
        return tuple(equation.type for equation in self.equations if equation.operator == operator)

    def __repr__(self) -> str:
        return f"<program {self.name}: {self.type_signature}>"


Function = Leaf | Program


def functions_in(root: Function) -> list[Function]:
    """Each distinct function that `root` is built from, after those it needs; `root` is last."""
    seen: set[str] = set()

    def visit(function: Function) -> Iterator[Function]:
        if function.digest not in seen:
            seen.add(function.digest)
            if isinstance(function, Program):
                for inner in function.functions:
                    yield from visit(inner)
            yield function

    return list(visit(root))
