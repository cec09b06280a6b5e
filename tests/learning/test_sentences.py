"""Models of rows that differ in length, against their frameworks' results on unpadded rows."""

import jax
import keras
import numpy as np
import pytest
import torch
import transformers
from torch.nn import functional

import fedra as fd
from fedra import learning

_random = np.random.default_rng(0)
CLIENTS = [
    {
        "tokens": [_random.integers(1, 11, n) for n in lengths],
        "label": _random.integers(2, size=len(lengths)),
    }
    for lengths in ([3, 9, 2, 20, 5], [4, 17], [6])
]
SENTENCES = [row for client in CLIENTS for row in client["tokens"]]
LABELS = np.concatenate([client["label"] for client in CLIENTS])
DATA = fd.ClientData(CLIENTS).pad("tokens", mask="mask")


def after_one_step(model, data):
    process = learning.fed_sgd(model, server_optimizer=learning.sgd(1.0))
    state, metrics = process.next(process.initialize(), data.batch(2))
    return process.weights(state), metrics


def test_a_language_model_has_its_loss_and_gradient_per_token():
    sizes = {"vocab_size": 11, "n_embd": 8, "n_layer": 1, "n_head": 2, "n_positions": 32}
    no_dropout = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0)
    module = transformers.GPT2LMHeadModel(
        transformers.GPT2Config(**sizes, **no_dropout, bos_token_id=0, eos_token_id=0)
    )

    def batch_loss(module, batch):
        tokens, mask = batch
        scores = module(tokens, attention_mask=mask, use_cache=False).logits[:, :-1]
        targets = torch.where(mask, tokens, -100)[:, 1:]
        return learning.counted(functional.cross_entropy(scores.mT, targets), mask[:, 1:].sum())

    found, metrics = after_one_step(
        learning.from_torch(module, batch_loss=batch_loss), DATA.select("tokens", "mask")
    )
    rows = [torch.tensor(row)[None] for row in SENTENCES]
    loss = sum(module(x, labels=x).loss * (x.numel() - 1) for x in rows) / sum(
        x.numel() - 1 for x in rows
    )
    loss.backward()
    assert metrics["loss"] == pytest.approx(loss.item(), rel=1e-5)
    for name, weight in module.named_parameters():
        torch.testing.assert_close(
            found[name], (weight - weight.grad).detach(), atol=1e-5, rtol=1e-4
        )


def test_keras_masks_the_padding():
    layers = [keras.layers.Embedding(11, 4, mask_zero=True), keras.layers.GlobalAveragePooling1D()]
    model = keras.Sequential([keras.Input([None], dtype="int64"), *layers, keras.layers.Dense(1)])
    _, metrics = after_one_step(
        learning.from_keras(model, loss="mse"), DATA.select("tokens", "label")
    )
    outputs = np.ravel([model(row[None]) for row in SENTENCES])
    assert metrics["loss"] == pytest.approx(np.mean((outputs - LABELS) ** 2), rel=1e-5)


def test_jax_takes_the_mask():
    table = np.float32(_random.normal(size=11))

    def loss(table, batch):
        tokens, mask, label = batch
        return jax.numpy.mean(((table[tokens] * mask).sum(1) - label) ** 2)

    _, metrics = after_one_step(
        learning.from_jax(loss, jax.numpy.asarray(table)), DATA.select("tokens", "mask", "label")
    )
    outputs = np.array([table[row].sum() for row in SENTENCES])
    assert metrics["loss"] == pytest.approx(np.mean((outputs - LABELS) ** 2), rel=1e-5)
