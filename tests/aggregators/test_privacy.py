import math
import secrets

import keras
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, special, stats

import fedra as fd
from fedra import aggregators, learning
from tests.aggregators.running import Runner
from tests.learning import regression

ENTRIES = 40_000


def private(**settings):
    defaults = {"noise_multiplier": 1.5, "clip_norm": 2.0, "population": 1000, "sampling_rate": 0.1}
    return aggregators.differentially_private(**defaults | settings)


def epsilon_after(rounds, **settings):
    aggregator = private(**settings)
    return aggregator.epsilon(aggregator.initialize() | {"rounds": rounds})


def test_the_noise_is_normal_at_the_stated_scale():
    noise = Runner(private(insecure_seed=0), f"<float32[{ENTRIES}],float32[{ENTRIES}]>")([])
    for part in noise:
        assert part.std() == pytest.approx(1.5 * 2 / 100, rel=0.015)
        assert stats.kstest(part, stats.norm(0, 1.5 * 2 / 100).cdf).pvalue > 0.01
    assert abs(np.corrcoef(noise)[0, 1]) < 0.02


def test_unseeded_noise_is_the_systems_secret_bits(monkeypatch):
    drawn, draw = [], secrets.token_bytes
    monkeypatch.setattr(secrets, "token_bytes", lambda n: drawn.append(draw(n)) or drawn[-1])
    run = Runner(private(), "float64[500]")
    first = run.state
    noise = run([])
    (bits,) = (np.frombuffer(each, np.uint64) for each in drawn if len(each) == 8 * 501)
    assert_allclose(noise, stats.norm(0, 0.03).ppf(bits[:500] / 2.0**64), atol=1e-8)
    run.state = first
    assert (run([]) != noise).all()


def test_each_client_adds_at_most_the_norm_whatever_its_weight():
    values = [[30, 40], [0.1, 0], [np.nan, 0], [np.inf, 0], [5, 5]]
    with_clients = Runner(private(insecure_seed=1), "float32[2]")(values, [1000, 1, 1, 1, 0])
    without = Runner(private(insecure_seed=1), "float32[2]")([])
    assert_allclose(with_clients - without, np.array([1.2 + 0.1, 1.6]) / 100, atol=1e-7)


def test_an_adaptive_norm_splits_the_noise_and_finds_the_quantile():
    aggregator = private(noise_multiplier=8, quantile=0.5, insecure_seed=0)
    # Andrew et al. (2021), theorem 1, with noise of 100 / 20 on the count.
    multiplier = (8**-2 - (2 * 5) ** -2) ** -0.5
    noise = Runner(aggregator, f"float32[{ENTRIES}]")([])
    assert noise.std() == pytest.approx(multiplier * 2 / 100, rel=0.015)

    run, steps = Runner(aggregator, "float32"), []
    for _ in range(200):
        run([])
        steps.append(math.log(run.state["norm"] / run.measurements["clip_norm"]))
    assert np.std(steps) == pytest.approx(0.2 * 5 / 100, rel=0.15)
    for _ in range(150):
        run(np.linspace(0, 20, 100))
    assert run.state["norm"] == pytest.approx(10, rel=0.1)


@pytest.mark.parametrize(
    ("rate", "noise", "rounds"), [(0.01, 1.0, 1000), (0.1, 2.0, 100), (0.004, 1.1, 14_000)]
)
def test_epsilon_against_the_binomial_formula(rate, noise, rounds):
    """Mironov, Talwar and Zhang (2019) at whole orders, converted as by Balle et al. (2020)."""

    def at(order):
        k = np.arange(order + 1)
        terms = stats.binom.logpmf(k, order, rate) + k * (k - 1) / (2 * noise**2)
        divergence = rounds * special.logsumexp(terms) / (order - 1)
        return divergence + math.log1p(-1 / order) - math.log(1e-5 * order) / (order - 1)

    # The library also tries orders in between, which can only be a little tighter.
    bound = min(map(at, range(2, 64)))
    epsilon = epsilon_after(rounds, noise_multiplier=noise, sampling_rate=rate)
    assert 0.98 * bound < epsilon < bound + 1e-9


def test_epsilon_is_never_below_the_exact_one_of_the_gaussian_mechanism():
    """Balle and Wang (2018): 25 rounds at noise 5 are one round at noise 1."""
    exact = optimize.brentq(
        lambda e: stats.norm.cdf(0.5 - e) - math.exp(e) * stats.norm.cdf(-0.5 - e) - 1e-5, 0, 20
    )
    assert exact < epsilon_after(25, noise_multiplier=5, sampling_rate=1) < 1.1 * exact
    assert epsilon_after(0) == 0


def test_a_state_from_other_settings_is_refused():
    with pytest.raises(ValueError, match=r"made with noise_multiplier=1\.5"):
        private(noise_multiplier=3).epsilon(private().initialize())


def private_process(aggregator, model=None, **parts):
    return learning.fed_avg(
        model or regression.model(),
        client_optimizer=learning.sgd(0.1),
        aggregator=aggregator,
        **parts,
    )


def test_a_process_draws_poisson_cohorts_and_reports_epsilon():
    inner = private(population=20, insecure_seed=0)
    process = private_process(aggregators.quantized(8, inner))
    data = fd.ClientData(regression.clients([2] * 20))
    history = learning.fit(process, data, rounds=150, batch_size=2, progress=False)
    assert np.mean(history["clients"]) == pytest.approx(2, abs=0.35)
    assert np.var(history["clients"]) == pytest.approx(1.8, abs=0.6)
    assert 0 in history["clients"]
    assert not any(history["skipped"])
    assert history["epsilon"] == [epsilon_after(rounds) for rounds in range(1, 151)]
    with pytest.raises(ValueError, match="draws its own cohort from all 20"):
        process.next(history.state, data.sample(2).batch(2))
    with pytest.raises(ValueError, match="Leave out clients_per_round"):
        learning.fit(process, data, rounds=1, batch_size=2, clients_per_round=2)


def test_what_would_bypass_the_noise_is_refused():
    data = fd.ClientData(regression.clients()).batch(2)
    layers = [keras.Input((3,)), keras.layers.BatchNormalization(), keras.layers.Dense(1)]
    with pytest.raises(ValueError, match="moving statistics"):
        private_process(private(), keras.Sequential(layers), loss="mse").computation(data)
    with pytest.raises(TypeError, match="shared state would reach the server"):
        learning.scaffold(
            regression.model(), client_learning_rate=0.1, population=3, aggregator=private()
        ).computation(data)
    with pytest.raises(ValueError, match="counts that are not private"):
        aggregators.adaptive_clipping(aggregators.drop_non_finite(private()))
    with pytest.raises(ValueError, match="more than 15 clients a round"):
        private(population=100, quantile=0.5)
    with pytest.raises(TypeError, match="entropy="):
        fd.federated_computation(lambda x: private()((), x), "{float32}@CLIENTS")
