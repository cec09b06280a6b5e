"""Network addresses."""

import ipaddress
import re

import attrs


@attrs.frozen
class Address:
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
        """The version of IP, if the host stands for every interface: 4 for 0.0.0.0, 6 for ::."""
        try:
            host = ipaddress.ip_address(self.host)
        except ValueError:
            return None
        return host.version if host.is_unspecified else None

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"
