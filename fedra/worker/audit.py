"""A worker's audit log: a line of JSON for each thing that a driver got or was refused."""

import datetime
import json
import logging
import math
from collections import Counter
from typing import IO, Any

import attrs

from fedra.data import views
from fedra.data.site_functions.dataset_views import HeldView
from fedra.data.tables.duplicate_ids import dataset_of
from fedra.errors import FedraError
from fedra.language.derivations import leaf_of
from fedra.worker.provenance import Output, Source

_EVENTS = (
    *("opened", "closed", "released", "stored", "counted", "described"),
    *("requested", "refused", "failed", "reloaded", "not-reloaded"),
)

_log = logging.getLogger("fedra.audit")


@attrs.define(eq=False)
class AuditFile:
    """Where all the sessions' lines go. A reload gives it another `stream`.

    Attributes:
        counts: How often each event has happened, even with no stream.
    """

    stream: IO[str] | None = None
    counts: Counter[str] = attrs.field(factory=lambda: Counter(dict.fromkeys(_EVENTS, 0)))


@attrs.frozen
class Audit:
    """The writer of the audit log for one driver's session.

    If a line cannot be written, the error stops the result from leaving the worker.

    Attributes:
        driver: The name in the driver's certificate, if it showed one.
        peer: The driver's address.
    """

    file: AuditFile
    driver: str | None
    peer: str

    def record(self, event: str, output: Output | None = None, **facts: Any) -> None:
        self.file.counts[event] += 1
        if (stream := self.file.stream) is None and not _log.isEnabledFor(logging.DEBUG):
            return
        if "dataset" in facts:
            facts["dataset"] = dataset_of(facts["dataset"])
        now = datetime.datetime.now(datetime.UTC).isoformat(timespec="milliseconds")
        entry = {"time": now, "event": event, "driver": self.driver, "peer": self.peer}
        if output is not None:
            entry |= _describe(output)
        line = json.dumps(_to_valid_json(entry | facts))
        _log.debug("%s", line)
        if stream is not None:
            stream.write(f"{line}\n")
            stream.flush()


def _to_valid_json(value: Any) -> Any:
    """Replaces infinity and NaN, which JSON lacks, by the text "inf", "-inf" and "nan"."""
    if isinstance(value, dict):
        return {key: _to_valid_json(member) for key, member in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_to_valid_json, value))
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def _describe(output: Output) -> dict[str, Any]:
    return {
        "program": output.stage.function.name,
        "digest": output.stage.function.digest,
        "stage": output.stage.index,
        "kinds": output.kinds.labels,
        "data": sorted(map(_describe_source, output.sources), key=str),
    }


def _describe_source(source: Source) -> dict[str, Any]:
    return describe_view(source.view) | {"clients": source.clients, "rows": source.rows}


def describe_view(held: HeldView) -> dict[str, Any]:
    preparation = held.view.preparation
    layout = preparation.layout
    facts: dict[str, Any] = {
        "dataset": dataset_of(held.name),
        "type": str(held.member),
        "columns": None if layout is None else views.columns_in(layout),
        "filters": [attrs.astuple(test) for test in preparation.all_filters],
    }
    if preparation.declarations:
        facts["declared"] = [attrs.astuple(each) for each in preparation.declarations]
    if preparation.all_derivations:
        facts["derived"] = [
            {"name": each.name, "columns": each.columns, "digest": _digest_of(each)}
            for each in preparation.all_derivations
        ]
    if preparation.row_choices:
        facts["row_choices"] = [
            attrs.asdict(choice, filter=lambda field, _: field.name != "among")
            for choice in preparation.row_choices
        ]
    if held.view.arrangement.steps:
        facts["steps"] = held.view.arrangement.steps
    if held.view.arrangement.poisson_seed is not None:
        facts["noise_is_seeded"] = True
    return facts


def _digest_of(derivation: views.Derivation) -> str | None:
    """None for a leaf that is damaged, whose refusal must still be logged."""
    try:
        return leaf_of(derivation).digest
    except FedraError:
        return None
