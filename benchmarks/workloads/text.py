"""Jobs that predict the next word of a quotation. Each author is a client."""

import collections
import dataclasses
import functools
import os
import re
from pathlib import Path

import numpy as np

from benchmarks.workloads.base import Workload, glorot

# The quotations of BSD's fortune program, where Debian's package fortunes puts them.
_FOLDER = Path(os.environ.get("FORTUNES_DIR", "/usr/share/games/fortunes"))
_ATTRIBUTION = re.compile(r"^\s+-- ([A-Z][\w. ]+)", re.MULTILINE)
VOCABULARY = 10_000
# Only the most common words are predicted.
PREDICTED = 1000


@functools.cache
def _texts():
    """Each author's words, as their ranks by frequency, from the author who has the most."""
    by_author = collections.defaultdict(list)
    for file in sorted(file for file in _FOLDER.iterdir() if not file.suffix):
        for quotation in file.read_text("utf-8").split("\n%\n"):
            if found := _ATTRIBUTION.search(quotation):
                words = re.findall(r"[a-z']+", quotation[: found.start()].lower())
                by_author[found[1].strip()] += words
    counts = collections.Counter(word for words in by_author.values() for word in words)
    ranks = {word: rank for rank, (word, _) in enumerate(counts.most_common(VOCABULARY - 1))}
    texts = sorted(by_author.values(), key=len, reverse=True)
    return [np.int32([ranks.get(word, VOCABULARY - 1) for word in text]) for text in texts]


class _NextWord(Workload):
    context: int
    most_examples: int

    def clients(self):
        return list(map(self._examples, _texts()[: self.population]))

    def test_set(self):
        others = map(self._examples, _texts()[self.population : self.population + 300])
        return tuple(map(np.concatenate, zip(*others, strict=True)))

    def _examples(self, text):
        padded = np.pad(text, (self.context, 0), constant_values=VOCABULARY - 1)
        windows = np.lib.stride_tricks.sliding_window_view(padded, self.context + 1)
        windows = windows[windows[:, -1] < PREDICTED][: self.most_examples]
        return windows[:, :-1].copy(), windows[:, -1].copy()


@dataclasses.dataclass(frozen=True)
class Words(_NextWord):
    """An embedding table and two dense layers."""

    context, most_examples, width, hidden = 4, 256, 64, 128

    def initial_weights(self):
        table = np.random.default_rng(1).standard_normal((VOCABULARY, self.width), np.float32)
        kernels = [(self.context * self.width, self.hidden), (self.hidden, PREDICTED)]
        return [table / 2, *glorot(kernels)]

    def keras_model(self, keras):
        model = keras.Sequential(
            [
                keras.Input([self.context], dtype="int32"),
                keras.layers.Embedding(VOCABULARY, self.width),
                keras.layers.Flatten(),
                keras.layers.Dense(self.hidden, activation="relu"),
                keras.layers.Dense(PREDICTED),
            ]
        )
        model.set_weights(self.initial_weights())
        return model

    def torch_model(self, torch):
        module = torch.nn.Sequential(
            torch.nn.Embedding(VOCABULARY, self.width),
            torch.nn.Flatten(),
            torch.nn.Linear(self.context * self.width, self.hidden),
            torch.nn.ReLU(),
            torch.nn.Linear(self.hidden, PREDICTED),
        )
        self.load(module, self.initial_weights())
        return module

    def weights_of(self, module):
        table, *dense = super().weights_of(module)
        return [table, *(weight.T for weight in dense)]


@dataclasses.dataclass(frozen=True)
class Adapter(_NextWord):
    """LoRA and an output bias, on a transformer that is frozen at random weights."""

    context, most_examples = 8, 40

    def torch_model(self, torch):
        from benchmarks.workloads.transformer import Transformer

        torch.manual_seed(0)
        return Transformer(VOCABULARY, self.context, PREDICTED)
