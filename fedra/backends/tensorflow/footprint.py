"""Estimates how much memory a TensorFlow leaf needs while it runs, from its tensors' shapes."""

import math

import numpy as np
import tensorflow as tf

from fedra.formats.tensorflow import graph_defs

# These give out the memory that they were given, or memory that all the shards share.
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
        for tensor in operation.outputs if operation.type not in _ALLOCATING_NOTHING else ():
            changes[position] += _bytes_of(tensor)
            changes[last_reads.get(tensor.name, position) + 1] -= _bytes_of(tensor)
    fixed, for_each_row = changes.cumsum(axis=0).max(axis=0).tolist()
    return fixed, for_each_row


def _bytes_of(tensor: tf.Tensor) -> tuple[int, int]:
    if tensor.shape.rank is None or not (tensor.dtype.is_numeric or tensor.dtype.is_bool):
        return 0, 0
    sizes = tensor.shape.as_list()
    if None not in sizes:
        return math.prod(sizes) * tensor.dtype.size, 0
    return 0, 0 if None in sizes[1:] else math.prod(sizes[1:]) * tensor.dtype.size
