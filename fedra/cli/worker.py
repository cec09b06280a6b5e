"""`fedra worker`."""

import asyncio
import contextlib
import logging
import os
import secrets
import signal
import sys
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any, get_args

import click

from fedra.backends import Backend, registry
from fedra.cli import terminal
from fedra.cli.parameters import FILE, FOLDER, SECONDS, csv_options, listed, size
from fedra.data.files import CsvOptions, read_table
from fedra.data.secure_steps import FEWEST_WORKERS, MOST_WORKERS
from fedra.data.table import Table
from fedra.executors.context import DEFAULT_TIMEOUT
from fedra.executors.device import DeviceExecutor
from fedra.executors.remote.addresses import Address
from fedra.executors.remote.credentials import Credentials, checked_name
from fedra.executors.remote.service import Allowance
from fedra.executors.state_store import StateStore
from fedra.executors.tuning import Tuner, TuningLevel
from fedra.ir.program import MAX_NESTING
from fedra.language import storage
from fedra.language.computation import Computation
from fedra.runtime import serving
from fedra.runtime.launching import READY
from fedra.runtime.policy import DEFAULT_RELEASE, Policy, Release
from fedra.runtime.worker import DEFAULT_MAX_SESSIONS, Worker

_DEFAULT_ADDRESS = Address("127.0.0.1", 7001)
_POSITIVE = click.IntRange(1)

_log = logging.getLogger("fedra.worker")


@click.command("worker")
@click.option(
    "--listen",
    type=Address.parse,
    metavar="HOST:PORT",
    help=f"Where to wait for drivers. Port 0 picks one.  [default: {_DEFAULT_ADDRESS}]",
)
@click.option(
    "--connect",
    type=Address.parse,
    metavar="HOST:PORT",
    help="Dial a driver that listens, again and again, and open no port.",
)
@click.option(
    "--name",
    type=checked_name,
    metavar="NAME",
    help="What drivers call this worker. By default, the name in its certificate.",
)
@click.option(
    "--credentials",
    type=FOLDER,
    help="A folder that `fedra certs` made for a worker. Turns on mutual TLS.",
)
@click.option(
    "--any-driver", is_flag=True, help="Use TLS, but admit drivers that have no certificate."
)
@click.option("--insecure", is_flag=True, help="Allow an address other than loopback without TLS.")
@click.option(
    "--data",
    "files",
    metavar="NAME=FILE",
    multiple=True,
    help="Serve a CSV, Parquet, JSON Lines or NPZ file. Repeatable.",
)
@click.option(
    "--client-column",
    "client_columns",
    metavar="[NAME=]COLUMN",
    multiple=True,
    help="Split all datasets, or the one named, into clients by a column.",
)
@csv_options
@click.option(
    "--release",
    metavar="KINDS",
    default=",".join(DEFAULT_RELEASE.labels),
    help="What may leave the data: any of secure-sums, sums, extremes, custom and "
    "per-client, or all.",
)
@click.option(
    "--min-rows",
    type=click.IntRange(0),
    default=0,
    help="The fewest rows that a result may rest on.",
)
@click.option(
    "--filterable",
    metavar="COLUMNS",
    help="The only columns that drivers may filter rows by, with commas; '' for none.  "
    "[default: any]",
)
@click.option(
    "--min-secure-workers",
    type=click.IntRange(FEWEST_WORKERS, MOST_WORKERS),
    default=FEWEST_WORKERS,
    help="The fewest workers, this one included, that a secure sum may rest on.",
)
@click.option(
    "--approve",
    type=FILE,
    multiple=True,
    help="Run only the programs saved in these files. Repeatable.",
)
@click.option(
    "--allow-op",
    metavar="OP",
    multiple=True,
    help="Allow an op that may reach outside the computation. Repeatable.",
)
@click.option(
    "--audit-log",
    type=click.File("a", "utf-8", lazy=False),
    help="Append who ran what on which data, as JSON Lines.",
)
@click.option(
    "--state-dir",
    type=click.Path(file_okay=False, path_type=Path),
    help="Keep clients' state here, so that it outlasts a restart.",
)
@click.option(
    "--backends",
    metavar="NAMES",
    help="A preference list with commas, as in litert:threads=2,tensorflow. "
    "By default, each leaf runs on the engine that it was made for.",
)
@click.option(
    "--tuning-file",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Time each stage on each backend, and keep the winners here.",
)
@click.option(
    "--tuning-level",
    type=click.Choice(get_args(TuningLevel)),
    help="How long to time for.  [default: normal]",
)
@click.option(
    "--threads",
    type=_POSITIVE,
    help="Into how many shards to cut the clients.  [default: one per core]",
)
@click.option(
    "--max-message-size",
    type=size,
    metavar="SIZE",
    default="4GiB",
    help="The largest message, either way.",
)
@click.option(
    "--max-value-size",
    type=size,
    metavar="SIZE",
    default="4GiB",
    help="The largest argument or result.",
)
@click.option(
    "--max-memory",
    type=size,
    metavar="SIZE",
    default="16GiB",
    help="The most that all drivers together may keep here.",
)
@click.option(
    "--cache-size",
    type=size,
    metavar="SIZE",
    default="1GiB",
    help="What one driver may leave here between calls.",
)
@click.option(
    "--max-state-size",
    type=size,
    metavar="SIZE",
    default="16GiB",
    help="The most client state that is kept.",
)
@click.option(
    "--max-nesting",
    type=click.IntRange(1, MAX_NESTING),
    default=MAX_NESTING,
    help="How deep a program may nest functions.",
)
@click.option(
    "--max-sessions",
    type=_POSITIVE,
    default=DEFAULT_MAX_SESSIONS,
    help="How many drivers at a time.",
)
@click.option(
    "--max-handles",
    type=_POSITIVE,
    default=Allowance().max_handles,
    help="How many values and calls a session may have at a time.",
)
@click.option(
    "--timeout",
    type=SECONDS,
    default=DEFAULT_TIMEOUT,
    help="Seconds of silence after which a driver counts as gone.",
)
@click.option(
    "--drain-timeout",
    type=SECONDS,
    default=60.0,
    help="Seconds that calls get to finish after SIGTERM.",
)
@click.option(
    "--log-level", type=click.Choice(["debug", "info", "warning", "error"]), default="info"
)
@click.option("--until-stdin-closes", is_flag=True, hidden=True)
def command(**options: Any) -> None:
    """Run the clients' part of computations for drivers, on data that stays here."""
    logging.basicConfig(format="%(asctime)s %(levelname)s %(name)s: %(message)s")
    logging.getLogger("fedra").setLevel(options["log_level"].upper())
    if options["until_stdin_closes"]:
        threading.Thread(target=_exit_when_stdin_closes, daemon=True).start()
    credentials = options["credentials"] and Credentials.read(options["credentials"], "worker")
    _check_exposure(options["listen"], options["connect"], credentials, options["insecure"])
    name = _name(options["name"], credentials, options["connect"])
    datasets = _datasets(options["files"], options["client_columns"], options["csv"], name)
    policy = Policy(
        release=Release.of_labels(listed(options["release"])),
        min_rows=options["min_rows"],
        min_secure_workers=options["min_secure_workers"],
        approved=frozenset(map(_digest_of_program, options["approve"])) or None,
        filterable=None
        if options["filterable"] is None
        else frozenset(listed(options["filterable"])),
        allowed_ops=frozenset(options["allow_op"]),
        max_nesting=options["max_nesting"],
        max_value_bytes=options["max_value_size"],
    )
    terminal.import_tensorflow_quietly()
    worker = Worker(
        name=name,
        device=DeviceExecutor(
            _backends(options["backends"]),
            threads=options["threads"],
            datasets=datasets,
            states=StateStore(options["state_dir"], options["max_state_size"]),
            tuner=Tuner.of_options(options["tuning_file"], options["tuning_level"]),
        ),
        datasets=datasets,
        policy=policy,
        allowance=Allowance(
            options["max_message_size"], options["max_handles"], options["max_memory"]
        ),
        audit_file=options["audit_log"],
        cache_bytes=options["cache_size"],
        max_sessions=options["max_sessions"],
    )
    asyncio.run(_serve(worker, credentials, options))
    # An op that is still running cannot be interrupted, and would hold up an orderly exit.
    os._exit(0)


async def _serve(worker: Worker, credentials: Credentials | None, options: dict[str, Any]) -> None:
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, _on_signal, stop)
    async with contextlib.AsyncExitStack() as stack:
        if driver := options["connect"]:
            await stack.enter_async_context(
                serving.dialling(worker, driver, credentials, options["timeout"])
            )
            click.echo(f"dialling {driver} as {worker.name}")
        else:
            address = options["listen"] or _DEFAULT_ADDRESS
            bound = await stack.enter_async_context(
                serving.listening(
                    worker,
                    address,
                    credentials,
                    any_driver=options["any_driver"],
                    timeout=options["timeout"],
                )
            )
            click.echo(f"{READY}{bound}")
        await stop.wait()
        _log.info("Finishing the calls under way. A second signal stops at once.")
        await worker.drain(options["drain_timeout"])


def _on_signal(stop: asyncio.Event) -> None:
    if stop.is_set():
        os._exit(1)
    stop.set()


def _exit_when_stdin_closes() -> None:
    while os.read(sys.stdin.fileno(), 1024):
        pass
    os._exit(0)


def _check_exposure(
    listen: Address | None, connect: Address | None, credentials: Credentials | None, insecure: bool
) -> None:
    if listen and connect:
        raise click.UsageError("Give either --listen or --connect.")
    address = listen or connect
    if address and not (address.is_loopback or credentials or insecure):
        raise click.UsageError(
            f"{address} is not loopback, and without TLS anyone there could run programs on this "
            "worker. Give --credentials (see `fedra certs`), or --insecure."
        )


def _name(
    given: str | None, credentials: Credentials | None, connect: Address | None
) -> str | None:
    if credentials and given not in (None, credentials.name):
        raise click.UsageError(
            f"The certificate is for {credentials.name}, not {given}. Leave out --name."
        )
    name = credentials.name if credentials else given
    # A driver knows a worker that dials by its name alone.
    return name or (f"worker-{secrets.token_hex(4)}" if connect else None)


def _datasets(
    files: Sequence[str], client_columns: Sequence[str], csv: CsvOptions, worker: str | None
) -> dict[str, Table]:
    paths: dict[str, str] = {}
    for entry in files:
        name, _, path = entry.partition("=")
        if not (name and path) or name in paths:
            raise click.BadParameter(
                f"{entry!r} should be NAME=FILE, with a name of its own.", param_hint="--data"
            )
        paths[name] = path
    columns: dict[str | None, str] = {}
    for entry in client_columns:
        name, _, column = entry.partition("=")
        key, column = (name, column) if column and name in paths else (None, entry)
        if columns.setdefault(key, column) != column:
            raise click.BadParameter(
                "A dataset can have only one. Write NAME=COLUMN for each.",
                param_hint="--client-column",
            )
    return {
        name: read_table(Path(path).expanduser(), columns.get(name, columns.get(None)), csv, worker)
        for name, path in paths.items()
    }


def _backends(text: str | None) -> tuple[Backend, ...]:
    backends = registry.to_backends(None if text is None else listed(text))
    if not registry.available(backends):
        raise click.BadParameter("None of these is available.", param_hint="--backends")
    return backends


def _digest_of_program(path: Path) -> str:
    stored = storage.read(path)
    if not isinstance(stored, Computation):
        raise click.BadParameter(
            f"{path} holds a type or a value, not a computation.", param_hint="--approve"
        )
    return stored.definition.digest
