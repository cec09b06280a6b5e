"""Replaces PyTorch's random ops by hashes of a key, while the driver captures or checks code.

A draw then follows from the key and from the op's place in the code. It is the same on every
device, and for a client alone or in a group.
"""

import contextlib
import contextvars
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

from fedra.arrays.extensions import GOLDEN_GAMMA, mixed_bits
from fedra.errors import TypeCheckError

# Gives the key, an int64 scalar, for the draws of the code that is running.
_key = contextvars.ContextVar[Callable[[], torch.Tensor]]("key")
_SEED = 0x5EED


@contextlib.contextmanager
def keyed_by(key: Callable[[], torch.Tensor]) -> Iterator[None]:
    token = _key.set(key)
    try:
        yield
    finally:
        _key.reset(token)


def seeded(seed: torch.Tensor, number: torch.Tensor) -> contextlib.AbstractContextManager[None]:
    """A block whose draws follow from a client's `int64[2]` seed and the number of its batch."""

    @functools.cache
    def key() -> torch.Tensor:
        return mixed_bits(mixed_bits(mixed_bits(seed[0]) + seed[1]) + number)

    return keyed_by(key)


@contextlib.contextmanager
def from_the_start() -> Iterator[None]:
    """A block in which the places of random ops are counted from the first.

    PyTorch's own generator does the counting. Code that restores it, as activation checkpointing
    does, therefore gets the same draws again.
    """
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(_SEED)
        yield
        if torch.default_generator.initial_seed() != _SEED:
            raise TypeCheckError(
                "The code sets PyTorch's seed, so it would draw the same numbers in every call. "
                "Leave out torch.manual_seed: the draws follow from the seed of the round."
            )


def replacement_of(op: Any, keywords: dict[str, Any]) -> Callable[..., torch.Tensor] | None:
    """A function that draws as an op does, from the key. It is None if the op is not random."""
    if torch.Tag.nondeterministic_seeded not in op.tags or "attention" in op.__name__:
        return None
    if op.__name__.startswith("mkldnn_rnn"):
        return None
    if keywords.get("generator") is not None or op.__name__ not in _REPLACEMENTS:
        raise TypeCheckError(
            f"The code draws with {op.__name__.partition('.')[0]}, or from a generator of its own, "
            "which Fedra cannot seed. Use torch.rand, randn, randint, randperm or bernoulli."
        )
    return _REPLACEMENTS[op.__name__]


def _bits(shape: Any) -> torch.Tensor:
    with _disable_current_modes():
        salt = int(torch.randint(2**62, ()))
    counters = torch.arange(math.prod(shape)).reshape(shape)
    return mixed_bits(counters * GOLDEN_GAMMA + (_key.get()() + salt))


def _uniform(shape: Any, dtype: torch.dtype | None = None, **_: Any) -> torch.Tensor:
    """Draws from [0, 1), with as many digits as the dtype has."""
    dtype = dtype or torch.get_default_dtype()
    digits = 1 - int(math.log2(torch.finfo(dtype).eps))
    return (
        (_bits(shape) & (2**digits - 1))
        .to(torch.float64 if digits > 24 else torch.float32)
        .mul(2.0**-digits)
        .to(dtype)
    )


def _normal(shape: Any, dtype: torch.dtype | None = None, **_: Any) -> torch.Tensor:
    within = (_bits(shape) & (2**52 - 1)).double().add(0.5) * 2.0**-52
    return torch.special.ndtri(within).to(dtype or torch.get_default_dtype())


def _bernoulli(x: torch.Tensor, chance: Any = 0.5, **_: Any) -> torch.Tensor:
    return (_uniform(x.shape, torch.float32) < chance).to(x.dtype)


def _integers(low: Any, high: Any, shape: Any, dtype: Any = None, **_: Any) -> torch.Tensor:
    return (low + (_bits(shape) & (2**63 - 1)) % (high - low)).to(dtype or torch.int64)


def _like(draw: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    return lambda x, dtype=None, **_: draw(x.shape, dtype or x.dtype)


def _dropout(x: torch.Tensor, chance: float, is_training: bool | None) -> Any:
    kept = _uniform(x.shape, torch.float32) >= (0 if is_training is False else chance)
    return x * kept * (1 if is_training is False else 0 if chance == 1 else 1 / (1 - chance)), kept


_REPLACEMENTS: dict[str, Callable[..., Any]] = {
    "rand.default": _uniform,
    "randn.default": _normal,
    "rand_like.default": _like(_uniform),
    "randn_like.default": _like(_normal),
    "randint.default": lambda high, shape, **named: _integers(0, high, shape, **named),
    "randint.low": _integers,
    "randperm.default": lambda count, **_: _bits([count]).argsort(),
    "native_dropout.default": _dropout,
    "bernoulli.default": lambda x, **_: _bernoulli(x, x),
    "bernoulli.p": _bernoulli,
    "bernoulli_.float": lambda x, *chance, **_: x.copy_(_bernoulli(x, *chance)),
    "bernoulli_.Tensor": lambda x, chance, **_: x.copy_(_bernoulli(x, chance)),
    "uniform_.default": lambda x, a=0, b=1, **_: x.copy_(a + (b - a) * _uniform(x.shape, x.dtype)),
    "normal_.default": lambda x, mean=0, std=1, **_: x.copy_(
        mean + std * _normal(x.shape, x.dtype)
    ),
    "exponential_.default": lambda x, rate=1, **_: x.copy_(
        -torch.log1p(-_uniform(x.shape, torch.float64)) / rate
    ),
}
