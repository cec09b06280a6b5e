"""X.509 certificates, and what an authority has said about them, at a driver or a worker."""

import datetime
import re
from collections.abc import Sequence

import attrs
from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.x509 import verification

_PEM_LIST = re.compile(rb"-----BEGIN X509 CRL-----.*?(?:-----END X509 CRL-----|\Z)", re.DOTALL)


@attrs.frozen
class Certificate:
    """A parsed certificate. Nothing about it has been checked."""

    parsed: x509.Certificate

    @classmethod
    def all_in(cls, pem: bytes) -> list["Certificate"]:
        """The certificates in PEM text. It raises `ValueError` if there is none."""
        try:
            return list(map(cls, x509.load_pem_x509_certificates(pem)))
        except (ValueError, x509.InvalidVersion):
            raise ValueError("It does not hold whole certificates in PEM format.") from None

    @classmethod
    def from_der(cls, der: bytes) -> "Certificate":
        return cls(x509.load_der_x509_certificate(der))

    @property
    def pem(self) -> bytes:
        return self.parsed.public_bytes(serialization.Encoding.PEM)

    @property
    def serial(self) -> str:
        return f"{self.parsed.serial_number:x}"

    @property
    def fingerprint(self) -> str:
        return self.parsed.fingerprint(hashes.SHA256()).hex()

    @property
    def starts(self) -> datetime.datetime:
        return self.parsed.not_valid_before_utc

    @property
    def expires(self) -> datetime.datetime:
        return self.parsed.not_valid_after_utc

    @property
    def dns_names(self) -> list[str]:
        return dns_names_in(self.parsed)

    def is_issued_by(self, issuer: "Certificate") -> bool:
        try:
            self.parsed.verify_directly_issued_by(issuer.parsed)
        except (ValueError, TypeError, InvalidSignature, UnsupportedAlgorithm):
            return False
        return True


class Authority:
    """The certificates that a party trusts, and the revocation lists that those have signed.

    Args:
        revocations: The content of a file of revocation lists, in PEM or DER format, if there is
            one. It raises `ValueError` for a list that is damaged, or that another has signed.
    """

    def __init__(
        self, certificates: Sequence[Certificate], revocations: bytes | None = None
    ) -> None:
        self.certificates = certificates
        self.lists = [] if revocations is None else revocation_lists_in(revocations)
        if not all(map(self._has_signed, self.lists)):
            raise ValueError("The authority did not sign this revocation list.")
        self._revoked = {
            (each.issuer, entry.serial_number) for each in self.lists for entry in each
        }

    @property
    def names(self) -> set[x509.Name]:
        return {each.parsed.subject for each in self.certificates}

    def has_issued(self, certificate: Certificate) -> bool:
        return any(map(certificate.is_issued_by, self.certificates))

    def has_revoked(self, certificate: Certificate) -> bool:
        return (certificate.parsed.issuer, certificate.parsed.serial_number) in self._revoked

    def is_behind(self, other: "Authority") -> bool:
        """Whether the other has a newer revocation list from an issuer that this one trusts."""
        return any(
            all(
                _edition(own) < _edition(theirs)
                for own in self.lists
                if own.issuer == theirs.issuer
            )
            for theirs in other.lists
            if theirs.issuer in self.names
        )

    def flaw_in(self, chain: Sequence[Certificate]) -> str | None:
        """Why a certificate, followed by any intermediate ones, cannot be trusted now."""
        if flaw := self.lapse_of(chain[0]):
            return flaw
        store = verification.Store([each.parsed for each in self.certificates])
        verifier = verification.PolicyBuilder().store(store).build_client_verifier()
        try:
            path = verifier.verify(chain[0].parsed, [each.parsed for each in chain[1:]]).chain
        except (verification.VerificationError, x509.UnsupportedGeneralNameType):
            return "is not one that the authority vouches for"
        if any(self.has_revoked(Certificate(each)) for each in path):
            return "comes from an issuer that has been revoked"
        return None

    def lapse_of(self, certificate: Certificate) -> str | None:
        """Why a certificate is not in force now, whoever issued it."""
        now = datetime.datetime.now(datetime.UTC)
        if self.has_revoked(certificate):
            return "has been revoked"
        if now > certificate.expires:
            return f"expired on {certificate.expires:%Y-%m-%d}"
        if now < certificate.starts:
            return f"is not valid until {certificate.starts:%Y-%m-%d %H:%M} UTC"
        return None

    def _has_signed(self, revocations: x509.CertificateRevocationList) -> bool:
        return any(
            each.parsed.subject == revocations.issuer
            and revocations.is_signature_valid(each.parsed.public_key())  # type: ignore[arg-type]
            for each in self.certificates
        )


def dns_names_in(signed: x509.Certificate | x509.CertificateSigningRequest) -> list[str]:
    try:
        names = signed.extensions.get_extension_for_class(x509.SubjectAlternativeName)
    except (
        ValueError,
        x509.ExtensionNotFound,
        x509.DuplicateExtension,
        x509.UnsupportedGeneralNameType,
    ):
        return []
    return names.value.get_values_for_type(x509.DNSName)


def pem_lists_in(text: bytes) -> bytes:
    """Only the revocation lists of some PEM text."""
    return b"".join(block + b"\n" for block in _PEM_LIST.findall(text))


def revocation_lists_in(content: bytes) -> list[x509.CertificateRevocationList]:
    try:
        if blocks := _PEM_LIST.findall(content):
            return list(map(x509.load_pem_x509_crl, blocks))
        return [x509.load_der_x509_crl(content)]
    except (ValueError, x509.InvalidVersion):
        raise ValueError("It does not hold a whole revocation list.") from None


def number_of(revocations: x509.CertificateRevocationList) -> int:
    """The number that grows with each list of one issuer, or 0 if the list has none."""
    try:
        return revocations.extensions.get_extension_for_class(x509.CRLNumber).value.crl_number
    except x509.ExtensionNotFound:
        return 0


def _edition(revocations: x509.CertificateRevocationList) -> tuple[int, datetime.datetime]:
    return number_of(revocations), revocations.last_update_utc
