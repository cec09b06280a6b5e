"""Refuses the models and settings that a target has no kernels for, on the driver.

These checks need no data, so they fail before any client does work.
"""

from collections.abc import Iterator, Mapping

from fedra.backends.edge.executorch import ExecuTorch
from fedra.backends.edge.iree import IREE
from fedra.compiler.calibration.pipeline import output_schemes
from fedra.compiler.config import Config
from fedra.compiler.export.targets import Target
from fedra.compiler.failures import OTHER_OPS, place_of
from fedra.compiler.quantization.layers import QuantizationPlan
from fedra.errors import BackendError
from fedra.formats.tensorflow.nodes import Node
from fedra.graph.view import tensorflow_leaf
from fedra.ir.leaf import Leaf


def require_possible(plan: QuantizationPlan, config: Config, target: Target) -> None:
    # Which ops ExecuTorch itself must run is known only once XNNPACK has taken its share.
    if not isinstance(target.backend, ExecuTorch):
        require_supported(tensorflow_leaf(plan.graph.computation()), plan.graph.nodes, target)
    _require_int8(plan, config, target)


def require_supported(leaf: Leaf, nodes: Mapping[str, Node], target: Target) -> None:
    """Refuses a leaf that the backend would refuse, and names the node if the reason is an op."""
    if reason := target.backend.why_not(leaf):
        words = reason.replace(",", " ").split()
        node = next((node for node in nodes.values() if node.op in words), None)
        where = f" That is {place_of(node)}. {OTHER_OPS}" if node else ""
        raise BackendError(
            f"Cannot compile {leaf.name} for {target.backend.name}: {reason}.{where}"
        )


def _require_int8(plan: QuantizationPlan, config: Config, target: Target) -> None:
    if isinstance(target.backend, IREE) and plan.layers:
        raise BackendError(
            "Only litert gives an int8 file of a TensorFlow graph. For iree, leave out the data "
            "and the quantization, or compile calibrate(...).simulation, which rounds in floating "
            "point."
        )
    is_executorch = isinstance(target.backend, ExecuTorch)
    refusal = "XNNPACK cannot have" if is_executorch else "LiteRT cannot have"
    if lacking := next(_schemes_beyond_int8(plan, config), None):
        raise BackendError(
            f"{refusal} {lacking}. It has 8 bits, with "
            "weight scales by tensor or by channel. For other schemes, use "
            "calibrate(...).simulation."
        )
    if is_executorch and (setting := next(_halfway_settings(plan, config), None)):
        raise BackendError(
            f"XNNPACK cannot have {setting}: it quantizes a layer's weights and its activations "
            "together. Quantize both, or add the layer to leave_alone."
        )


def _schemes_beyond_int8(plan: QuantizationPlan, config: Config) -> Iterator[str]:
    for tensor, activation in plan.activations.items():
        if activation.scheme.bits != 8:
            yield f"{activation.scheme.bits} bits for {tensor}"
    for layer in plan.layers:
        if layer.has_quantized_weights and layer.quantize.weight_bits != 8:
            yield f"{layer.quantize.weight_bits}-bit weights for {layer.node.name}"
        if layer.has_quantized_weights and layer.quantize.tile:
            yield f"scales by tile for {layer.node.name}"
    for tensor in output_schemes(plan, config):
        yield f"a range for what {tensor} accumulates"


def _halfway_settings(plan: QuantizationPlan, config: Config) -> Iterator[str]:
    for layer in plan.layers:
        if "activation_calibration" in config.skip:
            yield f"skip='activation_calibration' for {layer.node.name}"
        if layer.quantize.activations is None:
            yield f"activations=None for {layer.node.name}"
        if layer.weights is not None and layer.quantize.weight_bits is None:
            yield f"weight_bits=None for {layer.node.name}"
