"""Chooses the clients of a shard that take their steps together, on a driver or a worker.

A call to an array library costs microseconds however small its tensors are. So clients whose
tensors have the same shapes are run as a group, with one call for all of them. The groups follow
only from the shapes, so that a seeded run repeats bit for bit.
"""

import math
from collections.abc import Iterator

import numpy as np

from fedra.arrays import batching
from fedra.backends.eager.engine import Engine
from fedra.formats import array_graphs
from fedra.formats.effects import ARRAY_FORMAT
from fedra.planner.stages import ClientStage
from fedra.planner.steps import Apply, Compute
from fedra.types import TensorType
from fedra.values.columns import Column, Nested, Records, Reshaped, Stacked

# For fewer clients, a group costs more than it saves.
LEAST_GROUP = 8
_MOST_GROUP = 4096


def group_size(stage: ClientStage, engine: Engine, rows: int) -> int:
    """How many clients to run together, if no tensor of theirs has more than `rows` rows."""
    if not all(fold.combiner for fold in stage.folds):
        return 1  # The order of the clients may matter.
    largest = 1.0
    for step in stage.step.walk():
        if isinstance(step, Apply) and step.leaf.format != ARRAY_FORMAT:
            largest = max(largest, engine.leaf_bytes(step.leaf, rows))
        elif isinstance(step, Apply | Compute):
            graph = step.graph if isinstance(step, Compute) else array_graphs.runnable(step.leaf)
            if not batching.can_batch(graph):
                return 1
            largest = max(largest, *(_bytes(x.type, rows) for x in graph.inputs + graph.nodes), 1)
    return min(int(engine.group_bytes / largest), _MOST_GROUP)


def groups(records: Records, size: int) -> Iterator[np.ndarray | int]:
    """The positions of each group of at most `size` clients, or of a client that goes alone."""
    if size < LEAST_GROUP:
        yield from range(records.count)
        return
    kinds = _kinds(records)
    order = np.argsort(kinds, kind="stable")
    for alike in np.split(order, np.flatnonzero(np.diff(kinds[order])) + 1):
        if len(alike) < LEAST_GROUP:
            yield from alike.tolist()
        else:
            yield from np.array_split(alike, math.ceil(len(alike) / size))


def _bytes(type_: TensorType, rows: int) -> int:
    return type_.dtype.itemsize * math.prod(rows if n is None else n for n in type_.shape or ())


def _kinds(records: Records) -> np.ndarray:
    """A number for each record. Those with the same number have the same shapes throughout."""
    varying = [_column_kinds(c) for c in records.columns if not isinstance(c, Stacked)]
    if not varying:
        return np.zeros(records.count, np.int64)
    return _row_numbers(np.stack(varying, axis=1))


def _column_kinds(column: Column) -> np.ndarray:
    if isinstance(column, Reshaped):
        return np.arange(len(column.lengths))
    assert not isinstance(column, Stacked)
    if not isinstance(column, Nested):
        return column.lengths
    kinds, lengths = np.zeros(len(column.starts), np.int64), column.lengths
    for length in np.unique(lengths[lengths > 0]).tolist():
        chosen = np.flatnonzero(lengths == length)
        elements = column.elements.take((column.starts[chosen, None] + np.arange(length)).ravel())
        kinds[chosen] = kinds.max() + 1 + _row_numbers(_kinds(elements).reshape(-1, length))
    return kinds


def _row_numbers(matrix: np.ndarray) -> np.ndarray:
    """Numbers the distinct rows of a matrix."""
    if (matrix == matrix[:1]).all():
        return np.zeros(len(matrix), np.int64)
    if (matrix == matrix[:, :1]).all():
        return np.unique(matrix[:, 0], return_inverse=True)[1]
    return np.unique(matrix, axis=0, return_inverse=True)[1].reshape(-1)
