"""`fedra worker`: the process that a site runs.

It puts a `Worker` together from groups of options, each in a module of this package, and serves
drivers until it gets a signal.
"""

import asyncio
import logging
import os
import signal
import sys
import threading

import click
import uvloop

from fedra.cli.parameters import ReadFlags, read_options, seconds_option
from fedra.cli.worker.datasets import DataFiles, data_options
from fedra.cli.worker.device import Device, device_options
from fedra.cli.worker.endpoint import Endpoint, endpoint_options
from fedra.cli.worker.limits import Limits, limit_options
from fedra.cli.worker.rules import Rules, rule_options
from fedra.worker.budget import Budget
from fedra.worker.worker import Worker

_log = logging.getLogger("fedra.worker")


@click.command("worker")
@endpoint_options
@data_options
@read_options
@rule_options
@device_options
@limit_options
@seconds_option("--drain-timeout", 60.0, "How long calls get to finish after SIGTERM.")
@click.option(
    "--log-level",
    type=click.Choice(["debug", "info", "warning", "error"]),
    default="info",
    help="What to log.",
)
@click.option("--until-stdin-closes", is_flag=True, hidden=True)
def command(
    endpoint: Endpoint,
    data: DataFiles,
    reading: ReadFlags,
    rules: Rules,
    device: Device,
    limits: Limits,
    drain_timeout: float,
    log_level: str,
    until_stdin_closes: bool,
) -> None:
    """Run the clients' part of computations for drivers, on data that stays here."""
    # The log has a descriptor of its own, since number 2 is muted while TensorFlow is imported.
    stream = os.fdopen(os.dup(2), "w", errors="backslashreplace")
    logging.basicConfig(format="%(asctime)s %(levelname)s %(name)s: %(message)s", stream=stream)
    logging.getLogger("fedra").setLevel(log_level.upper())
    if until_stdin_closes:
        threading.Thread(target=_exit_when_stdin_closes, daemon=True).start()
    name = endpoint.worker_name()
    datasets = data.read(reading, name)
    policy = rules.policy(limits)
    budget = Budget(limits.max_message_size, limits.max_handles, limits.max_memory)
    worker = Worker(
        name=name,
        device=device.executor(datasets, limits.max_state_size, budget.programs),
        policy=policy,
        budget=budget,
        audit_file=rules.audit_log,
        cache_bytes=limits.cache_size,
        max_sessions=limits.max_sessions,
    )
    uvloop.run(_serve(worker, endpoint, drain_timeout))
    # An op that is still running cannot be interrupted, and would hold up an orderly exit.
    os._exit(0)


async def _serve(worker: Worker, endpoint: Endpoint, drain_timeout: float) -> None:
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, _on_signal, stop)
    async with endpoint.serving(worker):
        await stop.wait()
        _log.info("Finishing the calls under way. A second signal stops at once.")
        await worker.drain(drain_timeout)


def _on_signal(stop: asyncio.Event) -> None:
    if stop.is_set():
        os._exit(1)
    stop.set()


def _exit_when_stdin_closes() -> None:
    while os.read(sys.stdin.fileno(), 1024):
        pass
    os._exit(0)
