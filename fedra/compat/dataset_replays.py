"""Reads a `tf.data.Dataset` as TFF does, on the driver: from its definition, and not its state.

TFF sends a dataset's graph to another process in each call. So a shuffle with a seed gives the
same order in every round, where iterating over the dataset again would give a new one.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf

import fedra as fd
from fedra.language.calling import Invocation
from fedra.language.computation import TypedComputation
from fedra.types import containers

# For each op that keeps its place among its random numbers in a resource, which input that is.
_GENERATOR_INPUTS = {"ShuffleDatasetV3": 4, "RandomDatasetV2": 2}


def replaying_datasets(computation: fd.Computation) -> fd.Computation:
    """The same computation, but each call reads its datasets as if for the first time."""
    typed = computation._typed()
    return _Replaying(typed.closure, typed.arguments, typed.__doc__)


class _Replaying(TypedComputation):
    def _prepare(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Invocation:
        return super()._prepare(_replayed_in(args), _replayed_in(kwargs))


def _replayed_in(value: Any) -> Any:
    if isinstance(value, tf.data.Dataset):
        return _replayed(value) if _has_seed(value) else value
    if not isinstance(value, list | tuple | dict):
        return value
    parts = containers.elements_of(value)
    replayed = list(map(_replayed_in, parts))
    if all(new is old for new, old in zip(replayed, parts, strict=True)):
        return value
    return replayed if type(value) is list else containers.with_elements(value, replayed)


def _has_seed(dataset: tf.data.Dataset) -> bool:
    """Whether a step of the dataset has a seed. Others need no copy, which takes time."""
    seeds = (getattr(dataset, name, None) for name in ("_seed", "_seed2"))
    return any(x is not None and x != 0 for x in seeds) or any(map(_has_seed, dataset._inputs()))


def _replayed(dataset: tf.data.Dataset) -> tf.data.Dataset:
    try:
        saved = tf.raw_ops.DatasetToGraphV2(input_dataset=tf.data.experimental.to_variant(dataset))
    except tf.errors.OpError:
        return dataset  # TFF cannot read it at all, so there is no order to match.
    graph = tf.compat.v1.GraphDef.FromString(saved.numpy())
    for node in [node for node in graph.node if node.op in _GENERATOR_INPUTS]:
        # The saved handle would find the original's generator, which is in this process.
        fresh = graph.node.add(name=f"{node.name}/fresh", op="DummySeedGenerator")
        node.input[_GENERATOR_INPUTS[node.op]] = fresh.name
    variant = tf.raw_ops.DatasetFromGraph(graph_def=graph.SerializeToString())
    return tf.data.experimental.from_variant(variant, dataset.element_spec)
