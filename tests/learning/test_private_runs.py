"""The epsilon of a run counts every round that was seen, in this process and at real sites."""

import contextlib
import shutil

import dp_accounting
import numpy as np
import pytest
import tensorflow as tf

import fedra as fd
from fedra import aggregators, learning
from tests.support.workers import Worker

# Each client has an entry of the weights to itself, so a round shows whose rows it trained on.
CLIENTS = 12
ROWS = np.eye(CLIENTS, dtype=np.float32)
DATA = fd.ClientData([row[None] for row in ROWS])
HELD = fd.held("rows").select("x")


def model():
    return learning.from_function(lambda w, x: -tf.reduce_sum(w * x), np.zeros(CLIENTS, "f"))


def private(rate, noise=1.0, population=CLIENTS, **options):
    aggregator = aggregators.differentially_private(
        noise_multiplier=noise, clip_norm=1.0, population=population, sampling_rate=rate, **options
    )
    return learning.fed_avg(model(), client_optimizer=learning.sgd(1), aggregator=aggregator)


def fit(process, data, rounds, **options):
    return learning.fit(process, data, rounds=rounds, batch_size=1, progress=False, **options)


def plain_epsilon(rate, rounds):
    event = dp_accounting.PoissonSampledDpEvent(rate, dp_accounting.GaussianDpEvent(1.0))
    return dp_accounting.rdp.RdpAccountant().compose(event, rounds).get_epsilon(1e-5)


def cohort_between(before, after):
    return np.flatnonzero(after.weights.trainable[0] - before.weights.trainable[0] > 0.05).tolist()


def test_rounds_that_a_crash_undid_stay_counted(tmp_path):
    process, run, killed = private(0.5), tmp_path / "run", tmp_path / "killed"

    def leave_as_a_kill_would(state, _):
        if state.round == 8:
            shutil.copytree(run, killed)

    fit(process, DATA, 9, checkpoint_dir=run, checkpoint_every=5, callbacks=leave_as_a_kill_would)
    assert fit(process, DATA, 5, checkpoint_dir=killed)["epsilon"][-1] == plain_epsilon(0.5, 8)
    resumed = fit(process, DATA, 7, checkpoint_dir=killed)
    assert resumed["epsilon"][-1] == pytest.approx(plain_epsilon(0.5, 10))
    # A state carries its account, also into a loop of the user's own.
    _, metrics = process.next(resumed.state, DATA.batch(1))
    assert metrics["epsilon"] == pytest.approx(plain_epsilon(0.5, 11))


def test_rounds_of_a_damaged_checkpoint_stay_counted(tmp_path):
    process = private(0.5)
    fit(process, DATA, 3, checkpoint_dir=tmp_path)
    (tmp_path / "round-000003.fedra").write_bytes(b"")
    with pytest.warns(UserWarning, match="set aside"):
        resumed = fit(process, DATA, 3, checkpoint_dir=tmp_path)
    assert resumed["epsilon"][-1] == pytest.approx(plain_epsilon(0.5, 4))


def test_the_account_file_is_the_owners_alone_and_is_never_guessed_at(tmp_path):
    process, account_file = private(0.5), tmp_path / "privacy.json"
    fit(process, DATA, 1, checkpoint_dir=tmp_path)
    assert account_file.stat().st_mode & 0o077 == 0
    account_file.write_text("{")
    with pytest.raises(fd.errors.FormatError, match="epsilon could be too low"):
        fit(process, DATA, 2, checkpoint_dir=tmp_path)


def test_a_run_that_is_started_again_takes_up_the_cohort_that_was_due(tmp_path):
    process, run = private(0.5, noise=1e-3), tmp_path / "run"
    before = fit(process, DATA, 1, checkpoint_dir=run).state
    copies = [shutil.copytree(run, tmp_path / name) for name in "ab"]
    first, second = (fit(process, DATA, 2, checkpoint_dir=copy).state for copy in copies)
    assert cohort_between(before, first) == cohort_between(before, second)


class Failing(fd.executors.FederatingExecutor):
    """Loses the results of the calls for which `fails` says so, and keeps them for the test."""

    def __init__(self, fails):
        super().__init__(fd.executors.DeviceExecutor(), {"here": fd.executors.DeviceExecutor()})
        self.fails, self.cohorts = fails, []

    async def _call(self, function, argument):
        result = await super()._call(function, argument)
        self.cohorts.append(tuple(np.flatnonzero(result.parts[0] > 0.05)))
        if self.fails(len(self.cohorts)):
            raise fd.errors.WorkerError("It is away.")
        return result


def test_a_round_that_fails_is_tried_again_on_the_same_cohort():
    process, executor = private(0.5, noise=1e-3), Failing(lambda call: call % 2)
    state = process.initialize()
    with fd.Runtime(executor):
        for _ in range(12):
            with contextlib.suppress(fd.errors.WorkerError):
                process.next(state, DATA.batch(1))
    failed, retried = executor.cohorts[::2], executor.cohorts[1::2]
    assert failed == retried
    assert len(set(retried)) > 1


@pytest.fixture(scope="module")
def sites(tmp_path_factory):
    """Two sites with six clients each. The second releases nothing of fewer than three rows."""
    folder = tmp_path_factory.mktemp("sites")

    def site(name, own, *flags):
        np.savez(folder / name, x=ROWS[own], id=np.arange(CLIENTS)[own])
        data = f"--data=rows={folder / name}.npz"
        return Worker(f"--name={name}", data, "--client-column=id", "--threads=1", *flags)

    with (
        site("east", slice(6)) as east,
        site("west", slice(6, 12), "--min-rows=3") as west,
        fd.connect([east.address, west.address]) as runtime,
    ):
        yield runtime.with_options()


def cohorts_of(process, rounds, data=HELD):
    states = [process.initialize()]
    for number in range(rounds):
        cohort = data(number) if callable(data) else data
        states.append(process.next(states[-1], cohort.batch(1))[0])
    return list(map(cohort_between, states, states[1:]))


@pytest.mark.parametrize("rate", [0.5, 1.0])
@pytest.mark.parametrize("population", [5, 5000])
def test_the_population_of_held_data_is_checked(sites, rate, population):
    with sites, pytest.raises(fd.errors.DataError, match=f"{population} clients, but .* hold 12"):
        fit(private(rate, population=population), HELD, 1)


def test_a_site_sits_out_when_its_part_is_too_small_and_the_others_keep_the_rate(sites):
    with sites, pytest.warns(UserWarning, match="west sits out .* --min-rows"):
        cohorts = cohorts_of(private(0.4, noise=1e-3, insecure_seed=0), 80)
    at_east = [sum(client < 6 for client in cohort) for cohort in cohorts]
    at_west = [sum(client >= 6 for client in cohort) for cohort in cohorts]
    assert np.mean(at_east) == pytest.approx(2.4, abs=0.4)
    assert {0, 3} <= set(at_west) <= {0, 3, 4, 5, 6}


@pytest.mark.filterwarnings("ignore:.*sits out")
def test_epsilon_pays_for_the_sites_that_may_sit_out(sites):
    with sites:
        plain = fit(private(0.2), HELD, 10)["epsilon"][-1]
        secure = fit(private(0.2, inner=aggregators.secure_mean(1.0)), HELD, 10)["epsilon"][-1]
    assert plain_epsilon(0.2, 10) < plain < secure < plain_epsilon(1.0, 10)


@pytest.mark.filterwarnings("ignore:.*sits out")
def test_under_a_secure_mean_a_cohort_at_one_site_is_dropped_and_not_drawn_again(sites):
    process = private(0.4, noise=1e-3, insecure_seed=0, inner=aggregators.secure_mean(1.0))
    with sites:
        secure = cohorts_of(process, 12)
        plain = cohorts_of(private(0.4, noise=1e-3, insecure_seed=0), 12)
    assert secure == [c if c and min(c) < 6 <= max(c) else [] for c in plain]
    assert [] in secure
    assert any(secure)


def test_an_ordinary_run_goes_on_below_a_sites_minimum_but_a_single_call_does_not(sites):
    process = learning.fed_avg(model(), client_optimizer=learning.sgd(1))
    with sites:
        with pytest.warns(UserWarning, match="west sits out"):
            cohorts = cohorts_of(process, 10, lambda number: HELD.sample(5, seed=number))
        with pytest.raises(fd.errors.RefusedError, match="--min-rows"):
            learning.analytics.count(HELD.subset([0, 7]))
    drawn = [sorted(DATA.sample(5, seed=number).ids) for number in range(10)]
    assert cohorts == [d if d[2] >= 6 else [c for c in d if c < 6] for d in drawn]


async def test_a_site_with_no_client_in_the_cohort_is_sent_no_stage(sites):
    rows = fd.federated_computation(lambda x: fd.federated_sum(fd.federated_map(tf.size, x)))
    count = rows.specialize("{float32[?,12]}@CLIENTS")
    result = await sites.run(count, HELD.subset([1, 2]))
    assert result.value == 2 * CLIENTS
    assert {stage.worker for stage in result.report.stages} - {"server"} == {"east"}
