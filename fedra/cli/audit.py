"""`fedra audit`, with which a site's operator sees what drivers have got and were refused."""

import datetime
import itertools
import json
from collections.abc import Iterator, Sequence
from pathlib import Path

import click

from fedra.cli import terminal
from fedra.cli.parameters import FILE
from fedra.review.audit_entries import entries_in, to_time
from fedra.review.audit_totals import Totals, totals_of
from fedra.review.wording import quoted


def _time(text: str) -> datetime.datetime:
    try:
        return to_time(text)
    except (OverflowError, ValueError):
        raise ValueError(
            f"{text!r} is not a time. Write it as in 2026-03-01 or 2026-03-01T14:30."
        ) from None


@click.command("audit")
@click.argument("files", metavar="FILE...", type=FILE, nargs=-1, required=True)
@click.option(
    "--since",
    type=_time,
    metavar="TIME",
    help="Leave out what happened before this date or time, which is in UTC unless it has a zone.",
)
@click.option(
    "--driver", "drivers", metavar="NAME", multiple=True, help="Show only this driver. Repeatable."
)
@click.option("--json", "as_json", is_flag=True, help="Print JSON instead of text.")
def command(
    files: Sequence[Path], since: datetime.datetime | None, drivers: Sequence[str], as_json: bool
) -> None:
    """Summarize a worker's audit logs by driver, program and dataset. A FILE may be gzipped."""
    distinct = {file.resolve(): file for file in files}.values()
    with terminal.showing_warnings():
        totals = totals_of(
            entry
            for file in distinct
            for entry in entries_in(file)
            if (since is None or entry.time >= since) and (not drivers or entry.driver in drivers)
        )
    if as_json:
        click.echo(json.dumps([each.to_json() for each in totals], indent=2))
    else:
        click.echo("\n".join(_describe(totals)) or "There are no such entries.")


def _describe(totals: Sequence[Totals]) -> Iterator[str]:
    for driver, own in itertools.groupby(totals, lambda each: each.driver):
        yield "Drivers without a certificate" if driver is None else f"Driver {quoted(driver)}"
        for each in own:
            yield f"  {_heading(each)}"
            yield from (f"    {line}" for line in each.describe())


def _heading(totals: Totals) -> str:
    dataset = "" if totals.dataset is None else f", dataset {quoted(totals.dataset)}"
    if totals.digest is None:
        return f"No program{dataset}"
    claim = "" if totals.program is None else f", which the driver calls {quoted(totals.program)}"
    return f"Program {terminal.plain(totals.digest[:16])}{claim}{dataset}"
