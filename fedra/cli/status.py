"""`fedra status`, which connects to a worker as a driver does and shows its status."""

import asyncio
import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import click
from google.protobuf.message import Message
from rich.filesize import decimal

from fedra.cli import terminal
from fedra.cli.parameters import driver_credentials_option, json_option, seconds_option
from fedra.data.schemas import Schemas
from fedra.executors.remote.addresses import Address
from fedra.executors.remote.credentials import Credentials
from fedra.serialization import worker_pb2 as pb
from fedra.worker.serving import status_of


@click.command("status")
@click.argument("address", type=Address.parse)
@click.argument("others", metavar="[ADDRESS]...", type=Address.parse, nargs=-1)
@driver_credentials_option
@seconds_option("--timeout", 10.0, "How long to wait for an answer.")
@json_option
def command(
    address: Address,
    others: tuple[Address, ...],
    credentials: Path | None,
    timeout: float,
    as_json: bool,
) -> None:
    """Show what the worker at ADDRESS serves, and what it is doing.

    With several addresses, show the workers and their datasets' columns side by side.
    """
    own = Credentials.read(credentials, "driver", must_identify=False) if credentials else None
    statuses = {each: asyncio.run(status_of(each, own, timeout)) for each in (address, *others)}
    if as_json:
        plain = list(map(_for_json, statuses.values()))
        click.echo(json.dumps(plain if others else plain[0], indent=2))
    elif others:
        _compare(statuses)
    else:
        terminal.show_table((), _facts(statuses[address], address, statuses[address].datasets))


def _compare(statuses: Mapping[Address, pb.WorkerStatus]) -> None:
    facts = [_facts(status, address, ()) for address, status in statuses.items()]
    rows = [(own[0][0], *(fact for _, fact in own)) for own in zip(*facts, strict=True)]
    terminal.show_table((), rows)
    names = [str(name) for name in rows[0][1:]]
    labels = names if len(set(names)) == len(names) else list(map(str, statuses))
    served = [{each.name: each for each in status.datasets} for status in statuses.values()]
    for name in dict.fromkeys(name for own in served for name in own):
        datasets = [own.get(name, pb.WorkerStatus.Dataset()) for own in served]
        types = ({column.name: column.type for column in each.columns} for each in datasets)
        header = [f"dataset {name}", *labels, ""]
        clients = ["(clients)", *(f"{each.clients:,}" for each in datasets), ""]
        columns = Schemas(dict(zip(labels, types, strict=True))).rows()
        click.echo()
        terminal.show_table((), [header, clients, *columns])


def _facts(
    status: pb.WorkerStatus, address: Address, datasets: Iterable[pb.WorkerStatus.Dataset]
) -> list[tuple[str, object]]:
    approved = (
        f"{status.approved_programs} approved" if status.HasField("approved_programs") else "any"
    )
    return [
        ("name", status.name or address),
        ("version", f"{status.version} (protocol {status.protocol})"),
        ("backends", ", ".join(status.backends)),
        *((f"dataset {dataset.name}", _describe(dataset)) for dataset in datasets),
        ("programs", approved),
        ("releases", ", ".join(status.releases) or "nothing"),
        ("min rows", status.min_rows),
        ("sessions", f"{status.sessions}, with {status.running} calls running"),
        ("handles", f"{status.handles:,}, holding {decimal(status.value_bytes)}"),
        ("compiled", f"about {decimal(status.program_bytes)}"),
        ("cache", f"{status.cache_entries:,} entries, {decimal(status.cache_bytes)}"),
    ]


def _for_json(value: Any) -> Any:
    """A message as plain data. Protobuf's own JSON quotes large counts and omits unset fields."""
    if isinstance(value, Message):
        fields = value.DESCRIPTOR.fields
        unset = {f.name for f in fields if f.has_presence and not value.HasField(f.name)}
        return {
            f.name: None if f.name in unset else _for_json(getattr(value, f.name)) for f in fields
        }
    is_repeated = isinstance(value, Sequence) and not isinstance(value, str)
    return list(map(_for_json, value)) if is_repeated else value


def _describe(dataset: pb.WorkerStatus.Dataset) -> str:
    row = ",".join(f"{column.name}={column.type}" for column in dataset.columns)
    return f"{dataset.clients:,} clients, rows of <{row}>"
