"""Reads the payload of an ExecuTorch leaf, on the driver or on a worker.

The payload is a .pte file whose `forward` method takes and returns the leaf's tensors in order.
ExecuTorch's own reader needs PyTorch, so this one uses the field numbers in its `program.fbs`.
"""

from __future__ import annotations

import struct
from typing import Any

import attrs
from flatbuffers import number_types, table

from fedra.errors import FormatError, TypeCheckError
from fedra.ir.leaf import Effect
from fedra.types import TensorType

METHOD = "forward"
# A method in which Fedra's compiler records the type of `forward`. It returns that as text.
TYPE_METHOD = "fedra_type"

_DTYPES = {
    **dict(enumerate(["uint8", "int8", "int16", "int32", "int64"])),
    5: "float16",
    6: "float32",
    7: "float64",
    11: "bool",
    15: "bfloat16",
}
_TENSOR, _STRING, _KERNEL_CALL = 5, 6, 1
_NAMESPACES = ("aten", "dim_order_ops", "executorch_prim", "quantized_decomposed")
_RANDOM_OPS = ("bernoulli", "multinomial", "native_dropout", "normal", "rand", "uniform")
# Other delegates may carry machine code.
_PORTABLE_DELEGATES = ("XnnpackBackend",)


@attrs.frozen
class Method:
    """A summary of a program's `forward` method.

    Attributes:
        inputs: The type of each input, or None if it is not a tensor.
        outputs: The same for each output.
        kernels: For each call of an op, its name and the dtype of its first tensor.
        has_buffers: Whether some tensor starts with a value and can then be written to.
        largest_inputs: The largest shape that each input may have.
        recorded_type: The type that Fedra's compiler recorded, if that wrote the program.
    """

    inputs: list[TensorType | None]
    outputs: list[TensorType | None]
    ops: list[str]
    kernels: list[tuple[str, str]]
    delegates: list[str]
    has_buffers: bool
    largest_inputs: list[list[int]]
    recorded_type: str | None


def effectful_ops(payload: bytes) -> dict[str, Effect]:
    method = read(payload)
    found = {op: _effect_of(op) for op in method.ops}
    for delegate in set(method.delegates).difference(_PORTABLE_DELEGATES):
        found[f"the delegate {delegate}"] = Effect.EXTERNAL
    if method.has_buffers:
        found["a mutable buffer"] = Effect.LOCAL_STATE
    return {op: effect for op, effect in found.items() if effect}


def read(payload: bytes) -> Method:
    try:
        if payload[4:6] != b"ET":
            raise ValueError
        plans = _Table(payload, struct.unpack_from("<I", payload)[0]).tables(1)
        recorded = next((_text_of(plan) for plan in plans if plan.text(0) == TYPE_METHOD), None)
        methods = [_method(plan, recorded) for plan in plans if plan.text(0) == METHOD]
    except (struct.error, IndexError, TypeError, ValueError):
        raise FormatError("It is damaged, or not an ExecuTorch program.") from None
    if len(methods) != 1:
        raise FormatError(f"An ExecuTorch program needs one method named {METHOD}.")
    return methods[0]


def _effect_of(op: str) -> Effect:
    namespace, _, name = op.partition("::")
    if namespace not in _NAMESPACES:
        return Effect.EXTERNAL
    if name.startswith(_RANDOM_OPS):
        return Effect.RANDOM
    # An op that works in place may be writing to a buffer that lasts from call to call.
    return Effect.LOCAL_STATE if name.endswith("_") or name == "copy" else Effect.NONE


def _text_of(plan: _Table) -> str | None:
    texts = (value.table(1).text(0) for value in plan.tables(2) if value.byte(0) == _STRING)
    return next(texts, None)


def _method(plan: _Table, recorded_type: str | None) -> Method:
    tensors = [value.table(1) if value.byte(0) == _TENSOR else None for value in plan.tables(2)]
    ops = [op.text(0) for op in plan.tables(6)]
    steps = [step for chain in plan.tables(5) for step in chain.tables(2)]
    kernels = []
    for call in (step.table(1) for step in steps if step.byte(0) == _KERNEL_CALL):
        arguments = (tensors[index] for index in call.integers(1))
        first_tensor = next(filter(None, arguments), None)
        dtype = _DTYPES.get(first_tensor.byte(0), "") if first_tensor else ""
        kernels.append((ops[call.integer(0)], dtype))
    inputs = [tensors[index] for index in plan.integers(3)]
    return Method(
        inputs=list(map(_type_of, inputs)),
        outputs=[_type_of(tensors[index]) for index in plan.integers(4)],
        ops=ops,
        kernels=kernels,
        delegates=[delegate.text(0) for delegate in plan.tables(7)],
        has_buffers=any(tensor.integer(5) and tensor.has(6) for tensor in filter(None, tensors)),
        largest_inputs=[tensor.integers(2) if tensor else [] for tensor in inputs],
        recorded_type=recorded_type,
    )


def _type_of(tensor: _Table | None) -> TensorType | None:
    if tensor is None:
        return None
    sizes, is_static = tensor.integers(2), tensor.byte(8) == 0
    try:
        # A program records that a tensor's shape may vary, but not along which axes.
        return TensorType(_DTYPES[tensor.byte(0)], sizes if is_static else [None] * len(sizes))
    except (KeyError, TypeCheckError):
        return None


class _Table:
    """A table of a FlatBuffer, read by field number."""

    def __init__(self, payload: bytes, position: int) -> None:
        self._table = table.Table(payload, position)

    def has(self, field: int) -> bool:
        return bool(self._offset(field))

    def byte(self, field: int) -> int:
        return self._table.GetSlot(4 + 2 * field, 0, number_types.Uint8Flags)

    def integer(self, field: int) -> int:
        return self._table.GetSlot(4 + 2 * field, 0, number_types.Int32Flags)

    def text(self, field: int) -> str:
        return self._table.String(self._position(field)).decode() if self.has(field) else ""

    def integers(self, field: int) -> list[int]:
        return [self._table.Get(number_types.Int32Flags, at) for at in self._elements(field)]

    def table(self, field: int) -> _Table:
        return self._follow(self._position(field))

    def tables(self, field: int) -> list[_Table]:
        return [self._follow(at) for at in self._elements(field)]

    def _elements(self, field: int) -> range:
        if not (offset := self._offset(field)):
            return range(0)
        start = self._table.Vector(offset)
        return range(start, start + 4 * self._table.VectorLen(offset), 4)

    def _follow(self, position: int) -> _Table:
        return _Table(self._table.Bytes, self._table.Indirect(position))

    def _position(self, field: int) -> int:
        return self._table.Pos + self._offset(field)

    def _offset(self, field: int) -> Any:
        return self._table.Offset(4 + 2 * field)
