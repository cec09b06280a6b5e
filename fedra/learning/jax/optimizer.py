"""Adapts an Optax optimizer, which the driver traces into a JAX leaf."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import numpy as jnp

from fedra.language.front_ends import JAX
from fedra.language.jax_leaves import users_own_mode
from fedra.learning.jax.model import JaxModel
from fedra.learning.optimizers import FrameworkOptimizer, Tensors, is_absent


class OptaxOptimizer(FrameworkOptimizer):
    """An optimizer that is a pair of Optax's `init` and `update`.

    It sees the weights in the model's own pytree, so masks and labels work as they do in Optax. Its
    slots are the arrays of its state, in a flat tuple.
    """

    framework = JAX

    def __init__(self, transformation: Any, model: Any) -> None:
        assert isinstance(model, JaxModel)
        super().__init__()
        self._transformation, self._tree_of = transformation, model.trainable_tree_of

    def _first_slots(self, framework: str, weights: Tensors) -> Any:
        return tuple(map(np.array, self._local_slots(list(map(jnp.asarray, weights)))))

    def _local_slots(self, weights: Tensors) -> Any:
        with users_own_mode():
            return _arrays_in(self._transformation.init(self._tree_of(weights)))

    def _step_all(
        self, weights: Tensors, gradients: Tensors, slots: Any, rate: Any, count: Any
    ) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        tree, absent = self._tree_of(weights), list(map(is_absent, gradients))
        triples = list(zip(weights, gradients, absent, strict=True))
        gradients = [jnp.zeros_like(weight) if lacks else x for weight, x, lacks in triples]
        with users_own_mode():
            state = jax.tree.structure(self._transformation.init(tree)).unflatten(slots)
            updates, state = self._transformation.update(self._tree_of(gradients), state, tree)
            triples = list(zip(weights, _arrays_in(updates), absent, strict=True))
            stepped = tuple(weight if lacks else weight + x for weight, x, lacks in triples)
            return _like(weights, stepped), _like(slots, _arrays_in(state))


def _arrays_in(tree: Any) -> tuple[Any, ...]:
    return tuple(map(jnp.asarray, jax.tree.leaves(tree)))


def _like(old: Sequence[Any], new: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(x.astype(like.dtype) for like, x in zip(old, new, strict=True))
