"""A worker's approval queue: the programs that drivers have asked to run, and the site's decisions.

The worker looks a program up each time that a stage of it is to run, so a decision acts at once.
"""

import datetime
import json
import sqlite3
from collections.abc import Collection, Mapping
from typing import Literal, NoReturn

import attrs
import cattrs.preconf.json

from fedra.data.tables.headings import fold
from fedra.errors import ApprovalPendingError, RefusedError
from fedra.ir.program import Function
from fedra.language import storage
from fedra.language.arguments import Arguments
from fedra.language.computation import TypedComputation
from fedra.worker.ledger import Ledger

MOST_PENDING = 100
MOST_PENDING_FOR_A_DRIVER = 25
MOST_PENDING_BYTES = 2**29

Status = Literal["pending", "accepted", "rejected", "revoked"]
# The names of some datasets, each with the names of some of its columns.
Data = Mapping[str, tuple[str, ...]]

_json = cattrs.preconf.json.make_converter()


@attrs.frozen
class Use:
    """A driver's wish to run a function on some data.

    Attributes:
        stage: Which part of the function is to run. Each has its own count of calls, so that no
            part can run more often than the limit. With None, nothing is counted.
    """

    function: Function
    stage: int | None
    driver: str | None
    data: Data


@attrs.frozen(kw_only=True)
class Limits:
    """What an approval is good for. None means no limit.

    Attributes:
        until: Its last day, in UTC.
    """

    drivers: tuple[str | None, ...] | None = None
    datasets: tuple[str, ...] | None = None
    columns: tuple[str, ...] | None = None
    calls: int | None = None
    until: datetime.date | None = None

    @property
    def has_ended(self) -> bool:
        return self.until is not None and datetime.datetime.now(datetime.UTC).date() > self.until

    def cover(self, driver: str | None, data: Data) -> bool:
        used = {fold(column) for columns in data.values() for column in columns}
        return (
            (self.drivers is None or driver in self.drivers)
            and (self.datasets is None or data.keys() <= set(self.datasets))
            and (self.columns is None or used <= set(map(fold, self.columns)))
        )


@attrs.frozen
class Request:
    """One entry of the queue.

    Attributes:
        name: What the driver calls the program, which nothing has checked.
        data: What it was to run on, or None if the site has added the program itself.
        calls: How often each stage has run under this approval.
    """

    id: int
    status: Status
    digest: str
    name: str
    driver: str | None
    data: dict[str, tuple[str, ...]] | None
    asked: str
    limits: Limits
    calls: dict[int, int]
    reason: str

    @property
    def call_count(self) -> int:
        return max(self.calls.values(), default=0)

    @property
    def standing(self) -> str:
        """Its status, or for an approval that is no longer good, why not."""
        if self.status == "accepted" and self.limits.has_ended:
            return "expired"
        is_used_up = self.limits.calls is not None and self.call_count >= self.limits.calls
        return "used up" if self.status == "accepted" and is_used_up else self.status

    @property
    def as_asked(self) -> Limits:
        """The limits that allow just what was asked for. The site's own file has none."""
        if self.data is None:
            return Limits()
        columns = dict.fromkeys(column for own in self.data.values() for column in own)
        return Limits(drivers=(self.driver,), datasets=tuple(self.data), columns=tuple(columns))

    def allows(self, use: Use) -> bool:
        limits, so_far = self.limits, 0 if use.stage is None else self.calls.get(use.stage, 0)
        is_good = self.status == "accepted" and not limits.has_ended
        has_calls_left = limits.calls is None or so_far < limits.calls
        return is_good and has_calls_left and limits.cover(use.driver, use.data)

    def stands_for(self, use: Use) -> bool:
        """Whether it is the answer for a use that no approval allows, so that none is queued."""
        if self.status == "revoked":
            return self.limits.cover(use.driver, use.data)
        return self.status != "accepted" and (self.driver, self.data) == (use.driver, use.data)


@attrs.frozen
class Approvals:
    """The queue in a ledger."""

    _ledger: Ledger

    def allow(self, use: Use) -> bool:
        """Counts a use against an approval, if there is one for it."""
        with self._ledger.transaction() as db:
            known = _requests(db, "digest = ?", use.function.digest)
            if approval := next((each for each in known if each.allows(use)), None):
                _count(db, approval, use.stage)
        return approval is not None

    def refuse_for_now(self, use: Use) -> NoReturn:
        """Queues a request for a use unless there is one, and raises what its driver is told."""
        with self._ledger.transaction() as db:
            known = _requests(db, "digest = ?", use.function.digest)
            request = next((each for each in known if each.stands_for(use)), None)
            if request is None:
                _require_room(db, use.driver)
                request = _add(db, use.function, use.driver, use.data)
        program = f"The program {request.digest[:16]}"
        if request.status == "pending":
            raise ApprovalPendingError(
                f"{program} awaits this site's approval, as its request {request.id}. Call again "
                "once the site has accepted it, or pass wait_for_approval= to the runtime."
            )
        reason = f" Its reason: {request.reason}" if request.reason else ""
        raise RefusedError(
            f"{program} is not approved here: the site has {request.status} request {request.id}."
            f"{reason}"
        )

    def is_pending(self, driver: str | None, digests: Collection[str]) -> bool:
        with self._ledger.transaction() as db:
            pending = _requests(db, "status = 'pending' AND driver IS ?", driver)
        return any(each.digest in digests for each in pending)

    def requests(self) -> list[Request]:
        with self._ledger.transaction() as db:
            return _requests(db, "TRUE")

    def request(self, id_: int) -> Request:
        with self._ledger.transaction() as db:
            return _request(db, id_)

    def file_of(self, request: Request) -> bytes:
        """Its program, as `save` would write it."""
        with self._ledger.transaction() as db:
            found = db.execute("SELECT file FROM programs WHERE digest = ?", [request.digest])
            return bytes(found.fetchone()["file"])

    def add(self, function: Function) -> Request:
        """Queues a program that the site has got in another way."""
        with self._ledger.transaction() as db:
            return _add(db, function, None, None)

    def accept(self, id_: int, limits: Limits, *, counts_anew: bool = False) -> None:
        """Approves a request, whatever was decided before."""
        with self._ledger.transaction() as db:
            calls = {} if counts_anew else _request(db, id_).calls
            db.execute(
                "UPDATE requests SET status = 'accepted', limits = ?, calls = ?, reason = '' "
                "WHERE id = ?",
                [_json.dumps(limits), json.dumps(calls), id_],
            )

    def refuse(self, id_: int, status: Literal["rejected", "revoked"], reason: str) -> None:
        """Rejects a request that is pending, or revokes one that is accepted."""
        with self._ledger.transaction() as db:
            found = _request(db, id_).status
            if found != {"rejected": "pending", "revoked": "accepted"}[status]:
                advice = {"pending": " Reject it instead.", "accepted": " Revoke it instead."}
                raise ValueError(f"Request {id_} is {found}.{advice.get(found, '')}")
            db.execute(
                "UPDATE requests SET status = ?, reason = ? WHERE id = ?", [status, reason, id_]
            )


def _requests(db: sqlite3.Connection, condition: str, *values: object) -> list[Request]:
    rows = db.execute(f"SELECT * FROM requests WHERE {condition} ORDER BY id", values)
    nested = ("data", "limits", "calls")
    return [
        _json.structure({**row, **{name: json.loads(row[name]) for name in nested}}, Request)
        for row in rows
    ]


def _request(db: sqlite3.Connection, id_: int) -> Request:
    if not (found := _requests(db, "id = ?", id_)):
        raise ValueError(f"There is no request {id_}. See `fedra approvals list`.")
    return found[0]


def _count(db: sqlite3.Connection, approval: Request, stage: int | None) -> None:
    if stage is not None:
        calls = approval.calls | {stage: approval.calls.get(stage, 0) + 1}
        db.execute("UPDATE requests SET calls = ? WHERE id = ?", [json.dumps(calls), approval.id])


def _require_room(db: sqlite3.Connection, driver: str | None) -> None:
    pending = _requests(db, "status = 'pending'")
    own = sum(each.driver == driver for each in pending)
    if len(pending) >= MOST_PENDING or own >= MOST_PENDING_FOR_A_DRIVER:
        raise _no_room()


def _add(
    db: sqlite3.Connection, function: Function, driver: str | None, data: Data | None
) -> Request:
    now = datetime.datetime.now(datetime.UTC)
    arguments = Arguments.of_parameter(function.type_signature.parameter)
    file = storage.dumps(TypedComputation.of_definition(function, arguments, None))
    (taken,) = db.execute(
        "SELECT total(length(file)) FROM programs WHERE digest != ? "
        "AND digest IN (SELECT digest FROM requests WHERE status = 'pending')",
        [function.digest],
    ).fetchone()
    if taken + len(file) > MOST_PENDING_BYTES:
        raise _no_room()
    db.execute("INSERT OR IGNORE INTO programs VALUES (?, ?)", [function.digest, file])
    facts = function.name[:200], driver, json.dumps(data), now.isoformat(timespec="seconds")
    added = db.execute(
        "INSERT INTO requests (status, digest, name, driver, data, asked, limits) "
        "VALUES ('pending', ?, ?, ?, ?, ?, '{}')",
        [function.digest, *facts],
    )
    return _request(db, added.lastrowid or 0)


def _no_room() -> RefusedError:
    return RefusedError(
        "The program is not approved here, and the site's approval queue has no room for it. "
        "Ask the site to decide on the requests that are waiting."
    )
