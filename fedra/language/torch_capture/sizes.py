"""The symbolic sizes of fake tensors, which the driver records as arithmetic in the graph."""

import functools
import itertools
import math
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import sympy
import torch
from torch._dynamo.source import ConstantSource
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

from fedra.errors import TypeCheckError
from fedra.formats.aten.graphs import Reference
from fedra.language.torch_capture.builder import GraphBuilder

# The op for each class of SymPy's expressions, and of those that PyTorch adds to it.
_OPS = {
    "Add": "add", "Mul": "mul", "Max": "max", "Min": "min", "And": "and", "Or": "or",
    "Equality": "eq", "Unequality": "ne", "StrictLessThan": "lt", "LessThan": "le",
    "FloorDiv": "floordiv", "CleanDiv": "floordiv", "Mod": "mod", "PythonMod": "mod",
    "IntTrueDiv": "truediv", "FloatTrueDiv": "truediv", "FloatPow": "pow", "ToFloat": "float",
    "TruncToInt": "trunc", "FloorToInt": "floor", "CeilToInt": "ceil",
}  # fmt: skip
# What code assumes about a size must hold for all of these. For others, it is checked in each call.
_USUAL_SIZES = (*range(2, 34), *(2**power + step for power in range(6, 13) for step in (-1, 0, 1)))
# Symbols stand for these numbers while code runs. They are unlikely to equal any fixed size.
_HINTS = (37, 41, 43, 47, 53, 59, 61, 67)

# The key of a padded length. Its symbol stands for the last of these. Models often have a longest
# length, so what they assume need hold only for these.
LENGTH, USUAL_LENGTHS = "length", (8, 16)

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


class Sizes:
    """The unknown sizes of one recording, with what the code has assumed about them."""

    def __init__(self, graph: GraphBuilder) -> None:
        self.environment = _Environment()
        self.environment.guards = _Assumptions()
        self._graph = graph
        self._symbols: dict[Hashable, Any] = {}
        self._values: dict[Any, Any] = {}

    def of_axis(self, key: Hashable, tensor: Reference, axis: int) -> torch.SymInt:
        """The size of an input's axis. All those with the same key must be equal."""
        size = self._graph.add("size.of", tensor, axis)
        if key in self._symbols:
            message = "The sizes that were unknown when the code was traced must be equal."
            self.require(self._graph.add("size.eq", size, self.value_of(key)), message)
            return self._symbols[key]
        hint = USUAL_LENGTHS[-1] if key == LENGTH else _HINTS[len(self._symbols) % len(_HINTS)]
        source = ConstantSource(f"size_{len(self._symbols)}")
        symbol = self.environment.create_symbol(hint, source, DimDynamic.DYNAMIC)
        self._values[symbol] = size
        self._symbols[key] = self.environment.create_symintnode(symbol, hint=hint)
        self._values[key] = size
        return self._symbols[key]

    def value_of(self, key: Hashable) -> Reference:
        return self._values[key]

    def require(self, condition: Any, message: str) -> None:
        self._graph.add("fedra.require", condition, message)

    def argument(self, number: Any) -> Any:
        """A symbolic number as an argument of a node."""
        return self._recorded(number.node.expr)

    def check_assumptions(self) -> None:
        """Refuses code that works only for some of the usual sizes, at the line that assumed so."""
        guards = self.environment.guards
        for guard, refusal in zip(guards, guards.refusals, strict=True):
            for condition in self._for_usual_lengths(guard.expr):
                symbols = sorted(condition.free_symbols, key=str)
                usual = _usual_sizes(len(symbols)) if symbols else [[]]
                if not all(_holds(condition, symbols, sizes) for sizes in usual):
                    raise refusal
            self.require(
                self._recorded(guard.expr), "A tensor is too large for the code as traced."
            )

    def _for_usual_lengths(self, condition: Any) -> list[Any]:
        if LENGTH not in self._symbols:
            return [condition]
        symbol = self._symbols[LENGTH].node._expr
        return [condition.subs(symbol, length) for length in USUAL_LENGTHS]

    def _recorded(self, expression: Any) -> Any:
        if isinstance(expression, sympy.logic.boolalg.BooleanAtom):
            return bool(expression)
        if expression.is_Number:
            return int(expression) if expression.is_Integer else float(expression)
        if expression not in self._values:
            self._values[expression] = self._record(expression)
        return self._values[expression]

    def _record(self, expression: Any) -> Any:
        kind, parts = type(expression).__name__, list(expression.args)
        if kind in ("GreaterThan", "StrictGreaterThan"):
            return self._recorded(expression.reversed)
        if kind in ("Pow", "PowByNatural") and parts[1].is_Integer and parts[1] > 1:
            kind, parts = "Mul", [parts[0]] * int(parts[1])
        elif kind == "OpaqueUnaryFn_sqrt":
            kind, parts = "FloatPow", [parts[0], sympy.Float(0.5)]
        if kind not in _OPS:
            raise TypeCheckError(
                "The code needs a size that depends on the contents of a tensor, or that it works "
                f"out with {kind}. Keep the shapes fixed, and mask with torch.where."
            )
        add: Callable[..., Any] = functools.partial(self._graph.add, f"size.{_OPS[kind]}")
        operands = list(map(self._recorded, parts))
        return add(*operands) if len(operands) == 1 else functools.reduce(add, operands)


class _Environment(ShapeEnv):
    def _get_user_frame(self) -> None:
        """PyTorch wants this only for its logs, and would import its exporter to find it."""


class _Assumptions(list[Any]):
    """PyTorch's list of what the code has assumed, with an error for each that knows the line."""

    def __init__(self) -> None:
        self.refusals: list[TypeCheckError] = []

    def append(self, guard: Any) -> None:
        super().append(guard)
        self.refusals.append(
            TypeCheckError(
                "The code depends on a size that differs from call to call, such as that of the "
                "batch. Write x.shape[0] in place of len(x) or int(...), and do not branch or loop "
                "on it."
            )
        )


def _usual_sizes(count: int) -> Iterator[list[int]]:
    """Gives each of some symbols each usual size, beside others that are equal or that differ."""
    for at, step in itertools.product(range(len(_USUAL_SIZES)), range(min(count, 2))):
        yield [_USUAL_SIZES[at - step * number] for number in range(count)]


def entries_per_row(shape: torch.Size) -> int:
    """Roughly how many entries a shape gains when an unknown size grows by one."""
    hints = [size.node.hint if isinstance(size, torch.SymInt) else size for size in shape]
    is_fixed = all(isinstance(size, int) for size in shape) or None in hints
    return 0 if is_fixed else math.prod(hints) // _HINTS[0]


def _holds(condition: Any, symbols: list[Any], sizes: list[int]) -> bool:
    return bool(condition.xreplace(dict(zip(symbols, map(sympy.Integer, sizes), strict=True))))
