"""Builds a model's graph with its weights and activations rounded, on the driver.

One form of the graph simulates the device in floating point. The other is for LiteRT's converter.
"""

import functools
from collections.abc import Mapping

import attrs
import numpy as np
import tensorflow as tf

from fedra.compiler.quantization import weights
from fedra.compiler.quantization.layers import QuantizationPlan
from fedra.compiler.quantization.schemes import Grid
from fedra.compiler.transforms import constants, products
from fedra.errors import InvalidValueError
from fedra.formats.tensorflow.nodes import Node, node_of
from fedra.graph.rewriting import Draft
from fedra.graph.structure import OpGraph
from fedra.graph.view import tensorflow_leaf
from fedra.ir.leaf import Leaf
from fedra.language.tensorflow_leaves import straight_line_computation
from fedra.types import dtypes


@attrs.frozen(eq=False)
class Weights:
    """New values for a node's constant input. They have scales if they are quantized."""

    node: Node
    position: int
    values: np.ndarray
    scales: np.ndarray | None = None


@attrs.frozen(eq=False)
class Rounding:
    """The rounded weights of a graph, and the grid for each tensor that is to be rounded."""

    plan: QuantizationPlan
    weights: list[Weights]
    activations: Mapping[str, Grid] = attrs.field(factory=dict)
    outputs: Mapping[str, Grid] = attrs.field(factory=dict)

    def simulated(self) -> tuple[OpGraph, dict[str, str]]:
        """The graph in float arithmetic, and the tensor that now stands for each rounded one."""
        return self._built(is_marked=False)

    def marked(self) -> OpGraph:
        """The graph with a fake-quantization op at each activation, for LiteRT's converter."""
        return self._built(is_marked=True)[0]

    def _built(self, is_marked: bool) -> tuple[OpGraph, dict[str, str]]:
        graph, draft = self.plan.graph, Draft(self.plan.graph)
        for each in self.weights:
            tensor = draft.constant(f"{each.node.name}/rounded_weights", each.values)
            draft.set_input(each.node, each.position, tensor)
        places = [(tensor, grid, graph.readers(tensor)) for tensor, grid in self.outputs.items()]
        for tensor, grid in self.activations.items():
            activation = self.plan.activations[tensor]
            places.append((tensor, grid, activation.readers))
            places += [(average, grid, graph.readers(average)) for average in activation.averages]
        latest: dict[str, str] = {}
        for tensor, grid, readers in places:
            scope = f"{node_of(tensor)}/rounded"
            numbers = (grid.low, grid.high) if is_marked else (grid.low, grid.high, grid.scale)
            settings = [draft.constant(f"{scope}/grid", np.array(n, np.float32)) for n in numbers]
            leaf = _marker() if is_marked else _simulator()
            (latest[tensor],) = draft.call(leaf, [latest.get(tensor, tensor), *settings], scope)
            draft.redirect(tensor, latest[tensor], readers)
        if places or self.weights:
            graph = draft.finish()
        return graph, latest


def rounded_weights(plan: QuantizationPlan, float_type: str) -> list[Weights]:
    quantized = [
        (layer.node, layer.weights, layer.quantize)
        for layer in plan.layers
        if layer.weights is not None and layer.quantize.weight_bits is not None
    ]
    narrowed = [] if float_type == "float32" else plan.float_weights
    read = [node.inputs[position] for node, position, _ in quantized]
    read += [node.inputs[position] for node, position in narrowed]
    values = constants.evaluate(plan.graph, read)
    found = []
    for node, position, quantize in quantized:
        exact = _finite(values[node.inputs[position]], node, "float32")
        if exact.size:
            axes = products.output_axes(node, position, exact.ndim)
            found.append(Weights(node, position, *weights.rounded(exact, axes, quantize)))
    for node, position in narrowed:
        with np.errstate(over="ignore"):
            narrow = values[node.inputs[position]].astype(dtypes.to_dtype(float_type))
        found.append(Weights(node, position, _finite(narrow.astype(np.float32), node, float_type)))
    return found


def _finite(values: np.ndarray, node: Node, float_type: str) -> np.ndarray:
    if not np.isfinite(values).all():
        raise InvalidValueError(
            f"Some weights of {node.name} are not finite as {float_type}. "
            "Mend the model, or add the node to leave_alone."
        )
    return values


@functools.cache
def _simulator() -> Leaf:
    @straight_line_computation
    def rounded(x: tf.Tensor, low: tf.Tensor, high: tf.Tensor, scale: tf.Tensor) -> tf.Tensor:
        return tf.round(tf.minimum(tf.maximum(x, low), high) / scale) * scale

    return tensorflow_leaf(rounded.specialize("float32[...]", *["float32"] * 3))


@functools.cache
def _marker() -> Leaf:
    @straight_line_computation
    def marked(x: tf.Tensor, low: tf.Tensor, high: tf.Tensor) -> tf.Tensor:
        return tf.quantization.fake_quant_with_min_max_vars(x, low, high)

    return tensorflow_leaf(marked.specialize("float32[...]", *["float32"] * 2))
