"""Adds up the entries of an audit log by driver, program and dataset.

Memory grows with the number of those, and not with the number of entries.
"""

import collections
import datetime
from collections.abc import Iterable, Iterator
from typing import Any

import attrs

from fedra.review.audit_entries import Entry, Use
from fedra.review.wording import quoted
from fedra.text_tables import printable

# A driver can vary the text of a refusal without end, so only this many are kept apart.
_MOST_REASONS = 20
_OTHER_REASONS = "(other reasons)"
_LONGEST_REASON = 400
_FIRST_EVENTS = ("released", "stored", "refused", "failed")
# Only in these did rows go into a result.
_WITH_RESULT = ("released", "stored")

Counts = collections.Counter[str]


@attrs.define
class Totals:
    """What one driver did with one program on one dataset. Any of those may be None.

    Attributes:
        program: The name that the driver gave the program.
        reasons: For each kind of event, how often it had each reason.
        columns: Those that went into a result. `columns_asked_for` has those of other events.
        all_columns: Whether a result was computed from whole rows.
    """

    driver: str | None
    digest: str | None
    dataset: str | None
    first: datetime.datetime
    last: datetime.datetime
    program: str | None = None
    events: Counts = attrs.Factory(collections.Counter)
    reasons: dict[str, Counts] = attrs.Factory(lambda: collections.defaultdict(collections.Counter))
    kinds: set[str] = attrs.Factory(set)
    columns: set[str] = attrs.Factory(set)
    all_columns: bool = False
    columns_asked_for: set[str] = attrs.Factory(set)
    filtered_by: set[str] = attrs.Factory(set)
    least_rows: int | None = None

    def add(self, entry: Entry, uses: Iterable[Use]) -> None:
        self.first, self.last = min(self.first, entry.time), max(self.last, entry.time)
        self.program = self.program or entry.program
        self.events[entry.event] += 1
        if entry.reason is not None:
            reasons, reason = self.reasons[entry.event], entry.reason[:_LONGEST_REASON]
            has_room = reason in reasons or len(reasons) < _MOST_REASONS
            reasons[reason if has_room else _OTHER_REASONS] += 1
        if entry.event == "released":
            self.kinds.update(entry.kinds)
        for use in uses:
            self.filtered_by.update(use.filtered)
            if entry.event not in _WITH_RESULT:
                self.columns_asked_for.update(use.columns or ())
                continue
            self.columns.update(use.columns or ())
            self.all_columns |= use.columns is None
            if use.rows is not None:
                known = use.rows if self.least_rows is None else self.least_rows
                self.least_rows = min(known, use.rows)

    def to_json(self) -> dict[str, Any]:
        return {name: _to_json(value) for name, value in attrs.asdict(self, recurse=False).items()}

    def describe(self) -> Iterator[str]:
        others = sorted(self.events.keys() - set(_FIRST_EVENTS))
        for event in (name for name in (*_FIRST_EVENTS, *others) if name in self.events):
            line = f"{event}: {self.events[event]:,}"
            if event == "released" and self.kinds:
                line += f" ({', '.join(sorted(self.kinds))})"
            yield printable(line)
            for reason, count in self.reasons.get(event, collections.Counter()).most_common():
                yield f"  {count:,} x {printable(reason)}"
        if self.all_columns or self.columns:
            yield f"columns used: {'all' if self.all_columns else _names(self.columns)}"
        if unused := self.columns_asked_for - self.columns:
            yield f"columns asked for without a result: {_names(unused)}"
        if self.filtered_by:
            yield f"filtered by: {_names(self.filtered_by)}"
        if self.least_rows is not None:
            yield f"least rows in a result: {self.least_rows:,}"
        yield f"from {self.first:%Y-%m-%d %H:%M:%S} to {self.last:%Y-%m-%d %H:%M:%S} UTC"


def totals_of(entries: Iterable[Entry]) -> list[Totals]:
    """The totals, sorted. An entry about several datasets counts once for each of them."""
    groups: dict[tuple[str | None, str | None, str | None], Totals] = {}
    for entry in entries:
        by_dataset: dict[str | None, list[Use]] = collections.defaultdict(list)
        for use in entry.uses:
            by_dataset[use.dataset].append(use)
        for dataset, uses in (by_dataset or {None: []}).items():
            key = entry.driver, entry.digest, dataset
            if key not in groups:
                groups[key] = Totals(*key, first=entry.time, last=entry.time)
            groups[key].add(entry, uses)
    return [groups[key] for key in sorted(groups, key=lambda key: [part or "" for part in key])]


def _names(names: Iterable[str]) -> str:
    return ", ".join(map(quoted, sorted(names)))


def _to_json(value: Any) -> Any:
    if isinstance(value, datetime.datetime):
        return value.isoformat(timespec="milliseconds")
    return sorted(value) if isinstance(value, set) else value
