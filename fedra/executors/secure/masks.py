"""The keys and masks of a secure sum. Workers add the masks, and the driver removes them.

The values to add up are int64 tensors, called lanes. Masks are added modulo 2**64, and the true sum
of a lane never reaches that.
"""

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
# The positions of a worker's two keys in the roster.
_ENVELOPE_KEY, _PAIR_KEY = 0, 1


def private_key(seed: bytes) -> X25519PrivateKey:
    """Derives a private key from a seed, which unlike the key is short enough to secret-share."""
    return X25519PrivateKey.from_private_bytes(_derived(seed, "private key"))


def as_array(rows: Sequence[bytes]) -> np.ndarray:
    """Stacks byte strings of one length as the rows of a uint8 matrix."""
    return np.frombuffer(b"".join(rows), np.uint8).reshape(len(rows), -1)


def as_residues(lanes: Sequence[np.ndarray]) -> np.ndarray:
    """Copies int64 tensors into one uint64 vector, whose arithmetic is modulo 2**64."""
    return np.concatenate([np.empty(0, np.int64), *map(np.ravel, lanes)]).view(np.uint64)


def as_lanes(residues: np.ndarray, like: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Undoes `as_residues`, and gives tensors with the shapes of those in `like`."""
    parts = np.split(residues.view(np.int64), np.cumsum([lane.size for lane in like]))
    return [part.reshape(lane.shape) for part, lane in zip(parts, like, strict=False)]


@attrs.frozen(eq=False, slots=False)
class Roster:
    """The public keys of all the workers in one sum, in the order of their indices.

    Each worker has two. The first is for envelopes, the encrypted messages in which workers send
    each other shares of their secrets. The second is for pairwise masks.
    """

    keys: np.ndarray

    def __len__(self) -> int:
        return len(self.keys)

    def envelope_key(self, own: X25519PrivateKey, peer: int, sender: int) -> bytes:
        """The key for the one envelope that `sender` sends. Each direction has its own key."""
        secret = self._agreed(own, peer, _ENVELOPE_KEY)
        return _derived(secret, f"{self._id} envelope from {sender}")

    def add_own_mask(self, vector: np.ndarray, seed: bytes, *, subtract: bool = False) -> None:
        _add_stream(vector, _derived(seed, f"{self._id} own mask"), subtract)

    def add_pair_mask(
        self, vector: np.ndarray, own: X25519PrivateKey, index: int, peer: int
    ) -> None:
        """Adds the mask that worker `index` shares with `peer`. The peer adds its negative."""
        key = _derived(self._agreed(own, peer, _PAIR_KEY), f"{self._id} pair mask")
        _add_stream(vector, key, subtract=index > peer)

    def statement(self, index: int, threshold: int) -> bytes:
        """What the worker at an index signs. It covers every worker's keys, which are all new."""
        claim = (
            f"Fedra secure sum: I am worker {index}, the threshold is {threshold}, and keys are "
        )
        return claim.encode() + self.keys.tobytes()

    @cached_property
    def _id(self) -> str:
        """An identifier of this sum. It is unique, since every sum has new keys."""
        return digest_of("secure sum", self.keys)

    def _agreed(self, own: X25519PrivateKey, peer: int, kind: int) -> bytes:
        """The secret that `own` shares with one of the peer's two keys, by Diffie-Hellman."""
        try:
            return own.exchange(X25519PublicKey.from_public_bytes(self.keys[peer, kind].tobytes()))
        except ValueError:
            raise FormatError("A worker's key for a secure sum is not valid.") from None


def _derived(secret: bytes, purpose: str) -> bytes:
    return HKDF(hashes.SHA256(), KEY_BYTES, None, f"fedra {purpose}".encode()).derive(secret)


def _add_stream(vector: np.ndarray, key: bytes, subtract: bool) -> None:
    """Adds the key's ChaCha20 stream to the vector, or subtracts it, in place."""
    stream = Cipher(algorithms.ChaCha20(key, nonce=bytes(16)), mode=None).encryptor()
    for start in range(0, len(vector), _ENTRIES_AT_A_TIME):
        part = vector[start : start + _ENTRIES_AT_A_TIME]
        mask = np.frombuffer(stream.update(bytes(part.nbytes)), "<u8")
        if subtract:
            part -= mask
        else:
            part += mask
