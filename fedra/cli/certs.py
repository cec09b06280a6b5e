"""`fedra certs`, which issues the TLS credentials of drivers and workers from one authority."""

from collections.abc import Sequence
from pathlib import Path

import click

from fedra.cli.parameters import OUTPUT_FOLDER, Decorator
from fedra.executors.remote.credentials import Role, checked_name
from fedra.runtime import certificates


def _party_option(flag: str, name: str, role: Role) -> Decorator:
    text = f"Issue credentials for a {role}. Repeatable."
    return click.option(flag, name, type=checked_name, metavar="NAME", multiple=True, help=text)


@click.command("certs")
@click.argument("folder", type=OUTPUT_FOLDER)
@_party_option("--driver", "drivers", "driver")
@_party_option("--worker", "workers", "worker")
@click.option(
    "--days", type=click.IntRange(1, 3650), default=365, help="For how long they are valid."
)
def command(folder: Path, drivers: Sequence[str], workers: Sequence[str], days: int) -> None:
    """Make credentials in FOLDER/NAME, and an authority in FOLDER/authority if there is none.

    Give each party its own folder, and keep the authority to yourself. Nothing is overwritten.
    """
    roles: dict[str, Role] = dict.fromkeys(drivers, "driver")
    roles.update(dict.fromkeys(workers, "worker"))
    if len(roles) < len(drivers) + len(workers) or certificates.AUTHORITY_FOLDER in roles:
        raise click.UsageError(
            f"Give each party a name of its own, other than {certificates.AUTHORITY_FOLDER}."
        )
    if not roles:
        raise click.UsageError("Name at least one --driver or --worker.")
    if taken := [str(folder / name) for name in roles if (folder / name).exists()]:
        raise click.ClickException(f"{taken[0]} exists already. To renew it, move it away first.")
    authority = folder / certificates.AUTHORITY_FOLDER
    if not authority.exists():
        certificates.create_authority(authority)
        click.echo(f"{authority}: a new authority. Keep it to yourself.")
    for name, role in roles.items():
        certificates.issue(authority, folder / name, name, role, days)
        click.echo(f"{folder / name}: credentials for the {role} {name}, valid for {days} days.")
