"""A worker's side of one secure sum."""

import secrets
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
from Cryptodome.Protocol.SecretSharing import Shamir
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from cryptography.hazmat.primitives.ciphers.aead import ChaCha20Poly1305

from fedra.data.site_functions.secure_steps import (
    MOST_WORKERS,
    SECRET_BYTES,
    Advertise,
    Mask,
    Notary,
    SecureStep,
    Share,
    Unmask,
)
from fedra.errors import RefusedError
from fedra.executors.secure import masks
from fedra.values.value import Value

_NONCE = bytes(12)  # A fixed nonce is safe, since each key encrypts only one message.


def take_step(step: SecureStep, parts: Sequence[Any]) -> Value:
    """Runs one step. `Advertise` makes a `Participant`, which later steps get as `parts[0]`."""
    if isinstance(step, Advertise):
        participant = Participant(step.fewest, step.notary)
        results = [participant, participant.public_keys, np.array(step.fewest, np.int32)]
    else:
        results = parts[0].take(step, parts[1:])
    return Value(step.type_signature.result, results)


class Participant:
    """A worker's secrets for one secure sum, and its progress through the steps.

    It takes each step once, in order, and takes no more after a refusal. So it masks only one
    vector, and never reveals its shares of both secrets of any worker. It signs only one
    list of keys, and if its site requires it, masks nothing until all its peers have signed that.
    """

    def __init__(self, fewest: int, notary: Notary | None = None) -> None:
        self._fewest, self._notary = fewest, notary
        self._envelope_key = X25519PrivateKey.generate()
        self._own_seed, self._pair_seed = (secrets.token_bytes(SECRET_BYTES) for _ in range(2))
        self._pair_key = masks.private_key(self._pair_seed)
        self._steps_left: list[type[SecureStep]] = [Share, Mask, Unmask]
        self._lock = threading.Lock()
        self.public_keys = masks.as_array(
            [key.public_key().public_bytes_raw() for key in (self._envelope_key, self._pair_key)]
        )

    def take(self, step: SecureStep, parts: Sequence[Any]) -> list[Any]:
        with self._lock:
            expected = self._steps_left
            self._steps_left = []  # It stays empty if this step fails.
            _require(expected[:1] == [type(step)], "each step is taken once, in order")
            if isinstance(step, Mask):
                envelopes, *partial = parts
                self._check_peers(partial.pop(0) if step.is_signed else None)
                results = self._mask(envelopes, partial, step.lanes)
            elif isinstance(step, Share):
                results = [self._share(*parts)]
                if step.is_signed:
                    results.append(self._sign())
            else:
                results = [self._unmask(*parts)]
            self._steps_left = expected[1:]
            return results

    def _share(self, keys: np.ndarray, threshold: np.ndarray) -> np.ndarray:
        """Splits both seeds into shares, and gives an envelope with each worker's pair of them."""
        count = len(keys)
        self._threshold = int(threshold)
        _require(count <= MOST_WORKERS, f"it can have up to {MOST_WORKERS} workers")
        _require(
            max(self._fewest, count // 2 + 1) <= self._threshold <= count,
            f"its threshold must be a majority of its workers, and at least {self._fewest}",
        )
        own_indices = np.flatnonzero((keys == self.public_keys).all(axis=(1, 2)))
        distinct_keys = {key.tobytes() for pair in keys for key in pair}
        _require(
            len(own_indices) == 1 and len(distinct_keys) == 2 * count,
            "its keys must all differ, and include this worker's",
        )
        self._roster = masks.Roster(keys)
        self._index = int(own_indices[0])
        own, pair = (
            Shamir.split(self._threshold, count, seed, ssss=False)
            for seed in (self._own_seed, self._pair_seed)
        )
        return masks.as_array(
            [
                self._cipher(peer, self._index).encrypt(_NONCE, own[peer][1] + pair[peer][1], None)
                for peer in range(count)
            ]
        )

    def _sign(self) -> np.ndarray:
        if self._notary is None:
            raise RefusedError(
                "Another worker requires the keys of a secure sum to be signed, and this worker "
                "has no certificate. Give it --credentials."
            )
        statement = self._roster.statement(self._index, self._threshold)
        return np.array(self._notary.sign(statement), object)

    def _check_peers(self, signatures: np.ndarray | None) -> None:
        """Refuses a sum whose keys do not each come from a worker of its own, if the site asks.

        An invented peer has its envelope by now, but the secrets in that have masked nothing yet.
        """
        if self._notary is None or not self._notary.is_required:
            return
        if signatures is None:
            raise _unsigned("The driver sent no signatures. Upgrade Fedra at the driver.")
        _require(len(signatures) == len(self._roster), "it needs a signature from each worker")
        signers: set[str] = set()
        for index, signature in enumerate(signatures):
            statement = self._roster.statement(index, self._threshold)
            try:
                signer = self._notary.signer_of(statement, bytes(signature))
            except RefusedError as error:
                raise _unsigned(error.message) from None
            if signer in signers:
                raise _unsigned(f"The worker {signer} is in this sum twice.")
            signers.add(signer)

    def _mask(self, envelopes: np.ndarray, partial: list[Any], lanes: Sequence[int]) -> list[Any]:
        """Opens this worker's envelopes, and masks the `lanes` of its partial aggregate."""
        _require(len(envelopes) == len(self._roster), "it needs an envelope from each worker")
        try:
            self._shares = [
                self._cipher(peer, peer).decrypt(_NONCE, envelope.tobytes(), None)
                for peer, envelope in enumerate(envelopes)
            ]
        except InvalidTag:
            raise _refusal("its envelopes must come unchanged from its workers") from None
        plain = [partial[lane] for lane in lanes]
        vector = masks.as_residues(plain)
        self._roster.add_own_mask(vector, self._own_seed)
        for peer in set(range(len(self._roster))) - {self._index}:
            self._roster.add_pair_mask(vector, self._pair_key, self._index, peer)
        masked = dict(zip(lanes, masks.as_lanes(vector, plain), strict=True))
        return [masked.get(lane, part) for lane, part in enumerate(partial)]

    def _unmask(self, survivors: np.ndarray) -> np.ndarray:
        """Reveals a share of each worker's own seed if it survived, and else of its pair seed."""
        _require(
            len(survivors) == len(self._roster)
            and survivors[self._index]
            and np.count_nonzero(survivors) >= self._threshold,
            f"at least {self._threshold} workers must survive, this one among them",
        )
        return masks.as_array(
            [
                shares[:SECRET_BYTES] if has_survived else shares[SECRET_BYTES:]
                for shares, has_survived in zip(self._shares, survivors, strict=True)
            ]
        )

    def _cipher(self, peer: int, sender: int) -> ChaCha20Poly1305:
        return ChaCha20Poly1305(self._roster.envelope_key(self._envelope_key, peer, sender))


def _require(holds: Any, rule: str) -> None:
    if not holds:
        raise _refusal(rule)


def _unsigned(cause: str) -> RefusedError:
    return RefusedError(
        "This site takes part in a secure sum only if each worker has signed its keys "
        f"(--require-signed-peers). {cause}"
    )


def _refusal(rule: str) -> RefusedError:
    return RefusedError(f"The driver broke a rule of a secure sum: {rule}.")
