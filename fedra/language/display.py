"""The HTML that a notebook on the driver shows for a computation: its type and its stages."""

import html
from collections.abc import Iterator

from fedra.errors import FedraError
from fedra.ir.program import Function
from fedra.planner.plans import Phase, plan_for
from fedra.planner.stages import ClientStage, SelectStage, Stage, struct_of
from fedra.planner.steps import Slots
from fedra.types import FunctionType

_LONGEST_TEXT = 160
# The colours are translucent, so that they suit light and dark themes alike.
_ROW = "background:none"
_CELL = "text-align:center;vertical-align:middle;padding:6px 12px;border:none;max-width:24em"
_BOX = f"{_CELL};border:1px solid #8888;border-radius:6px"
_SERVER, _CLIENTS = f"{_BOX};background:#3b82f622", f"{_BOX};background:#f59e0b22"


def html_of(name: str, signature: FunctionType, function: Function | None) -> str:
    """Draws a row for each stage. Pass None for a `function` that cannot run by itself."""
    heading = f"<p><b>{_code(name)}</b> {_code(signature, longest=None)}</p>"
    try:
        phases = () if function is None else plan_for(function).phases
    except FedraError as error:
        return f"<div>{heading}<p>{_code(error.message)}</p></div>"
    rows = [row for phase in phases for row in _rows(phase)]
    if not rows:
        return f"<div>{heading}</div>"
    titles = "".join(f'<th style="{_CELL}">{title}</th>' for title in ("Server", "", "Clients"))
    return (
        f'<div>{heading}<table style="border-collapse:separate;border-spacing:4px;border:none">'
        f'<tr style="{_ROW}">{titles}</tr>{"".join(rows)}</table></div>'
    )


def _rows(phase: Phase) -> Iterator[str]:
    if isinstance(phase, SelectStage):
        sent = f"federated_select {_code(phase.bundle.type.member)} &#10230;"
        yield _row(_box(phase.lookup, _SERVER), _cell(sent), _cell(""))
    elif isinstance(phase, ClientStage):
        arrows = [f"{_types(phase.shared)} &#10230;"] if phase.shared else []
        # One operator may have several folds, whose types are only those of its accumulators.
        arrows += dict.fromkeys(f"&#10229; {fold.operator}" for fold in phase.folds)
        arrows += [f"&#10229; from each client {_types(fetch.inputs)}" for fetch in phase.fetches]
        kept = f"<br>keeps {_types(phase.kept.slots)}" if phase.kept.slots else ""
        yield _row(_cell(""), _cell("<br>".join(arrows)), _box(phase, _CLIENTS, kept))
    else:
        yield _row(_box(phase, _SERVER), _cell(""), _cell(""))


def _row(*cells: str) -> str:
    return f'<tr style="{_ROW}">{"".join(cells)}</tr>'


def _cell(content: str, style: str = _CELL) -> str:
    return f'<td style="{style}">{content}</td>'


def _box(stage: Stage, style: str, note: str = "") -> str:
    names = ", ".join(dict.fromkeys(leaf.name for leaf in stage.leaves))
    leaves = f"<br>{_code(names)}" if names else ""
    return _cell(f"<b>stage {stage.index}</b>{leaves}{note}", style)


def _types(slots: Slots) -> str:
    return _code(slots[0].type if len(slots) == 1 else struct_of(slots))


def _code(content: object, longest: int | None = _LONGEST_TEXT) -> str:
    """Escapes text that came from users or files. In `code`, a notebook takes no `$` for maths."""
    text = str(content)
    shown = text if longest is None or len(text) <= longest else f"{text[:longest]}…"
    return f'<code style="overflow-wrap:anywhere;background:none">{html.escape(shown)}</code>'
