"""Rewrites .tflite models for engines that accept only some forms, on a driver or a worker.

A rewritten model computes the same results.
"""

from collections.abc import Sequence

import numpy as np
from tensorflow.lite.python import schema_py_generated as schema
from tensorflow.lite.tools import flatbuffer_utils

from fedra.types import TensorType


def with_fixed_shapes(model: bytes, inputs: Sequence[TensorType]) -> bytes:
    """A model in which each tensor has the shape that it gets for these inputs.

    The original records a size of 1 wherever any size is allowed.
    """
    tree = flatbuffer_utils.convert_bytearray_to_object(model)
    graph = tree.subgraphs[0]
    shapes = {index: list(t.shape or ()) for index, t in zip(graph.inputs, inputs, strict=True)}
    if all(list(graph.tensors[index].shape) == shape for index, shape in shapes.items()):
        shapes = {}
    else:
        from ai_edge_litert import interpreter as litert

        resolver = litert.OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
        interpreter = litert.Interpreter(
            model_content=model, experimental_op_resolver_type=resolver
        )
        for index, shape in shapes.items():
            interpreter.resize_tensor_input(index, shape, strict=True)
        interpreter.allocate_tensors()
        shapes = {found["index"]: found["shape"] for found in interpreter.get_tensor_details()}
    for index, tensor in enumerate(graph.tensors):
        tensor.shape, tensor.shapeSignature = shapes.get(index, tensor.shape), None
    return bytes(flatbuffer_utils.convert_object_to_bytearray(tree))


def with_biases(model: bytes) -> bytes:
    """Gives a bias of zero to each float32 dense layer that has none."""
    tree = flatbuffer_utils.convert_bytearray_to_object(model)
    graph = tree.subgraphs[0]
    for op in graph.operators or ():
        if not isinstance(op.builtinOptions, schema.FullyConnectedOptionsT) or op.inputs[-1] >= 0:
            continue
        weights = graph.tensors[op.inputs[1]]
        if weights.type == schema.TensorType.FLOAT32:
            bias, zeros = schema.TensorT(), schema.BufferT()
            zeros.data = np.zeros(weights.shape[0], np.float32).view(np.uint8)
            bias.name, bias.shape = f"bias_{len(graph.tensors)}", weights.shape[:1]
            bias.buffer, op.inputs = len(tree.buffers), [*op.inputs[:2], len(graph.tensors)]
            tree.buffers.append(zeros)
            graph.tensors.append(bias)
    return bytes(flatbuffer_utils.convert_object_to_bytearray(tree))
