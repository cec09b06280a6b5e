"""`fedra status`, which connects to a worker as a driver does and shows its status."""

import asyncio
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click
from google.protobuf.message import Message
from rich.filesize import decimal

from fedra.cli import terminal
from fedra.cli.parameters import driver_credentials_option, json_option, seconds_option
from fedra.executors.remote.addresses import Address
from fedra.executors.remote.credentials import Credentials
from fedra.serialization import worker_pb2 as pb
from fedra.worker.serving import status_of


@click.command("status")
@click.argument("address", type=Address.parse)
@driver_credentials_option
@seconds_option("--timeout", 10.0, "How long to wait for an answer.")
@json_option
def command(address: Address, credentials: Path | None, timeout: float, as_json: bool) -> None:
    """Show what the worker at ADDRESS serves, and what it is doing."""
    own = Credentials.read(credentials, "driver", must_identify=False) if credentials else None
    status = asyncio.run(status_of(address, own, timeout))
    if as_json:
        click.echo(json.dumps(_for_json(status), indent=2))
        return
    approved = (
        f"{status.approved_programs} approved" if status.HasField("approved_programs") else "any"
    )
    rows = [
        ("name", status.name or address),
        ("version", f"{status.version} (protocol {status.protocol})"),
        ("backends", ", ".join(status.backends)),
        *((f"dataset {dataset.name}", _describe(dataset)) for dataset in status.datasets),
        ("programs", approved),
        ("releases", ", ".join(status.releases) or "nothing"),
        ("min rows", status.min_rows),
        ("sessions", f"{status.sessions}, with {status.running} calls running"),
        ("handles", f"{status.handles:,}, holding {decimal(status.value_bytes)}"),
        ("compiled", f"about {decimal(status.program_bytes)}"),
        ("cache", f"{status.cache_entries:,} entries, {decimal(status.cache_bytes)}"),
    ]
    terminal.show_table((), rows)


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
