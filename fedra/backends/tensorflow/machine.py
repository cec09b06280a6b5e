"""Evaluates the steps of a plan by adding ops to a TensorFlow graph, on a driver or a worker."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from fedra.arrays.graph import Graph, Node, Table
from fedra.backends.tensorflow import array_ops, onednn, opening, pooling, sequences
from fedra.backends.tensorflow.sequences import GraphSequence, Tensors
from fedra.formats import array_graphs
from fedra.formats.effects import ARRAY_FORMAT, effects_of
from fedra.formats.tensorflow import graph_defs
from fedra.ir.leaf import Effect, Leaf
from fedra.planner.lockstep.opened import ADD_ROWS, NATIVE, OUTPUT
from fedra.planner.steps import Body
from fedra.types import SequenceType, Type
from fedra.values.columns import Atom, Records


class GraphMachine:
    """A machine that evaluates steps by adding ops to the current graph."""

    def __init__(self, is_on_cpu: bool, has_few_shapes: bool = False) -> None:
        self._is_on_cpu, self._has_few_shapes = is_on_cpu, has_few_shapes
        # The ops of the current graph or loop body that must run even if nothing reads them.
        self.effects: list[tf.Operation] = []
        self._ops: Table = {
            **array_ops.OPS,
            "checked": self._checked,
            "matmul": lambda x, y: onednn.product(x, y, self._uses_onednn, self._has_few_shapes),
            NATIVE: self._add_native,
            OUTPUT: lambda outputs, index: outputs[index],
            ADD_ROWS: functools.partial(opening.add_rows, is_on_cpu),
        }

    @property
    def _uses_onednn(self) -> bool:
        is_in_loop = tf.compat.v1.get_default_graph().building_function
        return self._is_on_cpu and is_in_loop and onednn.is_for_loops()

    def compute(self, graph: Graph, arguments: Sequence[Any]) -> Tensors:
        return graph.evaluate(self._add_node, arguments)

    def _add_node(self, node: Node, operands: list[Any]) -> Any:
        result = self._ops[node.primitive](*operands, **node.options)
        is_from_trials = node.primitive in (NATIVE, OUTPUT) and node.type.shape is not None
        if is_from_trials and not result.shape.is_subtype_of(tf.TensorShape(node.type.shape)):
            return self._with_shape(result, node.type.shape)
        return result

    def _with_shape(self, x: tf.Tensor, shape: Any) -> tf.Tensor:
        """Checks a shape from the trials. It may differ now, as that of `x[::4]` does.

        `tf.ensure_shape` would not do, since Grappler drops it if only the shape is read.
        """
        sizes = tf.shape(x, tf.int64)
        wanted = np.array([-1 if n is None else n for n in shape], np.int64)
        holds = tf.reduce_all(tf.equal(sizes, wanted) | (wanted < 0))
        holds &= tf.equal(tf.size(sizes), len(shape))
        self.effects.append(array_ops.assertion(holds, "A size is not what it was in the trials."))
        return _shaped([x], [tf.TensorShape(shape)])[0]

    def _add_native(self, *operands: Any, **options: Any) -> Any:
        is_for_group = any(options.get("are_batched", ()))
        uses_onednn = self._uses_onednn and (self._has_few_shapes or not is_for_group)
        return opening.add_native(self._is_on_cpu, uses_onednn, *operands, **options)

    def _checked(self, x: tf.Tensor, condition: tf.Tensor, error: str, message: str) -> tf.Tensor:
        self.effects.append(array_ops.assertion(condition, message))
        return x

    def constant(self, atom: Atom, type_: Type) -> tf.Tensor | GraphSequence:
        if isinstance(atom, Records):
            return sequences.mirror(atom, type_.children[0].atoms, _constant)
        return _constant(atom)

    def apply(self, leaf: Leaf, arguments: Sequence[Any]) -> list[tf.Tensor | GraphSequence]:
        if leaf.format == ARRAY_FORMAT:
            return self.compute(array_graphs.runnable(leaf), arguments)
        inputs = [sequences.to_dataset(a) if isinstance(a, GraphSequence) else a for a in arguments]
        # Outside a loop, oneDNN's own gradient of pooling is used, and is quicker still.
        is_slow = self._uses_onednn or (self._is_on_cpu and not onednn.is_on())
        quickened = pooling.with_quick_gradients(leaf) if is_slow else leaf
        graph = tf.compat.v1.get_default_graph()
        count = graph.num_operations()
        outputs, effects = graph_defs.inline(quickened, inputs)
        if self._uses_onednn:
            onednn.replace(graph.get_operations()[count:])
        lengths = [a.length for a in arguments if isinstance(a, GraphSequence)]
        atoms = [
            sequences.from_dataset(output, type_, lengths)
            if isinstance(type_, SequenceType)
            else output
            for output, type_ in zip(outputs, leaf.type_signature.result.atoms, strict=True)
        ]
        if effects_of(leaf) & (Effect.ASSERTION | Effect.EXTERNAL):
            self.effects += [effects, *(a.length.op for a in atoms if isinstance(a, GraphSequence))]
        return atoms

    def map(self, body: Body, sequence: GraphSequence, types: Sequence[Type]) -> GraphSequence:
        specs = [graph_defs.spec_of(type_) for type_ in types]
        _, lists = self.loop(sequence, lambda _, element: ([], body(element)), [], [], specs)
        return sequences.from_lists(sequence.length, lists)

    def cycle(self, sequence: GraphSequence, count: tf.Tensor) -> GraphSequence:
        length = tf.sign(sequence.length) * tf.cast(tf.maximum(count, 0), tf.int64)
        return GraphSequence(length, lambda index: sequence.read(index % sequence.length))

    def reduce(
        self, body: Body, sequence: GraphSequence, initial: Sequence[Any], types: Sequence[Type]
    ) -> Tensors:
        return self.loop(
            sequence, lambda state, element: (body(state + element), []), initial, types, []
        )[0]

    def loop(
        self,
        sequence: GraphSequence,
        body: Callable[[Tensors, list[Any]], tuple[Sequence[Any], Sequence[Any]]],
        initial: Sequence[Any],
        types: Sequence[Type],
        collected: Sequence[tf.TensorSpec],
    ) -> tuple[Tensors, list[tf.TensorArray]]:
        """Adds a loop over a sequence, and returns the final state and the collected tensors.

        `body(state, element)` returns the next state and the tensors to collect for that element.
        """
        count = len(types)
        shapes = [graph_defs.spec_of(type_).shape for type_ in types]

        def iterate(index: tf.Tensor, carried: Tensors) -> tuple[Tensors, list[tf.Operation]]:
            outer, self.effects = self.effects, []
            state, tensors = body(carried[:count], sequence.read(index))
            effects, self.effects = self.effects, outer
            state = _shaped(state, shapes)
            return [*state, *sequences.written(carried[count:], index, tensors)], effects

        lists = sequences.new_lists(collected, sequence.length)
        invariants = shapes + [tf.TensorShape(None)] * len(lists)
        final, done = sequences.loop(
            sequence.length, iterate, [*_shaped(initial, shapes), *lists], invariants
        )
        self.effects.append(done)
        return final[:count], final[count:]


def _constant(array: np.ndarray) -> tf.Tensor:
    return tf.constant(array, tf.as_dtype(array.dtype))


def _shaped(tensors: Sequence[tf.Tensor], shapes: Sequence[tf.TensorShape]) -> Tensors:
    """Tells TensorFlow the shapes that the types guarantee."""
    shaped = [tf.identity(tensor) for tensor in tensors]
    for tensor, shape in zip(shaped, shapes, strict=True):
        tensor.set_shape(shape)
    return shaped
