"""A model that is a JAX function of a pytree of weights and a batch, traced on the driver."""

import collections
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax import numpy as jnp

from fedra.aggregators.tensors import flatten, map_tensors
from fedra.arrays import namespace as xp
from fedra.arrays.extensions import checked
from fedra.errors import TypeCheckError
from fedra.language.computation import Computation
from fedra.language.decorators import array_computation, federated_computation, jax_computation
from fedra.language.front_ends import JAX
from fedra.language.jax_leaves import key_of, users_own_mode
from fedra.learning.mean_metrics import MeanMetrics, Scored, to_scored
from fedra.learning.model import (
    Descent,
    Forward,
    Model,
    Objective,
    Weights,
    map_weights,
    precision_of,
    type_of_weights,
)
from fedra.learning.penalties import Penalty
from fedra.types import Type, dtypes
from fedra.types.relations import tensors_of

_NARROWED = {"int64": np.dtype(np.int32), "uint64": np.dtype(np.uint32)}
_HOW_TO_WIDEN = 'turn on JAX\'s 64-bit mode with jax.config.update("jax_enable_x64", True)'


class JaxModel(Model):
    """A model made by `from_jax`.

    The floating arrays of the pytree are trainable, and its other arrays of numbers are frozen.
    Anything else in it, such as a function, stays as it is.
    """

    framework = JAX

    def __init__(self, loss: Callable[..., Any], weights: Any) -> None:
        super().__init__()
        _require_no_running_statistics(weights)
        self._loss = loss
        self._leaves, self._tree = jax.tree.flatten(weights)
        numbers = [at for at, leaf in enumerate(self._leaves) if _is_array_of_numbers(leaf)]
        floats = [at for at in numbers if dtypes.is_floating(jnp.result_type(self._leaves[at]))]
        if not floats:
            raise TypeCheckError("The weights must have floating arrays, but have none.")
        self._positions = Weights(tuple(floats), tuple(at for at in numbers if at not in floats))
        self._initial = self.adopt(weights)

    @property
    def precision(self) -> np.dtype:
        return precision_of([weight.dtype for weight in self._initial.trainable])

    def initial_weights(self) -> Weights:
        return map_weights(np.array, self._initial)

    @property
    def weights_type(self) -> Type:
        return type_of_weights(self._initial)

    @property
    def names(self) -> Weights:
        """Each weight's path in the pytree, such as `params/Dense_0/kernel`."""
        paths = [path for path, _ in jax.tree.leaves_with_path(self._tree.unflatten(self._leaves))]
        return map_weights(
            lambda at: jax.tree_util.keystr(paths[at], simple=True, separator="/"), self._positions
        )

    def export(self, weights: Weights) -> Any:
        return self.tree_of(map_weights(np.array, weights))

    def adopt(self, exported: Any) -> Weights:
        leaves, tree = jax.tree.flatten(exported)
        if tree != self._tree:
            raise TypeCheckError(
                "The weights must be a pytree like the model's, as process.weights(state) gives."
            )
        return map_weights(lambda at: _as_jax_takes(leaves[at]), self._positions)

    def tree_of(self, weights: Any) -> Any:
        """The user's pytree, with these weights in it."""
        given = dict(zip(flatten(self._positions), flatten(weights), strict=True))
        return self._tree.unflatten(given.get(at, leaf) for at, leaf in enumerate(self._leaves))

    def trainable_tree_of(self, trainable: Sequence[Any]) -> Any:
        """The user's pytree, with None in place of whatever is not trainable."""
        given = dict(zip(self._positions.trainable, trainable, strict=True))
        return self._tree.unflatten(map(given.get, range(len(self._leaves))))

    def _build_objective(self, batch: Type) -> Objective:
        if any(type_.dtype == dtypes.STRING for type_ in tensors_of(batch)):
            raise TypeCheckError(
                f"JAX has no arrays of text, but the batches are {batch}. Leave that column out "
                "with .select(...), or turn it into numbers."
            )
        return JaxObjective(self._loss, self.tree_of, self._initial, batch)


class JaxObjective(MeanMetrics):
    """The objective of a `JaxModel`."""

    framework = JAX

    def __init__(
        self, loss: Callable[..., Any], tree_of: Callable[[Any], Any], initial: Weights, batch: Type
    ) -> None:
        self._loss, self._tree_of, self._initial = loss, tree_of, initial
        self.weight_count = sum(x.size for x in flatten(initial))
        self._takes_seed = "seed" in inspect.signature(loss).parameters
        has_wide_integers = any(type_.dtype.name in _NARROWED for type_ in tensors_of(batch))
        self._narrows_integers = has_wide_integers and not jax.enable_x64.value
        # Compiling for each size of batch takes less time than running op by op does.
        self._compiled = jax.jit(lambda *arguments: self._call(*arguments)[:2])
        self._find_metrics(batch, any(x.dtype.itemsize == 2 for x in initial.trainable))

    def training_leaf(self, penalty: Penalty | None) -> Computation:
        @jax_computation
        def differentiate(
            seed: Any, number: Any, weights: Any, batch: Any, values: Any, scale: Any, factor: Any
        ) -> Descent:
            sees_outputs = penalty is not None and "outputs" in penalty.extras

            def run(trainable: Any) -> Any:
                loss, metrics, outputs = self._call(
                    Weights(trainable, weights.non_trainable), batch, key
                )
                return (loss, outputs if sees_outputs else ()), metrics

            def term(trainable: Any, outputs: Any) -> Any:
                assert penalty is not None
                return penalty(trainable, batch, outputs, references)

            batch, key = _in_users_dtypes(batch), key_of(seed, number)
            others = self.references_of(penalty, weights)
            with users_own_mode():
                references = [self._call(each, batch, None).outputs for each in others]
                (loss, outputs), pull_back, metrics = jax.vjp(run, weights.trainable, has_aux=True)
            # A penalty may need 64 bits, so it is differentiated apart from the model.
            direct, through_outputs = (), ()
            if penalty is not None:
                direct, through_outputs = jax.grad(term, (0, 1), allow_int=True)(
                    weights.trainable, outputs
                )
            with users_own_mode():
                (gradients,) = pull_back((jnp.ones_like(loss), through_outputs))
            gradients = tuple(map(jnp.add, gradients, direct)) if direct else gradients
            return Descent(Forward(loss, (), self._in_order(metrics)), gradients)

        if not self._narrows_integers:
            return differentiate

        @federated_computation
        def check_and_differentiate(
            seed: Any, number: Any, weights: Any, batch: Any, values: Any, scale: Any, factor: Any
        ) -> Any:
            return differentiate(seed, number, weights, _in_32_bits(batch), values, scale, factor)

        return check_and_differentiate

    def scoring_leaf(self) -> Computation:
        @jax_computation
        def score_batch(seed: Any, number: Any, weights: Any, batch: Any, values: Any) -> Forward:
            batch = _in_users_dtypes(batch)
            with users_own_mode():
                loss, metrics, _ = self._call(weights, batch, None)
            return Forward(loss, (), self._in_order(metrics))

        if not self._narrows_integers:
            return score_batch

        @federated_computation
        def check_and_score(seed: Any, number: Any, weights: Any, batch: Any, values: Any) -> Any:
            return score_batch(seed, number, weights, _in_32_bits(batch), values)

        return check_and_score

    def draws_in(self, scoring: Computation) -> bool:
        return False  # In evaluation, the function gets no key.

    def _try_batch(self, batch: Any, draw: int, training: bool) -> tuple[Any, Mapping[str, Any]]:
        return self._compiled(self._initial, batch, jax.random.key(draw) if training else None)

    def _call(self, weights: Any, batch: Any, key: Any) -> Scored:
        result = self._loss(
            self._tree_of(weights), batch, **{"seed": key} if self._takes_seed else {}
        )
        loss, metrics, outputs = to_scored(
            result, lambda x: isinstance(x, jax.Array) and not x.ndim
        )
        # JAX would sort the keys of a plain dict.
        arrays = ((name, map_tensors(jnp.asarray, x)) for name, x in metrics.items())
        return Scored(loss, collections.OrderedDict(arrays), outputs)


@array_computation
def _in_32_bits(batch: Any) -> Any:
    """Narrows a batch's integers, and fails if one would wrap, which JAX code cannot do."""

    def narrowed(column: Any) -> Any:
        if (dtype := _NARROWED.get(column.dtype.name)) is None:
            return column
        narrow = column.astype(dtype)
        message = (
            f"The data has an integer that does not fit {dtype}, in which JAX takes it. Leave that "
            f"column out with .select(...), or {_HOW_TO_WIDEN}."
        )
        return checked(narrow, xp.all(narrow.astype(column.dtype) == column), message)

    return map_tensors(narrowed, batch)


def _require_no_running_statistics(weights: Any) -> None:
    """Refuses Flax's statistics of batch normalization, which would be trained as weights."""

    def holds_them(node: Any) -> bool:
        is_linen = isinstance(node, Mapping) and "batch_stats" in node
        return is_linen or type(node).__name__ == "BatchStat"

    if any(map(holds_them, jax.tree.leaves(weights, is_leaf=holds_them))):
        raise TypeCheckError(
            "The weights have running statistics of batch normalization, which a loss function "
            "cannot update. Use GroupNorm or LayerNorm. Or to keep the statistics fixed, leave "
            "them out of the weights, and have the loss function close over them."
        )


def _as_jax_takes(weight: Any) -> np.ndarray:
    """A weight in the dtype that JAX gives it. It refuses integers that would wrap."""
    taken = np.asarray(jnp.asarray(weight))
    if taken.dtype.kind in "iu" and not np.array_equal(taken, weight):
        raise TypeCheckError(
            f"The weights have an integer that does not fit {taken.dtype}, in which JAX takes it. "
            f"Make it smaller, or {_HOW_TO_WIDEN}."
        )
    return taken


def _in_users_dtypes(batch: Any) -> Any:
    """A batch as JAX would take it, which is in 32 bits unless the user has turned on 64."""
    with users_own_mode():
        narrow = [jax.dtypes.canonicalize_dtype(column.dtype) for column in flatten(batch)]
    remaining = iter(narrow)
    return map_tensors(lambda column: column.astype(next(remaining)), batch)


def _is_array_of_numbers(leaf: Any) -> bool:
    is_array = isinstance(leaf, jax.Array | np.ndarray | np.generic)
    return isinstance(leaf, float) or (
        is_array and not jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)
    )
