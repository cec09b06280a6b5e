"""Who takes part in a round, how much each does, what it sends, and training without waiting."""

import heapq
import math

import numpy as np
import pytest
import torch

import fedra as fd
from fedra import aggregators, learning
from fedra.errors import TypeCheckError
from tests.learning import alike
from tests.learning.alike import (
    CLIENTS,
    assert_close,
    batches_of,
    combined,
    descended,
    mean_of,
    start,
)
from tests.support.workers import Worker

DATA = fd.ClientData(CLIENTS)
ROWS = [len(y) for _, y in CLIENTS]


@pytest.fixture(scope="module")
def model():
    return alike.in_torch().model


@pytest.fixture(scope="module")
def fed_avg(model):
    return learning.fed_avg(model, client_optimizer=learning.sgd(0.1))


def fit(process, data=DATA, **options):
    return learning.fit(
        process, data, **{"batch_size": 6, "shuffle": False, "progress": False, **options}
    )


def weights_after(process, history):
    return alike.listed_from_torch(process.weights(history.state))


def change_of(client, weights):
    return combined([1, -1], [descended(weights, batches_of(CLIENTS[client]), 0.1), weights])


def test_a_function_of_the_history_names_each_cohort(fed_avg):
    def worst(round_, history):
        assert round_ == len(history.rows) + 1
        scores = fed_avg.evaluation.per_client(history.state, DATA.batch(99))
        return np.argsort([own["loss"] for own in scores])[-1:]

    weights = start()
    for _ in range(4):
        losses = [alike.loss_of(weights, batches_of(client, 99)[0]) for client in CLIENTS]
        weights = descended(weights, batches_of(CLIENTS[np.argmax(losses)]), 0.1)
    assert_close(weights_after(fed_avg, fit(fed_avg, rounds=4, cohort=worst)), weights)
    with pytest.raises(TypeCheckError, match=r"no client with the id 9(.|\n)*test_participation"):
        fit(fed_avg, rounds=1, cohort=lambda *_: [9])


def test_clients_vanish_at_the_drop_rate_and_a_seed_repeats_that(fed_avg):
    many = fd.ClientData([CLIENTS[1]] * 200)
    first, again = (
        fit(fed_avg, many, rounds=5, clients_per_round=100, drop_rate=0.3)["clients"] for _ in "ab"
    )
    assert first == again
    assert len(set(first)) > 1
    assert sum(first) == pytest.approx(350, abs=35)


def test_clients_take_their_own_numbers_of_steps_in_each_round(fed_avg):
    one = DATA.subset([0])
    steps = np.array(fit(fed_avg, one, rounds=30, local_steps=(1, 5))["examples"]) // 6
    assert set(steps) == {1, 2, 3, 4, 5}
    expected = descended(start(), (batches_of(CLIENTS[0]) * 3)[:5], 0.1)
    assert_close(weights_after(fed_avg, fit(fed_avg, one, rounds=1, local_steps=5)), expected)


def test_with_steps_a_client_still_counts_by_its_rows(model, fed_avg):
    ends = [descended(start(), (batches_of(client) * 5)[:5], 0.1) for client in CLIENTS]
    own_steps = learning.Process(
        model,
        lambda trainer, weights, _, data, seed: trainer.train(weights, data, seed, steps=5),
        client_optimizer=learning.sgd(0.1),
    )
    for process, data, options in [
        (fed_avg, DATA, {"local_steps": 5}),
        (fed_avg, DATA.map(fd.array_computation(lambda rows: rows)), {"local_steps": 5}),
        (own_steps, DATA, {}),
    ]:
        history = fit(process, data, rounds=1, **options)
        assert_close(weights_after(process, history), mean_of(ends))


def test_a_checkpoint_knows_the_functions_and_the_split_of_its_run(fed_avg, tmp_path):
    def only(client):
        return {"cohort": lambda *_: [client]}

    def discounted(power):
        rules = {"delay": lambda *_: 1.0, "discount": lambda lag: (1 + lag) ** -power}
        return {"asynchronous": learning.buffered(2, **rules)}

    def split(alpha):
        x = np.load(tmp_path / "x.npy", mmap_mode="r")
        y = np.concatenate([y for _, y in CLIENTS])
        return {"data": learning.partitions.dirichlet((x, y), 2, labels=y, alpha=alpha, seed=0)}

    np.save(tmp_path / "x.npy", np.concatenate([x for x, _ in CLIENTS]))
    for options, what in [(only, "cohort"), (discounted, "discount"), (split, "the data")]:
        common = {"rounds": 1, "checkpoint_dir": tmp_path / what}
        assert (
            fit(fed_avg, **common, **options(1)).rows == fit(fed_avg, **common, **options(1)).rows
        )
        with pytest.raises(fd.errors.DataError, match=f"{what}.* changed"):
            fit(fed_avg, **common, **options(3))


def test_top_k_claims_no_saving_that_its_inner_aggregator_would_undo():
    with pytest.raises(ValueError, match="would not be sparse"):
        aggregators.top_k(0.1, aggregators.clipping(1, aggregators.quantized()))
    masked = aggregators.top_k(0.1, aggregators.secure_mean(1))
    assert masked.upload_bytes(fd.types.to_type("float32[100]")) == 800


def test_top_k_sends_in_later_rounds_what_it_has_left_out(model):
    weights, errors = start(), [torch.zeros(43).double()] * 4
    for _ in range(3):
        sent = []
        for client in range(4):
            corrected = errors[client] + torch.cat(
                [x.flatten() for x in change_of(client, weights)]
            )
            kept = torch.zeros(43).double()
            largest = corrected.abs().topk(5).indices
            kept[largest] = corrected[largest]
            errors[client] = corrected - kept
            sent.append(
                [
                    x.reshape(w.shape)
                    for x, w in zip(kept.split([20, 5, 15, 3]), weights, strict=True)
                ]
            )
        weights = combined([1, 1], [weights, mean_of(sent)])
    process = learning.fed_avg(
        model, client_optimizer=learning.sgd(0.1), aggregator=aggregators.top_k(0.1)
    )
    history = fit(process, rounds=3)
    assert_close(weights_after(process, history), weights)
    # Five floats, and five positions of six bits each.
    assert (history["bytes_from_client"][0], history["bytes_to_client"][0]) == (5 * 4 + 4, 43 * 4)


def test_the_bytes_cover_statistics_and_shared_state_but_not_frozen_weights():
    module = torch.nn.Sequential(
        torch.nn.Linear(4, 5), torch.nn.BatchNorm1d(5), torch.nn.Linear(5, 3)
    )
    module[0].requires_grad_(False)
    options = {"loss": torch.nn.functional.cross_entropy, "aggregator": aggregators.quantized(4)}
    history = fit(
        learning.scaffold(module, client_learning_rate=0.1, population=4, **options), rounds=1
    )
    trainable, statistics = 4 * (5 + 5 + 15 + 3), 4 * 10 + 8
    assert history["bytes_to_client"] == [2 * trainable + statistics]
    assert history["bytes_from_client"] == [(3 + 3 + 8 + 2) + 4 * 8 + trainable + statistics]


def fedbuff(delays, size, rounds):
    """Algorithm 1 of Nguyen et al., with every client training unless it waits in the buffer."""
    weights, clock, times = start(), 0, []
    training = [(delay, client, 0, weights) for client, delay in enumerate(delays)]
    for done in range(rounds):
        heapq.heapify(training)
        buffer = [heapq.heappop(training) for _ in range(size)]
        changes = [change_of(client, sent) for _, client, _, sent in buffer]
        factors = [1 / size / math.sqrt(1 + done - started) for _, _, started, _ in buffer]
        weights, clock = combined([1, *factors], [weights, *changes]), buffer[-1][0]
        training += [
            (clock + delays[client], client, done + 1, weights) for _, client, *_ in buffer
        ]
        times.append(clock)
    return weights, times


def test_simulated_fedbuff_is_that_of_the_paper(model):
    delays = [1.0, 1.7, 5.3, 2.9]
    weights, times = fedbuff(delays, 2, 7)
    process = learning.fed_avg(
        model, client_optimizer=learning.sgd(0.1), aggregator=aggregators.mean(weighted=False)
    )
    history = fit(
        process, rounds=7, asynchronous=learning.buffered(2, delay=lambda client, _: delays[client])
    )
    assert_close(weights_after(process, history), weights)
    assert history["seconds"] == pytest.approx(times)
    assert max(history["staleness"]) > 1


def test_a_buffer_of_everyone_is_a_plain_round_with_client_state(model, tmp_path):
    process = learning.scaffold(model, client_learning_rate=0.1, population=4, local="head")
    options = {"asynchronous": learning.buffered(4, delay=lambda _, random: random.exponential())}
    fit(process, rounds=2, checkpoint_dir=tmp_path, **options)
    history, plain = (
        fit(process, rounds=3, checkpoint_dir=tmp_path, **options),
        fit(process, rounds=3),
    )
    assert_close(weights_after(process, history), weights_after(process, plain), 1e-6)
    assert history["loss"] == pytest.approx(plain["loss"])
    assert history["seconds"] == sorted(history["seconds"])


def test_seeded_delays_repeat(fed_avg):
    buffered = learning.buffered(2, delay=lambda _, random: random.lognormal())
    options = {"rounds": 6, "clients_per_round": 3, "drop_rate": 0.2, "asynchronous": buffered}
    first, again, other = (fit(fed_avg, seed=seed, **options).rows for seed in (1, 1, 2))
    assert first == again != other


def test_on_workers_it_does_not_wait_for_one_that_stands_still(fed_avg, tmp_path):
    for site in range(2):
        np.savez(tmp_path / f"{site}.npz", x=CLIENTS[site][0], y=CLIENTS[site][1])
    files = fed_avg.save(tmp_path, DATA.batch(6), asynchronous=True)
    arguments = [
        [f"--data=rows={tmp_path}/{site}.npz", f"--approve={files[0]}"] for site in range(2)
    ]
    held, buffered = fd.held("rows").select("x", "y"), learning.buffered(1)
    with (
        Worker(*arguments[0]) as quick,
        Worker(*arguments[1]) as slow,
        fd.connect([quick.address, slow.address], timeout=200),
    ):
        assert held.type_signature

        def until_the_slow_one_reports(state, metrics):
            if state.round == 5:
                thaw()
            if metrics["examples"] == ROWS[1]:
                raise StopIteration

        frozen = slow.frozen()
        frozen.__enter__()

        def thaw():
            frozen.__exit__(None, None, None)

        history = fit(
            fed_avg, held, rounds=10**6, asynchronous=buffered, callbacks=until_the_slow_one_reports
        )
    lag = len(history.rows) - 1
    assert history["examples"] == [ROWS[0]] * lag + [ROWS[1]]
    assert history["staleness"] == [0] * lag + [lag]
    assert lag >= 5
    weights = descended(start(), batches_of(CLIENTS[0]) * lag, 0.1)
    weights = combined([1, 1 / math.sqrt(1 + lag)], [weights, change_of(1, start())])
    assert_close(weights_after(fed_avg, history), weights, 1e-3)


def test_a_worker_sits_out_the_draws_that_have_too_few_rows(fed_avg, tmp_path):
    x, y = (np.concatenate(columns) for columns in zip(*CLIENTS[:2], strict=True))
    np.savez(tmp_path / "site.npz", x=x, y=y, id=np.repeat([0, 1], ROWS[:2]))
    rules = f"--data=rows={tmp_path}/site.npz", "--client-column=id", "--min-rows=10"
    options = {"rounds": 8, "clients_per_round": 1, "asynchronous": learning.buffered(1)}
    with Worker(*rules) as site, fd.connect(site.address), pytest.warns(match="sits out"):
        history = fit(fed_avg, fd.held("rows").select("x", "y"), **options)
    assert history["examples"] == [ROWS[0]] * 8


@pytest.mark.parametrize(
    ("parts", "options", "complaint"),
    [
        ({"aggregator": aggregators.median()}, {}, "must be mean"),
        ({"aggregator": aggregators.secure_mean(1)}, {}, "must be mean"),
        ({"local": "head"}, {}, "cannot keep client state"),
        ({}, {"cohort": lambda *_: [0]}, "Leave out cohort"),
    ],
)
def test_what_cannot_be_asynchronous_is_refused(model, parts, options, complaint):
    process = learning.fed_avg(model, client_optimizer=learning.sgd(0.1), **parts)
    with pytest.raises((TypeError, ValueError), match=complaint):
        fit(process, rounds=1, asynchronous=learning.buffered(2), **options)
