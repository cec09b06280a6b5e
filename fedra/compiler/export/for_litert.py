"""Compiles a leaf to a .tflite file, in floating point or in int8, on the driver."""

import itertools
import warnings
from collections.abc import Sequence

import attrs
import numpy as np

from fedra.backends.compiling import inputs_of
from fedra.backends.edge.litert import LiteRT, conversion
from fedra.backends.protocol import Cancellation
from fedra.compiler.calibration.pipeline import output_schemes
from fedra.compiler.config import Config
from fedra.compiler.export.builds import Build
from fedra.compiler.quantization import int8
from fedra.compiler.quantization.layers import QuantizationPlan
from fedra.errors import BackendError
from fedra.formats import litert_models
from fedra.formats.effects import LITERT_FORMAT
from fedra.ir.leaf import Leaf
from fedra.types import FunctionType
from fedra.types.relations import map_tensors


def require_int8(plan: QuantizationPlan, config: Config) -> None:
    """Refuses the schemes that LiteRT has no kernels for."""
    lacking = [
        f"{activation.scheme.bits} bits for {tensor}"
        for tensor, activation in plan.activations.items()
        if activation.scheme.bits != 8
    ]
    layers = [layer for layer in plan.layers if layer.has_quantized_weights]
    lacking += [
        f"{layer.quantize.weight_bits}-bit weights for {layer.node.name}"
        for layer in layers
        if layer.quantize.weight_bits != 8
    ]
    lacking += [f"scales by tile for {layer.node.name}" for layer in layers if layer.quantize.tile]
    lacking += [f"a range for what {tensor} accumulates" for tensor in output_schemes(plan, config)]
    if lacking:
        raise BackendError(
            f"LiteRT cannot have {lacking[0]}. It has 8 bits, with weight scales by tensor or by "
            "channel. For other schemes, use calibrate(...).simulation."
        )


def int8_model(marked: Leaf, backend: LiteRT, integer_ports: bool) -> bytes:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Statistics for quantized inputs")
        model = conversion.model_of(marked, inputs_of(marked))
    is_narrow = backend.precision == "float16"
    return int8.integer_model(model, float16=is_narrow, integer_ports=integer_ports)


def build(model: bytes, leaf: Leaf, backend: LiteRT) -> Build:
    loaded = attrs.evolve(leaf, format=LITERT_FORMAT, payload=model)

    def run(arguments: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        declared = zip(inputs_of(leaf), arguments, strict=True)
        inputs = tuple(attrs.evolve(type_, shape=array.shape) for type_, array in declared)
        return backend.load(model, loaded, inputs)(arguments, Cancellation())

    return Build(model, run)


def signature_of(model: bytes, declared: FunctionType) -> FunctionType:
    """The types of a model's inputs and outputs, nested in the same structs as `declared`."""
    ports = itertools.chain(*litert_models.ports_of(model))
    parameter = declared.parameter
    if parameter is not None:
        parameter = map_tensors(lambda _: next(ports).type, parameter)
    return FunctionType(parameter, map_tensors(lambda _: next(ports).type, declared.result))


def with_float_ports(built: Build, model: bytes) -> Build:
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
