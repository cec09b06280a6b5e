"""A site that clips and adds noise by itself, and drivers that try to get round that."""

import dp_accounting
import numpy as np
import pytest
import torch
from scipy import stats

import fedra as fd
from fedra.errors import RefusedError, TypeCheckError
from tests.support.workers import run_command
from tests.worker.sites import AGES, connected_site, spread, total

NOISY = fd.held("patients", noisy=True)
NOISY_AGES = NOISY.select("age")


def terms(unit="client", noise=1e-6, clip=60, epsilon=1e30):
    numbers = f"--epsilon={epsilon}", f"--clip-norm={clip}", f"--noise-multiplier={noise}"
    return f"--privacy-unit={unit}", "--delta=1e-5", "--release=all", *numbers


def summing(function, aggregate=fd.federated_sum):
    leaf = fd.array_computation(function)
    return fd.federated_computation(
        lambda rows: aggregate(fd.federated_map(leaf, rows)), "{float64[?]}@CLIENTS"
    )


@pytest.mark.parametrize(
    ("unit", "clip", "expected"), [("client", 60, 60 + 50), ("row", 35, 30 + 70)]
)
def test_each_unit_is_clipped(unit, clip, expected, tmp_path):
    ways = {"client": {}, "row": {"split": ()}}
    with connected_site(tmp_path, *terms(unit, clip=clip), **ways[unit]):
        assert total(NOISY_AGES) == pytest.approx(expected, abs=1e-3)
    (other,) = ways.keys() - {unit}
    with (
        connected_site(tmp_path, *terms(other), **ways[other]),
        pytest.raises(RefusedError, match="another --privacy-unit"),
    ):
        total(NOISY_AGES)


def test_the_noise_is_normal_and_fresh_and_a_budget_outlasts_a_restart(tmp_path):
    def epsilon_after(count):
        accountant = dp_accounting.pld.PLDAccountant()
        return accountant.compose(dp_accounting.GaussianDpEvent(4), count).get_epsilon(1e-5)

    budget = (epsilon_after(3) + epsilon_after(4)) / 2
    programs = [summing(lambda x, n=n: x.sum() * np.zeros(5000 + n)) for n in range(4)]
    with connected_site(tmp_path, *terms(noise=4, clip=0.5, epsilon=budget)) as worker:
        first, second = programs[0](NOISY_AGES), programs[1](NOISY_AGES)
        assert stats.kstest(np.r_[first, second], "norm", (0, 4)).pvalue > 1e-6
        assert abs(np.corrcoef(first, second[:5000])[0, 1]) < 0.08
        worker.restart()
        assert (programs[0](NOISY_AGES) != first).all()
        with pytest.raises(RefusedError, match="privacy budget is spent"):
            programs[3](NOISY_AGES)
    shown = run_command("ledger", "show", tmp_path / "state", "--delta=1e-5").output
    assert float(shown.splitlines()[1].split()[-1]) == pytest.approx(epsilon_after(3), rel=1e-3)


@fd.federated_computation("{float64[?]}@CLIENTS", "{float64[?]}@CLIENTS")
def both(first, second):
    add = fd.array_computation(lambda x, y: x.sum() + y.sum())
    return fd.federated_sum(fd.federated_map(add, (first, second)))


def test_no_program_gets_round_the_noise(tmp_path):
    state = fd.federated_computation(
        lambda x, _: fd.federated_sum(x), "{float64}@CLIENTS", "{float64[?]}@CLIENTS"
    )
    with connected_site(tmp_path, *terms()):
        for data, complaint in [
            (AGES, "noisy=True"),
            (NOISY_AGES.filter("age", ">", 1), "no filter"),
        ]:
            with pytest.raises(RefusedError, match=complaint):
                total(data)
        for attempt in [
            lambda: summing(lambda x: x.sum(), fd.federated_max)(NOISY_AGES),
            lambda: summing(lambda x: x.sum(), lambda each: each)(NOISY_AGES),
            lambda: summing(lambda x: x.sum().astype(np.int64))(NOISY_AGES),
            lambda: state(fd.ClientState(0.0), NOISY_AGES),
        ]:
            with pytest.raises(RefusedError, match="only for plain sums"):
                attempt()
        # At the second ward, the first fails and the others are not finite.
        for function in (
            lambda x: x[1],
            lambda x: 400 / (50 - x.max()),
            lambda x: 40 * (49 - x.max()) ** 0.5 / 3,
        ):
            assert summing(function)(NOISY_AGES) == pytest.approx(40, abs=1e-3)
        assert spread(NOISY_AGES) == pytest.approx(
            np.clip(((30 - 110 / 3) ** 2 + (40 - 110 / 3) ** 2), 0, 60) + 60, abs=1e-2
        )
        with pytest.raises(fd.errors.CohortError):
            both(NOISY_AGES.subset([7]), NOISY_AGES.subset([9]))
        assert total([[1000.0]]) == 1000  # The driver's own data needs no noise.


def test_a_model_trains_and_reports_no_metric_that_the_noise_has_spoiled(tmp_path):
    rows = "ward,x,y\n" + "".join(f"{n % 4},{n % 5 / 4},{n % 5 / 2}\n" for n in range(20))
    torch.manual_seed(0)
    process = fd.learning.fed_avg(
        torch.nn.Linear(1, 1), loss=torch.nn.MSELoss(), client_optimizer=fd.learning.sgd(0.3)
    )
    data = NOISY.select(["x"], ["y"])
    with connected_site(tmp_path, *terms(noise=1e-3, clip=5), rows=rows):
        history = fd.learning.fit(process, data, rounds=30, batch_size=2, progress=False)
        with pytest.raises(TypeCheckError, match="would make the metrics wrong"):
            process.evaluate(history.state, data.batch(2))
    assert process.weights(history.state)["weight"].item() == pytest.approx(2, abs=0.05)
    assert np.isnan([history["loss"], history["examples"]]).all()
