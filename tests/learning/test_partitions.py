import numpy as np
import pytest

from fedra.learning import partitions

ROWS = np.arange(6000)
LABELS = ROWS % 10
DATA = {"row": ROWS, "label": LABELS}
SPLITS = {
    "iid": lambda seed: partitions.iid(DATA, 7, seed=seed),
    "dirichlet": lambda seed: partitions.dirichlet(DATA, 7, labels=LABELS, alpha=0.5, seed=seed),
    "shards": lambda seed: partitions.label_shards(DATA, 7, labels=LABELS, seed=seed),
}


def rows_of(data):
    return [client["row"].tolist() for client in data]


@pytest.mark.parametrize("name", SPLITS)
def test_each_row_goes_whole_to_one_client_as_the_seed_says(name):
    split = SPLITS[name]
    assert len(split(0)) == 7
    assert sorted(np.concatenate(rows_of(split(0)))) == list(ROWS)
    assert all((client["row"] % 10 == client["label"]).all() for client in split(0))
    assert rows_of(split(0)) == rows_of(split(0)) != rows_of(split(1))


def test_iid_is_even():
    assert set(map(len, rows_of(SPLITS["iid"](0)))) == {857, 858}


@pytest.mark.parametrize("alpha", [0.2, 5])
def test_dirichlet_shares_have_its_variance(alpha):
    labels = np.arange(100_000) % 200
    data = partitions.dirichlet(labels, 10, labels=labels, alpha=alpha)
    shares = [np.bincount(client, minlength=200) / 500 for client in data]
    assert np.var(shares) == pytest.approx(0.1 * 0.9 / (10 * alpha + 1), rel=0.1)


def test_dirichlet_gives_each_client_its_least_rows_or_says_why_not():
    data = partitions.dirichlet(DATA, 10, labels=LABELS, alpha=0.1, min_rows=200)
    assert min(map(len, rows_of(data))) >= 200
    with pytest.raises(ValueError, match="Raise alpha"):
        partitions.dirichlet(DATA, 100, labels=LABELS, alpha=0.001)


def test_a_client_has_at_most_a_label_for_each_shard():
    data = partitions.label_shards((ROWS, LABELS), 20, labels=LABELS, shards_per_client=3)
    assert max(len(set(labels)) for _, labels in data) == 3


def test_by_column_names_the_clients():
    table = {"site": ["b", "a", "b"], "age": [30, 40, 50]}
    data = partitions.by_column(table, "site")
    assert data.ids == ["a", "b"]
    assert [list(client["age"]) for client in data] == [[40], [30, 50]]
    assert partitions.by_column(np.eye(3), [7, 7, 2]).ids == [2, 7]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: partitions.iid((ROWS, LABELS[:5]), 2), "same number of rows"),
        (lambda: partitions.iid(ROWS[:3], 4), "too few"),
        (lambda: partitions.iid(ROWS, 0), "clients must be"),
        (lambda: partitions.dirichlet(ROWS, 2, labels=np.eye(10)[LABELS], alpha=1), "one value"),
        (lambda: partitions.by_column(DATA, "site"), "no column 'site'"),
    ],
)
def test_mistakes_are_explained(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_a_list_of_arrays_is_told_to_be_a_tuple():
    with pytest.raises(ValueError, match="pass a tuple"):
        partitions.iid([np.ones((4, 2)), np.ones(4)], 2)
