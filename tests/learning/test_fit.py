"""The training loop, its history and its checkpoints."""

import csv
import gc
import shutil
import signal
import subprocess
import textwrap
from pathlib import Path

import matplotlib as mpl
import numpy as np
import psutil
import pytest
from numpy.testing import assert_allclose

import fedra as fd
from fedra import learning
from tests.learning import regression
from tests.learning.regression import BATCH, START
from tests.support import forks

mpl.use("agg")

CLIENTS = regression.clients([6, 9, 3, 7, 5])
DATA = fd.ClientData(CLIENTS)


def stateful_process():
    """It has state in the optimizer, the aggregator, the server and the clients."""
    return learning.scaffold(
        regression.model(),
        client_learning_rate=lambda done: 0.1 / (1 + done),
        population=len(CLIENTS),
        server_optimizer=learning.adam(0.1),
        aggregator=fd.aggregators.adaptive_clipping(fd.aggregators.quantized(8)),
    )


def fit(process, rounds, **options):
    defaults = {"batch_size": BATCH, "clients_per_round": 2, "progress": False}
    return learning.fit(process, DATA, rounds=rounds, **defaults | options)


def assert_same_run(actual, expected):
    np.testing.assert_equal(actual.rows, expected.rows)
    for part in ("round", "weights", "optimizer", "aggregator", "shared"):
        np.testing.assert_equal(getattr(actual.state, part), getattr(expected.state, part))
    for client in DATA.ids:
        np.testing.assert_equal(actual.state.clients[client], expected.state.clients[client])


def files_in(folder):
    return sorted(path.name for path in folder.iterdir())


@pytest.fixture(scope="module")
def process():
    return stateful_process()


@pytest.fixture(scope="module")
def plain():
    return learning.fed_avg(regression.model(), client_optimizer=learning.sgd(0.1))


@pytest.fixture(scope="module")
def ten_rounds(process):
    return fit(process, 10)


def test_fit_is_the_loop_that_one_would_write(plain):
    w = START
    for _ in range(2):
        ends = [regression.descend(regression.descend(w, c, 0.1), c, 0.1) for c in CLIENTS]
        w = regression.average(ends, CLIENTS)
    history = fit(plain, 2, clients_per_round=None, local_epochs=2, shuffle=False)
    assert_allclose(plain.weights(history.state), w, rtol=1e-12)
    assert history["round"] == [1, 2]


def test_cohorts_and_shuffles_repeat_yet_differ_by_seed_and_round(plain):
    first, again, other = (fit(plain, 8, seed=seed) for seed in (0, 0, 1))
    assert first.rows == again.rows != other.rows
    assert set(first["clients"]) == {2}
    assert len(set(first["examples"])) > 2

    def first_rows(weights, batch):
        return 0 * weights, {"first": batch[:2]}

    probe = learning.fed_sgd(
        learning.from_function(first_rows, 0.0), server_optimizer=learning.sgd(0)
    )
    twins = fd.ClientData([np.arange(50.0)] * 2)
    orders = [
        learning.fit(probe, twins.subset([i]), rounds=2, batch_size=50, progress=False)["first"]
        for i in twins.ids
    ]
    assert len({tuple(order) for of_client in orders for order in of_client}) == 4


def test_short_batches_can_be_left_out_of_training_but_not_of_validation(plain):
    options = {"batch_size": 4, "clients_per_round": None, "validation_data": DATA}
    history = fit(plain, 1, drop_remainder=True, **options)
    assert (history["examples"], history["val_examples"]) == ([4 + 8 + 0 + 4 + 4], [30])


def test_validation_takes_a_batch_size(plain, monkeypatch):
    given = []
    monkeypatch.setattr(plain, "evaluate", lambda state, data: given.append(data) or {})
    fit(plain, 1, validation_data=DATA, validation_batch_size=4)
    count_batches = fd.federated_computation(
        lambda data: fd.federated_map(lambda x: fd.sequence_reduce(x, 0, lambda n, _: n + 1), data)
    )
    assert list(count_batches(given[0])) == [2, 3, 1, 2, 2]


def test_validation_callbacks_and_csv(plain, tmp_path):
    def note(state, metrics):
        return {"=note": "=1+1", "norm": np.linalg.norm(state.weights.trainable[0])}

    def stop(state, metrics):
        if metrics["round"] == 4 and "norm" in metrics:
            raise StopIteration

    path = tmp_path / "logs" / "run.csv"
    history = fit(
        plain, 9, validation_data=DATA, validate_every=2, callbacks=[note, stop], csv=path
    )
    assert history.state.round == 4
    assert history["val_loss"][1] == plain.evaluate(history.state, DATA.batch(256))["loss"]
    with path.open(newline="") as file:
        rows = list(csv.DictReader(file))
    assert [float(row["loss"]) for row in rows] == history["loss"]
    assert [bool(row["val_loss"]) for row in rows] == [False, True, False, True]
    assert rows[0]["'=note"] == "'=1+1"
    assert "val_loss" in fit(plain, 1, validation_data=DATA, validate_every=5)


def test_another_file_is_not_overwritten_by_the_log(plain, tmp_path):
    (path := tmp_path / "patients.csv").write_text("age,bmi\n")
    with pytest.raises(FileExistsError, match="not a log of rounds"):
        fit(plain, 1, csv=path)
    assert path.read_text() == "age,bmi\n"


def test_plot(plain, tmp_path):
    history = fit(plain, 4, validation_data=DATA, validate_every=2)
    panels = history.plot(path=tmp_path / "run.png").axes
    assert [panel.get_ylabel() for panel in panels] == ["loss", "absolute"]
    training, validation = panels[0].lines
    assert list(training.get_ydata()) == history["loss"]
    assert list(validation.get_xdata()) == [2, 4]
    assert (tmp_path / "run.png").read_bytes().startswith(b"\x89PNG")
    with pytest.raises(KeyError, match="There are round, loss, absolute"):
        history.plot("accuracy")


@pytest.mark.parametrize("is_terminal", [False, True])
def test_progress(plain, capsys, monkeypatch, is_terminal):
    monkeypatch.setenv("TTY_COMPATIBLE", str(int(is_terminal)))
    monkeypatch.setenv("COLUMNS", "200")
    history = fit(plain, 2, progress=True)
    shown = capsys.readouterr()
    assert shown.out == ""
    assert "2/2" in shown.err
    assert f"loss {history['loss'][1]:.4g}" in shown.err


def test_a_killed_run_resumes_to_the_same_bits(process, ten_rounds, tmp_path):
    script = """
        import os, signal, sys
        from tests.learning.test_fit import fit, stateful_process

        def die(state, metrics):
            if state.round == 6:
                os.kill(os.getpid(), signal.SIGKILL)

        fit(stateful_process(), 10, checkpoint_dir=sys.argv[1], callbacks=[die])
    """
    command = [forks.python(), "-c", textwrap.dedent(script), tmp_path]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, check=False)
    assert done.returncode == -signal.SIGKILL, done.stderr
    ran = []
    resumed = fit(
        process, 10, checkpoint_dir=tmp_path, callbacks=[lambda s, _: ran.append(s.round)]
    )
    assert ran == [6, 7, 8, 9, 10]
    assert_same_run(resumed, ten_rounds)
    assert files_in(tmp_path) == [
        "clients.sqlite",
        *(f"round-{n:06d}{part}.fedra" for n in (8, 9, 10) for part in (".clients", "")),
    ]
    assert_same_run(fit(process, 10, checkpoint_dir=tmp_path, callbacks=[pytest.fail]), ten_rounds)


@pytest.mark.parametrize("name", ["round-000005.fedra", "round-000005.clients.fedra"])
def test_a_truncated_checkpoint_is_reported_and_the_one_before_used(
    process, ten_rounds, tmp_path, name
):
    fit(process, 5, checkpoint_dir=tmp_path)
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:-20])
    log = tmp_path / "log.csv"
    with pytest.warns(UserWarning, match=rf"{name}.*round-000004\.fedra is used instead"):
        resumed = fit(process, 10, checkpoint_dir=tmp_path, csv=log)
    assert_same_run(resumed, ten_rounds)
    assert len(log.read_text().splitlines()) == 11
    assert "round-000005.damaged" in files_in(tmp_path)


def test_ctrl_c_leaves_the_last_whole_round(process, ten_rounds, tmp_path):
    def interrupt(state, metrics):
        if state.round == 4:
            signal.raise_signal(signal.SIGINT)

    with pytest.raises(KeyboardInterrupt, match="Round 3 is saved"):
        fit(process, 10, checkpoint_dir=tmp_path, checkpoint_every=100, callbacks=[interrupt])
    assert_same_run(fit(process, 10, checkpoint_dir=tmp_path), ten_rounds)


def test_checkpoints_that_cannot_be_used_are_left_alone(process, plain, tmp_path):
    fit(plain, 1, checkpoint_dir=tmp_path)
    path = tmp_path / "round-000001.fedra"
    with pytest.raises(TypeError, match="from another model"):
        fit(process, 2, checkpoint_dir=tmp_path)
    fd.save(fd.load(path) | {"checkpoint_format": 3}, path)
    with pytest.raises(fd.errors.FormatError, match="Upgrade Fedra"):
        fit(plain, 2, checkpoint_dir=tmp_path)
    path.write_bytes(b"")
    with pytest.raises(fd.errors.FormatError, match=r"No checkpoint in .* is whole"):
        fit(plain, 2, checkpoint_dir=tmp_path)
    assert files_in(tmp_path) == [path.name]


def test_a_checkpoint_of_format_1_still_resumes(process, ten_rounds, tmp_path):
    """The stored one is from `fit(stateful_process(), 2, keep_checkpoints=1, ...)`."""
    folder = shutil.copytree(Path(__file__).with_name("checkpoint-format-1"), tmp_path / "run")
    ran = []
    resumed = fit(process, 10, checkpoint_dir=folder, callbacks=[lambda s, _: ran.append(s.round)])
    assert ran[0] == 3
    assert resumed["loss"] == pytest.approx(ten_rounds["loss"])
    assert_allclose(process.weights(resumed.state), process.weights(ten_rounds.state))


def test_a_run_goes_on_from_a_state(process, ten_rounds):
    resumed = fit(process, 10, state=fit(process, 4).state)
    assert resumed.rows == ten_rounds.rows[4:]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"clients_per_round": 6}, "Cannot sample 6 clients from 5"),
        ({"clients_per_round": 0.1}, "clients_per_round must be a whole number"),
        ({"validation_data": DATA.batch(2)}, r"Leave out \.batch"),
        ({"validation_data": CLIENTS[0]}, r"Pass fd\.ClientData"),
        ({"state": START}, r"Expected a state.* history\.state"),
        ({"callbacks": [lambda *_: {"loss": 1}]}, "'loss' is in use"),
        ({"callbacks": [lambda *_: {1: 1, "1": 2}]}, "'1' is in use"),
        ({"callbacks": [lambda *_: {"best": None}]}, "'best' must be a number"),
    ],
)
def test_mistakes_are_explained(plain, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fit(plain, 1, **options)


def test_a_model_is_not_a_process():
    with pytest.raises(TypeError, match=r"Make one with fd\.learning\.fed_avg"):
        fit(regression.model(), 1)


def test_a_model_that_does_not_fit_the_data_is_told_what_it_got():
    process = learning.fed_avg(regression.model(), client_optimizer=learning.sgd(0.1))
    with pytest.raises(ValueError, match=r"the data's batches: <x=float64\[\?\]>"):
        process.initialize(fd.ClientData([{"x": np.ones(4)}]).batch(2))


def test_a_history_has_its_metrics_by_name(ten_rounds):
    assert ("loss" in ten_rounds, "val_loss" in ten_rounds) == (True, False)
    assert list(ten_rounds)[:3] == ["round", "loss", "absolute"]


def test_fresh_data_every_round_leaves_memory_flat(plain):
    def use_after(rounds):
        state = plain.initialize()
        for seed in range(rounds):
            data = fd.ClientData(regression.clients([500] * 20, seed))  # 320 kB
            state, _ = plain.next(state, data.batch(500))
        gc.collect()
        return np.array([len(gc.get_objects()), psutil.Process().memory_info().rss])

    early = use_after(50)
    objects, resident = use_after(450) - early
    assert objects < 450
    assert resident < 30e6
