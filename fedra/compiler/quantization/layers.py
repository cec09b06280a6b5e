"""Finds the layers to quantize, and the tensors between them that need a range."""

import attrs

from fedra.compiler.config import Config, transform_of
from fedra.compiler.quantization.schemes import Quantize, Scheme
from fedra.compiler.transforms import constants, products
from fedra.formats.tensorflow.nodes import Node, node_of
from fedra.graph.structure import OpGraph

# These are layers too, if all that they read is quantized already.
_JOINS = ("Add", "AddV2", "ConcatV2", "Mean", "Mul", "Sub")
_BIASES = ("Add", "AddV2", "BiasAdd", "Sub")
_ACTIVATIONS = ("Relu", "Relu6")
_RESHAPES = ("ExpandDims", "Identity", "Reshape", "Squeeze")
# What these give lies on the grid of their first input, if need be after rounding.
_SAME_GRID = (*_RESHAPES, "AvgPool", "MaxPool", "Pad", "Transpose")


@attrs.frozen
class Layer:
    """An op with the bias and ReLU that a device runs as part of it.

    Attributes:
        weights: The position of its input that is constant, if any is.
        output: The tensor after the bias and ReLU.
    """

    node: Node
    how: Quantize
    weights: int | None
    output: str


@attrs.define
class Activation:
    """A tensor to round, and the nodes that are to read the rounded one.

    Attributes:
        row: Where in the table of transforms the scheme comes from.
        averages: Later tensors that need rounding to the same grid.
    """

    scheme: Scheme
    row: int
    readers: list[Node]
    averages: list[str] = attrs.field(factory=list)


class Plan:
    """What a configuration asks for in a graph.

    Attributes:
        float_weights: The products whose weights stay in floating point, with their positions.
    """

    def __init__(self, graph: OpGraph, config: Config) -> None:
        self.graph = graph
        self.layers: list[Layer] = []
        self.activations: dict[str, Activation] = {}
        self.float_weights: list[tuple[Node, int]] = []
        self._config = config
        self._constant = constants.constant_tensors(graph)
        # For each tensor that is on a grid, the output of a layer whose grid that is.
        self._origins: dict[str, str] = {}
        for node in graph.nodes.values():
            if self._constant.isdisjoint(node.outputs) and not config.leave_alone(node):
                self._visit(node)

    def _visit(self, node: Node) -> None:
        if node.op in _SAME_GRID and (origin := self._origins.get(node.inputs[0])):
            self._origins[node.outputs[0]] = origin
            self.activations[origin].averages += node.outputs * (node.op == "AvgPool")
            return
        row, how = transform_of(node, self._config, lambda each: isinstance(each, Quantize))
        factors = products.factors_of(node)
        weights = next((i for i in factors if node.inputs[i] in self._constant), None)
        if weights is not None and (how is None or how.weight_bits is None):
            self.float_weights.append((node, weights))
        floats = [t for t in node.inputs if self.graph.dtype_of(t) == "float32"]
        inputs = [node.inputs[i] for i in factors if i != weights] if factors else floats
        is_join = node.op in _JOINS and inputs and all(map(self._origins.__contains__, inputs))
        if how is None or not (factors or (is_join and how.activations)):
            return
        output = self._output_of(node, has_bias=bool(factors))
        self.layers.append(Layer(node, how, weights, output))
        if how.activations is not None and "activation_calibration" in self._config.stages:
            for tensor in inputs:
                self._round(*self._source_of(tensor, node), how.activations, row)
            self._round(output, self.graph.readers(output), how.activations, row)
            self._origins[output] = output

    def _round(self, tensor: str, readers: list[Node], scheme: Scheme, row: int) -> None:
        """Where two layers meet, the scheme of the later row holds."""
        activation = self.activations.setdefault(tensor, Activation(scheme, row, []))
        activation.readers += readers
        if row > activation.row:
            activation.scheme, activation.row = scheme, row

    def _source_of(self, tensor: str, reader: Node) -> tuple[str, list[Node]]:
        """Where to round an input: as early as makes no difference to any other node."""
        if tensor in self._origins:
            return self._origins[tensor], []
        while (node := self.graph.nodes[node_of(tensor)]).op in _RESHAPES:
            if self._only_reader(node) is None or self._config.leave_alone(node):
                break
            tensor, reader = node.inputs[0], node
        return tensor, [reader]

    def _output_of(self, node: Node, has_bias: bool) -> str:
        last = node
        while (reader := self._only_reader(node)) and not self._config.leave_alone(reader):
            varying = [tensor for tensor in reader.inputs if tensor not in self._constant]
            if reader.op in _ACTIVATIONS:
                return reader.outputs[0]
            if has_bias and reader.op in _BIASES and len(varying) == 1:
                last = reader
            elif reader.op not in _RESHAPES or reader.inputs[0] != node.outputs[0]:
                break
            node = reader
        return last.outputs[0]

    def _only_reader(self, node: Node) -> Node | None:
        """Reading a tensor's shape does not count."""
        readers = [reader for reader in self.graph.readers(node.outputs[0]) if reader.op != "Shape"]
        return readers[0] if len(readers) == 1 else None
