"""`fedra worker`: the process that a site runs.

It puts a `Worker` together from groups of options, each in a module of this package, and serves
drivers until it gets a signal.
"""

import asyncio
import contextlib
import functools
import logging
import os
import signal
import sys
import tempfile
import threading
from pathlib import Path
from typing import Any

import click
import uvloop
from click.core import ParameterSource

from fedra.cli.parameters import FILE
from fedra.cli.worker.reloading import Reloader
from fedra.cli.worker.settings import OPTIONS, Groups, Settings
from fedra.executors import tasks
from fedra.worker.audit import AuditFile
from fedra.worker.budget import Budget
from fedra.worker.ledger import Ledger
from fedra.worker.worker import Worker

_log = logging.getLogger("fedra.worker")


@click.command("worker", params=[*OPTIONS])
@click.option(
    "--config",
    type=FILE,
    help="A YAML file with any of these options, and with those of each dataset and each driver.",
)
@click.option("--check", is_flag=True, help="Only check the options and read the data.")
@click.option("--until-stdin-closes", is_flag=True, hidden=True)
def command(config: Path | None, check: bool, until_stdin_closes: bool, **values: Any) -> None:
    """Run the clients' part of computations for drivers, on data that stays here.

    SIGHUP has it read its --config, data, approved files and credentials again.
    """
    source_of = click.get_current_context().get_parameter_source
    flags = {
        name: x for name, x in values.items() if source_of(name) is not ParameterSource.DEFAULT
    }
    read = functools.partial(Settings.read, config and config.absolute(), values, flags)
    if check:
        _check(read())
        return
    # Reading the data takes a while, and the signal must not end the worker then.
    is_reload_asked = asyncio.Event()
    signal.signal(signal.SIGHUP, lambda *_: is_reload_asked.set())
    if until_stdin_closes:
        threading.Thread(target=_exit_when_stdin_closes, daemon=True).start()
    settings, audit_file, standard_error = read(), AuditFile(), os.dup(2)
    groups = settings.groups()
    with settings.file.locating():
        logs = groups.reporting.opened(standard_error)
        logs.use(audit_file)
        worker = _worker(settings, groups, audit_file)
    reloader = Reloader(worker, groups.endpoint, read, settings, logs, standard_error)
    uvloop.run(_serve(worker, groups, reloader, is_reload_asked))
    # An op that is still running cannot be interrupted, and would hold up an orderly exit.
    os._exit(0)


def _check(settings: Settings) -> None:
    groups = settings.groups()
    with settings.file.locating(), tempfile.TemporaryDirectory() as scratch:
        groups.reporting.check()
        ledger = Ledger(Path(scratch)) if groups.device.state_dir else None
        settings.site(groups.endpoint.worker_name(), ledger)
    click.echo("The options and the data are in order.")


def _worker(settings: Settings, groups: Groups, audit_file: AuditFile) -> Worker:
    name, limits, folder = groups.endpoint.worker_name(), groups.limits, groups.device.state_dir
    budget = Budget(limits.max_message_size, limits.max_handles, limits.max_memory)
    ledger = Ledger(folder) if folder else None
    return Worker(
        name=name,
        site=settings.site(name, ledger),
        device=groups.device.executor(limits.max_state_size, budget.programs),
        budget=budget,
        ledger=ledger,
        notary=groups.endpoint.notary(),
        audit_file=audit_file,
        patience=groups.drain_timeout,
        cache_bytes=limits.cache_size,
        max_sessions=limits.max_sessions,
    )


async def _serve(
    worker: Worker, groups: Groups, reloader: Reloader, is_reload_asked: asyncio.Event
) -> None:
    stop, loop = asyncio.Event(), asyncio.get_running_loop()
    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, _on_signal, stop)
    loop.add_signal_handler(signal.SIGHUP, is_reload_asked.set)
    async with contextlib.AsyncExitStack() as stack:
        if address := groups.reporting.metrics:
            from fedra.worker import metrics  # Its library loads slowly.

            bound = await stack.enter_async_context(metrics.serving(worker, address))
            _log.info("Metrics are at http://%s/metrics.", bound)
        await stack.enter_async_context(groups.endpoint.serving(worker))
        reloading = asyncio.create_task(reloader.run(is_reload_asked))
        await stop.wait()
        _log.info("Finishing the calls under way. A second signal stops at once.")
        await tasks.cancel([reloading])
        await worker.drain(groups.drain_timeout)


def _on_signal(stop: asyncio.Event) -> None:
    if stop.is_set():
        os._exit(1)
    stop.set()


def _exit_when_stdin_closes() -> None:
    while os.read(sys.stdin.fileno(), 1024):
        pass
    os._exit(0)
