"""Models that are large enough to take the paths that save memory."""

import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose, assert_array_equal

import fedra as fd
from fedra import learning
from fedra.ir.operators import LARGE_MODEL_BYTES
from fedra.values import value

ENTRIES = LARGE_MODEL_BYTES // 4
TARGETS = [[1.0], [2.0, 2.0], [4.0], [8.0, 8.0, 8.0], [16.0]]
DATA = fd.ClientData([np.array(rows, "f") for rows in TARGETS])
POOLED_MEAN = np.concatenate(TARGETS).mean()
SLOPES = np.linspace(1, 2, ENTRIES, dtype="f")


@pytest.fixture(scope="module")
def process():
    """Least squares, in which one step takes a client's weights to its mean times `SLOPES`."""

    def loss(weights, targets):
        slopes = tf.linspace(1.0, 2.0, tf.size(weights))
        mean, variance = tf.nn.moments(targets, 0)
        return tf.reduce_sum((weights - slopes * mean) ** 2 + slopes**2 * variance) / 2

    model = learning.from_function(loss, np.zeros(ENTRIES, "f"))
    return learning.fed_avg(model, client_optimizer=learning.sgd(1))


def test_the_mean_is_that_of_the_pooled_rows_and_the_old_state_stays(process, anywhere):
    first = process.initialize()
    second, metrics = process.next(first, DATA.batch(3))
    assert metrics["clients"] == len(TARGETS)
    assert_allclose(process.weights(second), POOLED_MEAN * SLOPES, rtol=1e-5)
    assert not process.weights(first).any()


def test_weights_that_the_user_writes_to_are_used_as_written(process, remote):
    state = process.initialize()
    before = process.evaluate(state, DATA.batch(3))["loss"]
    state.weights.trainable[0][:] = POOLED_MEAN * SLOPES
    spread = np.concatenate(TARGETS).var() * np.square(SLOPES, dtype=float).sum() / 2
    assert process.evaluate(state, DATA.batch(3))["loss"] == pytest.approx(spread, rel=1e-3)
    assert before > 2 * spread


def graph_calls(process, memory, monkeypatch):
    monkeypatch.setattr("fedra.executors.device.executor.memory_limit", lambda: memory)
    calls = []
    run_shard = fd.executors.device.stage_runs.StageRunner.run_shard

    def counting(self, *arguments):
        calls.append(None)
        return run_shard(self, *arguments)

    with monkeypatch.context() as patch, fd.local(threads=4):
        patch.setattr(fd.executors.device.stage_runs.StageRunner, "run_shard", counting)
        state, _ = process.next(process.initialize(), DATA.batch(3))
    assert_allclose(process.weights(state), POOLED_MEAN * SLOPES, rtol=1e-5)
    return len(calls)


def test_shards_are_fewer_when_memory_would_not_hold_them(process, monkeypatch):
    assert graph_calls(process, 1000 * LARGE_MODEL_BYTES, monkeypatch) == 4
    assert graph_calls(process, 10 * LARGE_MODEL_BYTES, monkeypatch) == 1


def test_running_out_of_memory_is_not_blamed_on_an_op():
    huge = fd.tf_computation(lambda n: tf.reduce_sum(tf.random.uniform([n, n, n])), "int32")
    with pytest.raises(fd.errors.ExecutionError, match="not enough memory"):
        huge(10**6)


def adapter():
    import keras

    table = keras.layers.Embedding(2**14, 64, trainable=False)
    model = keras.Sequential([keras.Input([], dtype="int32"), table, keras.layers.Dense(1)])
    return model, learning.fed_avg(model, loss="mse", client_optimizer=learning.sgd(0.1))


WORDS = fd.ClientData([(np.arange(4, dtype=np.int32) + n, np.ones((4, 1), "f")) for n in range(4)])
BASE_BYTES = 2**14 * 64 * 4


def test_a_frozen_base_is_hashed_sent_and_saved_once(remote, tmp_path, monkeypatch):
    model, process = adapter()
    hashed, sent = [], []
    digest_of, count = value.digest_of, fd.executors.context.CallContext.count

    def hashing(*parts):
        hashed.extend(getattr(part, "nbytes", 0) for part in parts)
        return digest_of(*parts)

    def counting(self, **amounts):
        sent.append(amounts.get("bytes_sent", 0))
        count(self, **amounts)

    monkeypatch.setattr(value, "digest_of", hashing)
    monkeypatch.setattr(fd.executors.context.CallContext, "count", counting)
    options = {"batch_size": 2, "checkpoint_dir": tmp_path, "validation_data": WORDS}
    history = learning.fit(process, WORDS, rounds=6, progress=False, **options)
    assert sum(hashed) // BASE_BYTES == 1
    assert sum(sent) // BASE_BYTES == 2  # Once to each worker.
    assert sum(file.stat().st_size for file in tmp_path.iterdir()) // BASE_BYTES == 1
    assert_array_equal(process.weights(history.state)[0], model.get_weights()[0])
    with pytest.raises(ValueError, match="read-only"):
        history.state.weights.non_trainable[0][0] = 1


def test_a_run_on_a_frozen_base_resumes_to_the_same_bits_and_misses_a_lost_base(tmp_path):
    _, process = adapter()

    def fit(rounds, folder):
        options = {"batch_size": 2, "checkpoint_dir": folder, "progress": False}
        return process.weights(learning.fit(process, WORDS, rounds=rounds, **options).state)

    fit(2, tmp_path)
    for resumed, unbroken in zip(fit(4, tmp_path), fit(4, None), strict=True):
        assert_array_equal(resumed, unbroken)
    (base,) = tmp_path.glob("frozen-*.fedra")
    base.unlink()
    with pytest.raises(fd.errors.FormatError, match=f"{base.name} is missing"):
        fit(5, tmp_path)
