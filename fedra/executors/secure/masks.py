"""The keys and masks of a secure sum. Sums are modulo 2**64, which their lanes never reach."""

from collections.abc import Sequence

import attrs
import numpy as np
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from fedra.attributes import cached_property
from fedra.data.site_functions.secure_steps import KEY_BYTES
from fedra.errors import FormatError
from fedra.values.digests import digest_of

_ENTRIES_AT_A_TIME = 2**15


def private_key(seed: bytes) -> X25519PrivateKey:
    """A key that follows from a secret of the size that can be shared."""
    return X25519PrivateKey.from_private_bytes(_derived(seed, "private key"))


def as_array(rows: Sequence[bytes]) -> np.ndarray:
    return np.frombuffer(b"".join(rows), np.uint8).reshape(len(rows), -1)


def as_residues(lanes: Sequence[np.ndarray]) -> np.ndarray:
    """A copy of int64 tensors as one vector that wraps."""
    return np.concatenate([np.empty(0, np.int64), *map(np.ravel, lanes)]).view(np.uint64)


def as_lanes(residues: np.ndarray, models: Sequence[np.ndarray]) -> list[np.ndarray]:
    parts = np.split(residues.view(np.int64), np.cumsum([model.size for model in models]))
    return [part.reshape(model.shape) for part, model in zip(parts, models, strict=False)]


@attrs.frozen(eq=False, slots=False)
class Roster:
    """Each worker's public keys: one for envelopes, and one for pairwise masks."""

    keys: np.ndarray

    def __len__(self) -> int:
        return len(self.keys)

    def envelope_key(self, own: X25519PrivateKey, peer: int, sender: int) -> bytes:
        """Each way between two workers has its own, and it seals one message."""
        return _derived(self._agreed(own, peer, 0), f"{self._id} envelope from {sender}")

    def add_own_mask(self, vector: np.ndarray, seed: bytes, *, subtract: bool = False) -> None:
        _add_stream(vector, _derived(seed, f"{self._id} own mask"), subtract)

    def add_pair_mask(
        self, vector: np.ndarray, own: X25519PrivateKey, index: int, peer: int
    ) -> None:
        """What two workers add for each other cancels out."""
        key = _derived(self._agreed(own, peer, 1), f"{self._id} pair mask")
        _add_stream(vector, key, subtract=index > peer)

    @cached_property
    def _id(self) -> str:
        """It is used once, since the keys are."""
        return digest_of("secure sum", self.keys)

    def _agreed(self, own: X25519PrivateKey, peer: int, kind: int) -> bytes:
        try:
            return own.exchange(X25519PublicKey.from_public_bytes(self.keys[peer, kind].tobytes()))
        except ValueError:
            raise FormatError("A worker's key for a secure sum is not valid.") from None


def _derived(secret: bytes, purpose: str) -> bytes:
    return HKDF(hashes.SHA256(), KEY_BYTES, None, f"fedra {purpose}".encode()).derive(secret)


def _add_stream(vector: np.ndarray, key: bytes, subtract: bool) -> None:
    stream = Cipher(algorithms.ChaCha20(key, nonce=bytes(16)), mode=None).encryptor()
    for start in range(0, len(vector), _ENTRIES_AT_A_TIME):
        part = vector[start : start + _ENTRIES_AT_A_TIME]
        mask = np.frombuffer(stream.update(bytes(part.nbytes)), "<u8")
        (np.subtract if subtract else np.add)(part, mask, out=part)
