"""`fedra state`, with which a site's operator lists and deletes the client state at a worker."""

import contextlib
import datetime
import json
import time
from collections.abc import Sequence
from pathlib import Path

import click
from rich.filesize import decimal

from fedra.cli import terminal
from fedra.cli.parameters import FOLDER, json_option
from fedra.worker.state_store import FILE_NAME, KeptVersion, StateStore


@click.group("state")
def command() -> None:
    """List and drop the client state in a worker's --state-dir. The worker may be running."""


@command.command("list")
@click.argument("folder", type=FOLDER)
@json_option
def list_versions(folder: Path, as_json: bool) -> None:
    """Show each version of client state in FOLDER.

    A version has the same values as the one that it follows, except for the clients that changed,
    and its size counts only theirs. It is kept for good if a driver has saved it to a file.
    """
    with _opened(folder) as store:
        rows = list(map(_describe, store.versions()))
    if as_json:
        click.echo(json.dumps(rows, indent=2))
    elif rows:
        readable = (row | {"size": decimal(int(row["size"] or 0))} for row in rows)
        cells = [["-" if cell is None else cell for cell in row.values()] for row in readable]
        terminal.show_table([name.replace("_", " ") for name in rows[0]], cells)
    else:
        click.echo("There is no client state.")


@command.command("drop")
@click.argument("folder", type=FOLDER)
@click.argument("ids", nargs=-1)
@click.option(
    "--unused-for",
    type=click.FloatRange(0),
    metavar="DAYS",
    help="Drop the versions that no driver has used for this long.",
)
@click.option("--all", "drops_all", is_flag=True, help="Drop every version.")
def drop_versions(
    folder: Path, ids: Sequence[str], unused_for: float | None, drops_all: bool
) -> None:
    """Delete the versions with these IDS from FOLDER for good, even if they are saved.

    Values that they share with other versions are kept. A call that needs a dropped version fails.
    """
    if sum([bool(ids), unused_for is not None, drops_all]) != 1:
        raise click.UsageError("Give either the ids of versions, --unused-for or --all.")
    with _opened(folder) as store:
        versions = store.versions()
        if ids:
            versions = [_with_id(id_, versions) for id_ in dict.fromkeys(ids)]
        elif unused_for is not None:
            versions = [v for v in versions if v.used < time.time() - unused_for * 24 * 3600]
        store.drop(version.token for version in versions)
    click.echo(f"Dropped {len(versions)} {'version' if len(versions) == 1 else 'versions'}.")


def _opened(folder: Path) -> contextlib.closing[StateStore]:
    if not (folder / FILE_NAME).is_file():
        raise click.BadParameter(
            f"{folder} has no {FILE_NAME}. Give a worker's --state-dir.", param_hint="FOLDER"
        )
    return contextlib.closing(StateStore(folder, is_operator=True))


def _describe(version: KeptVersion) -> dict[str, str | int | None]:
    used = datetime.datetime.fromtimestamp(version.used, datetime.UTC)
    return {
        "id": terminal.version_id(version.token),
        "follows": version.parent and terminal.version_id(version.parent),
        "changed_clients": version.clients,
        "size": version.size,
        "saved_files": version.files,
        "last_used": used.isoformat(timespec="seconds") if version.used else None,
    }


def _with_id(id_: str, versions: Sequence[KeptVersion]) -> KeptVersion:
    found = [version for version in versions if terminal.version_id(version.token) == id_]
    if len(found) != 1:
        raise click.BadParameter(
            f"{id_!r} is not the id of one version. See `fedra state list`.", param_hint="IDS"
        )
    return found[0]
