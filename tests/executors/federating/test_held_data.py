import numpy as np
import pytest
import tensorflow as tf

import fedra as fd
from fedra.errors import DataError
from fedra.executors.remote import session
from tests.support.comparing import assert_same
from tests.support.computations import total_of_rows

AGES = fd.held("patients").select("age")
TOTAL_AGE = 30 + 40 + 50 + 61 + 70 + 987654321 + 90


@fd.tf_computation("<x=float64[?,2],y=int32[?]>*")
def fingerprint(batches):
    """Depends on every value, and on the order and batching of the rows."""

    def add(state, batch):
        weights = tf.cast(tf.range(tf.size(batch["y"])) + batch["y"] + 1, tf.float64)
        return state / 2 + tf.reduce_sum(batch["x"] * weights[:, None], 0)

    return batches.reduce(tf.zeros([2], tf.float64), add)


@fd.federated_computation("{<x=float64[?,2],y=int32[?]>*}@CLIENTS")
def summarize(data):
    prints = fd.federated_map(fingerprint, data)
    top = fd.federated_max(prints)
    return top, fd.federated_mean(prints - fd.federated_broadcast(top))


@pytest.mark.parametrize(
    "view",
    [
        lambda data: data.drop_missing().batch(1),
        lambda data: data.fill_missing(0).filter("age", "<", 100).shuffle(3).repeat(2).batch(2),
        *(
            lambda data, s=seed: data.fill_missing(0).sample(2, seed=s).batch(2)
            for seed in range(4)
        ),
        lambda data: data.fill_missing(0).sample(rate=0.6, seed=1).batch(2),
        lambda data: data.fill_missing(0).subset([5, 2, 1]).sample(2, seed=0).batch(2),
    ],
)
def test_held_data_gives_what_the_pooled_file_gives(at_sites, site_files, view):
    def prepared(data):
        return view(
            data.select(x=["age", "bmi"], y="smoker").encode(
                "smoker", ["no", "yes", "confidential"]
            )
        )

    pooled = fd.ClientData.from_file(site_files["pooled"], client_column="ward")
    with fd.local():
        expected = summarize(prepared(pooled))
    assert_same(summarize(prepared(fd.held("patients"))), expected, tolerance=1e-12)


def test_npz_files_through_launch_workers(tmp_path):
    files = [tmp_path / "a.npz", tmp_path / "b.npz"]
    np.savez(files[0], n=[1, 2])
    np.savez(files[1], n=[30])
    with fd.launch_workers(2, data={"numbers": files}) as addresses, fd.connect(addresses):
        assert total_of_rows(fd.held("numbers")) == 33


def test_the_workers_tell_the_type(at_sites):
    view = fd.held("patients").select(x=["age", "bmi"], y="smoker").batch(4)
    assert str(view.type_signature) == "{<x=float64[?,2],y=str[?]>*}@CLIENTS"
    polymorphic = fd.federated_computation(lambda rows: total_of_rows(rows))
    assert polymorphic(AGES) == TOTAL_AGE


def test_a_list_and_seeds_can_go_with_held_data(at_sites, site_files):
    @fd.federated_computation("{int64[?]}@CLIENTS", "{int64}@CLIENTS", "{int64[2]}@CLIENTS")
    def mixed(rows, factors, seeds):
        return fd.federated_sum(
            fd.federated_map(
                lambda r, f, s: tf.reduce_sum(r) * f + s % 1000, (rows, factors, seeds)
            )
        )

    pooled = fd.ClientData.from_file(site_files["pooled"], client_column="ward").select("age")
    rest = [1, 2, 3, 4, 0], fd.client_seeds(7)
    with fd.local():
        expected = mixed(pooled, *rest)
    assert_same(mixed(AGES, *rest), expected)


@pytest.mark.parametrize(
    ("member", "view", "complaint"),
    [
        ("int16[?]", lambda data: data.select("age"), "worker west: Column 'age' should be int16"),
        ("float32[?]", lambda data: data.select("bmi"), "worker east: Column 'bmi' has missing"),
        ("int32[?]", lambda data: data.select("smoker"), "Column 'smoker'.* holds text"),
        (
            "int32[?]",
            lambda data: data.select("smoker").encode("smoker", ["no", "yes"]),
            "worker west: Column 'smoker' has a category",
        ),
        ("int32[?]", lambda data: data.select("height"), "no column 'height'"),
        ("int32[?]", lambda _: fd.held("animals"), "no held dataset 'animals'.*'patients'"),
        ("int32[?]", lambda data: data.select("age").sample(6), "Cannot sample 6 clients from 5"),
        ("int32[?]", lambda data: data.select("age").subset([9]), "id 9"),
    ],
)
def test_errors_name_the_worker_column_and_cause_but_no_value(at_sites, member, view, complaint):
    sizes = fd.federated_computation(
        lambda x: fd.federated_sum(fd.federated_map(lambda v: tf.size(v), x)),
        fd.FederatedType(member, fd.CLIENTS),
    )
    with pytest.raises((DataError, TypeError), match=complaint) as caught:
        sizes(view(fd.held("patients")))
    assert "987654321" not in str(caught.value)
    assert "onfidential" not in str(caught.value)


def test_held_data_needs_workers():
    with pytest.raises(DataError, match="--data patients=FILE"):
        total_of_rows(AGES)


def test_no_site_gets_the_seed_of_anothers_secret_sample(at_sites, monkeypatch):
    seeds, encode = [], session.encode_site_function

    def note_seed(function):
        view = getattr(function, "view", function)  # A census has its choices itself.
        seeds.append(view.choices[0].seed)
        return encode(function)

    monkeypatch.setattr(session, "encode_site_function", note_seed)
    sample = AGES.sample(rate=0.5)
    assert total_of_rows(sample) == total_of_rows(sample)
    assert len({*seeds, sample._view.choices[0].seed}) == 3
