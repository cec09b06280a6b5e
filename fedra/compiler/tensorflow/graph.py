"""A TensorFlow leaf as the compiler's stages see it, on the driver."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from typing import Any, Self

import numpy as np
import tensorflow as tf

from fedra.compiler.config import Config
from fedra.compiler.graphs import ModelGraph, Place, Role, Weights
from fedra.compiler.tensorflow import cleanup, constants, products, replacing
from fedra.formats.tensorflow.nodes import Node, node_of
from fedra.graph import pruning, spelling
from fedra.graph.filters import Filter
from fedra.graph.rewriting import Draft
from fedra.graph.structure import OpGraph
from fedra.graph.view import tensorflow_leaf
from fedra.ir.leaf import Leaf
from fedra.language.computation import Computation
from fedra.language.tensorflow_leaves import straight_line_computation
from fedra.types import FunctionType, StructType

_ROLES = {
    **dict.fromkeys(["Add", "AddV2", "Sub"], Role.JOIN | Role.BIAS),
    **dict.fromkeys(["ConcatV2", "Mean", "Mul"], Role.JOIN),
    **dict.fromkeys(["Relu", "Relu6"], Role.RELU),
    **dict.fromkeys(["ExpandDims", "Identity"], Role.SAME_GRID | Role.RESHAPE),
    **dict.fromkeys(["Reshape", "Squeeze"], Role.SAME_GRID | Role.RESHAPE),
    **dict.fromkeys(["MaxPool", "Pad", "Transpose"], Role.SAME_GRID),
    **dict.fromkeys(["Sigmoid", "Softmax"], Role.PROBABILITY),
    "AvgPool": Role.SAME_GRID | Role.AVERAGE,
    "BiasAdd": Role.BIAS,
    "Shape": Role.SHAPE,
    "Tanh": Role.TANH,
}


class TensorFlowGraph(ModelGraph):
    """The graph of a `tf_computation`, or a rewritten one that is given as `ops`."""

    def __init__(self, model: Computation, ops: OpGraph | None = None) -> None:
        self._model = model
        self.ops = ops = ops or OpGraph(tensorflow_leaf(model))
        self.name, self.parameter = model.__name__, model.type_signature.parameter
        self.nodes, self.inputs, self.outputs = ops.nodes, ops.inputs, ops.outputs

    def readers(self, tensor: str) -> list[Node]:
        return self.ops.readers(tensor)

    def dtype_of(self, tensor: str) -> str:
        return self.ops.dtype_of(tensor)

    def role_of(self, node: Node) -> Role:
        return _ROLES.get(node.op, Role.NONE)

    def factors_of(self, node: Node) -> tuple[int, ...]:
        return products.factors_of(node)

    def output_axes(self, node: Node, position: int, rank: int) -> tuple[int, ...]:
        return products.output_axes(node, position, rank)

    def constant_tensors(self) -> Set[str]:
        return constants.constant_tensors(self.ops)

    def values_of(self, tensors: Iterable[str]) -> Mapping[str, np.ndarray]:
        return constants.evaluate(self.ops, tensors)

    def prepared(self, config: Config) -> Self:
        ops = replacing.transformed(self.ops, config)
        for filter_ in (config.leave_alone, *(filter_ for filter_, _ in config.transforms)):
            spelling.check(
                filter_, self.name, {**self.nodes, **ops.nodes}, "TensorFlow", tf.raw_ops
            )
        if "cleanup" in config.stages:
            ops = cleanup.cleaned(ops, config.leave_alone)
        return type(self)(self._model, ops)

    def simulated(
        self, weights: Sequence[Weights], places: Sequence[Place]
    ) -> tuple[Self, dict[str, str]]:
        return self._rounded(weights, places, is_marked=False)

    def marked(self, weights: Sequence[Weights], places: Sequence[Place]) -> Leaf:
        """The graph with a fake-quantization op at each place, for LiteRT's converter."""
        return self._rounded(weights, places, is_marked=True)[0].ops.leaf

    def folded(self, leave_alone: Filter) -> Self:
        return type(self)(self._model, constants.folded(self.ops, leave_alone))

    def computation(self) -> Computation:
        return self._model._derived(self.ops.leaf)

    def probe(self, tensors: Sequence[str]) -> Computation:
        result = StructType(list(map(self.ops.type_of, tensors)))
        signature = FunctionType(self.parameter, result)
        leaf = pruning.cut(self.ops, self.inputs, tensors, signature=signature)
        return self._model._derived(leaf, (None,))

    def as_step(self, function: Callable[..., Any]) -> Callable[..., Any]:
        # Workers of the first release have no array leaves, so those are traced into this one.
        return straight_line_computation(function)

    def _rounded(
        self, weights: Sequence[Weights], places: Sequence[Place], is_marked: bool
    ) -> tuple[Self, dict[str, str]]:
        if not (weights or places):
            return self, {}
        draft = Draft(self.ops)
        for each in weights:
            tensor = draft.constant(f"{each.node.name}/rounded_weights", each.values)
            draft.set_input(each.node, each.position, tensor)
        latest: dict[str, str] = {}
        for place in places:
            tensor, grid, scope = place.tensor, place.grid, f"{node_of(place.tensor)}/rounded"
            numbers = (grid.low, grid.high) if is_marked else (grid.low, grid.high, grid.scale)
            settings = [draft.constant(f"{scope}/grid", np.array(n, np.float32)) for n in numbers]
            leaf = _marker() if is_marked else _simulator()
            (latest[tensor],) = draft.call(leaf, [latest.get(tensor, tensor), *settings], scope)
            draft.redirect(tensor, latest[tensor], place.readers)
        return type(self)(self._model, draft.finish()), latest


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
