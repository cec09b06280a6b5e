"""The scope in which the driver traces a Keras model, with tensors in place of its variables."""

import collections
import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import keras
import tensorflow as tf
from keras.src.random.seed_generator import global_seed_generator


class SeedStreams:
    """The assignment of a numbered random stream to each of a model's seed generators.

    Generators that were made with the same seed share a stream, so that they draw alike as they do
    in Keras. The seeds themselves stay out of the graph, since Keras picks most of them at random.
    """

    def __init__(self, model: keras.Model) -> None:
        weights = {id(variable) for variable in model.weights}
        own = [variable for variable in model.variables if id(variable) not in weights]
        stream_of_seed: dict[int, int] = {}
        self.states = [*own, global_seed_generator().state]
        self.numbers = [stream_of_seed.setdefault(int(state[0]), i) for i, state in enumerate(own)]
        self.numbers.append(len(own))


class ModelScope(keras.StatelessScope):
    """A stateless scope in which each seed generator's draws are determined by `seed`.

    The scope cannot carry a generator's state through a loop or out of a branch, and has no state
    for a generator that is not the model's. In those cases it supplies a random op in place of the
    state, and `seeded_step` later seeds that op.
    """

    def __init__(
        self, values: Iterable[tuple[keras.Variable, Any]], streams: SeedStreams, seed: tf.Tensor
    ) -> None:
        # A generator counts its own draws in the second entry of its state.
        states = [seed + [0, number << 16] for number in streams.numbers]  # noqa: RUF005
        super().__init__([*values, *zip(streams.states, states, strict=True)], collect_losses=True)
        self._streams = dict(zip(map(id, streams.states), streams.numbers, strict=True))
        self._draws = collections.Counter[int]()
        self._graph = tf.compat.v1.get_default_graph()
        self._ids_read: set[int] = set()

    @contextlib.contextmanager
    def noting_reads(self) -> Iterator[set[int]]:
        """Gives a set, which gets the id of each variable that the block reads."""
        self._ids_read = set()
        try:
            yield self._ids_read
        finally:
            self._ids_read = set()

    def get_current_value(self, variable: keras.Variable) -> Any:
        self._ids_read.add(id(variable))
        if not self._needs_random_op(variable):
            return super().get_current_value(variable)
        stream = self._streams.setdefault(id(variable), len(self._streams))
        least, most = tf.constant(0, variable.dtype), tf.constant(2**31 - 1, variable.dtype)
        return tf.raw_ops.RandomUniformInt(
            shape=[2], minval=least, maxval=most, seed=stream + 1, seed2=self._draws[id(variable)]
        )

    def add_update(self, update: tuple[keras.Variable, Any]) -> None:
        if self._needs_random_op(update[0]):
            self._draws[id(update[0])] += 1
            return
        variable, value = update
        if variable.trainable and tf.is_tensor(before := super().get_current_value(variable)):
            # As with a real variable, the gradient is that at the new value, and does not go back
            # through the code that made it.
            value = tf.stop_gradient(tf.cast(value, before.dtype)) + (
                before - tf.stop_gradient(before)
            )
        super().add_update((variable, value))

    def _needs_random_op(self, variable: keras.Variable) -> bool:
        """Whether the variable is a generator's state for which a random op has to stand in."""
        is_nested = tf.compat.v1.get_default_graph() is not self._graph
        is_unknown = id(variable) not in self.state_mapping
        return variable.name == "seed_generator_state" and (is_nested or is_unknown)
