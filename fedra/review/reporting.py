"""The report on one program. The summary and the warnings come first, and the code comes last."""

import textwrap
from collections.abc import Iterable, Iterator

from fedra.arrays.printing import formulas
from fedra.formats import array_graphs
from fedra.formats.effects import ARRAY_FORMAT
from fedra.ir import printing
from fedra.ir.leaf import Leaf
from fedra.ir.program import Function, Program, functions_in
from fedra.planner.stages import ClientStage, struct_of
from fedra.review import risks, summaries, wording
from fedra.review.models import models_in
from fedra.review.outputs import Findings
from fedra.text_tables import printable
from fedra.types.relations import least_bytes
from fedra.worker.policy import RELEASE_OF_FOLD, Release, aggregates_of, external_ops

_WIDTH = 100
# Unless details are asked for, these limit a list, the code, and a line that shows a type.
_MOST_ITEMS, _MOST_EQUATIONS, _MOST_FORMULAS, _LONGEST_LINE = 24, 30, 80, 200

_NO_PROOF = (
    "No warning is no proof that a program is safe: only the usual ways to leak are looked for. "
    "Even a sum can reveal a row, if few rows are in it or if two sums differ by one row."
)


def report(function: Function, *, details: bool = False) -> Iterator[str]:
    """Lines that tell a site's steward what a program would send out, and what to beware of.

    With `details`, no list is cut short, and the code is shown however long it is.
    """
    findings, ops = summaries.findings_if_runnable(function), external_ops(function)
    found = [*risks.outside_risks(ops), *(risks.risks_in(findings) if findings else ())]
    writer = _Writer(details)
    is_plain = function.name.isascii() and function.name.isidentifier()
    name = function.name if is_plain else wording.quoted(function.name)
    yield writer.cut(f"{name}: {function.type_signature}")
    yield f"digest {function.digest}"
    yield from _section("Summary", _summary(function, findings, len(found)))
    yield from _section("Warnings", _warnings(found))
    if findings and findings.stages:
        yield from _section("What leaves the site", writer.outputs(findings))
        yield from _section("Inputs", writer.inputs(findings))
    yield from _section("Models", writer.models(function))
    yield ""
    yield from writer.code(function)
    if ops:
        yield f"It may reach outside the computation, with: {', '.join(map(printable, ops))}"
    if findings is None:
        yield "It takes a computation, so it cannot be approved by itself."
        return
    stages = (writer.cut(line) for stage in findings.stages for line in _describe_stage(stage))
    yield from writer.some(stages)
    if needed := _needed_by(findings):
        yield f"On held data it needs: --release {','.join(needed.labels)}"
    else:
        yield "It sends nothing out of a site."


class _Writer:
    """The sections of a report that are shortened unless details are asked for."""

    def __init__(self, details: bool) -> None:
        self._details = details

    def some(self, lines: Iterable[str]) -> Iterable[str]:
        return lines if self._details else wording.first_lines(lines, _MOST_ITEMS)

    def cut(self, line: str) -> str:
        return line if self._details or len(line) <= _LONGEST_LINE else f"{line[:_LONGEST_LINE]}..."

    def outputs(self, findings: Findings) -> Iterator[str]:
        """Neighbours that come from the same inputs share the line that says so."""
        groups: list[tuple[str, list[str]]] = []
        for number, output in enumerate(findings.outputs, 1):
            if number > _MOST_ITEMS and not self._details:
                break
            origins = summaries.origins(output.flow, findings.inputs)
            if not groups or groups[-1][0] != origins:
                groups.append((origins, []))
            name = f", called {wording.quoted(output.name)}" if output.name else ""
            groups[-1][1].append(f"  {number}. {summaries.describe_output(output)}{name}")
        for origins, lines in groups:
            yield from _wrapped(f"Computed {origins}:")
            yield from lines
        if rest := len(findings.outputs) - sum(len(lines) for _, lines in groups):
            yield f"... and {rest:,} more, which --details lists."
        yield "The site's number of clients leaves too, and so does whether the call fails."

    def inputs(self, findings: Findings) -> Iterator[str]:
        used = 0
        for output in findings.outputs:
            used |= output.flow.sources | output.flow.counted
        yield from self.some(
            f"{x.name}: {summaries.describe_input(x)}{'' if x.bit & used else '; in no result'}"
            for x in sorted(findings.inputs.all, key=lambda x: not x.is_per_client)
        )
        yield "The driver chooses which of the site's columns and rows are passed as the data."

    def models(self, function: Function) -> Iterator[str]:
        for heading, lines in models_in(function):
            yield f"It has {heading}{':' if lines else '.'}"
            yield from (f"  {line}" for line in self.some(lines))

    def code(self, function: Function) -> Iterator[str]:
        """The listing, and each array leaf as formulas."""
        parts = functions_in(function)
        leaves = [x for x in reversed(parts) if isinstance(x, Leaf) and x.format == ARRAY_FORMAT]
        equations = sum(len(x.equations) if isinstance(x, Program) else 1 for x in parts)
        is_whole = self._details or equations <= _MOST_EQUATIONS
        if is_whole:
            yield from map(self.cut, printing.describe(function).split("\n"))
            yield ""
        room = _MOST_FORMULAS if is_whole else 0
        for leaf in leaves:
            lines = list(formulas(array_graphs.read(leaf.payload)))
            room -= len(lines)
            if room < 0 and not self._details:
                is_whole = False
                break
            yield f"{printing.label_of(leaf)} computes"
            yield from (f"  {line}" for line in lines)
            yield ""
        if not is_whole:
            yield "The code is long. Add --details for all its steps and formulas."
            yield ""


def _summary(function: Function, findings: Findings | None, warnings: int) -> Iterator[str]:
    if findings is None:
        yield "This is only a part of a program, so what it would send out is not known."
    elif not findings.stages:
        yield "This program has no step that sends results out of a site."
    else:
        sent = wording.amount(*(output.type for output in findings.outputs))
        size = sum(map(_least_bytes_from, findings.stages))
        is_fixed = not _needed_by(findings) & Release.PER_CLIENT and not any(
            wording.count_in(x.type) is None or wording.is_text(x.type) for x in findings.outputs
        )
        yield from _wrapped(
            f"At each call, the site sends the driver {sent}, in "
            f"{wording.counted(len(findings.stages), 'message')} of "
            f"{'about' if is_fixed else 'at least'} {wording.counted(size, 'byte')}."
        )
        kinds = (summaries.HOW[kind] for kind in _needed_by(findings))
        if how := "; or ".join(kinds):
            yield from _wrapped(f"What it sends is {how}.")
    yield f"It has {wording.counted(warnings, 'warning') if warnings else 'no warnings'}."
    yield from _wrapped(
        f"The driver calls it {wording.quoted(function.name)}. All names in this report are the "
        "driver's own claims, and prove nothing."
    )


def _warnings(found: Iterable[risks.Risk]) -> Iterator[str]:
    for risk in found:
        yield f"! {risk.title}: {risk.places}"
        yield from _wrapped(risk.explanation, "  ")
    yield from _wrapped(_NO_PROOF)


def _needed_by(findings: Findings) -> Release:
    needed = Release(0)
    for stage in findings.stages:
        needed |= aggregates_of(stage)
        if stage.fetches:
            needed |= Release.PER_CLIENT
    return needed


def _least_bytes_from(stage: ClientStage) -> int:
    return stage.state_bytes + sum(least_bytes(struct_of(each.inputs)) for each in stage.fetches)


def _describe_stage(stage: ClientStage) -> Iterator[str]:
    yield f"In stage {stage.index}, a site"
    if stage.shared:
        yield f"  gets whatever the driver chooses as {struct_of(stage.shared)}"
    yield "  sends out its number of clients"
    for fold in stage.folds:
        (kind,) = RELEASE_OF_FOLD[fold.operator].labels
        yield f"  sends out {struct_of(fold.outputs)} for {fold.operator} ({kind})"
    for fetch in stage.fetches:
        yield f"  sends out each client's id and {struct_of(fetch.inputs)} (per-client)"


def _section(heading: str, lines: Iterable[str]) -> Iterator[str]:
    for number, line in enumerate(lines):
        if not number:
            yield from ("", heading)
        yield f"  {line}"


def _wrapped(text: str, indent: str = "") -> list[str]:
    return textwrap.wrap(text, _WIDTH - 2, initial_indent=indent, subsequent_indent=indent)
