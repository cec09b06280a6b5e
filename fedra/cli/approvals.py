"""`fedra approvals`, with which a site's steward decides on the programs that drivers ask for."""

import datetime
import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import attrs
import click

from fedra import review
from fedra.cli import terminal
from fedra.cli.ledger import ledger_in
from fedra.cli.parameters import FOLDER, LIST, json_option
from fedra.language import storage
from fedra.language.computation import Computation
from fedra.worker.approvals import Approvals, Limits, Request
from fedra.worker.ledger import Ledger

_ANY = ("*",)
_reason_option = click.option("--reason", default="", help="What to tell the driver.")


@click.group("approvals")
def command() -> None:
    """Decide on the requests in a worker's --state-dir. A running worker heeds that at once."""


@command.command("list")
@click.argument("folder", type=FOLDER)
@json_option
def list_requests(folder: Path, as_json: bool) -> None:
    """Show each request in FOLDER, and what has been decided."""
    requests = Approvals(ledger_in(folder)).requests()
    if as_json:
        plain = [
            attrs.asdict(each) | {"status": each.standing, "calls": each.call_count}
            for each in requests
        ]
        click.echo(json.dumps(plain, indent=2, default=str))
    elif requests:
        rows = list(map(_facts, requests))
        terminal.show_table(list(rows[0]), [list(row.values()) for row in rows])
    else:
        click.echo("There are no requests.")


@command.command("show")
@click.argument("folder", type=FOLDER)
@click.argument("id_", metavar="ID", type=int)
@click.option("--details", is_flag=True, help="Show the whole program too.")
@click.option("--save", "path", type=click.Path(path_type=Path), help="Write its program here.")
def show(folder: Path, id_: int, details: bool, path: Path | None) -> None:
    """Show who made a request, on what data, and what its program sends out of the site."""
    approvals = Approvals(ledger_in(folder))
    request = approvals.request(id_)
    program = storage.loads(approvals.file_of(request))
    terminal.show_table((), _facts(request).items())
    click.echo()
    for line in review.report(program.definition, details=details):
        click.echo(line)
    if path is not None:
        storage.save(program, path)


@command.command("accept")
@click.argument("folder", type=FOLDER)
@click.argument("wanted", metavar="ID_OR_FILE...", nargs=-1, required=True)
@click.option("--drivers", type=LIST, metavar="NAMES", help="Who may run it, or '*' for any.")
@click.option("--datasets", type=LIST, metavar="NAMES", help="On which datasets, or '*'.")
@click.option("--columns", type=LIST, metavar="NAMES", help="On which columns, or '*'.")
@click.option("--calls", type=click.IntRange(1), help="How often.  [default: no limit]")
@click.option(
    "--until",
    type=click.DateTime(["%Y-%m-%d"]),
    metavar="YYYY-MM-DD",
    help="Its last day, in UTC.  [default: no end]",
)
def accept(
    folder: Path,
    wanted: Sequence[str],
    calls: int | None,
    until: datetime.datetime | None,
    **lists: tuple[str, ...] | None,
) -> None:
    """Approve requests by their ids, or saved programs that nobody has asked for yet.

    By default, a request is approved just for the driver, datasets and columns that it is for, and
    a file for any. Accepting it again changes only the limits that are given.
    """
    given: dict[str, Any] = {k: None if x == _ANY else x for k, x in lists.items() if x is not None}
    given |= {"calls": calls} if calls else {}
    given |= {"until": until.date()} if until else {}
    if Limits(**given).has_ended:
        raise click.BadParameter("That day has passed.", param_hint="--until")
    has_ids = any(each.isdecimal() for each in wanted)
    approvals = Approvals(ledger_in(folder) if has_ids else Ledger(folder))
    # All are found before any is approved, so that a mistake changes nothing.
    found = [approvals.request(int(x)) if x.isdecimal() else _program_in(x) for x in wanted]
    for each in found:
        request = each if isinstance(each, Request) else approvals.add(each.definition)
        is_known = request.status in ("accepted", "revoked")
        limits = attrs.evolve(request.limits if is_known else request.as_asked, **given)
        approvals.accept(request.id, limits, counts_anew=calls is not None)
        click.echo(terminal.plain(f"Accepted request {request.id}: {_in_words(limits)}."))


@command.command("reject")
@click.argument("folder", type=FOLDER)
@click.argument("id_", metavar="ID", type=int)
@_reason_option
def reject(folder: Path, id_: int, reason: str) -> None:
    """Turn down a request that is pending. The same one is then refused, and not queued again."""
    Approvals(ledger_in(folder)).refuse(id_, "rejected", reason)
    click.echo(f"Rejected request {id_}.")


@command.command("revoke")
@click.argument("folder", type=FOLDER)
@click.argument("id_", metavar="ID", type=int)
@_reason_option
def revoke(folder: Path, id_: int, reason: str) -> None:
    """Take back an approval. A stage that is running finishes, and no other starts."""
    approvals = Approvals(ledger_in(folder))
    approvals.refuse(id_, "revoked", reason)
    click.echo(f"Revoked request {id_}.")
    digest = approvals.request(id_).digest
    for other in approvals.requests():
        if (other.digest, other.standing) == (digest, "accepted"):
            click.echo(f"The same program is still approved by request {other.id}.")


def _program_in(path: str) -> Computation:
    if not isinstance(stored := storage.read(path), Computation):
        raise click.UsageError(f"{path} holds a type or a value, not a computation.")
    return stored


def _facts(request: Request) -> dict[str, object]:
    is_approval = request.status in ("accepted", "revoked")
    data = (f"{name} ({', '.join(columns)})" for name, columns in (request.data or {}).items())
    return {
        "id": request.id,
        "status": request.standing,
        "asked": request.asked,
        "driver": request.driver or "-",
        "program": request.digest[:16],
        "claimed name": repr(request.name),
        "data": "; ".join(data) or "-",
        "calls": request.call_count,
        "approved for": _in_words(request.limits) if is_approval else "-",
    }


def _in_words(limits: Limits) -> str:
    def listed(kind: str, names: Iterable[str | None] | None) -> str:
        if names is None:
            return f"any {kind}"
        return f"{kind}s {', '.join(name or '(no certificate)' for name in names) or '(none)'}"

    parts = [
        listed("driver", limits.drivers),
        listed("dataset", limits.datasets),
        listed("column", limits.columns),
    ]
    parts += [f"{limits.calls:,} calls"] if limits.calls else []
    parts += [f"until {limits.until}"] if limits.until else []
    return "; ".join(parts)
