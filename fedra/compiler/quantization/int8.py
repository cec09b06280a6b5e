"""Turns a float .tflite model whose values lie on grids into an int8 model, on the driver.

LiteRT's converter has kept each activation's grid as a QUANTIZE op, called a marker here, and a
DEQUANTIZE op. The weights are multiples of their scales. So each op gives the same result whether
it is made integer or left in float. The converter's own quantizer is not used, because it would
choose the ranges and ops by itself.
"""

import collections
from collections.abc import Sequence
from typing import Any

import numpy as np
from tensorflow.lite.python import schema_py_generated as schema

from fedra.backends.edge.litert.editing import Editor
from fedra.compiler.quantization.weights import along, steps_of, wide_enough
from fedra.errors import BackendError

# The version of each op that first had int8. For products, also the weights' channel axis.
_PRODUCTS = {"CONV_2D": (3, 0), "DEPTHWISE_CONV_2D": (3, 3), "FULLY_CONNECTED": (4, 0)}
_JOINS = {"ADD": 2, "BATCH_MATMUL": 2, "CONCATENATION": 2, "MEAN": 2, "MUL": 2, "SUB": 2}
_RESHAPES = {"EXPAND_DIMS": 1, "RESHAPE": 1, "SQUEEZE": 1}
_SAME_GRID = _RESHAPES | {"AVERAGE_POOL_2D": 2, "MAX_POOL_2D": 2, "PAD": 2, "TRANSPOSE": 2}
# Their int8 kernels give only this scale and zero point.
_FIXED_GRID = {"LOGISTIC": (1 / 256, -128), "SOFTMAX": (1 / 256, -128), "TANH": (1 / 128, 0)}
_WITH_WEIGHTS = (*_PRODUCTS, "BATCH_MATMUL", "CONV_3D", "TRANSPOSE_CONV")
_DEQUANTIZE_VERSIONS = {"int8": 2, "float16": 3, "by channel": 5}
_LEVELS = 127

# A scale and a zero point.
Grid = tuple[float, int]


def integer_model(marked: bytes, *, float16: bool, ports: Sequence[Grid | None] | None) -> bytes:
    """The int8 model.

    Args:
        float16: Whether weights that fit no int8 grid are stored as float16.
        ports: If the model is to take and give int8, the grid of each float input.
    """
    editor = Editor(marked)
    _restore_markers(editor)
    _Rewriter(editor, float16).run(ports)
    editor.remove_unused()
    return editor.to_bytes()


def _restore_markers(editor: Editor) -> None:
    """Puts a DEQUANTIZE back before each op that the converter has let read a marker's integers."""
    graph, ops = editor.graph, []
    markers = {op.outputs[0] for op in graph.operators if _is_marker(editor, op)}
    for op in graph.operators:
        if editor.name_of(op) == "DEQUANTIZE" or markers.isdisjoint(op.inputs):
            ops.append(op)
            continue
        for position, tensor in enumerate(op.inputs):
            if tensor in markers:
                op.inputs[position] = editor.new_tensor(tensor, np.float32)
                ops.append(editor.new_op("DEQUANTIZE", [tensor], op.inputs[position]))
        ops.append(op)
        for position, tensor in enumerate(op.outputs):
            if graph.tensors[tensor].type == schema.TensorType.UINT8:
                op.outputs[position] = editor.new_tensor(tensor, np.float32)
                ops.append(editor.new_op("QUANTIZE", [op.outputs[position]], tensor))
                markers.add(tensor)
    graph.operators = ops


def _is_marker(editor: Editor, op: Any) -> bool:
    if editor.name_of(op) != "QUANTIZE":
        return False
    source, target = (editor.graph.tensors[side[0]] for side in (op.inputs, op.outputs))
    is_rounding = (source.type, target.type) == (schema.TensorType.FLOAT32, schema.TensorType.UINT8)
    return is_rounding and len(target.quantization.scale) == 1


class _Rewriter:
    """One pass over a model's ops, which makes each one integer if it can."""

    def __init__(self, editor: Editor, float16: bool) -> None:
        self._editor, self._graph, self._float16 = editor, editor.graph, float16
        self._ops: list[Any] = []
        # For a float tensor, the int8 tensor that holds the same values.
        self._integers: dict[int, int] = {}
        self._readers = collections.defaultdict(list)
        for op in self._graph.operators:
            if editor.name_of(op) != "SHAPE":
                for tensor in set(op.inputs):
                    self._readers[tensor].append(op)

    def run(self, ports: Sequence[Grid | None] | None) -> None:
        graph = self._graph
        if ports is not None:
            graph.inputs = list(map(self._integer_input, graph.inputs, ports))
        absorbed: set[int] = set()
        for op in graph.operators:
            if grid := self._grid_of_marker(op):
                absorbed.update(map(id, self._round(op, grid)))
            elif id(op) not in absorbed and not self._add_as_integer_op(op):
                self._add_as_float_op(op)
        if ports is not None:
            graph.outputs = [self._port(t, self._integers.get(t), "output") for t in graph.outputs]
        needed, kept = set(graph.outputs), []
        for op in reversed(self._ops):
            if self._editor.name_of(op) != "DEQUANTIZE" or op.outputs[0] in needed:
                needed.update(op.inputs)
                kept.append(op)
        graph.operators = kept[::-1]

    def _integer_input(self, tensor: int, given: Grid | None) -> int:
        # The converter may have moved the input's marker, or have changed its scale by a bit.
        grid = next(filter(None, map(self._grid_of_marker, self._readers[tensor])), given)
        integers = None if grid is None else self._held_as_integers(tensor, grid)
        return self._port(tensor, integers, "input")

    def _port(self, tensor: int, integers: int | None, side: str) -> int:
        if integers is None and self._is_float(tensor):
            raise BackendError(
                f"An {side} of the model has no range, since it is constant or had no data. "
                "Prune it off, or leave out integer_ports."
            )
        return tensor if integers is None else integers

    def _round(self, marker: Any, grid: Grid) -> list[Any]:
        """Replaces a marker by rounding to int8. Returns its DEQUANTIZE ops, now replaced too."""
        integers = self._on_grid(marker.inputs[0], grid)
        readers = self._readers[marker.outputs[0]]
        for reader in readers:
            self._dequantize(integers, reader.outputs[0])
        return readers

    def _add_as_integer_op(self, op: Any) -> bool:
        """Adds an op in its int8 form if it has one here, and returns whether it did."""
        name = self._editor.name_of(op)
        floats = [tensor for tensor in op.inputs if self._is_float(tensor)]
        varying = floats[:1] if name in _PRODUCTS else floats
        if not floats or op.inputs[0] != floats[0] or not self._integers.keys() >= set(varying):
            return False
        if name == "SHAPE":
            op.inputs[0] = self._integers[floats[0]]
            self._ops.append(op)
            return True
        own, after = self._grid_of(self._integers[floats[0]]), self._grid_after(op.outputs[0])
        inputs = [self._integers.get(tensor, tensor) for tensor in op.inputs]
        if name in _SAME_GRID and (name != "AVERAGE_POOL_2D" or after == own):
            version, after = _SAME_GRID[name], own
            activation = getattr(op.builtinOptions, "fusedActivationFunction", 0)
            if activation > schema.ActivationFunctionType.RELU:
                return False  # The limit that it clips at, such as 6, is not on the grid.
        elif after and after == _FIXED_GRID.get(name):
            version = 2
        elif after and name in _JOINS:
            version = _JOINS[name]
            if name == "CONCATENATION":
                inputs = [self._on_grid(tensor, after) for tensor in op.inputs]
        elif after and name in _PRODUCTS and (operands := self._operands(op, own[0], after[0])):
            version, inputs[1:] = _PRODUCTS[name][0], operands
        else:
            return False
        op.inputs = inputs
        self._editor.require_version(op, version)
        self._ops.append(op)
        op.outputs = [self._held_as_integers(op.outputs[0], after)]
        return True

    def _operands(self, op: Any, scale_in: float, scale_out: float) -> list[int] | None:
        """A product's int8 weights and int32 bias, if its weights are on a grid."""
        editor, axis = self._editor, _PRODUCTS[self._editor.name_of(op)][1]
        weights = editor.value_of(op.inputs[1])
        if weights is None or (scales := _scales_of(weights, axis)) is None:
            return None
        has_bias = len(op.inputs) > 2 and op.inputs[2] >= 0
        bias = editor.value_of(op.inputs[2]) if has_bias else np.zeros(weights.shape[axis])
        if bias is None:
            return None
        scales = wide_enough(scales, bias, scale_in, scale_out)
        bias_scales = scales * np.float32(scale_in)
        return [
            self._constant(op.inputs[1], weights, scales, axis, np.int8),
            self._constant(op.inputs[2 if has_bias else 1], bias, bias_scales, 0, np.int32),
        ]

    def _add_as_float_op(self, op: Any) -> None:
        """Adds an op that computes in float. Its weights are still stored in few bits."""
        editor = self._editor
        positions = (0, 1) if editor.name_of(op) in _WITH_WEIGHTS else ()
        for position in positions:
            tensor = op.inputs[position]
            if (weights := editor.value_of(tensor)) is None:
                continue
            grids = ((axis, _scales_of(weights, axis)) for axis in range(weights.ndim))
            axis, scales = next((grid for grid in grids if grid[1] is not None), (0, None))
            if scales is not None and weights.size > 2 * len(scales):
                stored = self._constant(tensor, weights, scales, axis, np.int8)
                kind = "by channel" if len(scales) > 1 else "int8"
            elif self._float16 and np.array_equal(weights, weights.astype(np.float16)):
                stored, kind = editor.new_tensor(tensor, np.float16, weights), "float16"
            else:
                continue
            op.inputs[position] = floats = editor.new_tensor(tensor, np.float32)
            self._ops.append(
                editor.new_op("DEQUANTIZE", [stored], floats, _DEQUANTIZE_VERSIONS[kind])
            )
        self._ops.append(op)

    def _grid_after(self, tensor: int) -> Grid | None:
        """The grid that a tensor is rounded to before anything else depends on its values."""
        while len(readers := self._readers[tensor]) == 1 and tensor not in self._graph.outputs:
            if self._editor.name_of(readers[0]) not in _RESHAPES:
                return self._grid_of_marker(readers[0])
            tensor = readers[0].outputs[0]
        return None

    def _grid_of_marker(self, op: Any) -> Grid | None:
        if not _is_marker(self._editor, op):
            return None
        scale, zero_point = self._grid_of(op.outputs[0])
        return scale, zero_point - 128

    def _grid_of(self, integers: int) -> Grid:
        quantization = self._graph.tensors[integers].quantization
        return float(quantization.scale[0]), int(quantization.zeroPoint[0])

    def _on_grid(self, tensor: int, grid: Grid) -> int:
        """An int8 tensor with a float tensor's values, rounded to a grid."""
        source = self._integers.get(tensor, tensor)
        if source != tensor and self._grid_of(source) == grid:
            return source
        integers = self._new_integers(tensor, grid)
        self._ops.append(self._editor.new_op("QUANTIZE", [source], integers, version=2))
        return integers

    def _held_as_integers(self, tensor: int, grid: Grid) -> int:
        integers = self._new_integers(tensor, grid)
        self._dequantize(integers, tensor)
        return integers

    def _dequantize(self, integers: int, floats: int) -> None:
        self._integers[floats] = integers
        version = _DEQUANTIZE_VERSIONS["int8"]
        self._ops.append(self._editor.new_op("DEQUANTIZE", [integers], floats, version))

    def _new_integers(self, like: int, grid: Grid) -> int:
        return self._quantized(self._editor.new_tensor(like, np.int8), [grid[0]], [grid[1]], 0)

    def _constant(self, like: int, value: Any, scales: np.ndarray, axis: int, dtype: Any) -> int:
        steps = steps_of(value, scales, axis)
        tensor = self._editor.new_tensor(like, dtype, steps)
        channel_axis = axis if len(scales) > 1 else 0
        return self._quantized(tensor, scales.tolist(), [0] * len(scales), channel_axis)

    def _quantized(self, tensor: int, scales: list[float], zeros: list[int], axis: int) -> int:
        self._graph.tensors[tensor].quantization = grid = schema.QuantizationParametersT()
        grid.scale, grid.zeroPoint, grid.quantizedDimension = scales, zeros, axis
        return tensor

    def _is_float(self, tensor: int) -> bool:
        return tensor >= 0 and self._graph.tensors[tensor].type == schema.TensorType.FLOAT32


def _scales_of(weights: np.ndarray, axis: int) -> np.ndarray | None:
    """Scales of which all weights are int8 multiples: one, or one per index of `axis`, or None."""
    if not weights.size or not np.isfinite(weights).all():
        return None
    largest = np.abs(np.moveaxis(weights, axis, 0)).reshape(weights.shape[axis], -1).max(1)
    whole = largest.max(keepdims=True) if largest.any() else np.ones(1, np.float32)
    for scales in (whole / _LEVELS, np.where(largest > 0, largest, whole) / _LEVELS):
        steps = weights / along(scales, axis, weights.ndim)
        if np.abs(steps - np.rint(steps)).max() < 1e-3:
            return scales
    return None
