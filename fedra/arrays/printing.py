"""Prints an array graph as formulas, for a site's operator who reviews a program."""

import collections
from collections.abc import Iterator

import numpy as np

from fedra.arrays.graph import Graph, Node
from fedra.types import TensorType
from fedra.values.digests import digest_of

_SYMBOLS = {
    "add": "+",
    "subtract": "-",
    "multiply": "*",
    "divide": "/",
    "floor_divide": "//",
    "remainder": "%",
    "pow": "**",
    "matmul": "@",
    "equal": "==",
    "less": "<",
    "less_equal": "<=",
    "bitwise_and": "&",
    "bitwise_or": "|",
    "bitwise_xor": "^",
    "bitwise_left_shift": "<<",
    "bitwise_right_shift": ">>",
}
_PREFIXES = {"negative": "-", "bitwise_invert": "~"}
_MOST_ENTRIES_SHOWN = 8
# A longer formula gets a name and a line of its own.
_LONGEST_FORMULA = 60


def formulas(graph: Graph) -> Iterator[str]:
    """Lines that define the results `y0`, `y1` and so on from the inputs `x0`, `x1` and so on."""
    uses = collections.Counter([*graph.results, *(x for n in graph.nodes for x in n.operands)])
    texts = {node: f"x{number}" for number, node in enumerate(graph.inputs)}
    named = 0
    for node in graph.nodes:
        texts[node] = formula = _formula(node, [texts[x] for x in node.operands])
        if len(formula) > _LONGEST_FORMULA or (uses[node] > 1 and node.operands):
            texts[node], named = f"t{named}", named + 1
            yield f"{texts[node]} = {_bare(formula)}"
    for number, node in enumerate(graph.results):
        yield f"y{number} = {_bare(texts[node])}"


def constant_text(value: np.ndarray) -> str:
    """A small constant with all its digits, or the type and the digest of a large one."""
    if value.size > _MOST_ENTRIES_SHOWN:
        return f"{TensorType(value.dtype, value.shape)}#{digest_of(value.reshape(-1))[:8]}"
    text = np.array2string(value, max_line_width=1000, separator=", ", floatmode="unique")
    return text.replace("\n", "")


def _formula(node: Node, operands: list[str]) -> str:
    if node.primitive in _SYMBOLS:
        return f"({operands[0]} {_SYMBOLS[node.primitive]} {operands[1]})"
    if node.primitive in _PREFIXES:
        return f"({_PREFIXES[node.primitive]}{operands[0]})"
    if node.primitive == "constant":
        return constant_text(node.options["value"])
    if node.primitive == "slice":
        return f"{operands[0]}[{_range(**node.options)}]"
    options = (f"{name}={value!r}" for name, value in node.options.items())
    return f"{node.primitive}({', '.join([*map(_bare, operands), *options])})"


def _range(axis: int, start: int | None, stop: int | None, step: int) -> str:
    bounds = ["" if bound is None else str(bound) for bound in (start, stop)]
    if step != 1:
        bounds.append(str(step))
    return ":, " * axis + ":".join(bounds)


def _bare(formula: str) -> str:
    """The formula without the parentheses around an operator."""
    return formula[1:-1] if formula.startswith("(") and formula.endswith(")") else formula
