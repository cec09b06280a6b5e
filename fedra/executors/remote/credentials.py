"""The TLS credentials of a driver or a worker, and the role and name in a certificate.

A certificate has the DNS name `NAME.ROLE.fedra.invalid`. It names no real host, so that its holder
can move or sit behind a tunnel, and so that it works whichever end opens the connection.
"""

import asyncio
import re
import ssl
from collections.abc import Iterable
from pathlib import Path
from typing import Literal

import attrs
import grpc

from fedra.errors import RefusedError, WorkerError
from fedra.executors.remote.addresses import Address
from fedra.paths import FilePath

Role = Literal["driver", "worker"]

# The names that Kubernetes gives these files.
AUTHORITY_FILE, CERTIFICATE_FILE, KEY_FILE = "ca.crt", "tls.crt", "tls.key"
NAME_PATTERN = r"[a-z0-9](?:[a-z0-9-]{0,61}[a-z0-9])?"


def checked_name(name: str) -> str:
    if not re.fullmatch(NAME_PATTERN, name):
        raise ValueError(
            f"{name!r} cannot name a worker or a driver. Use up to 63 lower-case letters, digits "
            "and inner hyphens, as in st-marys."
        )
    return name


def dns_name(name: str, role: Role) -> str:
    return f"{name}.{role}.fedra.invalid"


def name_among(dns_names: Iterable[str], role: Role) -> str | None:
    """The holder's name, from the first of a certificate's DNS names that has this role."""
    pattern = f"({NAME_PATTERN}){re.escape(dns_name('', role))}"
    for text in dns_names:
        if match := re.fullmatch(pattern, text):
            return match[1]
    return None


@attrs.frozen
class Credentials:
    """A folder with the authority's certificate and, unless `name` is None, the holder's own."""

    folder: Path
    name: str | None

    @classmethod
    def read(cls, folder: FilePath, role: Role, *, must_identify: bool = True) -> "Credentials":
        """Checks a folder. Unless `must_identify`, it may have only the authority's certificate."""
        folder = Path(folder).expanduser()
        own_files = [CERTIFICATE_FILE, KEY_FILE]
        is_identified = must_identify or any((folder / file).exists() for file in own_files)
        required = [AUTHORITY_FILE]
        if is_identified:
            required += own_files
        for file in required:
            if not (folder / file).is_file():
                raise ValueError(
                    f"There is no {folder / file}. "
                    f"Give a folder that `fedra certs` made for a {role}."
                )
        try:
            credentials = cls(folder, _own_name(folder, role) if is_identified else None)
            credentials._ssl_context()
        except (ssl.SSLError, PermissionError) as error:
            raise ValueError(
                f"The credentials in {folder} are damaged, unreadable "
                f"or do not belong together: {error}"
            ) from None
        return credentials

    def for_channel(self) -> grpc.ChannelCredentials:
        own = self._key_and_certificate() if self.name else ()
        return grpc.ssl_channel_credentials((self.folder / AUTHORITY_FILE).read_bytes(), *own)

    def for_server(self, *, is_mutual: bool) -> grpc.ServerCredentials:
        authority = (self.folder / AUTHORITY_FILE).read_bytes() if is_mutual else None
        return grpc.ssl_server_credentials(
            [self._key_and_certificate()], authority, require_client_auth=is_mutual
        )

    async def name_at(self, address: Address, role: Role) -> str:
        """The name in the certificate of whoever listens at an address.

        This makes a TLS connection of its own. gRPC can insist on a name, but it does not show the
        connecting end the certificate, or say why a handshake failed.
        """
        try:
            reader, writer = await asyncio.open_connection(
                address.host, address.port, ssl=self._ssl_context()
            )
        except ssl.SSLCertVerificationError as error:
            raise RefusedError(
                f"The certificate at {address} is not one that {self.folder / AUTHORITY_FILE} "
                f"vouches for: {error.verify_message}."
            ) from None
        except (ssl.SSLError, ConnectionResetError):
            raise WorkerError(
                f"{address} did not answer with TLS. Give both ends credentials, or neither."
            ) from None
        except OSError as error:
            raise WorkerError(f"Cannot reach {address}: {error.strerror or error}.") from None
        try:
            names = writer.get_extra_info("peercert").get("subjectAltName", ())
            name = name_among((text for kind, text in names if kind == "DNS"), role)
            if name is None:
                raise RefusedError(f"The certificate at {address} is not a {role}'s.")
            # In TLS 1.3 a server turns a client's certificate down only after the handshake.
            if not await _has_data(reader):
                raise RefusedError(
                    f"The {role} at {address} did not accept this end's certificate, "
                    "or its lack of one. Use credentials from the same authority."
                )
            return name
        finally:
            writer.transport.abort()

    def _key_and_certificate(self) -> tuple[bytes, bytes]:
        return (self.folder / KEY_FILE).read_bytes(), (self.folder / CERTIFICATE_FILE).read_bytes()

    def _ssl_context(self) -> ssl.SSLContext:
        context = ssl.create_default_context(cafile=self.folder / AUTHORITY_FILE)
        context.check_hostname = False
        context.set_alpn_protocols(["h2"])
        if self.name:
            context.load_cert_chain(
                self.folder / CERTIFICATE_FILE, self.folder / KEY_FILE, password=""
            )
        return context


async def _has_data(reader: asyncio.StreamReader) -> bool:
    try:
        return bool(await reader.read(1))
    except OSError:
        return False


def _own_name(folder: Path, role: Role) -> str:
    from cryptography import x509  # It is slow to import, and only TLS needs it.

    path = folder / CERTIFICATE_FILE
    try:
        extensions = x509.load_pem_x509_certificate(path.read_bytes()).extensions
        names = extensions.get_extension_for_class(x509.SubjectAlternativeName).value
        name = name_among(names.get_values_for_type(x509.DNSName), role)
    except (ValueError, x509.ExtensionNotFound):
        name = None
    if name is None:
        raise ValueError(
            f"{path} is not a {role}'s certificate. Make one with `fedra certs --{role} NAME`."
        )
    return name
