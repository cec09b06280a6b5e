"""Gets a party its certificate by a signing request, so that its private key never travels.

The party runs `request`, the authority runs `sign`, and the party then runs `install`.
"""

import hashlib
from pathlib import Path

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, rsa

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
from fedra.executors.remote.trust import Authority, Certificate, dns_names_in, pem_lists_in
from fedra.runtime import certificates
from fedra.runtime.certificates import Issuer, PublicKey

# The key waits under this name, so that the one in use stays until its successor is certified.
_PENDING_KEY_FILE = "request.key"
_CURVES = (ec.SECP256R1, ec.SECP384R1)
_FEWEST_RSA_BITS = 2048


def request(folder: Path, name: str, role: Role) -> Path:
    """Writes a new key and a request for it into `FOLDER/NAME`. Gives the request's path.

    A key that is still waiting for its certificate is kept, since its request may be on its way.
    """
    own = folder / name
    if not (own / _PENDING_KEY_FILE).exists():
        pem = certificates.private_pem(certificates.new_key())
        certificates.write_files(own, {_PENDING_KEY_FILE: pem})
    signed = (
        x509.CertificateSigningRequestBuilder()
        .subject_name(certificates.named(name))
        .add_extension(certificates.alternative_name(name, role), critical=False)
        .sign(_pending_key(own), hashes.SHA256())
    )
    certificates.write_files(own, {f"{name}.csr": signed.public_bytes(serialization.Encoding.PEM)})
    return own / f"{name}.csr"


def requested_key(path: Path, name: str, role: Role) -> PublicKey:
    """The key in a request for this name and role. Nothing else in a request is used."""
    with blaming(path):
        try:
            signed = x509.load_pem_x509_csr(path.read_bytes())
            key, is_valid = signed.public_key(), signed.is_signature_valid
        except (ValueError, UnsupportedAlgorithm, x509.InvalidVersion):
            raise ValueError("It does not hold a signing request in PEM format.") from None
        if not is_valid:
            raise ValueError("The request is not signed by the key that it holds.")
    if (names := dns_names_in(signed)) not in ([], [dns_name(name, role)]):
        raise ValueError(
            f"{path} asks for {names!r:.200}, and not for the {role} {name}. "
            "Check who sent it, and name that party."
        )
    if isinstance(key, ec.EllipticCurvePublicKey) and isinstance(key.curve, _CURVES):
        return key
    if isinstance(key, rsa.RSAPublicKey) and key.key_size >= _FEWEST_RSA_BITS:
        return key
    raise ValueError(
        f"The key in {path} is of a kind that Fedra does not certify. Ask for one on the curve "
        f"P-256 or P-384, or an RSA key of {_FEWEST_RSA_BITS} bits or more."
    )


def sign(issuer: Issuer, key: PublicKey, name: str, role: Role, days: int) -> bytes:
    """The reply to a request: the certificate, the authority's own, and any revocation list."""
    certificate = issuer.certify(key, name, role, days)
    return b"".join([certificate.pem, *issuer.public_files.values()])


def install(folder: Path, reply: Path) -> tuple[Party, Authority]:
    """Puts a reply's certificate and the key that waited for it to use, in `FOLDER/NAME`.

    The folder takes its authority from the first reply, and keeps it from then on.
    """
    chain = certificates.certificates_in(reply)
    roots = [each for each in chain if each.is_issued_by(each)]
    chain = [each for each in chain if each not in roots]
    party = Party.holding(chain[0], "driver", "worker") if chain else None
    if party is None:
        raise ValueError(f"{reply} does not start with a driver's or a worker's certificate.")
    own = folder / party.name
    if not (own / _PENDING_KEY_FILE).exists():
        raise ValueError(
            f"No request for {party.name} is waiting in {own}. "
            "Give the FOLDER that --request was given."
        )
    if _pending_key(own).public_key() != party.certificate.parsed.public_key():
        raise ValueError(
            f"{reply} answers another request than the one that is waiting in {own}. "
            "Have the authority sign that one."
        )
    files = _files_of_authority(own, roots, reply)
    authority = authority_in(own, contents_of(own) | files)
    if flaw := authority.flaw_in(chain):
        raise ValueError(f"The certificate in {reply} {flaw}. Ask the authority for another.")
    certificates.write_files(own, files | {CERTIFICATE_FILE: b"".join(c.pem for c in chain)})
    (own / _PENDING_KEY_FILE).replace(own / KEY_FILE)
    (own / f"{party.name}.csr").unlink(missing_ok=True)
    return party, authority


def fingerprint_of(key: PublicKey) -> str:
    """What two people can read to each other, to be sure that a request was not swapped."""
    der = key.public_bytes(
        serialization.Encoding.DER, serialization.PublicFormat.SubjectPublicKeyInfo
    )
    return hashlib.sha256(der).hexdigest()


def _files_of_authority(own: Path, roots: list[Certificate], reply: Path) -> dict[str, bytes]:
    """What a party's folder takes from a reply: an authority if it has none, and a newer list."""
    files, present = {}, contents_of(own)
    if AUTHORITY_FILE not in present:
        if not roots:
            raise ValueError(f"{reply} lacks the authority's certificate. Put ca.crt in {own}.")
        files[AUTHORITY_FILE] = b"".join(root.pem for root in roots)
    known = authority_in(own, present | files)
    if not set(roots) <= set(known.certificates):
        raise ValueError(
            f"{reply} is from another authority than {own / AUTHORITY_FILE}. If that is as it "
            f"should be, add the new authority's {AUTHORITY_FILE} to that file first."
        )
    if revocations := pem_lists_in(reply.read_bytes()):
        with blaming(reply):
            offered = Authority(known.certificates, revocations)
        if not offered.is_behind(known):
            files[REVOCATIONS_FILE] = revocations
    return files


def _pending_key(own: Path) -> ec.EllipticCurvePrivateKey:
    with blaming(own / _PENDING_KEY_FILE):
        key = serialization.load_pem_private_key((own / _PENDING_KEY_FILE).read_bytes(), None)
        if not isinstance(key, ec.EllipticCurvePrivateKey):
            raise ValueError("`fedra certs --request` did not make it.")
    return key
