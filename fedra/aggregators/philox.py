"""The random generator Philox 4x32-10 (Salmon et al., 2011) as array code, which the driver traces.

It makes the draws that TensorFlow's stateless ops make from the same seed, on every backend. Each
32-bit word is held in an int64, so that a product of two fits.
"""

import math
from collections.abc import Sequence
from typing import Any

from fedra.arrays import namespace as xp
from fedra.arrays.array import Array
from fedra.arrays.extensions import positions

_WORD = 2**32 - 1
_ROUNDS = 10
_MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
_KEY_STEPS = (0x9E3779B9, 0xBB67AE85)
# The key under which TensorFlow scrambles a seed.
_SEED_KEY = (0x3EC8F720, 0x02461E29)


def streams(seed: Array, count: int) -> list[Array]:
    """Splits an `int64[2]` seed into independent streams, for `uniform` to draw from."""
    words = _words(_scrambled(seed), 4 * count)
    seeds = xp.reshape(words[::2] | (words[1::2] << 32), (count, 2))
    return list(_scrambled(seeds.T).T)


def uniform(stream: Array, shape: tuple[int, ...], dtype: Any) -> Array:
    """The first draws of a stream from [0, 1), as float32 or float64."""
    digits, count = xp.finfo(dtype).nmant, math.prod(shape)
    if digits < 32:
        bits = _words(stream, count)
    else:
        words = _words(stream, 2 * count)
        bits = (words[::2] << 32) | words[1::2]
    return xp.reshape((bits & (2**digits - 1)).astype(dtype) * 2.0**-digits, shape)


def _scrambled(seed: Array) -> Array:
    """The stream of a seed: two words of a key, and the upper two words of a counter."""
    counter = [word for half in seed for word in _high_and_low(half)[::-1]]
    return xp.stack(_block(counter, _SEED_KEY))


def _words(stream: Array, count: int) -> Array:
    key, upper = list(stream[:2]), list(stream[2:])
    numbers = positions(xp.zeros(math.ceil(count / 4), dtype=xp.bool))
    return xp.reshape(xp.stack(_block([numbers, 0, *upper], key), axis=1), (-1,))[:count]


def _block(counter: Sequence[Any], key: Sequence[Any]) -> list[Array]:
    a, b, c, d = counter
    for _ in range(_ROUNDS):
        high_a, low_a = _high_and_low(a * _MULTIPLIERS[0])
        high_c, low_c = _high_and_low(c * _MULTIPLIERS[1])
        a, b, c, d = high_c ^ b ^ key[0], low_c, high_a ^ d ^ key[1], low_a
        key = [(word + step) & _WORD for word, step in zip(key, _KEY_STEPS, strict=True)]
    return [a, b, c, d]


def _high_and_low(x: Array) -> tuple[Array, Array]:
    return (x >> 32) & _WORD, x & _WORD
