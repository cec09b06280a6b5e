"""What all training jobs have in common."""

import abc
import dataclasses

import numpy as np


@dataclasses.dataclass(frozen=True)
class Workload(abc.ABC):
    """Federated averaging, with one local epoch of SGD and a fresh cohort each round.

    A model gives logits. One that Keras can express has `keras_model(keras)` and `initial_weights`.
    """

    name: str
    cohort_size: int
    batch_size: int
    rounds: int
    population: int = 1000
    learning_rate: float = 0.05

    @abc.abstractmethod
    def clients(self):
        """The inputs and the int32 labels of each client."""

    @abc.abstractmethod
    def test_set(self):
        """Inputs and labels that no client has."""

    @abc.abstractmethod
    def torch_model(self, torch):
        """The model, with its initial weights."""

    def weights_of(self, module):
        """Views of the weights that a `torch_model` trains, in the order of Keras's entries."""
        return [weight.data.numpy() for weight in module.parameters() if weight.requires_grad]

    def cohort(self, round_):
        chance = np.random.default_rng(round_)
        return chance.choice(self.population, self.cohort_size, replace=False)

    def load(self, module, weights):
        for view, weight in zip(self.weights_of(module), weights, strict=True):
            view.flat[:] = np.ravel(weight)


def glorot(kernels):
    """A Glorot kernel and a zero bias for each shape."""
    chance, weights = np.random.default_rng(0), []
    for *window, inputs, outputs in kernels:
        bound = np.sqrt(6 / (np.prod(window) * (inputs + outputs)))
        weights += [chance.uniform(-bound, bound, (*window, inputs, outputs)), np.zeros(outputs)]
    return [array.astype(np.float32) for array in weights]
