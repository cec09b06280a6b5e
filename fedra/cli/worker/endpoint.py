"""The options that say how a worker connects to drivers: its address, name and credentials."""

import contextlib
import secrets
from collections.abc import AsyncIterator
from pathlib import Path

import attrs
import click

from fedra.attributes import cached_property
from fedra.cli.parameters import FOLDER, option_group, seconds_option
from fedra.executors.context import DEFAULT_TIMEOUT
from fedra.executors.remote.addresses import Address
from fedra.executors.remote.credentials import Credentials, checked_name
from fedra.runtime.launching import READY
from fedra.worker import serving
from fedra.worker.worker import Worker

_DEFAULT_ADDRESS = Address("127.0.0.1", 7001)


@attrs.frozen(slots=False)
class Endpoint:
    listen: Address | None
    connect: Address | None
    name: str | None
    credentials: Path | None
    any_driver: bool
    insecure: bool
    timeout: float

    def __attrs_post_init__(self) -> None:
        if self.listen and self.connect:
            raise click.UsageError("Give either --listen or --connect.")
        if self.any_driver and (self.connect or not self.credentials):
            raise click.UsageError("--any-driver is for a worker that listens with --credentials.")
        address = self.listen or self.connect
        if address and not (address.is_loopback or self.credentials or self.insecure):
            raise click.UsageError(
                f"{address} is not loopback, and without TLS anyone there could run programs on "
                "this worker. Give --credentials (see `fedra certs`), or --insecure."
            )

    def worker_name(self) -> str | None:
        certified = self._tls.name if self._tls else None
        if self._tls and self.name not in (None, certified):
            raise click.UsageError(
                f"The certificate is for {certified}, not {self.name}. Leave out --name."
            )
        name = certified or self.name
        if self.connect and not name:  # A driver knows a worker that dials by its name alone.
            return f"worker-{secrets.token_hex(4)}"
        return name

    @contextlib.asynccontextmanager
    async def serving(self, worker: Worker) -> AsyncIterator[None]:
        """Listens or dials within the block, and says so on stdout."""
        if self.connect:
            async with serving.dialling(worker, self.connect, self._tls, self.timeout):
                click.echo(f"dialling {self.connect} as {worker.name}")
                yield
        else:
            address = self.listen or _DEFAULT_ADDRESS
            async with serving.listening(
                worker, address, self._tls, any_driver=self.any_driver, timeout=self.timeout
            ) as bound:
                click.echo(f"{READY}{bound}")
                yield

    def reread(self):  # TEMPORARY
        return lambda: None

    @cached_property
    def _tls(self) -> Credentials | None:
        return Credentials.read(self.credentials, "worker") if self.credentials else None


endpoint_options = option_group(
    "endpoint",
    Endpoint,
    click.option(
        "--listen",
        type=Address.parse,
        metavar="HOST:PORT",
        help=f"Where to wait for drivers. Port 0 picks one.  [default: {_DEFAULT_ADDRESS}]",
    ),
    click.option(
        "--connect",
        type=Address.parse,
        metavar="HOST:PORT",
        help="Dial a driver that listens, again and again, and open no port.",
    ),
    click.option(
        "--name",
        type=checked_name,
        metavar="NAME",
        help="What drivers call this worker. By default, the name in its certificate.",
    ),
    click.option(
        "--credentials",
        type=FOLDER,
        help="A folder that `fedra certs` made for a worker. Turns on mutual TLS.",
    ),
    click.option(
        "--any-driver", is_flag=True, help="With --credentials, admit drivers with no certificate."
    ),
    click.option(
        "--insecure", is_flag=True, help="Allow an address other than loopback without TLS."
    ),
    seconds_option(
        "--timeout", DEFAULT_TIMEOUT, "The silence after which a driver counts as gone."
    ),
)
