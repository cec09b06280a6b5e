"""Works out a model's rounded weights, and where its activations are rounded, on the driver."""

from collections.abc import Mapping

import attrs
import numpy as np

from fedra.compiler.graphs import ModelGraph, Place, Weights
from fedra.compiler.quantization import weights
from fedra.compiler.quantization.layers import QuantizationPlan
from fedra.compiler.quantization.schemes import Grid
from fedra.errors import InvalidValueError
from fedra.formats.tensorflow.nodes import Node
from fedra.types import dtypes


@attrs.frozen(eq=False)
class Rounding:
    """The rounded weights of a graph, and the grid for each tensor that is to be rounded.

    Attributes:
        ports: The grids of the model's inputs and outputs, if those are to be integers.
    """

    plan: QuantizationPlan
    weights: list[Weights]
    activations: Mapping[str, Grid] = attrs.field(factory=dict)
    outputs: Mapping[str, Grid] = attrs.field(factory=dict)
    ports: Mapping[str, Grid] = attrs.field(factory=dict)

    @property
    def places(self) -> list[Place]:
        plan, readers = self.plan, self.plan.graph.readers
        found = [Place(tensor, grid, readers(tensor)) for tensor, grid in self.outputs.items()]
        for tensor, grid in {**self.activations, **self.ports}.items():
            activation = plan.activations.get(tensor)
            own = list(activation.readers) if activation else []
            own += plan.ports[tensor] if tensor in self.ports else []
            found.append(Place(tensor, grid, own))
            averages = activation.averages if activation else []
            found += [Place(average, grid, readers(average)) for average in averages]
        return found

    def simulated(self) -> tuple[ModelGraph, dict[str, str]]:
        """The graph in float arithmetic, and the tensor that now stands for each rounded one."""
        return self.plan.graph.simulated(self.weights, self.places)


def rounded_weights(plan: QuantizationPlan, float_type: str) -> list[Weights]:
    quantized = [
        (layer.node, layer.weights, layer.quantize)
        for layer in plan.layers
        if layer.weights is not None and layer.quantize.weight_bits is not None
    ]
    narrowed = [] if float_type == "float32" else plan.float_weights
    read = [node.inputs[position] for node, position, _ in quantized]
    read += [node.inputs[position] for node, position in narrowed]
    values = plan.graph.values_of(read)
    found = []
    for node, position, quantize in quantized:
        exact = _finite(values[node.inputs[position]], node, "float32")
        if exact.size:
            axes = plan.graph.output_axes(node, position, exact.ndim)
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
