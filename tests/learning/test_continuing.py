"""Going on from a state, and the settings that must then stay as they were."""

import csv

import pytest

import fedra as fd
from fedra import learning
from tests.learning import regression

DATA = fd.ClientData(regression.clients())
QUIETLY = {"batch_size": regression.BATCH, "progress": False}


def fed_avg(aggregator=None):
    return learning.fed_avg(
        regression.model(), client_optimizer=learning.sgd(0.1), aggregator=aggregator
    )


def private(clip_norm):
    return fed_avg(
        fd.aggregators.differentially_private(noise_multiplier=1, clip_norm=clip_norm, population=3)
    )


def test_the_log_keeps_the_rounds_before_a_state(tmp_path):
    process, log = fed_avg(), tmp_path / "log.csv"
    first = learning.fit(
        process, DATA, rounds=2, csv=log, callbacks=lambda *_: {"a": -1}, **QUIETLY
    )
    learning.fit(process, DATA, rounds=4, csv=log, state=first.state, **QUIETLY)
    rows = [(row["round"], row["a"]) for row in csv.DictReader(log.read_text().splitlines())]
    assert rows == [("1", "-1"), ("2", "-1"), ("3", ""), ("4", "")]
    evaluate = learning.fed_eval(regression.model())
    assert evaluate(first.state, DATA.batch(4)) == process.evaluate(first.state, DATA.batch(4))


def test_a_callback_is_checked_before_any_round():
    with pytest.raises(TypeError, match="StopIteration"):
        learning.fit(fed_avg(), DATA, rounds=1, callbacks=[object()], **QUIETLY)


def test_a_private_run_keeps_its_norm_and_draws_its_own_cohort():
    state = private(1.0).initialize()
    with pytest.raises(ValueError, match="clip_norm=1"):
        private(0.01).next(state, DATA.batch(4))
    with pytest.raises(fd.errors.DataError, match="unsampled"):
        private(1.0).next(state, DATA.sample(2).batch(4))
