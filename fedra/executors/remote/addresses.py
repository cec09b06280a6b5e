"""Parses and classifies `HOST:PORT` addresses, on a driver or a worker."""

import ipaddress
import re

import attrs


@attrs.frozen
class Address:
    """A host and a port. As text, an IPv6 host is in brackets, as in `[::1]:7001`."""

    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> "Address":
        match = re.fullmatch(r"(?:\[([0-9A-Fa-f:.]+)\]|([\w.-]+)):(\d{1,5})", str(text).strip())
        if match is None or int(match[3]) >= 2**16:
            raise ValueError(f"{text!r} is not an address. Write HOST:PORT, as in 127.0.0.1:7001.")
        return cls(match[1] or match[2], int(match[3]))

    @property
    def is_loopback(self) -> bool:
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host == "localhost"

    @property
    def wildcard_version(self) -> int | None:
        """The IP version, if the host stands for every interface: 4 for 0.0.0.0, and 6 for ::."""
        try:
            host = ipaddress.ip_address(self.host)
        except ValueError:
            return None
        return host.version if host.is_unspecified else None

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"
