import numpy as np
import pytest

import fedra as fd
from fedra.errors import DataError
from tests.support.computations import through_clients

COLUMNS = {
    "site": ["b", "a", "b", "a", "b"],
    "Age": [30, 40, 50, 60, 70],
    "bmi": np.ma.masked_invalid([20.5, np.nan, 22.5, 23.5, 24.5]),
    "smoker": ["yes", "no", " No", "YES", "no"],
}


@pytest.fixture
def patients():
    return fd.ClientData.from_columns(COLUMNS, client_column="site")


def lists(clients):
    return [client.tolist() for client in clients]


def test_steps_whose_values_are_equal_but_of_other_kinds_do_not_share_results():
    data = fd.ClientData([{"big": [2**53 + 1, 2**53], "n": np.ma.masked_array([1, 0], [0, 1])}])
    big = data.select("big")
    assert lists(big.filter("big", "==", 2.0**53)) == [[2**53 + 1, 2**53]]  # Both round to it.
    assert lists(big.filter("big", "==", 2**53)) == [[2**53]]
    filled = (data.fill_missing(value).select("n").type_signature for value in (1, 1.0))
    assert list(map(str, filled)) == ["{int64[?]}@CLIENTS", "{float64[?]}@CLIENTS"]


def test_ids_come_from_positions_keys_or_a_column(patients):
    assert fd.ClientData([[1], [2, 3]]).ids == [0, 1]
    assert fd.ClientData({"z": [1], "y": [2]}).ids == ["z", "y"]
    assert patients.ids == ["a", "b"]


def test_the_data_is_copied_once():
    rows = np.zeros(3)
    data = fd.ClientData([rows])
    rows += 1
    assert lists(data) == [[0, 0, 0]]


def test_a_list_of_columns_is_a_matrix(patients, anywhere):
    view = (
        patients.drop_missing().select(x=["age", "bmi"], y="smoker").encode("smoker", ["no", "yes"])
    )
    assert str(view.type_signature) == "{<x=float64[?,2],y=int64[?]>}@CLIENTS"
    first, second = through_clients("<y=int32[?],x=float32[?,2]>")(view)
    assert (first["x"].tolist(), first["y"].tolist()) == ([[60, 23.5]], [1])
    assert second["y"].tolist() == [1, 0, 0]


def test_a_named_struct_takes_the_columns_that_it_names(patients):
    assert through_clients("<age=int8[?]>")(patients)[0]["age"].tolist() == [40, 60]


def test_missing_values_are_refused_dropped_or_filled(patients):
    with pytest.raises(DataError, match=r"'bmi' has missing values.*drop_missing"):
        list(patients.select("bmi"))
    assert lists(patients.select("bmi").drop_missing())[0] == [23.5]
    assert lists(patients.select("age").drop_missing())[0] == [40, 60]
    assert lists(patients.select("age").drop_missing("bmi"))[0] == [60]
    assert lists(patients.select("bmi").fill_missing({"bmi": -1}))[0] == [-1, 23.5]


def test_filters_combine_and_leave_empty_clients(patients):
    ages = patients.select("age")
    assert lists(ages.filter("smoker", "==", "no")) == [[40], [50, 70]]
    assert lists(ages.filter("age", ">", 40).filter("age", "not in", [60, 70])) == [[], [50]]


def test_categories(patients):
    smoker = patients.select("smoker")
    assert lists(smoker.encode("smoker", ["yes", "no"], one_hot=True))[0] == [[0, 1], [1, 0]]
    with pytest.raises(DataError, match="not among the levels"):
        list(smoker.encode("smoker", ["yes"]))
    with pytest.raises(TypeError, match=r"'smoker' should be float32, but holds text.*encode"):
        through_clients("float32[?]")(smoker)


@pytest.mark.parametrize(
    ("member", "element", "expected"),
    [
        ("int32[?]*", lambda data: data.batch(2), [[0, 1], [2, 3], [4]]),
        ("int32[2]*", lambda data: data.batch(2, drop_remainder=True), [[0, 1], [2, 3]]),
        ("int32[?]*", lambda data: data.repeat(2).batch(4), [[0, 1, 2, 3], [4]] * 2),
        ("int32*", lambda data: data, [0, 1, 2, 3, 4]),
    ],
)
def test_batches_and_epochs(anywhere, member, element, expected):
    empty, full = through_clients(member)(element(fd.ClientData([[], range(5)])))
    assert (empty, lists(full)) == ([], expected)


def test_shuffles_and_samples_follow_ids_not_positions():
    forward = fd.ClientData({n: np.arange(20) for n in range(50)})
    backward = fd.ClientData({n: np.arange(20) for n in reversed(range(50))})
    views = [data.sample(10, seed=(1, 2)).shuffle(3).repeat(2) for data in (forward, backward)]
    first, second = (dict(zip(view.ids, lists(view), strict=True)) for view in views)
    assert first == second
    orders = [tuple(rows[start : start + 20]) for rows in first.values() for start in (0, 20)]
    assert len(set(orders)) == 20
    assert all(sorted(order) == list(range(20)) for order in orders)


def test_samples_are_uniform():
    data = fd.ClientData([[0]] * 20)
    for draw in (
        lambda seed: data.sample(5, seed=seed),
        lambda seed: data.sample(rate=0.25, seed=seed),
    ):
        counts = np.bincount([id_ for seed in range(2000) for id_ in draw(seed).ids])
        assert np.abs(counts - 500).max() < 4 * np.sqrt(2000 * 0.25 * 0.75)


def test_a_subset_keeps_its_order_on_workers(anywhere):
    data = fd.ClientData([[n] for n in range(10)]).subset([9, 0, 7, 2])
    assert lists(through_clients("int32[?]")(data)) == [[9], [0], [7], [2]]


@pytest.mark.parametrize(
    ("mistake", "complaint"),
    [
        (lambda data: list(data.select("weight")), "no column 'weight'"),
        (lambda data: data.sample(3), "Cannot sample 3 clients from 2"),
        (lambda data: data.subset(["c"]), "no client with the id 'c'"),
        (lambda data: data.batch(0), "batch size"),
        (lambda data: data.batch(2).shuffle(), "before batch"),
        (lambda data: data.filter("age", "=", 1), "not a comparison"),
        (lambda data: list(data.select("age").filter("age", "==", "old")), "holds numbers"),
        (lambda data: list(data.select("age").repeat(10**12)), "fewer epochs"),
        (lambda data: through_clients("int32")(data.select("age")), "axis of rows"),
        (
            lambda data: through_clients("int32[2]")(data.select("age")),
            "client 'b'.*number of rows",
        ),
        (lambda _: fd.ClientData([([1, 2], [1])]), "same number of rows"),
        (lambda _: fd.ClientData([{"x": [1]}, {"y": [1]}]), "client 1"),
    ],
)
def test_mistakes_are_named(patients, mistake, complaint):
    with pytest.raises((DataError, TypeError), match=complaint):
        mistake(patients)


def test_seeds_follow_ids(anywhere):
    echo = fd.federated_computation(
        lambda rows, seeds: fd.federated_map(lambda s: s, seeds),
        "{int64[?]}@CLIENTS",
        "{int64[2]}@CLIENTS",
    )
    data = fd.ClientData({name: [1] for name in "abc"})
    a, _, c = lists(echo(data, fd.client_seeds((0, 1))))
    assert lists(echo(data.subset(["c", "a"]), fd.client_seeds((0, 1)))) == [c, a]
    others = [echo(data, fd.client_seeds(seed)) for seed in ((0, 1), (0, 2), None, None)]
    assert len(np.unique(others)) == 24
