"""HTTP proxies, through which a worker can dial its driver by asking for a tunnel with CONNECT."""

import asyncio
import base64
import contextlib
import ipaddress
import logging
import re
import urllib.parse
import urllib.request

import attrs

from fedra.errors import RefusedError, WorkerError
from fedra.executors.remote.addresses import Address

_log = logging.getLogger("fedra.worker")


@attrs.frozen
class Proxy:
    """An HTTP proxy. Its password is in no text that this class gives out, except the header.

    Attributes:
        authorization: The header line with the user's name and password, if there are any.
        is_fallback: Whether it is only for a driver that cannot be reached directly.
    """

    address: Address
    authorization: str | None = attrs.field(default=None, repr=False)
    is_fallback: bool = False

    @classmethod
    def parse(cls, url: str) -> "Proxy":
        try:
            parts = urllib.parse.urlsplit(url if "://" in url else f"http://{url}")
            address = Address.parse(str(Address(parts.hostname or "", parts.port or 80)))
        except ValueError:  # Its text may quote the password.
            raise _not_a_proxy() from None
        if parts.scheme != "http" or parts.path.strip("/") or parts.query or parts.fragment:
            raise _not_a_proxy()
        if parts.username is None:
            return cls(address)
        login = urllib.parse.unquote_to_bytes(f"{parts.username}:{parts.password or ''}")
        return cls(address, f"Proxy-Authorization: Basic {base64.b64encode(login).decode()}")

    @classmethod
    def from_environment(cls, target: Address) -> "Proxy | None":
        """The proxy that `https_proxy` and `no_proxy` give for an address, if any.

        These are often set for other programs, on a machine that reaches its driver directly. So
        the proxy is only a fallback, and one that Fedra cannot use is not an error.
        """
        settings = urllib.request.getproxies_environment()
        if "https" not in settings or target.is_loopback or _is_exempt(target, settings):
            return None
        try:
            return attrs.evolve(cls.parse(settings["https"]), is_fallback=True)
        except ValueError as error:
            _log.warning("The variable https_proxy is ignored. %s", error)
            return None

    def channel_options(self, target: Address) -> list[tuple[str, str]]:
        """The options with which a gRPC channel to this proxy becomes a tunnel to the target.

        gRPC derives these from `grpc.http_proxy`, but then lets `no_proxy` overrule the choice.
        """
        options = [("grpc.http_connect_server", str(target))]
        if self.authorization:
            options.append(("grpc.http_connect_headers", self.authorization.replace(": ", ":")))
        return options

    async def tunnel_to(self, target: Address) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        try:
            reader, writer = await asyncio.open_connection(self.address.host, self.address.port)
        except OSError as error:
            raise WorkerError(
                f"Cannot reach {self}: {error.strerror or error}. Check {self._setting}."
            ) from None
        try:
            lines = [f"CONNECT {target} HTTP/1.1", f"Host: {target}", self.authorization]
            writer.write("".join(f"{line}\r\n" for line in lines if line).encode() + b"\r\n")
            self._require_success(await _status_from(reader), target)
        except BaseException:
            writer.transport.abort()
            raise
        return reader, writer

    def __str__(self) -> str:
        return f"the proxy at {self.address}"

    @property
    def _setting(self) -> str:
        return "https_proxy" if self.is_fallback else "--proxy"

    def _require_success(self, status: int | None, target: Address) -> None:
        subject = f"The proxy at {self.address}"
        if status is None:
            raise WorkerError(f"{subject} did not answer with HTTP. Check {self._setting}.")
        if status == 407:
            fault = "did not accept the" if self.authorization else "needs a"
            raise RefusedError(
                f"{subject} {fault} user name and password (HTTP 407). Give them in "
                f"{self._setting}, as in http://USER:PASSWORD@{self.address}. Only Basic "
                "authentication is supported."
            )
        if 300 <= status < 500:
            raise RefusedError(
                f"{subject} does not allow a tunnel to {target} (HTTP {status}). Ask its "
                "administrator to allow CONNECT to that host and port. Many allow only port 443."
            )
        if not 200 <= status < 300:
            raise WorkerError(
                f"{subject} cannot reach {target} (HTTP {status}). "
                "Check that a driver listens there."
            )


async def _status_from(reader: asyncio.StreamReader) -> int | None:
    """The status code of an HTTP response. Its text is not shown, since it may echo the request."""
    try:
        head = await reader.readuntil(b"\r\n\r\n")
    except (OSError, asyncio.IncompleteReadError, asyncio.LimitOverrunError):
        return None
    match = re.match(rb"HTTP/1\.\d (\d{3})\b", head)
    return int(match[1]) if match else None


def _is_exempt(target: Address, settings: dict[str, str]) -> bool:
    """Whether `no_proxy` has the target's name, one of its domains, its address or its network."""
    for entry in settings.get("no", "").split(","):
        with contextlib.suppress(ValueError):
            network = ipaddress.ip_network(entry.strip(), strict=False)
            if ipaddress.ip_address(target.host) in network:
                return True
    return urllib.request.proxy_bypass_environment(str(target), settings)  # type: ignore[attr-defined]


def _not_a_proxy() -> ValueError:
    return ValueError(
        "That is not the URL of an HTTP proxy. Write http://HOST:PORT or "
        "http://USER:PASSWORD@HOST:PORT, with %2F for a / in the password, and so on."
    )
