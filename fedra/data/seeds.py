"""Random numbers that follow from a seed and a client's id, never from the client's position.

So the driver and every worker draw the same number for a client, however the clients are spread.
"""

import secrets
from collections.abc import Sequence

import blake3
import numpy as np

from fedra.errors import DataError
from fedra.values import arrays
from fedra.values.digests import digest_of

Seed = int | Sequence[int] | None


def to_seed(seed: Seed) -> int:
    """Hashes a seed, or several such as (seed, round), into 64 bits. None draws a fresh one."""
    if seed is None:
        return secrets.randbits(64)
    numbers = list(seed) if isinstance(seed, Sequence | np.ndarray) else [seed]
    if not all(isinstance(number, int | np.integer) for number in numbers):
        raise DataError(f"A seed is an integer or a tuple of integers, not {seed!r}.")
    return int(digest_of(*(str(int(number)) for number in numbers))[:16], 16)


def secret_key() -> int:
    return secrets.randbits(256)


def secret_draws(count: int, key: int) -> np.ndarray:
    """Uniform 64-bit numbers that nobody can predict without the key, even from one another."""
    stream = blake3.blake3(b"fedra sample", key=(key % 2**256).to_bytes(32, "little"))
    return np.frombuffer(stream.digest(8 * count), "<u8")


def keys_of(ids: np.ndarray) -> np.ndarray:
    """A 64-bit key for each id."""
    if ids.dtype.hasobject:
        return np.fromiter((int(digest_of(id_)[:16], 16) for id_ in ids), np.uint64, len(ids))
    return ids.astype(np.uint64)


def mix(keys: np.ndarray, seed: int | np.ndarray) -> np.ndarray:
    """A uniform 64-bit number for each key: output number `key` of SplitMix64 from `seed`."""
    mixed = (keys + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15) + np.asarray(seed, np.uint64)
    mixed = (mixed ^ (mixed >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    mixed = (mixed ^ (mixed >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return mixed ^ (mixed >> np.uint64(31))


def shuffled(ids: np.ndarray, lengths: np.ndarray, epochs: np.ndarray, seed: int) -> np.ndarray:
    """A permutation of each client's rows in each of its epochs, all end to end.

    Each follows from the seed, the client's id and the number of the epoch.
    """
    numbers = arrays.ranges(np.zeros_like(epochs), epochs).astype(np.uint64)
    epoch_seeds = mix(numbers, np.repeat(mix(keys_of(ids), seed), epochs))
    lengths = np.repeat(lengths, epochs)
    rows = arrays.ranges(np.zeros_like(lengths), lengths).astype(np.uint64)
    runs = np.repeat(np.arange(len(lengths)), lengths)
    return np.lexsort((mix(rows, epoch_seeds[runs]), runs))
