"""A path may start with ~. Otherwise a folder of that name would appear, or the call would fail."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

import fedra as fd


@pytest.fixture
def home(tmp_path, monkeypatch):
    (tmp_path / "home").mkdir()
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    yield tmp_path / "home"
    assert not (tmp_path / "~").exists()


def test_files_are_written_and_read_at_home(home):
    fd.save(np.int32(3), "~/three.fedra")
    assert fd.load("~/three.fedra") == fd.load(home / "three.fedra") == 3
    fd.graph.by_op("Sin").save("~/filter.yaml")
    assert fd.graph.Filter.load("~/filter.yaml") == fd.graph.by_op("Sin")
    np.savez(home / "site.npz", age=[30])
    assert fd.ClientData.from_file("~/site.npz").ids == ["site"]
    shutil.copy(Path(__file__).parent / "compat" / "saved" / "add_one.pb", home)
    assert fd.load_tff("~/add_one.pb")(1) == 2


def test_a_run_keeps_its_files_at_home(home):
    model = fd.learning.from_function(lambda w, x: tf.reduce_mean((x - w) ** 2), np.float32(0))
    process = fd.learning.fed_sgd(model, server_optimizer=fd.learning.sgd(0.1))
    data = fd.ClientData([[1.0]])
    fd.learning.fit(process, data, rounds=1, batch_size=1, csv="~/log.csv", checkpoint_dir="~/run")
    process.save("~/programs", data.batch(1))
    assert sorted(path.name for path in home.iterdir()) == ["log.csv", "programs", "run"]
