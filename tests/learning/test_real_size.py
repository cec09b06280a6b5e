"""ResNet-50 and 100 million dense weights train with each algorithm, here and on two workers."""

import keras
import numpy as np
import pytest
from numpy.testing import assert_allclose

import fedra as fd
from fedra import learning
from tests.support.workers import forked_workers

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]

CLIENTS, ROWS, CLASSES, RATE = 2, 8, 10, 1e-4


def resnet():
    return keras.applications.ResNet50(weights=None, input_shape=(32, 32, 3), classes=CLASSES)


def dense():
    hidden = [keras.layers.Dense(5000, "tanh") for _ in range(4)]
    return keras.Sequential([keras.Input([5000]), *hidden, keras.layers.Dense(CLASSES, "softmax")])


ALGORITHMS = {
    learning.fed_avg: {"client_optimizer": learning.sgd(RATE)},
    learning.fed_prox: {"client_optimizer": learning.sgd(RATE), "mu": 0.1},
    learning.scaffold: {"client_learning_rate": RATE, "population": CLIENTS},
}


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize("build", [dense, resnet])
def test_it_trains_and_resumes_alike_in_process_and_on_workers(build, algorithm, tmp_path):
    keras.utils.set_random_seed(0)
    model, generator = build(), np.random.default_rng(0)
    x = generator.normal(size=(CLIENTS, ROWS, *model.input_shape[1:])).astype("f")
    y = generator.integers(CLASSES, size=(CLIENTS, ROWS))
    files = [tmp_path / f"{client}.npz" for client in range(CLIENTS)]
    for client, file in enumerate(files):
        np.savez(file, x=x[client], y=y[client], id=np.full(ROWS, client))
    process = algorithm(model, loss="sparse_categorical_crossentropy", **ALGORITHMS[algorithm])

    def losses(data, folder):
        options = {"checkpoint_dir": tmp_path / folder, "keep_checkpoints": 1, "progress": False}
        learning.fit(process, data, rounds=1, batch_size=ROWS, **options)
        return learning.fit(process, data, rounds=2, batch_size=ROWS, **options)["loss"]

    with fd.local():
        here = losses(fd.ClientData(list(zip(x, y, strict=True))), "here")
    options = {"data": {"rows": files}, "client_column": "id", "state_dir": tmp_path / "state"}
    with forked_workers(CLIENTS, **options) as addresses, fd.connect(addresses):
        there = losses(fd.held("rows").select("x", "y"), "there")

    by_keras = [
        keras.losses.sparse_categorical_crossentropy(labels, model(rows, training=True))
        for rows, labels in zip(x, y, strict=True)
    ]
    assert here[0] == pytest.approx(np.mean(by_keras), rel=1e-3)
    assert here[1] < here[0]
    assert_allclose(there, here, rtol=0.02)
