"""Finds the layers to quantize, and the tensors between them that need a range, on the driver."""

import attrs

from fedra.compiler.config import Config, transform_of
from fedra.compiler.graphs import ModelGraph, Role
from fedra.compiler.quantization.schemes import Quantize, Scheme
from fedra.formats.tensorflow.nodes import Node, node_of


@attrs.frozen
class Layer:
    """An op, together with the bias and ReLU that a device runs as part of it.

    Attributes:
        quantize: The transform that applies to it.
        weights: The position of its constant input, if it has one.
        output: The tensor after the bias and ReLU.
    """

    node: Node
    quantize: Quantize
    weights: int | None
    output: str

    @property
    def has_quantized_weights(self) -> bool:
        return self.weights is not None and self.quantize.weight_bits is not None


@attrs.define
class Activation:
    """A tensor to round, and the nodes that are to read the rounded one.

    Attributes:
        row: The index of the row of `Config.transforms` that the scheme comes from, or -1.
        averages: The outputs of later average pools, which need rounding to the same grid.
    """

    scheme: Scheme
    row: int
    readers: list[Node]
    averages: list[str] = attrs.field(factory=list)


class QuantizationPlan:
    """The layers and activations of a graph that a configuration asks to quantize.

    Attributes:
        float_weights: The products whose weights stay in floating point, with that input's index.
        ports: The float32 inputs and outputs, each with the nodes that would read it as rounded.
            An output that is on a grid already is left out.
    """

    def __init__(self, graph: ModelGraph, config: Config) -> None:
        self.graph = graph
        self.layers: list[Layer] = []
        self.activations: dict[str, Activation] = {}
        self.float_weights: list[tuple[Node, int]] = []
        self._config = config
        self._constant = graph.constant_tensors()
        # For each tensor that is on a grid, the output of a layer whose grid that is.
        self._origins: dict[str, str] = {}
        for node in graph.nodes.values():
            if self._constant.isdisjoint(node.outputs) and not config.leave_alone(node):
                self._visit(node)
        self.ports = {tensor: graph.readers(tensor) for tensor in graph.inputs}
        for output in graph.outputs:
            reader = graph.nodes[node_of(output)]
            if reader.inputs[0] not in self._origins:
                tensor, readers = self._source_of(reader.inputs[0], reader)
                self.ports.setdefault(tensor, []).extend(readers)
        self.ports = {t: own for t, own in self.ports.items() if graph.dtype_of(t) == "float32"}

    def _visit(self, node: Node) -> None:
        role = self.graph.role_of(node)
        if role & Role.SAME_GRID and (origin := self._origins.get(node.inputs[0])):
            self._origins[node.outputs[0]] = origin
            if role & Role.AVERAGE:
                self.activations[origin].averages += node.outputs
            return
        row, quantize = transform_of(node, self._config, lambda each: isinstance(each, Quantize))
        factors = self.graph.factors_of(node)
        weights = next((i for i in factors if node.inputs[i] in self._constant), None)
        if weights is not None and (quantize is None or quantize.weight_bits is None):
            self.float_weights.append((node, weights))
        floats = [t for t in node.inputs if self.graph.dtype_of(t) == "float32"]
        inputs = [node.inputs[i] for i in factors if i != weights] if factors else floats
        is_join = role & Role.JOIN and inputs and all(map(self._origins.__contains__, inputs))
        if quantize is None or not (factors or (is_join and quantize.activations)):
            return
        output = self._output_of(node, has_bias=bool(factors))
        self.layers.append(Layer(node, quantize, weights, output))
        if quantize.activations is not None and "activation_calibration" in self._config.stages:
            for tensor in inputs:
                self._round(*self._source_of(tensor, node), quantize.activations, row)
            self._round(output, self.graph.readers(output), quantize.activations, row)
            self._origins[output] = output

    def _round(self, tensor: str, readers: list[Node], scheme: Scheme, row: int) -> None:
        """Records a tensor to round. If two layers share it, the later row's scheme wins."""
        activation = self.activations.setdefault(tensor, Activation(scheme, row, []))
        activation.readers += readers
        if row > activation.row:
            activation.scheme, activation.row = scheme, row

    def _source_of(self, tensor: str, reader: Node) -> tuple[str, list[Node]]:
        """The earliest tensor at which an input can be rounded without affecting other nodes."""
        if tensor in self._origins:
            return self._origins[tensor], []
        while self.graph.role_of(node := self.graph.nodes[node_of(tensor)]) & Role.RESHAPE:
            if self._only_reader(node) is None or self._config.leave_alone(node):
                break
            tensor, reader = node.inputs[0], node
        return tensor, [reader]

    def _output_of(self, node: Node, has_bias: bool) -> str:
        """The tensor after the bias and ReLU that follow a node, if it has them."""
        last = node
        while (reader := self._only_reader(node)) and not self._config.leave_alone(reader):
            varying = [tensor for tensor in reader.inputs if tensor not in self._constant]
            role = self.graph.role_of(reader)
            if role & Role.RELU:
                return reader.outputs[0]
            if has_bias and role & Role.BIAS and len(varying) == 1:
                last = reader
            elif not role & Role.RESHAPE or reader.inputs[0] != node.outputs[0]:
                break
            node = reader
        return last.outputs[0]

    def _only_reader(self, node: Node) -> Node | None:
        """The one node that reads a node's output, if there is only one that needs its values."""
        readers = self.graph.readers(node.outputs[0])
        readers = [reader for reader in readers if not self.graph.role_of(reader) & Role.SHAPE]
        return readers[0] if len(readers) == 1 else None
