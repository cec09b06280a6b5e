"""Makes a certificate authority, and the credentials that it issues to drivers and workers.

`fedra certs` runs this, on the machine that keeps the authority's key.
"""

import datetime
import tempfile
from collections.abc import Mapping
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from fedra.executors.remote.credentials import (
    AUTHORITY_FILE,
    CERTIFICATE_FILE,
    KEY_FILE,
    Role,
    dns_name,
)

AUTHORITY_FOLDER = "authority"
_AUTHORITY_KEY_FILE = "ca.key"
_AUTHORITY_DAYS = 3650


def create_authority(folder: Path) -> None:
    """Writes a new authority's certificate and private key into a new folder."""
    key = ec.generate_private_key(ec.SECP256R1())
    name = _named(f"Fedra authority {x509.random_serial_number() % 2**32:08x}")
    certificate = (
        _certificate(name, key, _AUTHORITY_DAYS, is_authority=True)
        .issuer_name(name)
        .sign(key, hashes.SHA256())
    )
    _write_folder(
        folder, {AUTHORITY_FILE: _pem(certificate), _AUTHORITY_KEY_FILE: _private_pem(key)}
    )


def issue(authority: Path, folder: Path, name: str, role: Role, days: int) -> None:
    """Writes the credentials of one driver or worker into a new folder, valid for `days`."""
    try:
        issuer = x509.load_pem_x509_certificate((authority / AUTHORITY_FILE).read_bytes())
        signer = serialization.load_pem_private_key(
            (authority / _AUTHORITY_KEY_FILE).read_bytes(), None
        )
    except (OSError, ValueError) as error:
        raise ValueError(
            f"The authority in {authority} is incomplete or damaged: {error}"
        ) from None
    assert isinstance(signer, ec.EllipticCurvePrivateKey)
    key = ec.generate_private_key(ec.SECP256R1())
    # Either role may open the connection, so both get both usages. The DNS name gives the role.
    usages = [ExtendedKeyUsageOID.SERVER_AUTH, ExtendedKeyUsageOID.CLIENT_AUTH]
    certificate = (
        _certificate(_named(name), key, days, is_authority=False)
        .issuer_name(issuer.subject)
        .add_extension(
            x509.SubjectAlternativeName([x509.DNSName(dns_name(name, role))]), critical=False
        )
        .add_extension(x509.ExtendedKeyUsage(usages), critical=False)
        .add_extension(
            x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key()), critical=False
        )
        .sign(signer, hashes.SHA256())
    )
    _write_folder(
        folder,
        {
            AUTHORITY_FILE: _pem(issuer),
            CERTIFICATE_FILE: _pem(certificate),
            KEY_FILE: _private_pem(key),
        },
    )


def _certificate(
    subject: x509.Name, key: ec.EllipticCurvePrivateKey, days: int, *, is_authority: bool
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
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - datetime.timedelta(hours=1))  # Clocks differ.
        .not_valid_after(now + datetime.timedelta(days=days))
        .add_extension(
            x509.BasicConstraints(is_authority, 0 if is_authority else None), critical=True
        )
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
        .add_extension(usage, critical=True)
    )


def _named(name: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, name)])


def _pem(certificate: x509.Certificate) -> bytes:
    return certificate.public_bytes(serialization.Encoding.PEM)


def _private_pem(key: ec.EllipticCurvePrivateKey) -> bytes:
    return key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )


def _write_folder(folder: Path, files: Mapping[str, bytes]) -> None:
    """Creates a folder of files atomically. Only its owner can read it."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent, ignore_cleanup_errors=True) as draft:
        for name, content in files.items():
            Path(draft, name).touch(0o600)
            Path(draft, name).write_bytes(content)
        Path(draft).rename(folder)
