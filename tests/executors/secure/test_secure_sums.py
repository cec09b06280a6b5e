"""Secure sums on four real workers, which release nothing else from their data."""

import contextlib

import numpy as np
import pytest
import tensorflow as tf
from scipy import stats
from sklearn.datasets import load_digits

import fedra as fd
from fedra.data.site_functions.secure_steps import Advertise, Mask, Share, Unmask
from fedra.errors import CohortError, InvalidValueError, RefusedError, WorkerError
from fedra.executors.federating.worker_proxy import WorkerProxy
from fedra.executors.remote import session
from tests.support.comparing import assert_same
from tests.support.recorded import operator_call, rows
from tests.support.workers import Relay, Worker

NAMES = "abcd"
DIGITS = load_digits()
# Client `i` of 8 is at site `i % 4`.
COLUMNS = {
    "x": (DIGITS.data / 16).astype(np.float32),
    "y": DIGITS.target.astype(np.int32),
    "client": np.arange(len(DIGITS.target)) % 8,
}
LABELS = fd.held("digits").select("y")
ROWS = [r for r in rows("intrinsics.jsonl") if "secure" in r["op"] and "result" in r]


def label_counts(sites):
    at_sites = np.isin(COLUMNS["client"] % 4, [NAMES.index(name) for name in sites])
    return np.bincount(COLUMNS["y"][at_sites], minlength=4096).tolist()


@fd.tf_computation("int32[?]")
def tally(labels):
    return tf.math.unsorted_segment_sum(tf.ones_like(labels), labels, 4096)


@fd.federated_computation("{int32[?]}@CLIENTS")
def count_labels(labels):
    return fd.federated_secure_sum(fd.federated_map(tally, labels), 1000)


@fd.federated_computation("{int32[?]}@CLIENTS")
def count_twice(labels):
    first = count_labels(labels)
    gaps = fd.federated_map(
        lambda y, total: total - tally(y), (labels, fd.federated_broadcast(first))
    )
    return first, fd.federated_secure_sum(gaps, 1000)


@pytest.fixture(scope="module")
def workers(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sites")
    with contextlib.ExitStack() as stack:
        started = {}
        for index, name in enumerate(NAMES):
            own = COLUMNS["client"] % 4 == index
            np.savez(folder / f"{name}.npz", **{k: column[own] for k, column in COLUMNS.items()})
            options = [f"--data=digits={folder / name}.npz", "--client-column=client"]
            options += ["--release=secure-sums", "--threads=1", f"--name={name}"]
            options += ["--min-secure-workers=3"] * (name == "d")
            started[name] = stack.enter_context(Worker(*options))
        yield started


@pytest.fixture
def relays(workers):
    with contextlib.ExitStack() as stack:
        yield {name: stack.enter_context(Relay(w.address)) for name, w in workers.items()}


@pytest.fixture
def runtime(relays):
    with fd.connect([relay.address for relay in relays.values()]) as connected:
        yield connected


@pytest.fixture
def asked(monkeypatch):
    """Each step of a secure sum that the driver asks for. `before` has what to do ahead of one."""

    class Log(list):
        def sites(self, kind):
            return "".join(sorted(name for name, step in self if step is kind))

    log, call = Log(), WorkerProxy.call
    log.before = {}

    def logging_call(site, function, argument=None):
        log.append((site.name, type(function)))
        log.before.pop(log[-1], lambda: None)()
        return call(site, function, argument)

    monkeypatch.setattr(WorkerProxy, "call", logging_call)
    return log


@pytest.mark.parametrize("row", ROWS, ids=lambda row: f"{row['op']}-{row['num_clients']}")
def test_recorded_rows(row, runtime):
    computation, arguments, expected = operator_call(row)
    with runtime.with_options(num_clients=row["num_clients"]):
        if row["num_clients"] >= 2:
            assert_same(computation(*arguments), expected)
        else:
            with pytest.raises(CohortError, match="2 or more workers"):
                computation(*arguments)


def test_sums_are_exact_up_to_the_limit_of_their_dtype(runtime):
    add = fd.federated_computation(
        lambda x: (fd.federated_secure_sum_bitwidth(x, 64), fd.federated_max(x)),
        "{uint64[2]}@CLIENTS",
    )
    values = [[2**62, 1], [2**62, 2], [2**62, 3], [2**62 - 1, 2**33]]
    total, greatest = add(values)
    assert (total.tolist(), greatest.tolist()) == ([2**64 - 1, 2**33 + 6], [2**62, 2**33])
    with pytest.raises(fd.errors.SumOverflowError):
        add([[2**62, 0]] * 4)


def test_an_input_out_of_range_fails_before_anything_is_unmasked(runtime, asked):
    add = fd.federated_computation(lambda x: fd.federated_secure_sum(x, 7), "{int32}@CLIENTS")
    with pytest.raises(InvalidValueError, match=r"client 2.*above the bound"):
        add([1, 1, 8, 1])
    assert not asked.sites(Unmask)


def test_all_that_the_driver_receives_is_uniform_and_fresh(runtime, monkeypatch):
    received, decode = [], session.decode_value

    def recording_decode(*arguments):
        received.append(decode(*arguments))
        return received[-1]

    monkeypatch.setattr(session, "decode_value", recording_decode)
    for _ in range(3):
        assert count_labels(LABELS).tolist() == label_counts("abcd")
    parts = [part for value in received for part in value.parts]
    vectors = [part for part in parts if part.size > 4 * 48]
    assert [vector.shape for vector in vectors] == [(4096,)] * 12
    # All else is keys, envelopes and shares, the fewest workers asked for, and counts of clients.
    assert {part.item() for part in parts if part.dtype != np.uint8 and not part.ndim} == {2, 3}
    assert all(part.dtype == np.uint8 for part in parts if part.ndim and part.size <= 4 * 48)
    differences = [a - b for index, a in enumerate(vectors) for b in vectors[:index]]
    # Without the workers' own masks, the sum of a round's vectors would be the total.
    for vector in [*vectors, *differences, sum(vectors[:4])]:
        for byte in vector.view(np.uint8).reshape(-1, 8).T:
            assert stats.chisquare(np.bincount(byte, minlength=256)).pvalue > 1e-12


@pytest.mark.parametrize(
    ("step", "covered", "attempts"),
    [(Advertise, "acd", 2), (Share, "acd", 2), (Mask, "acd", 1), (Unmask, "abcd", 1)],
)
async def test_a_worker_drops_out_at_each_phase(step, covered, attempts, runtime, relays, asked):
    asked.before["b", step] = relays["b"].__exit__
    result = await runtime.with_options(min_workers=3).run(count_labels, LABELS)
    assert result.value.tolist() == label_counts(covered)
    assert "".join(result.report.workers) == asked.sites(Unmask) == covered
    assert (set(result.report.left_out), result.report.attempts) == (
        {*NAMES} - {*covered},
        attempts,
    )


async def test_supplied_clients_move_before_anything_is_unmasked(runtime, relays, asked):
    asked.before["b", Mask] = relays["b"].__exit__
    result = await runtime.run(count_labels, [[0], [1], [1], [2]])
    assert result.value[:4].tolist() == [1, 2, 1, 0]
    assert (result.report.attempts, asked.sites(Unmask)) == (2, "acd")


def test_without_min_workers_no_subset_is_unmasked(runtime, relays, asked):
    asked.before["b", Mask] = relays["b"].__exit__
    with runtime.with_options(timeout=1), pytest.raises(WorkerError, match="min_workers"):
        count_labels(LABELS)
    assert not asked.sites(Unmask)


@pytest.mark.parametrize("step", [Mask, Unmask])
def test_below_the_threshold_the_round_fails(step, runtime, relays, asked):
    asked.before |= {(name, step): relays[name].__exit__ for name in "cd"}
    with (
        runtime.with_options(min_workers=2),
        pytest.raises(WorkerError, match=r"needs 3 of its 4 workers(.|\n)*\n  c: "),
    ):
        count_labels(LABELS)
    assert asked.sites(Advertise) == NAMES
    assert step is Unmask or not asked.sites(Unmask)


def test_a_call_never_starts_again_once_it_has_unmasked(runtime, relays, asked):
    first, second = count_twice(LABELS)
    assert second.tolist() == (7 * first).tolist()
    asked.clear()
    asked.before["b", Unmask] = relays["b"].__exit__
    with runtime.with_options(min_workers=3), pytest.raises(WorkerError, match="would reveal"):
        count_twice(LABELS)
    assert asked.sites(Unmask) == NAMES


@pytest.mark.parametrize(
    ("sites", "clients", "message"),
    [
        ("a", [0, 4], "2 or more workers"),
        ("abc", [0, 4], "2 or more workers"),
        ("ad", [0, 3], r"3 or more workers \(--min-secure-workers\)"),
    ],
)
def test_too_few_workers_to_hide_among(sites, clients, message, workers, asked):
    with (
        fd.connect([workers[name].address for name in sites]),
        pytest.raises(CohortError, match=message),
    ):
        count_labels(LABELS.subset(clients))
    assert not asked.sites(Unmask)


def test_nothing_leaves_unmasked(runtime, workers):
    plain = fd.federated_computation(
        lambda labels: fd.federated_sum(fd.federated_map(tally, labels)), "{int32[?]}@CLIENTS"
    )
    with pytest.raises(RefusedError, match="does not release plain sums"):
        plain(LABELS)
    remote = {"a": fd.executors.RemoteExecutor(workers["a"].address)}
    with fd.Runtime(fd.executors.FederatingExecutor(fd.executors.DeviceExecutor(), remote)):
        for labels in (LABELS, [[1], [2]]):
            with pytest.raises(RefusedError, match="only under masks"):
                count_labels(labels)


@pytest.mark.parametrize("trick", ["no lanes", "secrets", "forged secrets"])
def test_a_driver_cannot_bend_the_steps(trick, runtime, monkeypatch):
    call = WorkerProxy.call

    def bent_call(site, function, argument=None):
        if isinstance(function, Mask) and trick == "no lanes":
            function = Mask(function.partial, ())
        if isinstance(function, Share) and trick == "secrets":
            return argument[0]
        if isinstance(function, Share) and trick == "forged secrets":
            argument = [fd.executors.to_value("mine", fd.to_type("str")), *argument[1:]]
        return call(site, function, argument)

    monkeypatch.setattr(WorkerProxy, "call", bent_call)
    with pytest.raises(RefusedError, match="only under masks"):
        count_labels(LABELS)


def trained(data, aggregator, rounds):
    import keras

    keras.utils.set_random_seed(0)
    layers = [keras.layers.BatchNormalization(momentum=0.9), keras.layers.Dense(10, "softmax")]
    process = fd.learning.fed_avg(
        keras.Sequential([keras.Input([64]), *layers]),
        loss="sparse_categorical_crossentropy",
        metrics=["accuracy"],
        client_optimizer=fd.learning.sgd(0.1),
        aggregator=aggregator,
    )
    state = process.initialize()
    for _ in range(rounds):
        state, _ = process.next(state, data)
    return process.weights(state), process.evaluate(state, data)


def test_federated_averaging_with_the_secure_mean_matches_the_plain_one(runtime):
    secure = fd.aggregators.drop_non_finite(fd.aggregators.secure_mean(10.0))
    weights, metrics = trained(fd.held("digits").select("x", "y").batch(20), secure, 5)
    pooled = fd.ClientData.from_columns(COLUMNS, client_column="client")
    with fd.local():
        plain_weights, plain_metrics = trained(pooled.select("x", "y").batch(20), None, 5)
    assert plain_metrics["accuracy"] > 0.9
    assert metrics == pytest.approx(plain_metrics, abs=0.001)
    for ours, theirs in zip(weights, plain_weights, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-4)


def test_fit_draws_again_if_a_cohort_is_at_one_worker(workers, asked):
    def loss(weights, batch):
        return tf.reduce_mean((weights - tf.cast(batch, tf.float64)) ** 2)

    process = fd.learning.fed_avg(
        fd.learning.from_function(loss, np.zeros(())),
        client_optimizer=fd.learning.sgd(0.01),
        aggregator=fd.aggregators.secure_mean(10.0),
    )
    options = {"batch_size": 50, "clients_per_round": 2, "progress": False}
    with fd.connect([workers[name].address for name in "ab"]):
        own = fd.ClientData([np.arange(10, dtype=np.int32)])
        history = fd.learning.fit(process, LABELS, rounds=8, validation_data=own, **options)
    assert history["clients"] == [2] * 8
    assert history["val_loss"][-1] < history["val_loss"][0]
    assert len(asked.sites(Mask)) > len(asked.sites(Unmask)) == 16


@pytest.mark.parametrize(("names", "clients", "attempts"), [("ab", 1, 0), ("a", 2, 1)])
def test_own_data_that_a_secure_sum_cannot_hide_is_tried_with_one_at_most_once(
    workers, asked, names, clients, attempts
):
    model = fd.learning.from_function(lambda w, x: tf.reduce_mean(w * x), np.zeros(()))
    evaluate = fd.learning.fed_eval(model, aggregator=fd.aggregators.secure_mean(1.0))
    own = fd.ClientData([np.array([1.0, 3.0])] * clients).batch(2)
    with fd.connect([workers[name].address for name in names]):
        assert [evaluate(weight, own)["loss"] for weight in (1.0, 2.0, 3.0)] == [2, 4, 6]
    assert len(asked.sites(Advertise)) == attempts


def test_a_worker_is_killed_between_its_shares_and_its_vector(runtime, workers, asked):
    """The last test, since it leaves the worker dead."""
    asked.before["a", Mask] = workers["a"].kill
    with runtime.with_options(min_workers=3):
        assert count_labels(LABELS).tolist() == label_counts("bcd")
