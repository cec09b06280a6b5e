"""The options that say how a worker connects to drivers: its address, proxy and credentials."""

import contextlib
import secrets
from collections.abc import AsyncIterator, Callable
from pathlib import Path

import attrs
import click

from fedra.attributes import cached_property
from fedra.cli.parameters import FOLDER, option_group, seconds_option
from fedra.data.site_functions.secure_steps import Notary
from fedra.executors.context import DEFAULT_TIMEOUT
from fedra.executors.remote.addresses import Address
from fedra.executors.remote.credentials import Credentials, checked_name
from fedra.executors.remote.proxies import Proxy
from fedra.runtime.launching import READY
from fedra.worker.dialling import dialling
from fedra.worker.serving import listening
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
    proxy: str | None = attrs.field(default=None, repr=False)  # It may hold a password.
    require_signed_peers: bool = False

    def __attrs_post_init__(self) -> None:
        if self.listen and self.connect:
            raise click.UsageError("Give either --listen or --connect.")
        if self.any_driver and (self.connect or not self.credentials):
            raise click.UsageError("--any-driver is for a worker that listens with --credentials.")
        if self.proxy and not self.connect:
            raise click.UsageError("--proxy is for a worker that dials, with --connect.")
        if self.require_signed_peers and not self.credentials:
            raise click.UsageError("--require-signed-peers needs --credentials.")
        proxy = self._given_proxy
        for address in (self.listen, self.connect, proxy.address if proxy else None):
            if address and not (address.is_loopback or self.credentials or self.insecure):
                raise click.UsageError(
                    f"{address} is not loopback, and without TLS anyone there could run programs "
                    "on this worker. Give --credentials (see `fedra certs`), or --insecure."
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

    def notary(self) -> Notary | None:
        """What signs this worker's keys in a secure sum, and checks those of its peers."""
        if self._tls is None:
            return None
        from fedra.executors.remote.signatures import CertifiedNotary  # It loads slowly.

        return CertifiedNotary(self._tls, self.require_signed_peers)

    def reread(self) -> Callable[[], None]:
        """Checks the credentials folder again, and gives a function that puts it in force.

        Call that function on the event loop. New connections then use the new credentials, and
        sessions go on, except those with a driver whose certificate is now revoked.

        Raises:
            ValueError: If the folder will not do. The old credentials stay in force.
        """
        return self._tls.reread() if self._tls else lambda: None

    @contextlib.asynccontextmanager
    async def serving(self, worker: Worker) -> AsyncIterator[None]:
        """Listens or dials within the block, and says so on stdout."""
        with self._tls.upkeep() if self._tls else contextlib.nullcontext():
            if self.connect:
                proxy = self._given_proxy or Proxy.from_environment(self.connect)
                async with dialling(worker, self.connect, self._tls, self.timeout, proxy):
                    click.echo(f"dialling {self.connect} as {worker.name}")
                    yield
            else:
                address = self.listen or _DEFAULT_ADDRESS
                async with listening(
                    worker, address, self._tls, any_driver=self.any_driver, timeout=self.timeout
                ) as bound:
                    click.echo(f"{READY}{bound}")
                    yield

    @property
    def _given_proxy(self) -> Proxy | None:
        try:
            return Proxy.parse(self.proxy) if self.proxy else None
        except ValueError as error:  # As the option's type, click could quote the password.
            raise click.BadParameter(str(error), param_hint="--proxy") from None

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
        "--proxy",
        metavar="URL",
        help="Dial through this HTTP proxy: http://[USER:PASSWORD@]HOST:PORT. By default, the "
        "one in https_proxy is used if the driver cannot be reached directly.",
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
        "--require-signed-peers",
        is_flag=True,
        help="Take part in a secure sum only if each of its workers signs its keys with a "
        "certificate from this worker's authority.",
    ),
    click.option(
        "--insecure", is_flag=True, help="Allow an address other than loopback without TLS."
    ),
    seconds_option(
        "--timeout", DEFAULT_TIMEOUT, "The silence after which a driver counts as gone."
    ),
)
