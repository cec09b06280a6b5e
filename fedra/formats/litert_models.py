"""Reads the payload of a LiteRT leaf, on the driver or on a worker.

The payload is a .tflite file. Its first subgraph takes and returns the leaf's tensors in order.
"""

import contextlib
import struct
from collections.abc import Iterator, Sequence
from typing import Any

import attrs
import numpy as np
from tensorflow.lite.python import schema_py_generated as schema

from fedra.errors import FormatError
from fedra.ir.leaf import Effect
from fedra.types import TensorType


def _names_in(enumeration: type) -> dict[int, str]:
    return {value: name for name, value in vars(enumeration).items() if name.isupper()}


DEFAULT_SIGNATURE = "serving_default"
# The metadata in which Fedra's compiler records the type of a file, as text.
TYPE_METADATA = b"fedra_type"

_DTYPES = _names_in(schema.TensorType)
OP_NAMES = _names_in(schema.BuiltinOperator)
# The other built-in ops are arithmetic and control flow.
_EFFECTS = {
    op: effect
    for effect, ops in {
        Effect.EXTERNAL: "CALL CUSTOM DELEGATE STABLEHLO_CUSTOM_CALL",
        Effect.RANDOM: "MULTINOMIAL RANDOM_STANDARD_NORMAL RANDOM_UNIFORM",
        Effect.LOCAL_STATE: "ASSIGN_VARIABLE CALL_ONCE HASHTABLE READ_VARIABLE VAR_HANDLE",
    }.items()
    for op in ops.split()
}


@attrs.frozen
class Quantization:
    """A mapping between integers and real numbers: `real = scale * (integer - zero_point)`."""

    scale: float
    zero_point: int
    dtype: np.dtype

    def quantize(self, real: Any) -> np.ndarray:
        limits = np.iinfo(self.dtype)
        steps = np.rint(np.asarray(real, np.float64) / self.scale) + self.zero_point
        return np.clip(steps, limits.min, limits.max).astype(self.dtype)

    def dequantize(self, integers: Any) -> np.ndarray:
        return ((np.asarray(integers, np.float64) - self.zero_point) * self.scale).astype("float32")


@attrs.frozen
class Port:
    """An input or output of a model. It has a name only if the model has a signature."""

    name: str | None
    type: TensorType
    quantization: Quantization | None


def effectful_ops(payload: bytes) -> dict[str, Effect]:
    found = {}
    with _reading(payload) as model:
        for code in _items(model, "OperatorCodes"):
            number = _number_of(code)
            op = OP_NAMES.get(number, f"LiteRT op {number}")
            effect = _EFFECTS.get(op, Effect.NONE) if number in OP_NAMES else Effect.EXTERNAL
            custom_name = (code.CustomCode() or b"").decode(errors="replace")
            if op == "CUSTOM" and custom_name:
                op = custom_name
            found[op] = effect
        graphs = _items(model, "Subgraphs")
        if any(tensor.IsVariable() for graph in graphs for tensor in _items(graph, "Tensors")):
            found["a variable tensor"] = Effect.LOCAL_STATE
        if hasattr(model, "ExternalBuffersLength") and model.ExternalBuffersLength():
            found["weights in another file"] = Effect.EXTERNAL
    return {op: effect for op, effect in found.items() if effect}


def ops_in(payload: bytes) -> set[str]:
    """The names of the built-in ops that a model uses."""
    with _reading(payload) as model:
        return {OP_NAMES.get(_number_of(code), "") for code in _items(model, "OperatorCodes")}


def ports_of(payload: bytes) -> tuple[list[Port], list[Port]]:
    """A model's inputs and its outputs."""
    with _reading(payload) as model:
        return _ports(model, "Inputs"), _ports(model, "Outputs")


def recorded_type(payload: bytes) -> str | None:
    """The type that Fedra's compiler recorded, if that wrote the model."""
    with _reading(payload) as model:
        # The compiler lists both in the type's order, so they differ once the model is reordered.
        graph, signature = model.Subgraphs(0), next(iter(_items(model, "SignatureDefs")), None)
        for side in ("Inputs", "Outputs"):
            if [entry.TensorIndex() for entry in _items(signature, side)] != _items(graph, side):
                return None
        for entry in _items(model, "Metadata"):
            if entry.Name() == TYPE_METADATA:
                return bytes(model.Buffers(entry.Buffer()).DataAsNumpy()).decode()
    return None


def precision_of(payload: bytes) -> str:
    """Returns "int8" if any tensor is quantized, and otherwise the narrowest float type in use."""
    with _reading(payload) as model:
        tensors = [t for graph in _items(model, "Subgraphs") for t in _items(graph, "Tensors")]
        if any(tensor.Quantization() and tensor.Quantization().ScaleLength() for tensor in tensors):
            return "int8"
        found = {_DTYPES.get(tensor.Type(), "").lower() for tensor in tensors}
    return next((name for name in ("bfloat16", "float16") if name in found), "float32")


def reordered(payload: bytes, inputs: Sequence[int], outputs: Sequence[int]) -> bytes:
    """The same model with its inputs and outputs taken from the given positions."""
    changed = bytearray(payload)
    graph = schema.Model.GetRootAs(changed).Subgraphs(0)
    for tensors, order in ((graph.InputsAsNumpy(), inputs), (graph.OutputsAsNumpy(), outputs)):
        if order:
            tensors[:] = tensors[list(order)]
    return bytes(changed)


def _number_of(code: Any) -> int:
    return max(code.BuiltinCode(), code.DeprecatedBuiltinCode())


def _ports(model: Any, side: str) -> list[Port]:
    graph = model.Subgraphs(0)
    signature = next((s for s in _items(model, "SignatureDefs") if s.SubgraphIndex() == 0), None)
    # A signature lists its tensors in another order than the subgraph does.
    named = [(e.TensorIndex(), e.Name().decode()) for e in _items(signature, side)]
    ports = []
    for index in _items(graph, side):
        entry = next((entry for entry in named if entry[0] == index), None)
        if entry is not None:
            named.remove(entry)  # Two outputs may be one tensor.
        ports.append(_port(entry[1] if entry else None, graph.Tensors(index)))
    return ports


def _port(name: str | None, tensor: Any) -> Port:
    sizes = _items(tensor, "ShapeSignature") or _items(tensor, "Shape")
    dtype = _DTYPES.get(tensor.Type(), "").lower().replace("string", "str")
    type_ = TensorType(dtype, [None if size < 0 else size for size in sizes])
    scales, zeros = (_items(tensor.Quantization(), field) for field in ("Scale", "ZeroPoint"))
    is_quantized = len(scales) == len(zeros) == 1 and type_.dtype.kind in "iu"
    quantization = Quantization(scales[0], zeros[0], type_.dtype) if is_quantized else None
    return Port(name, type_, quantization)


def _items(table: Any, field: str) -> list[Any]:
    """The elements of a FlatBuffer table's vector field. A missing table has none."""
    count = 0 if table is None else getattr(table, f"{field}Length")()
    return [getattr(table, field)(index) for index in range(count)]


@contextlib.contextmanager
def _reading(payload: bytes) -> Iterator[Any]:
    try:
        if payload[4:8] != b"TFL3":
            raise ValueError
        yield schema.Model.GetRootAs(payload)
    except (struct.error, AttributeError, IndexError, TypeError, ValueError):
        raise FormatError("It is damaged, or not a LiteRT model.") from None
