"""The warnings: the usual ways in which a program can reveal single rows."""

from collections.abc import Callable, Iterator, Sequence

import attrs

from fedra.review import wording
from fedra.review.flows import Flow, Trait
from fedra.review.outputs import Findings, Output
from fedra.review.rules import FEW_CELLS
from fedra.worker.policy import Release

# So many numbers have room for a good part of a site's table.
_MANY_NUMBERS = 100_000


@attrs.frozen
class Risk:
    """One warning.

    Attributes:
        title: A few words that are the same in every report.
        places: The results that it applies to, or whatever else it is about.
    """

    title: str
    explanation: str
    places: str


def _in_data(trait: Trait) -> Callable[[Flow], bool]:
    return lambda flow: trait | Trait.DATA in flow.traits


def _has_fixed_rows(flow: Flow) -> bool:
    return flow.has_row_axis and _in_data(Trait.FIXED)(flow)


_OF_FLOWS: list[tuple[str, str, Callable[[Flow], bool]]] = [
    (
        "A slot for each row",
        "Rows are put into separate places of a result, so adding them up does not hide them.",
        lambda flow: _in_data(Trait.SLOTS)(flow) or _has_fixed_rows(flow),
    ),
    (
        "Single rows",
        "One row, or a few, is picked out by its position, and is not hidden among the others.",
        _in_data(Trait.PICKED),
    ),
    (
        "Many small cells",
        f"Rows are sorted into over {FEW_CELLS} cells by one of their own values. If that value "
        "is an id, or is rare, a cell holds one row.",
        lambda flow: flow.cells > FEW_CELLS,
    ),
    (
        "The driver can single out rows",
        "A value that the driver chooses at each call picks, weights or limits the data, as an "
        "index, a threshold or a clipping bound does. An approval does not fix that value.",
        _in_data(Trait.STEERED),
    ),
]
_OF_OUTPUTS: list[tuple[str, str, Callable[[Output], bool]]] = [
    (
        "Size follows the rows",
        "The size of a result is not fixed, and can grow with the data. It may be the rows "
        "themselves.",
        lambda x: wording.count_in(x.type) is None and bool(x.flow.sources or x.flow.counted),
    ),
    (
        "Results for each client",
        "Each client's own value leaves with the client's id, unless the driver has the site keep "
        "it as client state. A client may be one person.",
        lambda x: x.kind == Release.PER_CLIENT,
    ),
    (
        "Text leaves",
        "Text can hold names, notes or anything else, and has no limit on its length.",
        lambda x: wording.is_text(x.type),
    ),
    (
        "Extremes",
        "A least or greatest value is the exact value of one row or one client.",
        lambda x: (
            (x.kind == Release.EXTREMES and bool(x.flow.sources or x.flow.counted))
            or _in_data(Trait.EXTREME)(x.flow)
        ),
    ),
    (
        "A custom aggregate",
        "The program combines the clients' values by its own code, which need not hide any.",
        lambda x: x.kind == Release.CUSTOM,
    ),
]


def outside_risks(ops: Sequence[str]) -> Iterator[Risk]:
    if ops:
        explanation = "Some operations may read or write files, use the network or run other code."
        yield Risk("Reaches outside", explanation, wording.listed(map(wording.quoted, ops)))


def risks_in(findings: Findings) -> Iterator[Risk]:
    numbered = list(enumerate(findings.outputs, 1))
    for title, explanation, applies in _OF_FLOWS:
        places = _results([number for number, x in numbered if applies(x.flow)])
        if applies(findings.checked):
            places.append("whether the call fails")
        if places:
            yield Risk(title, explanation, wording.listed(places))
    for title, explanation, is_risky in _OF_OUTPUTS:
        if places := _results([number for number, x in numbered if is_risky(x)]):
            yield Risk(title, explanation, places[0])
    total = sum(wording.count_in(x.type) or 0 for x in findings.outputs)
    if total > _MANY_NUMBERS:
        explanation = (
            "So many numbers have room for the data itself. Even the honest update of a large "
            "model can reveal rows that it was trained on."
        )
        yield Risk("Very large results", explanation, f"{total:,} numbers in all")
    if places := _results([n for n, x in numbered if Trait.UNFOLLOWED in x.flow.traits]):
        through = wording.listed(findings.unfollowed) or "a value of unknown shape"
        explanation = (
            f"Fedra cannot follow the rows through {through}, so other warnings may be missing."
        )
        yield Risk("Not fully checked", explanation, places[0])


def _results(numbers: Sequence[int]) -> list[str]:
    """One phrase for the results with these numbers, or none if there are none."""
    noun = "result" if len(numbers) == 1 else "results"
    return [f"{noun} {wording.listed(map(str, numbers))}"] if numbers else []
