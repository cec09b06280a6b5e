"""A checkpoint knows its experiment, so `fit` never passes another's results off as its own."""

import warnings

import keras
import numpy as np
import pytest

import fedra as fd
from fedra import learning
from tests.learning import regression
from tests.support.workers import Worker

DATA = fd.ClientData(regression.clients())


def fed_avg(rate=0.1, model=None, **parts):
    return learning.fed_avg(
        model or regression.model(), client_optimizer=learning.sgd(rate), **parts
    )


def fit(folder, rounds, process, data=DATA, **options):
    options = {"batch_size": 4, "progress": False} | options
    return learning.fit(process, data, rounds=rounds, checkpoint_dir=folder, **options)


def normalized(mean):
    layers = [keras.layers.Normalization(), keras.layers.Dense(1)]
    model = keras.Sequential([keras.Input([3]), *layers])
    if mean is not None:
        layers[0].adapt(np.random.default_rng(0).normal(mean, size=(9, 3)))
    return fed_avg(model=model, loss="mse")


@pytest.fixture(scope="module")
def process():
    return fed_avg()


OTHERS = {
    r"algorithm was fed_avg, and is now fed_prox\(mu=0.5\)": lambda: {
        "process": learning.fed_prox(regression.model(), client_optimizer=learning.sgd(0.1), mu=0.5)
    },
    "aggregator was Mean": lambda: {"process": fed_avg(aggregator=fd.aggregators.clipping(9))},
    "batch_size was 4, and is now 2": lambda: {"batch_size": 2},
    "seed was 0, and is now 1": lambda: {"seed": 1},
    "local_epochs was 1": lambda: {"local_epochs": 2},
    "the data changed": lambda: {"data": fd.ClientData(regression.clients(seed=1))},
    "the validation data changed": lambda: {"validation_data": DATA},
}


@pytest.mark.parametrize("difference", OTHERS)
def test_another_experiment_is_refused_as_a_result_and_named_when_trained_on(
    process, difference, tmp_path
):
    fit(tmp_path, 2, process)
    other = {"process": process} | OTHERS[difference]()
    with pytest.raises(fd.errors.DataError, match=difference):
        fit(tmp_path, 2, **other)
    with pytest.warns(UserWarning, match=difference) as caught:
        assert fit(tmp_path, 3, **other).state.round == 3
    assert caught[0].filename == __file__


def test_the_same_experiment_built_anew_resumes_in_silence(process, tmp_path):
    first = fit(tmp_path, 2, process)
    with warnings.catch_warnings(action="error"):
        again = fit(tmp_path, 2, fed_avg(), fd.ClientData(regression.clients()))
    assert again.rows == first.rows


def test_a_new_learning_rate_may_train_on_but_has_no_claim_to_the_old_rounds(process, tmp_path):
    fit(tmp_path, 2, process)
    slower = fed_avg(0.01)
    with pytest.raises(fd.errors.DataError, match=r"rate of round 1 was 0\.1, and is now 0\.01"):
        fit(tmp_path, 2, slower)
    with warnings.catch_warnings(action="error"):
        trained = fit(tmp_path, 4, slower)
        assert fit(tmp_path, 4, slower).rows == trained.rows


def test_a_normalization_that_was_not_adapted_again_is_another_experiment(tmp_path):
    fit(tmp_path, 1, normalized(5))
    with warnings.catch_warnings(action="error", category=UserWarning):
        fit(tmp_path, 1, normalized(5))
    with pytest.warns(UserWarning, match="constants.*the frozen weights changed"):
        fit(tmp_path, 2, normalized(None))


def test_a_run_knows_its_sites(process, tmp_path):
    def site(name, rows):
        x, y = regression.clients([rows])[0]
        np.savez(tmp_path / name, x=x, y=y)
        return Worker(f"--name={name}", f"--data=rows={tmp_path / name}.npz")

    held = fd.held("rows").select("x", "y")
    with site("east", 5) as east, site("west", 7) as west:
        with fd.connect([east.address, west.address]):
            fit(tmp_path / "run", 1, process, held)
        with fd.connect([west.address, east.address]), warnings.catch_warnings(action="error"):
            fit(tmp_path / "run", 1, process, held)
        with fd.connect([east.address]), pytest.raises(fd.errors.DataError, match="west with 1"):
            fit(tmp_path / "run", 1, process, held)
