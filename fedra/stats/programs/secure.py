"""Adds up counts and floats by a secure sum, which itself takes only integers from 0 up.

A float is sent as 16 digits of 40 bits, half of them after the binary point. So the sum of numbers
from 1e-80 to 1e96 is exact until it is rounded at the end. A larger number counts as infinite.
"""

from typing import Any

import numpy as np

from fedra.arrays import namespace as xp
from fedra.arrays.array import Array
from fedra.language.decorators import array_computation
from fedra.language.operators import federated_map, federated_secure_sum_bitwidth
from fedra.types import containers
from fedra.types.relations import member_of, tensors_of

_BITS = 63
BOUND = 2**_BITS - 1
# An int64 then holds the sum of a digit over 2**22 clients.
_BASE = 2**40
_PLACES = float(_BASE) ** np.arange(7, -9, -1)
_LIMIT = float(_PLACES[0] * _BASE)


def secure_sum(value: Any) -> Any:
    """Like `federated_sum`, for float64, and for int64 that is not negative."""
    member = member_of(value.type_signature)
    are_floats = [tensor.dtype == xp.float64 for tensor in tensors_of(member)]

    @array_computation
    def encode(value: Any) -> Any:
        pairs = zip(_tensors_in(value), are_floats, strict=True)
        return tuple(_to_digits(x) if is_float else x for x, is_float in pairs), np.int64(_BASE)

    @array_computation
    def decode(codes: Any, offset: Array) -> Any:
        pairs = zip(codes, are_floats, strict=True)
        return containers.nest(member, (_from_digits(x, offset) if f else x for x, f in pairs))

    if not any(are_floats):
        return federated_secure_sum_bitwidth(value, _BITS)
    return federated_map(decode, federated_secure_sum_bitwidth(federated_map(encode, value), _BITS))


def _tensors_in(value: Any) -> list[Array]:
    fields = containers.fields_of(value)
    return [value] if fields is None else [x for _, field in fields for x in _tensors_in(field)]


def _to_digits(x: Array) -> Array:
    """On a new last axis: signed digits plus the base, and then marks for +inf and for -inf."""
    x = x[..., None]
    whole = xp.floor(xp.where(xp.abs(x) < _LIMIT, xp.abs(x), 0) / _PLACES)
    digits = xp.astype(whole - xp.floor(whole / _BASE) * _BASE, xp.int64)
    # NaN gets both marks, as the sum of two opposite infinities does.
    marks = [xp.astype(~fits, xp.int64) for fits in (x < _LIMIT, x > -_LIMIT)]
    return xp.concat([xp.where(x < 0, -digits, digits) + _BASE, *marks], axis=-1)


def _from_digits(sums: Array, offset: Array) -> Array:
    # From the most significant digit down, so that digits of opposite signs cancel exactly.
    terms = xp.astype(sums[..., :-2] - offset, xp.float64) * _PLACES
    total = xp.cumulative_sum(terms, axis=-1)[..., -1]
    total = xp.where(sums[..., -2] > 0, np.inf, total)
    return xp.where(sums[..., -1] > 0, total - np.inf, total)
