"""Translates TFF's built-in operators, or intrinsics, into Fedra's, on the driver."""

import functools
import itertools
import warnings
from collections.abc import Callable, Iterator

import numpy as np

from fedra.compat.saved.messages import damaged
from fedra.compat.saved.operands import Inlined, Operand, elements_of, open_trace, traced
from fedra.errors import FormatError
from fedra.ir import requirements
from fedra.language import operators
from fedra.language.decorators import tf_computation
from fedra.language.tracing import Traced
from fedra.types import (
    CLIENTS,
    SERVER,
    FederatedType,
    FunctionType,
    StructType,
    Type,
    containers,
    dtypes,
)
from fedra.types.relations import member_of, tensors_of


def federated_secure_select(
    client_keys: object, max_key: object, server_val: object, select_fn: object
) -> Traced:
    """Runs as `federated_select`, with a warning, since Fedra cannot hide keys from the server."""
    warnings.warn(
        "federated_secure_select runs as federated_select, so the server sees each client's keys.",
        stacklevel=2,
    )
    return operators.federated_select(client_keys, max_key, server_val, select_fn)


def _emit(name: str, attribute: object = None) -> Callable[..., Traced]:
    return lambda *operands: open_trace().emit(name, *operands, attribute=attribute)


def _combine(name: str, left: Traced, right: Traced) -> Traced:
    """Arithmetic on each tensor of `left`, with the matching part of `right` or its one scalar."""
    trace, own, other = open_trace(), left.type_signature, right.type_signature
    if isinstance(own, StructType):
        return trace.struct(own.names, [_combine(name, *pair) for pair in _paired(left, right)])
    member = member_of(own)
    if isinstance(member, StructType) and not isinstance(member_of(other), StructType):
        right = operators.federated_zip(containers.nest(member, itertools.repeat(right)))
    return trace.emit(name, left, right)


def _secure_modular_sum(value: Traced, modulus: Traced) -> Traced:
    """A secure sum of residues, in 64 bits, and then the residue of that."""
    import tensorflow as tf

    trace, member = open_trace(), member_of(value.type_signature)
    if not member.atoms:
        return _zero(FederatedType(member, SERVER))
    if isinstance(member, StructType):
        sums = [_secure_modular_sum(*pair) for pair in _paired(value, modulus)]
        return trace.emit("federated_zip", trace.struct(member.names, sums))
    requirements.tensors(member, dtypes.is_integer, "integers")

    def residue(numbers: Traced, dtype: object) -> Traced:
        @tf.autograph.experimental.do_not_convert
        def remainder(x: tf.Tensor, divisor: tf.Tensor) -> tf.Tensor:
            return tf.cast(tf.cast(x, tf.int64) % tf.cast(divisor, tf.int64), dtype)

        placement = requirements.one_placement(numbers.type_signature)
        placed = operators.federated_value(modulus, placement)
        return operators.federated_map(tf_computation(remainder), (numbers, placed))

    total = operators.federated_secure_sum(residue(value, tf.int64), modulus)
    return residue(total, tensors_of(member)[0].dtype)


def _paired(struct: Traced, other: Traced) -> Iterator[tuple[Traced, Traced]]:
    """Each element of a struct, with the matching element of `other`, or else with all of it."""
    is_alike = isinstance(member_of(other.type_signature), StructType) and len(other) == len(struct)
    return zip(struct, other if is_alike else itertools.repeat(other), strict=False)


def _zero(type_: Type) -> Traced:
    trace = open_trace()
    if isinstance(type_, FederatedType):
        return trace.emit("federated_value", _zero(type_.member), attribute=type_.placement)
    if isinstance(type_, StructType):
        return trace.struct(type_.names, [_zero(child) for child in type_.children])
    requirements.tensors(type_, dtypes.is_numeric, "numbers")
    (tensor,) = tensors_of(type_)
    return trace.constant(np.zeros(tensor.static_shape or (), tensor.dtype), tensor, "A zero")


# The number of operands of each, and what it does with them.
_INTRINSICS: dict[str, tuple[int, Callable[..., Traced]]] = {
    "federated_aggregate": (5, _emit("federated_aggregate")),
    "federated_apply": (2, _emit("federated_map")),
    "federated_broadcast": (1, _emit("federated_broadcast")),
    "federated_eval_at_clients": (1, _emit("federated_eval", CLIENTS)),
    "federated_eval_at_server": (1, _emit("federated_eval", SERVER)),
    "federated_map": (2, _emit("federated_map")),
    "federated_map_all_equal": (2, _emit("federated_map_all_equal")),
    "federated_max": (1, operators.federated_max),
    "federated_mean": (1, operators.federated_mean),
    "federated_min": (1, operators.federated_min),
    "federated_secure_modular_sum": (2, _secure_modular_sum),
    "federated_secure_select": (4, federated_secure_select),
    "federated_secure_sum": (2, operators.federated_secure_sum),
    "federated_secure_sum_bitwidth": (2, operators.federated_secure_sum_bitwidth),
    "federated_select": (4, _emit("federated_select")),
    "federated_sum": (1, operators.federated_sum),
    "federated_value_at_clients": (1, _emit("federated_value", CLIENTS)),
    "federated_value_at_server": (1, _emit("federated_value", SERVER)),
    "federated_weighted_mean": (2, operators.federated_mean),
    "federated_zip_at_clients": (1, _emit("federated_zip")),
    "federated_zip_at_server": (1, _emit("federated_zip")),
    "generic_divide": (2, functools.partial(_combine, "divide")),
    "generic_multiply": (2, functools.partial(_combine, "multiply")),
    "generic_plus": (2, functools.partial(_combine, "add")),
    "sequence_map": (2, _emit("sequence_map")),
    "sequence_reduce": (3, _emit("sequence_reduce")),
    "sequence_sum": (1, _emit("sequence_sum")),
}


def operand_for(name: str, type_: Type) -> Operand:
    """The function that an intrinsic stands for, or for `generic_zero` the value."""
    if name == "generic_zero":
        return _zero(type_)
    if name not in _INTRINSICS:
        raise FormatError(
            f"It uses the intrinsic {name!r:.80}, which TFF 0.87 does not have, and nor does "
            "Fedra. Write that step with the other operators, and save it again."
        )
    if not isinstance(type_, FunctionType) or type_.parameter is None:
        raise damaged(f"{name} has the type {type_}")
    count, apply = _INTRINSICS[name]
    result = type_.result

    def body(argument: Operand) -> Traced:
        operands = elements_of(argument) if count > 1 else (argument,)
        if len(operands) != count:
            raise damaged(f"{name} has {len(operands)} operands")
        if "_zip_" in name and not result.atoms:
            return _zero(result)  # An empty struct has no placed value to take a placement from.
        return apply(*map(traced, operands))

    return Inlined(name, type_, body)
