"""Compiles a leaf to a .tflite file, in floating point or in int8, on the driver."""

import itertools
import warnings
from collections.abc import Sequence

import attrs
import numpy as np

from fedra.backends.compiling import inputs_of
from fedra.backends.edge.litert import LiteRT, conversion, rewriting
from fedra.backends.protocol import Cancellation
from fedra.compiler.calibration.pipeline import Calibration
from fedra.compiler.export import signatures, vendors
from fedra.compiler.export.builds import Build
from fedra.compiler.export.targets import Target
from fedra.compiler.quantization import int8
from fedra.compiler.tensorflow import loops
from fedra.compiler.tensorflow.graph import TensorFlowGraph
from fedra.formats import litert_models
from fedra.formats.effects import LITERT_FORMAT
from fedra.ir.leaf import Leaf
from fedra.types import FunctionType, TensorType
from fedra.types.relations import map_tensors


def build(
    calibration: Calibration | None, leaf: Leaf, target: Target, argument: str | None
) -> Build:
    """Compiles a calibrated graph, or else a .tflite leaf. `argument` names a single input."""
    backend = target.backend
    assert isinstance(backend, LiteRT)
    if calibration is None:
        model = leaf.payload
        if target.needs_fixed_shapes:
            model = rewriting.with_fixed_shapes(model, inputs_of(leaf))
    else:
        model = _converted(calibration, leaf, backend, target.integer_ports)
        model = signatures.signed(model, _signature_of(model, leaf.type_signature), argument)
    built = vendors.build(model, target.chip) if target.chip else _runnable(model, leaf, backend)
    built = attrs.evolve(built, signature=_signature_of(built.content, leaf.type_signature))
    return _with_float_ports(built, model) if target.integer_ports else built


def in_float(backend: LiteRT, leaf: Leaf) -> bytes:
    return backend.translate(loops.with_list_shapes(leaf), inputs_of(leaf))


def _converted(calibration: Calibration, leaf: Leaf, backend: LiteRT, integer_ports: bool) -> bytes:
    if not calibration._is_quantized:
        return in_float(backend, leaf)
    rounding = calibration._rounding
    assert isinstance(rounding.plan.graph, TensorFlowGraph)
    marked = rounding.plan.graph.marked(rounding.weights, rounding.places)
    marked = attrs.evolve(marked, type_signature=leaf.type_signature)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Statistics for quantized inputs")
        model = conversion.model_of(loops.with_list_shapes(marked), inputs_of(marked))
    grids = map(rounding.ports.get, rounding.plan.graph.inputs)
    ports = [(grid.scale, grid.int8_zero_point) if grid else None for grid in grids]
    is_narrow = backend.precision == "float16"
    return int8.integer_model(model, float16=is_narrow, ports=ports if integer_ports else None)


def _runnable(model: bytes, leaf: Leaf, backend: LiteRT) -> Build:
    loaded = attrs.evolve(leaf, format=LITERT_FORMAT, payload=model)

    def run(arguments: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        declared = zip(inputs_of(leaf), arguments, strict=True)
        inputs = tuple(TensorType(type_.dtype, array.shape) for type_, array in declared)
        return backend.load(model, loaded, inputs)(arguments, Cancellation())

    return Build(model, run)


def _signature_of(model: bytes, declared: FunctionType) -> FunctionType:
    """The types of a model's inputs and outputs, nested in the same structs as `declared`."""
    ports = itertools.chain(*litert_models.ports_of(model))
    parameter = declared.parameter
    if parameter is not None:
        parameter = map_tensors(lambda _: next(ports).type, parameter)
    return FunctionType(parameter, map_tensors(lambda _: next(ports).type, declared.result))


def _with_float_ports(built: Build, model: bytes) -> Build:
    """The same build, but it runs on floats where the model has quantized integers."""
    inputs, outputs = litert_models.ports_of(model)
    if (run := built.run) is None:
        return built

    def on_floats(arguments: Sequence[np.ndarray]) -> list[np.ndarray]:
        given = zip((port.quantization for port in inputs), arguments, strict=True)
        results = run([grid.quantize(array) if grid else array for grid, array in given])
        found = zip((port.quantization for port in outputs), results, strict=True)
        return [grid.dequantize(array) if grid else array for grid, array in found]

    return attrs.evolve(built, run=on_floats)
