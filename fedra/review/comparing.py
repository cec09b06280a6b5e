"""Compares two programs, such as one that a site has approved and its successor."""

import collections
from collections.abc import Iterable, Iterator

import numpy as np

from fedra.arrays.printing import constant_text
from fedra.ir.leaf import Leaf
from fedra.ir.program import Function, functions_in
from fedra.review import leaves, risks, summaries, wording
from fedra.review.fingerprints import fingerprint
from fedra.review.inputs import Inputs
from fedra.review.models import models_in
from fedra.text_tables import printable
from fedra.values.value import Value
from fedra.worker.policy import external_ops

_MOST_LINES, _LONGEST_LINE = 20, 300
# These operators only pass values on.
_PLUMBING = (
    "call",
    "capture",
    "cast",
    "federated_zip",
    "function",
    "parameter",
    "select",
    "struct",
)


def comparison(a: Function, b: Function) -> Iterator[str]:
    """Lines that tell a site's steward how the program `b` differs from the program `a`."""
    for label, function in (("A", a), ("B", b)):
        yield f"{label}: digest {function.digest}, called {wording.quoted(function.name)}"
    yield ""
    if a.digest == b.digest:
        yield "A and B are the same program."
    elif fingerprint(a) == fingerprint(b):
        yield "Only names differ. Given the same data, A and B compute the same."
        before, after = (list(_columns_of(function)) for function in (a, b))
        if before != after:
            yield "The data has other names, so B may be meant for other columns:"
            yield from _differences(before, after)
    else:
        yield "A and B differ in more than their names."
        yield from _by_section(_sections(a), _sections(b))


def _by_section(first: dict[str, list[str]], second: dict[str, list[str]]) -> Iterator[str]:
    for heading, lines in first.items():
        yield ""
        if lines == second[heading]:
            yield f"{heading}: {'the same' if lines else 'none'}"
        else:
            yield f"{heading}:"
            yield from list(_differences(lines, second[heading])) or ["  in another order"]
    if first == second:
        yield ""
        yield "They have the same parts, but connect or set them differently. Inspect B by itself."


def _sections(function: Function) -> dict[str, list[str]]:
    findings = summaries.findings_if_runnable(function)
    found = list(risks.outside_risks(external_ops(function)))
    outputs, inputs = [], []
    if findings is not None:
        found += risks.risks_in(findings)
        inputs = [f"{x.name}: {summaries.describe_input(x)}" for x in findings.inputs.all]
        outputs = [
            f"{summaries.describe_output(x)}, {summaries.origins(x.flow, findings.inputs)}"
            for x in findings.outputs
        ]
    return {
        "Warnings": [f"{risk.title}: {risk.places}" for risk in found],
        "What leaves the site": outputs,
        "Inputs": inputs,
        "Layers": [line for _, lines in models_in(function) for line in lines],
        "Constants, formulas and operations": list(_contents(function)),
    }


def _contents(root: Function) -> Iterator[str]:
    for function in functions_in(root):
        if isinstance(function, Leaf):
            yield from leaves.contents(function)
            continue
        for equation in function.equations:
            if isinstance(equation.attribute, Value):
                yield f"the constant {_constant(equation.attribute)}"
            elif equation.operator not in _PLUMBING:
                yield f"the step {equation.operator}"


def _constant(value: Value) -> str:
    parts = value.parts
    if all(isinstance(part, np.ndarray) and not part.dtype.hasobject for part in parts):
        return wording.listed(map(constant_text, parts)) or "<>"
    return f"#{value.digest[:8]}"


def _columns_of(function: Function) -> Iterator[str]:
    return (x.name for x in Inputs(function.type_signature.parameter).all if x.is_per_client)


def _differences(before: Iterable[str], after: Iterable[str]) -> Iterator[str]:
    """The lines that one side has more often. Unlike a diff, this takes linear time."""
    first, second = collections.Counter(before), collections.Counter(after)
    for label, surplus in (("A", first - second), ("B", second - first)):
        lines = (
            f"  only in {label}: {printable(line[:_LONGEST_LINE])}"
            + (f" ({count:,} times)" if count > 1 else "")
            for line, count in surplus.items()
        )
        yield from wording.first_lines(lines, _MOST_LINES, indent="  ")
