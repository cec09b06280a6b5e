"""The training jobs that every system gets. This needs only NumPy, so that all can import it."""

import dataclasses
import gzip
import os
from pathlib import Path

import numpy as np

LEARNING_RATE = 0.05
# Fashion-MNIST, by Zalando Research, where Debian's dataset-fashion-mnist puts it.
_FOLDER = Path(os.environ.get("FASHION_MNIST_DIR", "/usr/share/datasets/fashion-mnist"))
_KERNELS = {
    "linear": [(784, 10)],
    "mlp": [(784, 200), (200, 200), (200, 10)],
    "cnn": [(3, 3, 1, 16), (3, 3, 16, 32), (800, 64), (64, 10)],
}


def fashion_mnist(split):
    def content(kind, header_size):
        packed = (_FOLDER / f"{split}-{kind}-ubyte.gz").read_bytes()
        return np.frombuffer(gzip.decompress(packed), np.uint8)[header_size:]

    pixels = content("images-idx3", 16).reshape(-1, 28 * 28)
    return pixels / np.float32(255), content("labels-idx1", 8).astype(np.int32)


@dataclasses.dataclass(frozen=True)
class Workload:
    """Federated averaging, with one local epoch of SGD and a fresh cohort each round."""

    name: str
    model: str
    population: int
    cohort_size: int
    batch_size: int
    rounds: int
    is_uneven: bool = False

    def clients(self):
        """The (pixels, labels) of each client."""
        pixels, labels = fashion_mnist("train")
        chance = np.random.default_rng(0)
        rows = chance.permutation(len(labels))
        counts = np.full(self.population, len(rows) // self.population)
        if self.is_uneven:
            shares = chance.lognormal(size=self.population)
            counts = (shares / shares.sum() * (len(rows) - self.population)).astype(int).clip(1)
        owned = (
            rows[stop - count : stop] for count, stop in zip(counts, counts.cumsum(), strict=True)
        )
        return [(pixels[own], labels[own]) for own in owned]

    def cohort(self, round_):
        return np.random.default_rng(round_).choice(
            self.population, self.cohort_size, replace=False
        )

    def initial_weights(self):
        """A Glorot kernel and a zero bias for each layer."""
        chance, weights = np.random.default_rng(0), []
        for *window, inputs, outputs in _KERNELS[self.model]:
            bound = np.sqrt(6 / (np.prod(window) * (inputs + outputs)))
            weights += [
                chance.uniform(-bound, bound, (*window, inputs, outputs)),
                np.zeros(outputs),
            ]
        return [array.astype(np.float32) for array in weights]

    def keras_model(self, keras):
        """It gives logits. Peers differ in which Keras they need."""
        *hidden, last = _KERNELS[self.model]
        model, layers = keras.Sequential([keras.Input([784])]), keras.layers
        if windows := [shape for shape in hidden if len(shape) == 4]:
            model.add(layers.Reshape((28, 28, 1)))
            for shape in windows:
                model.add(layers.Conv2D(shape[-1], shape[:2], activation="relu"))
                model.add(layers.MaxPooling2D())
            model.add(layers.Flatten())
        for shape in hidden[len(windows) :]:
            model.add(layers.Dense(shape[-1], activation="relu"))
        model.add(layers.Dense(last[-1]))
        model.set_weights(self.initial_weights())
        return model

    def torch_model(self, torch):
        """The same function as `keras_model`, from the same weights."""
        nn, layers = torch.nn, []
        for *window, inputs, outputs in _KERNELS[self.model]:
            if window:
                layers += [nn.Conv2d(inputs, outputs, window), nn.ReLU(), nn.MaxPool2d(2)]
            else:
                layers += [nn.Linear(inputs, outputs), nn.ReLU()]
        if self.model == "cnn":
            layers = [nn.Unflatten(1, (1, 28, 28)), *layers[:6], nn.Flatten(), *layers[6:]]
        module = nn.Sequential(*layers[:-1])
        pairs = zip(module.parameters(), self.initial_weights(), strict=True)
        for parameter, weight in pairs:
            self._in_keras_layout(parameter.data.numpy()).flat[:] = weight.ravel()
        return module

    def weights_of(self, module):
        """The weights of a `torch_model`, as Keras has them."""
        pairs = zip(module.parameters(), self.initial_weights(), strict=True)
        return [self._in_keras_layout(x.data.numpy()).reshape(like.shape) for x, like in pairs]

    def _in_keras_layout(self, weight):
        """A view of a weight with its entries in Keras's order, which has the channels last."""
        if self.model == "cnn" and weight.shape[1:] == (800,):
            weight = weight.reshape(-1, 32, 5, 5)
        return weight.transpose(2, 3, 1, 0) if weight.ndim == 4 else weight.T


WORKLOADS = {
    workload.name: workload
    for workload in [
        Workload("devices", "linear", population=3000, cohort_size=1000, batch_size=10, rounds=8),
        Workload("mlp", "mlp", population=1000, cohort_size=100, batch_size=10, rounds=10),
        Workload("uneven", "mlp", 1000, cohort_size=100, batch_size=10, rounds=10, is_uneven=True),
        Workload("cnn", "cnn", population=300, cohort_size=10, batch_size=20, rounds=8),
    ]
}


def vectors_to_clip():
    return list(np.random.default_rng(0).standard_normal((10_000, 100), np.float32))
