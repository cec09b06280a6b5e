"""Training and statistics over data that two real workers keep, under a site's usual policy."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import fedra as fd
from fedra import learning
from tests.learning import regression
from tests.learning.regression import BATCH
from tests.support.workers import forked_workers

CLIENTS = regression.clients([6, 9, 3, 7, 5])
HELD = fd.held("rows").select("x", "y")
OUTCOMES = fd.held("rows").select("y")
STATISTICS = {
    "count": learning.analytics.count.specialize("{float64[?]}@CLIENTS"),
    "moments": learning.analytics.mean_and_variance.specialize("{float64[?]}@CLIENTS"),
    "histogram": learning.analytics.histogram([-9, 0, 9]),
    "quantiles": learning.analytics.quantiles([0.5], exchanges=8),
}


def scaffold(rate):
    return learning.scaffold(regression.model(), client_learning_rate=rate, population=5)


def median():
    return learning.fed_avg(
        regression.model(), client_optimizer=learning.sgd(0.1), aggregator=fd.aggregators.median()
    )


@pytest.fixture(scope="module")
def sites(tmp_path_factory):
    """Starts the workers. They approve programs saved from other processes than those that run."""
    folder = tmp_path_factory.mktemp("sites")
    files = [folder / f"site-{site}.npz" for site in range(2)]
    for site, file in enumerate(files):
        x, y = map(np.concatenate, zip(*CLIENTS[site::2], strict=True))
        owners = np.repeat(range(site, 5, 2), [len(y) for _, y in CLIENTS[site::2]])
        np.savez(file, x=x, y=y, client=owners)
    data = fd.ClientData(CLIENTS).batch(1)
    approved = scaffold(9).save(folder / "scaffold", data) + median().save(folder / "median", data)
    for name, statistic in STATISTICS.items():
        fd.save(statistic, folder / name)
        approved.append(folder / name)
    return lambda: forked_workers(
        2,
        data={"rows": files},
        client_column="client",
        state_dir=folder / "state",
        arguments=[f"--approve={path}" for path in approved],
    )


def fit(process, data, rounds, **options):
    return learning.fit(
        process, data, rounds=rounds, batch_size=BATCH, clients_per_round=3, **options
    )


@pytest.fixture(scope="module")
def interrupted(sites, tmp_path_factory):
    """The checkpoints of four rounds, on workers that have stopped since."""
    folder = tmp_path_factory.mktemp("run")
    with sites() as addresses, fd.connect(addresses):
        fit(scaffold(0.1), HELD, 4, checkpoint_dir=folder, keep_checkpoints=1, validation_data=HELD)
    return folder


@pytest.fixture(scope="module")
def restarted(sites, interrupted):
    with sites() as addresses:
        yield addresses


def test_client_state_stays_at_the_workers_and_outlasts_their_restart(interrupted, restarted):
    process, data = scaffold(0.1), fd.ClientData(CLIENTS)
    expected = fit(process, data, 8, validation_data=data)
    with fd.connect(restarted):
        history = fit(process, HELD, 8, checkpoint_dir=interrupted, validation_data=HELD)
    assert history["val_loss"] == pytest.approx(expected["val_loss"], rel=1e-10)
    assert_allclose(process.weights(history.state), process.weights(expected.state), rtol=1e-10)
    with pytest.raises(fd.errors.DataError, match="at the workers"):
        history.state.clients[0]


def test_statistics(restarted):
    pooled = np.concatenate([y for _, y in CLIENTS])
    with fd.connect(restarted):
        assert learning.analytics.count(OUTCOMES) == {"rows": 30, "clients": 5}
        assert learning.analytics.mean_and_variance(OUTCOMES) == pytest.approx(
            {"count": 30, "mean": pooled.mean(), "variance": pooled.var(ddof=1)}
        )
        counts = STATISTICS["histogram"](OUTCOMES)["counts"]
        assert list(counts) == list(np.histogram(pooled, [-9, 0, 9])[0])
        assert STATISTICS["quantiles"](OUTCOMES) == [np.sort(pooled)[14]]


def test_a_site_refuses_the_median_and_what_it_has_not_approved(restarted):
    unapproved = learning.fed_avg(regression.model(), client_optimizer=learning.sgd(0.1))
    with fd.connect(restarted):
        with pytest.raises(fd.errors.RefusedError, match=r"--release \S*custom"):
            fit(median(), HELD, 1)
        with pytest.raises(fd.errors.RefusedError, match="not approved"):
            fit(unapproved, HELD, 1)
