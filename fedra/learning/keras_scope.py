"""The scope in which a Keras model runs, with tensors in the place of its variables."""

import collections
from collections.abc import Iterable
from typing import Any

import keras
import tensorflow as tf
from keras.src.random.seed_generator import global_seed_generator


class SeedStreams:
    """Gives each of a model's seed generators the number of a stream of draws.

    Generators that were made with the same seed share a stream, so that they draw alike as they do
    in Keras. The seeds themselves stay out of the graph, since Keras picks most of them at random.
    """

    def __init__(self, model: keras.Model) -> None:
        weights = {id(variable) for variable in model.weights}
        own = [variable for variable in model.variables if id(variable) not in weights]
        firsts: dict[int, int] = {}
        self.states = [*own, global_seed_generator().state]
        self.numbers = [firsts.setdefault(int(state[0]), i) for i, state in enumerate(own)]
        self.numbers.append(len(own))


class ModelScope(keras.StatelessScope):
    """A stateless scope in which each seed generator gives draws that follow from `seed`.

    The scope cannot carry a generator's state through a loop or out of a branch, and has no state
    for a generator that is not the model's. In those cases it hands out a random op as the state,
    which `draws.seeded_step` then seeds.
    """

    def __init__(
        self, values: Iterable[tuple[keras.Variable, Any]], streams: SeedStreams, seed: tf.Tensor
    ) -> None:
        # A generator counts its own draws in the second half of its state.
        states = [seed + [0, number << 16] for number in streams.numbers]  # noqa: RUF005
        super().__init__([*values, *zip(streams.states, states, strict=True)], collect_losses=True)
        self._streams = dict(zip(map(id, streams.states), streams.numbers, strict=True))
        self._draws = collections.Counter[int]()
        self._graph = tf.compat.v1.get_default_graph()

    def get_current_value(self, variable: keras.Variable) -> Any:
        if not self._is_drawn(variable):
            return super().get_current_value(variable)
        stream = self._streams.setdefault(id(variable), len(self._streams))
        least, most = tf.constant(0, variable.dtype), tf.constant(2**31 - 1, variable.dtype)
        return tf.raw_ops.RandomUniformInt(
            shape=[2], minval=least, maxval=most, seed=stream + 1, seed2=self._draws[id(variable)]
        )

    def add_update(self, update: tuple[keras.Variable, Any]) -> None:
        if self._is_drawn(update[0]):
            self._draws[id(update[0])] += 1
        else:
            super().add_update(update)

    def _is_drawn(self, variable: keras.Variable) -> bool:
        is_nested = tf.compat.v1.get_default_graph() is not self._graph
        is_unknown = id(variable) not in self.state_mapping
        return variable.name == "seed_generator_state" and (is_nested or is_unknown)
