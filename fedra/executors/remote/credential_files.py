"""Reads the files of a credentials folder, and checks that they are whole and belong together."""

import contextlib
import ssl
from collections.abc import Iterator, Mapping
from pathlib import Path

import grpc

from fedra.executors.remote.trust import Authority, Certificate

# The names that Kubernetes gives these files.
AUTHORITY_FILE, CERTIFICATE_FILE, KEY_FILE = "ca.crt", "tls.crt", "tls.key"
REVOCATIONS_FILE = "ca.crl"

_FILES = (AUTHORITY_FILE, CERTIFICATE_FILE, KEY_FILE, REVOCATIONS_FILE)


class CredentialFiles:
    """What a folder held at one moment. Later changes on disk have no effect on it.

    Attributes:
        chain: The holder's certificate and then any intermediate ones. It is empty if the holder
            has none.
        client_context: For TLS connections that do not go through gRPC.
    """

    def __init__(self, folder: Path, contents: Mapping[str, bytes]) -> None:
        self._folder, self._contents = folder, contents
        self.authority = authority_in(folder, contents)
        self.chain: list[Certificate] = []
        if CERTIFICATE_FILE in contents:
            with blaming(folder / CERTIFICATE_FILE):
                self.chain = Certificate.all_in(contents[CERTIFICATE_FILE])
        self.client_context = self._new_client_context()
        if self.have_changed():  # The module `ssl` takes only paths, so it has read them again.
            raise ValueError(f"The files in {folder} changed while they were read. Try again.")

    @classmethod
    def read(cls, folder: Path, holder: str, *, must_identify: bool) -> "CredentialFiles":
        contents = contents_of(folder)
        required = [AUTHORITY_FILE]
        if must_identify or CERTIFICATE_FILE in contents or KEY_FILE in contents:
            required += [CERTIFICATE_FILE, KEY_FILE]
        for file in required:
            if file not in contents:
                raise ValueError(
                    f"There is no {folder / file}. "
                    f"Give a folder that `fedra certs` made for a {holder}."
                )
        return cls(folder, contents)

    @property
    def key(self) -> bytes:
        return self._contents[KEY_FILE]

    def have_changed(self) -> bool:
        return contents_of(self._folder) != self._contents

    def for_channel(self, peer: Certificate) -> grpc.ChannelCredentials:
        """Credentials that accept only this very certificate from the other end.

        gRPC knows nothing of revocation. If it trusted the authority, it would also accept a
        revoked certificate that has the same name as the one that was checked.
        """
        own = (self.key, self._contents[CERTIFICATE_FILE]) if self.chain else ()
        return grpc.ssl_channel_credentials(peer.pem, *own)

    def for_server(self, *, is_mutual: bool) -> grpc.ServerCertificateConfiguration:
        return grpc.ssl_server_certificate_configuration(
            [(self.key, self._contents[CERTIFICATE_FILE])],
            self._contents[AUTHORITY_FILE] if is_mutual else None,
        )

    def _new_client_context(self) -> ssl.SSLContext:
        folder = self._folder
        try:
            context = ssl.create_default_context(cafile=folder / AUTHORITY_FILE)
            if self.chain:
                context.load_cert_chain(folder / CERTIFICATE_FILE, folder / KEY_FILE, password="")
        except OSError as error:
            raise ValueError(
                f"The credentials in {folder} are damaged, unreadable "
                f"or do not belong together: {error}"
            ) from None
        context.check_hostname = False
        context.set_alpn_protocols(["h2"])
        return context


def contents_of(folder: Path) -> dict[str, bytes]:
    """Those of a credentials folder's files that exist, by name."""
    contents = {}
    for file in _FILES:
        with blaming(folder / file), contextlib.suppress(FileNotFoundError, NotADirectoryError):
            contents[file] = (folder / file).read_bytes()
    return contents


def authority_in(folder: Path, contents: Mapping[str, bytes]) -> Authority:
    with blaming(folder / AUTHORITY_FILE):
        certificates = Certificate.all_in(contents[AUTHORITY_FILE])
    with blaming(folder / REVOCATIONS_FILE):
        return Authority(certificates, contents.get(REVOCATIONS_FILE))


@contextlib.contextmanager
def blaming(path: Path) -> Iterator[None]:
    """Turns a failure to read or parse a file into a `ValueError` that names the file."""
    try:
        yield
    except OSError as error:
        raise ValueError(f"{path} is unreadable: {error.strerror or error}.") from None
    except ValueError as error:
        raise ValueError(f"{path} is damaged, or is the wrong file. {error} Replace it.") from None
