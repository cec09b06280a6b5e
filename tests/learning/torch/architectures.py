"""Small modules of many kinds, each with data for it."""

import dataclasses
from collections.abc import Callable

import torch
from torch import nn
from torch.nn import functional as F  # noqa: N812
from torch.utils.checkpoint import checkpoint

ROWS = (9, 6, 4)
BATCH_SIZE = 4
CLASSES, WORDS, LENGTH = 3, 11, 5


def features(*shape):
    return lambda rows: (torch.randn(rows, *shape), torch.randint(CLASSES, (rows,)))


def tokens(rows):
    return torch.randint(WORDS, (rows, LENGTH)), torch.randint(CLASSES, (rows,))


def classify(module, batch):
    return F.cross_entropy(module(batch[0]), batch[1])


@dataclasses.dataclass
class Architecture:
    module: Callable
    rows: Callable
    batch_loss: Callable = classify
    sizes: tuple = ROWS
    tolerance: float = 2e-5

    def build(self):
        torch.manual_seed(0)
        return self.module(), [self.rows(count) for count in self.sizes]


class Forward(nn.Module):
    """A module of some layers and a function."""

    def __init__(self, function, **layers):
        super().__init__()
        self.function = function
        for name, layer in layers.items():
            setattr(self, name, layer)

    def forward(self, x):
        return self.function(self, x)


def mlp():
    return nn.Sequential(nn.Linear(6, 8), nn.ReLU(inplace=True), nn.Linear(8, CLASSES))


def convolutional():
    return nn.Sequential(
        *(nn.Conv2d(1, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(4, 4, 3, groups=2, padding=1, padding_mode="reflect"), nn.GroupNorm(2, 4)),
        *(nn.SiLU(), nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(16, CLASSES)),
    )


def residual():
    def forward(self, x):
        x = self.stem(x)
        out = self.norm(self.conv(x))
        out += x
        return self.head(F.avg_pool2d(F.relu(out, inplace=True), 2).mean((2, 3)).squeeze(-1))

    layers = {"stem": nn.Conv2d(1, 4, 3, 2), "conv": nn.Conv2d(4, 4, 3, padding=1, bias=False)}
    return Forward(forward, norm=nn.BatchNorm2d(4), head=nn.Linear(4, CLASSES), **layers)


def recurrent(layer, width):
    def forward(self, x):
        return self.head(self.layer(self.embedding(x))[0][:, -1])

    embedding = nn.Embedding(WORDS, 4, padding_idx=0)
    return Forward(forward, embedding=embedding, layer=layer, head=nn.Linear(width, CLASSES))


def cells():
    def forward(self, x):
        state = None
        for step in x.unbind(1):
            state = self.cell(step, state)
        return self.head(state[0])

    return Forward(forward, cell=nn.LSTMCell(2, 4), head=nn.Linear(4, CLASSES))


def transformer():
    def forward(self, x):
        hidden = self.embedding(x) + self.positions
        return self.head(self.encoder(hidden, src_key_padding_mask=x == WORDS - 1).mean(1))

    layer = nn.TransformerEncoderLayer(8, 2, 16, 0.0, "gelu", batch_first=True)
    return Forward(
        forward,
        embedding=nn.Embedding(WORDS, 8),
        positions=nn.Parameter(torch.randn(LENGTH, 8)),
        encoder=nn.TransformerEncoder(layer, 2, enable_nested_tensor=False),
        head=nn.Linear(8, CLASSES),
    )


def tied_and_frozen():
    def forward(self, x):
        return self.out(torch.tanh(self.frozen(self.embedding(x)))).transpose(1, 2)

    layers = {"embedding": nn.Embedding(WORDS, 4), "out": nn.Linear(4, WORDS)}
    layers["out"].weight = layers["embedding"].weight
    frozen = nn.Linear(4, 4).requires_grad_(False)
    return Forward(forward, frozen=frozen, unused=nn.Linear(2, 2), **layers)


def autoencoder():
    return nn.Sequential(
        *(nn.Conv1d(2, 4, 3, 2, 1), nn.InstanceNorm1d(4, affine=True), nn.PReLU()),
        *(nn.ConvTranspose1d(4, 2, 2, 1), nn.Upsample(size=8, mode="linear"), nn.Softplus()),
    )


def with_own_buffers():
    """It keeps a mean in place and a count by assignment, and writes to slices of a view."""

    def forward(self, x):
        if self.training:
            self.mean.lerp_(x.mean(0), 0.25)
            self.seen = self.seen + x.shape[0]
        hidden = self.first(x - self.mean).view(x.shape[0], 2, 4)
        hidden[:, 0] *= 2
        hidden[..., 1:3].relu_()
        return self.head(hidden.flatten(1))

    module = Forward(forward, first=nn.Linear(6, 8), head=nn.Linear(8, CLASSES))
    module.register_buffer("mean", torch.zeros(6))
    module.register_buffer("seen", torch.tensor(0))
    return module


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.view_as(x)

    @staticmethod
    def backward(context, gradient):
        return -gradient.clamp(-0.02, 0.02)


def with_own_gradient():
    def forward(self, x):
        hidden = checkpoint(self.second, Reversed.apply(self.first(x)), use_reentrant=False)
        return self.head(hidden)

    second = nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4)).eval()
    first = nn.utils.parametrizations.weight_norm(nn.Linear(6, 4))
    return Forward(forward, first=first, second=second, head=nn.Linear(4, CLASSES))


def branching_on_one_row():
    def forward(self, x):
        return self.head(x if x.shape[0] == 1 else x - x.mean(0))

    return Forward(forward, head=nn.Linear(6, CLASSES))


def language_model(family):
    import peft
    import transformers

    if family == "gpt2":
        off = dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], 0.0)
        ends = {"bos_token_id": 0, "eos_token_id": 0}
        config = transformers.GPT2Config(
            vocab_size=WORDS, n_positions=8, n_embd=8, n_layer=1, n_head=2, **off, **ends
        )
    else:
        sizes = {"hidden_size": 8, "intermediate_size": 16, "num_hidden_layers": 1}
        config = transformers.LlamaConfig(
            vocab_size=WORDS, num_attention_heads=2, num_key_value_heads=1, **sizes
        )
    adapter = peft.LoraConfig(r=2, init_lora_weights=False, fan_in_fan_out=family == "gpt2")
    return peft.get_peft_model(transformers.AutoModelForCausalLM.from_config(config), adapter)


def text(rows):
    words = torch.randint(WORDS, (rows, LENGTH))
    mask = (torch.arange(LENGTH) < torch.randint(3, LENGTH + 1, (rows, 1))).long()
    return {"input_ids": words, "attention_mask": mask, "labels": words}


def predict_words(module, batch):
    return module(**batch).loss


ARCHITECTURES = {
    "mlp": Architecture(mlp, features(6)),
    "convolutional": Architecture(convolutional, features(1, 8, 8)),
    "residual": Architecture(residual, features(1, 9, 9)),
    "lstm": Architecture(lambda: recurrent(nn.LSTM(4, 6, 2, batch_first=True), 6), tokens),
    "gru": Architecture(
        lambda: recurrent(nn.GRU(4, 3, batch_first=True, bidirectional=True), 6), tokens
    ),
    "cells": Architecture(cells, features(3, 2)),
    "transformer": Architecture(transformer, tokens),
    "tied_and_frozen": Architecture(
        tied_and_frozen, lambda rows: tuple(torch.randint(WORDS, (2, rows, LENGTH)))
    ),
    "autoencoder": Architecture(
        autoencoder,
        lambda rows: torch.rand(rows, 2, 8),
        lambda module, x: F.smooth_l1_loss(module(x), x),
    ),
    "own_buffers": Architecture(with_own_buffers, features(6)),
    "own_gradient": Architecture(with_own_gradient, features(6)),
    "one_row": Architecture(branching_on_one_row, features(6)),
    "bfloat16": Architecture(
        lambda: mlp().bfloat16(),
        lambda rows: (torch.randn(rows, 6).bfloat16(), torch.randint(CLASSES, (rows,))),
        tolerance=2e-2,
    ),
    "gpt2_lora": Architecture(lambda: language_model("gpt2"), text, predict_words),
    "llama_lora": Architecture(lambda: language_model("llama"), text, predict_words),
}
