"""Jobs that classify images of clothes."""

import dataclasses
import gzip
import os
from pathlib import Path

import numpy as np

from benchmarks.workloads.base import Workload, glorot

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


@dataclasses.dataclass(frozen=True, kw_only=True)
class Images(Workload):
    model: str
    is_uneven: bool = False

    def clients(self):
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

    def test_set(self):
        return fashion_mnist("t10k")

    def initial_weights(self):
        return glorot(_KERNELS[self.model])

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
        self.load(module, self.initial_weights())
        return module

    def weights_of(self, module):
        return list(map(self._in_keras_layout, super().weights_of(module)))

    def _in_keras_layout(self, weight):
        """A view of a weight with its entries in Keras's order, which has the channels last."""
        if self.model == "cnn" and weight.shape[1:] == (800,):
            weight = weight.reshape(-1, 32, 5, 5)
        return weight.transpose(2, 3, 1, 0) if weight.ndim == 4 else weight.T
