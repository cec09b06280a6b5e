"""Estimates from its shapes how much memory a TensorFlow leaf needs, on a driver or a worker."""

import math

import numpy as np
import tensorflow as tf

from fedra.formats.tensorflow import graph_defs

# The output of these ops is their input's memory, or memory that all the shards share.
_ALLOCATING_NOTHING = frozenset(
    """
    Const EnsureShape ExpandDims Identity IdentityN Placeholder Reshape Squeeze StopGradient
    """.split()  # noqa: SIM905
)


def peak_bytes(payload: bytes) -> tuple[int, int]:
    """The most memory that is in use at once: a fixed number of bytes, and the bytes for each row.

    A tensor whose first size is unknown is taken to have a slice for each row of a batch. Tensors
    of which less is known, and those inside the leaf's own loops and branches, are not counted.
    """
    with tf.Graph().as_default() as graph:
        tf.graph_util.import_graph_def(graph_defs.parse(payload))
    operations = graph.get_operations()  # Each comes after those that it reads from.
    # For each tensor, the tensor that allocated its memory.
    owners: dict[str, tf.Tensor] = {}
    last_reads: dict[str, int] = {}
    for position, operation in enumerate(operations):
        read = [owners[tensor.name] for tensor in operation.inputs if tensor.name in owners]
        last_reads.update(dict.fromkeys((tensor.name for tensor in read), position))
        if operation.type not in _ALLOCATING_NOTHING:
            owners.update((tensor.name, tensor) for tensor in operation.outputs)
        elif operation.inputs and operation.inputs[0].name in owners:
            owners[operation.outputs[0].name] = owners[operation.inputs[0].name]
    changes = np.zeros((len(operations) + 1, 2), np.int64)
    for position, operation in enumerate(operations):
        if operation.type in _ALLOCATING_NOTHING:
            continue
        for tensor in operation.outputs:
            changes[position] += _bytes_of(tensor)
            changes[last_reads.get(tensor.name, position) + 1] -= _bytes_of(tensor)
    fixed, for_each_row = changes.cumsum(axis=0).max(axis=0).tolist()
    return fixed, for_each_row


def _bytes_of(tensor: tf.Tensor) -> tuple[int, int]:
    """A tensor's fixed bytes, and its bytes for each row."""
    if tensor.shape.rank is None or not (tensor.dtype.is_numeric or tensor.dtype.is_bool):
        return 0, 0
    sizes = tensor.shape.as_list()
    if None not in sizes:
        return math.prod(sizes) * tensor.dtype.size, 0
    if None in sizes[1:]:
        return 0, 0
    return 0, math.prod(sizes[1:]) * tensor.dtype.size
