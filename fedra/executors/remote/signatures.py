"""Signs and checks the keys of secure sums, with the workers' TLS certificates."""

import base64
from typing import Any

import attrs
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, padding, rsa

from fedra.data.site_functions.secure_steps import Notary
from fedra.errors import RefusedError
from fedra.executors.remote.credentials import Credentials, Party
from fedra.executors.remote.trust import Certificate

_MAX_SIGNATURE_BYTES = 2**15


@attrs.frozen
class CertifiedNotary(Notary):
    """A notary that uses the worker's credentials, as they are in force at each moment.

    A signature is a line of Base64, followed by the signer's certificates in PEM format.
    """

    credentials: Credentials
    is_required: bool

    def sign(self, statement: bytes) -> bytes:
        files = self.credentials.files
        # The module `ssl` has checked the key, and checking an RSA key is slow.
        key: Any = serialization.load_pem_private_key(
            files.key, None, unsafe_skip_rsa_key_validation=True
        )
        proof = key.sign(statement, *_scheme_of(key.public_key()))
        return b"\n".join([base64.b64encode(proof), *(each.pem for each in files.chain)])

    def signer_of(self, statement: bytes, signature: bytes) -> str:
        proof, _, pem = signature[:_MAX_SIGNATURE_BYTES].partition(b"\n")
        try:
            chain = Certificate.all_in(pem)
        except ValueError:
            raise RefusedError("One of them is not signed with a certificate.") from None
        if (signer := Party.holding(chain[0], "worker")) is None:
            raise RefusedError("One of them is signed with a certificate that is not a worker's.")
        if flaw := self.credentials.files.authority.flaw_in(chain):
            raise RefusedError(f"The certificate of {signer} {flaw}.")
        try:
            key: Any = chain[0].parsed.public_key()
            key.verify(base64.b64decode(proof), statement, *_scheme_of(key))
        except (InvalidSignature, UnsupportedAlgorithm, ValueError):
            raise RefusedError(f"The signature of {signer} is not for this sum.") from None
        return signer.name


def _scheme_of(key: object) -> tuple[Any, ...]:
    """The arguments of `sign` and `verify` that depend on the kind of public key."""
    digest = hashes.SHA256()
    if isinstance(key, ec.EllipticCurvePublicKey):
        return (ec.ECDSA(digest),)
    if isinstance(key, rsa.RSAPublicKey):
        return padding.PSS(padding.MGF1(digest), padding.PSS.DIGEST_LENGTH), digest
    raise RefusedError("To sign a secure sum, a certificate needs an ECDSA or RSA key.")
