"""A certificate authority, which issues and revokes the certificates of drivers and workers.

`fedra certs` runs this, on the machine that keeps the authority's key.
"""

import contextlib
import datetime
import fcntl
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, rsa
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from fedra.executors.remote.credential_files import (
    AUTHORITY_FILE,
    CERTIFICATE_FILE,
    KEY_FILE,
    REVOCATIONS_FILE,
    authority_in,
    blaming,
    contents_of,
)
from fedra.executors.remote.credentials import Party, Role, dns_name
from fedra.executors.remote.trust import Authority, Certificate, number_of
from fedra.serialization.writing import write_atomically

PublicKey = ec.EllipticCurvePublicKey | rsa.RSAPublicKey

AUTHORITY_FOLDER = "authority"
_AUTHORITY_KEY_FILE = "ca.key"
_ISSUED_FILE = "issued.pem"
_AUTHORITY_DAYS = 3650
_CLOCK_SKEW = datetime.timedelta(hours=1)


class Issuer:
    """The authority in `FOLDER/authority`, with its private key. Get one from `opened`.

    Attributes:
        authority: What the authority's parties know of it: its certificate and its revocations.
        issued: The holder of each certificate that it is known to have issued, oldest first.
    """

    def __init__(self, folder: Path, key: ec.EllipticCurvePrivateKey) -> None:
        self._folder, self._own, self._key = folder, folder / AUTHORITY_FOLDER, key
        self.authority = authority_in(self._own, contents_of(self._own))
        self.certificate = self.authority.certificates[0]
        self.issued: list[Party] = []
        if (record := self._own / _ISSUED_FILE).exists():
            self._learn_of(certificates_in(record))
        # The first release kept no record, but the folders that it made may still be here.
        for path in sorted(folder.glob(f"*/{CERTIFICATE_FILE}")):
            with contextlib.suppress(ValueError):
                self._learn_of(certificates_in(path))

    @classmethod
    @contextlib.contextmanager
    def opened(cls, folder: Path) -> Iterator["Issuer"]:
        """Locks the authority, so that two commands cannot undo each other's revocations."""
        own = folder / AUTHORITY_FOLDER
        with contextlib.ExitStack() as stack:
            try:
                (own / AUTHORITY_FILE).stat()
                file = stack.enter_context((own / _AUTHORITY_KEY_FILE).open("rb"))
                key = serialization.load_pem_private_key(file.read(), None)
            except (OSError, ValueError, TypeError) as error:
                raise ValueError(
                    f"The authority in {own} is incomplete or damaged: {error}"
                ) from None
            if not isinstance(key, ec.EllipticCurvePrivateKey):
                raise ValueError(f"`fedra certs` did not make {own}. Use that authority's tools.")
            fcntl.flock(file, fcntl.LOCK_EX)
            yield cls(folder, key)

    @property
    def public_files(self) -> dict[str, bytes]:
        """What each party needs from the authority, by file name."""
        files = {AUTHORITY_FILE: self.certificate.pem}
        for revocations in self.authority.lists:
            files[REVOCATIONS_FILE] = revocations.public_bytes(serialization.Encoding.PEM)
        return files

    def issue(self, name: str, role: Role, days: int) -> None:
        """Writes a party's credentials, with a new key, into `FOLDER/NAME`."""
        key = new_key()
        certificate = self.certify(key.public_key(), name, role, days)
        own = {CERTIFICATE_FILE: certificate.pem, KEY_FILE: private_pem(key)}
        write_files(self._folder / name, self.public_files | own)

    def certify(self, key: PublicKey, name: str, role: Role, days: int) -> Certificate:
        for party in self.issued:
            certificate = party.certificate
            if self.authority.has_revoked(certificate) and certificate.parsed.public_key() == key:
                raise ValueError(
                    f"That key was in a certificate of {party} that is revoked. "
                    "Ask for a request with a new key."
                )
        # Either role may open the connection, so both get both usages. The DNS name gives the role.
        usages = [ExtendedKeyUsageOID.SERVER_AUTH, ExtendedKeyUsageOID.CLIENT_AUTH]
        certificate = Certificate(
            _certificate(named(name), key, days, is_authority=False)
            .issuer_name(self.certificate.parsed.subject)
            .add_extension(alternative_name(name, role), critical=False)
            .add_extension(x509.ExtendedKeyUsage(usages), critical=False)
            .add_extension(self._key_identifier, critical=False)
            .sign(self._key, hashes.SHA256())
        )
        self.record([certificate])
        return certificate

    def record(self, certificates: Iterable[Certificate]) -> None:
        """Adds certificates to the record, by which they can later be revoked by name."""
        self._learn_of(certificates)
        if self.issued:
            write_files(self._own, {_ISSUED_FILE: b"".join(p.certificate.pem for p in self.issued)})

    def revoke(self, serials: Iterable[int]) -> list[Path]:
        """Signs a new revocation list. Gives the parties' folders here, which each get a copy."""
        now, old = datetime.datetime.now(datetime.UTC), self.authority.lists
        dates = {entry.serial_number: entry.revocation_date_utc for each in old for entry in each}
        builder = (
            x509.CertificateRevocationListBuilder()
            .issuer_name(self.certificate.parsed.subject)
            .last_update(now - _CLOCK_SKEW)
            # Lists are passed on by hand, so none is promised before the authority's end.
            .next_update(max(self.certificate.expires, now))
            .add_extension(x509.CRLNumber(max(map(number_of, old), default=0) + 1), critical=False)
            .add_extension(self._key_identifier, critical=False)
        )
        for serial, date in (dict.fromkeys(serials, now) | dates).items():
            entry = x509.RevokedCertificateBuilder().serial_number(serial).revocation_date(date)
            builder = builder.add_revoked_certificate(entry.build())
        pem = builder.sign(self._key, hashes.SHA256()).public_bytes(serialization.Encoding.PEM)
        self.authority = Authority(self.authority.certificates, pem)
        parties = [
            path.parent
            for path in sorted(self._folder.glob(f"*/{AUTHORITY_FILE}"))
            if path.parent != self._own and path.read_bytes() == self.certificate.pem
        ]
        for folder in (self._own, *parties):
            write_files(folder, {REVOCATIONS_FILE: pem})
        return parties

    @property
    def _key_identifier(self) -> x509.AuthorityKeyIdentifier:
        return x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key())

    def _learn_of(self, certificates: Iterable[Certificate]) -> None:
        known = {party.certificate for party in self.issued}
        for certificate in certificates:
            party = Party.holding(certificate, "driver", "worker")
            if party and certificate not in known and self.authority.has_issued(certificate):
                self.issued.append(party)
        self.issued.sort(key=lambda party: party.certificate.starts)


def create_authority(folder: Path) -> None:
    """Writes a new authority's certificate and private key into a new folder."""
    key = new_key()
    name = named(f"Fedra authority {x509.random_serial_number() % 2**32:08x}")
    certificate = Certificate(
        _certificate(name, key.public_key(), _AUTHORITY_DAYS, is_authority=True)
        .issuer_name(name)
        .sign(key, hashes.SHA256())
    )
    _write_folder(folder, {AUTHORITY_FILE: certificate.pem, _AUTHORITY_KEY_FILE: private_pem(key)})


def certificates_in(path: Path) -> list[Certificate]:
    with blaming(path):
        return Certificate.all_in(path.read_bytes())


def new_key() -> ec.EllipticCurvePrivateKey:
    return ec.generate_private_key(ec.SECP256R1())


def named(name: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, name)])


def alternative_name(name: str, role: Role) -> x509.SubjectAlternativeName:
    return x509.SubjectAlternativeName([x509.DNSName(dns_name(name, role))])


def private_pem(key: ec.EllipticCurvePrivateKey) -> bytes:
    return key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )


def write_files(folder: Path, files: Mapping[str, bytes]) -> None:
    """Writes each file atomically. Only its owner can read a new folder, or a new key."""
    if not folder.exists():
        _write_folder(folder, files)
        return
    for name, content in files.items():
        if name.endswith(".key"):
            (folder / name).touch(0o600)  # The file that replaces it takes over its mode.
        write_atomically(folder / name, [content])


def _certificate(
    subject: x509.Name, key: PublicKey, days: int, *, is_authority: bool
) -> x509.CertificateBuilder:
    now = datetime.datetime.now(datetime.UTC)
    usage = x509.KeyUsage(
        digital_signature=not is_authority,
        key_cert_sign=is_authority,
        crl_sign=is_authority,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        encipher_only=False,
        decipher_only=False,
    )
    return (
        x509.CertificateBuilder()
        .subject_name(subject)
        .public_key(key)
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - _CLOCK_SKEW)
        .not_valid_after(now + datetime.timedelta(days=days))
        .add_extension(
            x509.BasicConstraints(is_authority, 0 if is_authority else None), critical=True
        )
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key), critical=False)
        .add_extension(usage, critical=True)
    )


def _write_folder(folder: Path, files: Mapping[str, bytes]) -> None:
    """Creates a folder of files atomically. Only its owner can read it."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent, ignore_cleanup_errors=True) as draft:
        for name, content in files.items():
            Path(draft, name).touch(0o600)
            Path(draft, name).write_bytes(content)
        Path(draft).rename(folder)
