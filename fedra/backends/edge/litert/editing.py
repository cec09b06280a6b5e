"""Edits the main graph of a .tflite model, for the compiler on the driver."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from tensorflow.lite.python import schema_py_generated as schema
from tensorflow.lite.tools import flatbuffer_utils

from fedra.formats.litert_models import OP_NAMES

# Older readers take an op's number from one byte, which holds this if the number does not fit.
_LARGE_CODE = 127


class Editor:
    """An editable copy of a model. A tensor is referred to by its index in `graph.tensors`."""

    def __init__(self, model: bytes) -> None:
        self.tree = schema.ModelT.InitFromPackedBuf(bytearray(model), 0)
        self.graph = graph = self.tree.subgraphs[0]
        graph.operators = graph.operators or []
        for owner in (graph, *graph.operators):
            owner.inputs = [] if owner.inputs is None else list(map(int, owner.inputs))
            owner.outputs = [] if owner.outputs is None else list(map(int, owner.outputs))

    def name_of(self, op: Any) -> str:
        """The name of an op, whether it is built in or custom."""
        code = self.tree.operatorCodes[op.opcodeIndex]
        builtin = OP_NAMES.get(max(code.builtinCode, code.deprecatedBuiltinCode), "unknown")
        return code.customCode.decode(errors="replace") if code.customCode else builtin

    def value_of(self, tensor: int) -> np.ndarray | None:
        """The value of a tensor if it is a float32 constant, and otherwise None."""
        found = self.graph.tensors[tensor]
        data = self.tree.buffers[found.buffer].data
        if data is None or not len(data) or found.type != schema.TensorType.FLOAT32:
            return None
        return np.frombuffer(bytes(data), "<f4").reshape(() if found.shape is None else found.shape)

    def new_tensor(self, like: int, dtype: Any, value: np.ndarray | None = None) -> int:
        """Adds a tensor with the shape of the tensor `like`, or a constant if `value` is given."""
        original, tensor = self.graph.tensors[like], schema.TensorT()
        name = np.dtype(dtype).name
        tensor.name = b"%s/%s" % (original.name or b"", name.encode())
        tensor.type, tensor.hasRank = getattr(schema.TensorType, name.upper()), original.hasRank
        tensor.shape, tensor.shapeSignature = original.shape, original.shapeSignature
        if value is not None:
            tensor.shape, tensor.shapeSignature = list(value.shape), None
            tensor.buffer, buffer = len(self.tree.buffers), schema.BufferT()
            buffer.data = np.frombuffer(value.astype(dtype).tobytes(), np.uint8)
            self.tree.buffers.append(buffer)
        self.graph.tensors.append(tensor)
        return len(self.graph.tensors) - 1

    def new_op(self, name: str, inputs: Sequence[int], output: int, version: int = 1) -> Any:
        """Makes an op, which the caller must add to `graph.operators`."""
        op = schema.OperatorT()
        op.opcodeIndex, op.inputs, op.outputs = self._code(name, version), list(inputs), [output]
        return op

    def require_version(self, op: Any, version: int) -> None:
        version = max(version, self.tree.operatorCodes[op.opcodeIndex].version)
        op.opcodeIndex = self._code(self.name_of(op), version)

    def remove_unused(self) -> None:
        """Removes the tensors, constants and kinds of op that no op refers to."""
        tree, graph = self.tree, self.graph
        lists = [
            side for owner in (graph, *graph.operators) for side in (owner.inputs, owner.outputs)
        ]
        for op in graph.operators:
            op.intermediates = [] if op.intermediates is None else list(op.intermediates)
            lists.append(op.intermediates)
        used = sorted({tensor for tensors in lists for tensor in tensors} - {-1})
        positions = {old: new for new, old in enumerate(used)}
        graph.tensors = [graph.tensors[index] for index in used]
        for tensors in lists:
            tensors[:] = [positions.get(tensor, -1) for tensor in tensors]
        # This entry names the oldest runtime for the ops before the edit, so it may now be wrong.
        tree.metadata = [m for m in tree.metadata or () if m.name != b"min_runtime_version"]
        owners = [*tree.metadata, *(tensor for each in tree.subgraphs for tensor in each.tensors)]
        for index in set(range(len(tree.buffers))) - {owner.buffer for owner in owners}:
            tree.buffers[index].data = None
        ops = [op for each in tree.subgraphs for op in each.operators or ()]
        codes = sorted({op.opcodeIndex for op in ops})
        tree.operatorCodes = [tree.operatorCodes[index] for index in codes]
        for op in ops:
            op.opcodeIndex = codes.index(op.opcodeIndex)

    def to_bytes(self) -> bytes:
        return bytes(flatbuffer_utils.convert_object_to_bytearray(self.tree))

    def _code(self, name: str, version: int) -> int:
        """The index of an op's entry in the model's operator codes. It is added if missing."""
        number, codes = getattr(schema.BuiltinOperator, name), self.tree.operatorCodes or []
        for index, code in enumerate(codes):
            if (code.builtinCode, code.version) == (number, version):
                return index
        code = schema.OperatorCodeT()
        code.builtinCode, code.deprecatedBuiltinCode = number, min(number, _LARGE_CODE)
        code.version = version
        self.tree.operatorCodes = [*codes, code]
        return len(codes)
