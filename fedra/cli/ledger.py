"""`fedra ledger`, which shows what a worker remembers of the results that it has released."""

from pathlib import Path

import click

from fedra.cli.parameters import FOLDER, FRACTION
from fedra.worker import site_privacy, subsets
from fedra.worker.ledger import Ledger


@click.group("ledger")
def command() -> None:
    """Show the privacy that is spent, and the subsets that statistics have rested on."""


@command.command("show")
@click.argument("folder", type=FOLDER)
@click.option(
    "--delta",
    type=FRACTION,
    default=1e-6,
    help="The delta at which to give epsilon.",
)
def show(folder: Path, delta: float) -> None:
    """Show the ledger in FOLDER, which is a worker's --state-dir."""
    ledger = ledger_in(folder)
    releases = site_privacy.releases_in(ledger)
    epsilon = site_privacy.epsilon_of(releases, delta)
    click.echo(f"Results with noise: {sum(releases.values()):,}")
    click.echo(f"Epsilon spent, at a delta of {delta:g}: {epsilon:.4g}")
    click.echo(f"Sets of rows that statistics have rested on: {subsets.count(ledger):,}")


@command.command("forget-subsets")
@click.argument("folder", type=FOLDER)
def forget_subsets(folder: Path) -> None:
    """Let statistics rest on nearly the same rows as earlier ones, as after correcting a few.

    A driver that has kept the earlier results can then work out what those few rows hold.
    """
    click.echo(f"Forgot {subsets.forget(ledger_in(folder)):,} sets of rows.")


def ledger_in(folder: Path) -> Ledger:
    if not (ledger := Ledger(folder)).path.is_file():
        raise click.BadParameter(
            f"{folder} has no {ledger.path.name}. Give the --state-dir of a worker that keeps one.",
            param_hint="FOLDER",
        )
    return ledger
