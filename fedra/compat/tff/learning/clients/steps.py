"""The interface between TFF's algorithms and the two ways in which a client runs a model."""

import abc
from typing import Any, NamedTuple

import tensorflow as tf

import fedra as fd
from fedra.compat.tff.learning.metrics import Finalizers
from fedra.compat.tff.learning.models.variable import spec_of
from fedra.compat.tff.learning.optimizers import AnyOptimizer


class Outcome(NamedTuple):
    """What a client's pass over its data gives.

    Attributes:
        update: What the server's optimizer takes for a gradient, for each trainable weight.
        metrics: The unfinalized metrics.
    """

    update: Any
    examples: Any
    metrics: Any


class Steps(abc.ABC):
    """A model's passes over one client's data. The methods take and give traced values.

    Attributes:
        initial_weights: A computation that gives the first `ModelWeights`.
        batch: The type of a batch.
    """

    initial_weights: fd.Computation
    batch: fd.Type
    finalizers: Finalizers

    @property
    def weights_type(self) -> fd.Type:
        return self.initial_weights.type_signature.result

    @abc.abstractmethod
    def train(
        self, weights: Any, data: Any, optimizer: AnyOptimizer, hparams: Any, pull: float
    ) -> Outcome:
        """Takes a step for each batch. The update is the first weights minus the last.

        Args:
            hparams: Settings for the optimizer, or an empty struct to keep its own.
            pull: The strength of a proximal term.
        """

    @abc.abstractmethod
    def differentiate(self, weights: Any, data: Any) -> Outcome:
        """Takes no step. The update is the gradient of the mean loss over all the data."""

    @abc.abstractmethod
    def evaluate(self, weights: Any, data: Any) -> Any:
        """The unfinalized metrics."""


def first_state_of(optimizer: AnyOptimizer, weights: Any, hparams: Any) -> Any:
    """TensorFlow code that starts a client's optimizer, for a flat tuple of weights."""
    state = optimizer.initialize(tuple(map(spec_of, weights)))
    if tf.nest.flatten(hparams):
        return optimizer.set_hparams(state, hparams)
    return state
