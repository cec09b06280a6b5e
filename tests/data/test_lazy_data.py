"""Data that is not copied into memory: loaded by a function, or read where it is stored."""

import gc
import tracemalloc

import datasets
import numpy as np
import pyarrow as pa
import pytest

import fedra as fd
from fedra.errors import DataError
from fedra.learning import partitions


@fd.federated_computation("{float32[?,2]*}@CLIENTS")
def total(batches):
    return fd.federated_sum(fd.sequence_sum(fd.sequence_map(lambda x: x.sum(), batches)))


def rows_of(client, count=4):
    return np.full((count, 2), client, np.float64)


def test_only_the_cohort_is_loaded_and_then_it_is_kept(anywhere):
    loaded = []
    data = fd.ClientData.from_function(range(10**5), lambda id_: loaded.append(id_) or rows_of(id_))
    for _ in range(2):
        assert total(data.subset([7, 99_999]).shuffle(0).batch(3)) == 8 * (7 + 99_999)
    assert loaded == [0, 7, 99_999]


def test_a_call_on_everyone_holds_little_more_than_the_cache():
    data = fd.ClientData.from_function(range(400), lambda id_: rows_of(id_, 200), cache_bytes=2**16)
    assert total(data.subset([1]).batch(200)) == 400
    gc.collect()
    tracemalloc.start()
    try:
        assert total(data.batch(200)) == 400 * sum(range(400))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 400 * 200 * 16 / 3


def test_it_has_the_views_and_the_client_state_of_data_in_memory():
    clients = {
        name: {"n": np.arange(size), "words": [[1] * n for n in range(size)]}
        for name, size in (("a", 5), ("b", 1), ("c", 8))
    }
    lazy = fd.ClientData.from_function(clients, clients.get, cache_bytes=1)

    def view_of(data):
        return (
            data.sample(2, seed=1)
            .filter("n", "!=", 2)
            .split(0.8, seed=0)[0]
            .pad("words")
            .shuffle(3)
            .batch(2)
        )

    np.testing.assert_equal(list(view_of(lazy)), list(view_of(fd.ClientData(clients))))

    @fd.federated_computation("{int64[?]}@CLIENTS", "{int64}@CLIENTS")
    def add(numbers, state):
        return state + fd.federated_map(lambda x: x.sum(), numbers)

    state = add(lazy.select("n"), fd.ClientState(1).updated_by())
    assert [state[name] for name in clients] == [11, 1, 29]


def test_a_function_may_use_one_buffer_and_its_errors_name_the_client():
    buffer = np.zeros((1, 2))

    def load(client):
        buffer[:] = 1 / (3 - client)
        return buffer

    data = fd.ClientData.from_function(range(4), load)
    assert total(data.subset([1, 2]).batch(1)) == 3
    with pytest.raises(ZeroDivisionError) as caught:
        total(data.batch(1))
    assert "client 3" in caught.value.__notes__[0]
    mixed = fd.ClientData.from_function(["a", "c"], lambda id_: {id_: [1]})
    with pytest.raises(DataError, match="client 'c': The fields should be"):
        list(mixed)


def test_a_read_only_memory_map_is_read_when_it_is_used(tmp_path):
    np.save(tmp_path / "x.npy", np.zeros((6, 2)))
    mapped, owners = np.load(tmp_path / "x.npy", mmap_mode="r"), np.array([1, 0, 1, 0, 0, 1])
    labels = np.arange(6)
    views = [
        fd.ClientData([{"x": mapped[:2], "y": labels[:2]}, {"x": mapped[2:], "y": labels[2:]}]),
        fd.ClientData.from_columns({"x": mapped, "y": labels, "id": owners}, client_column="id"),
        partitions.iid({"x": mapped, "y": labels}, 3),
    ]
    np.load(tmp_path / "x.npy", mmap_mode="r+")[:] = labels[:, None]
    labels[:] = -1
    for view in views:
        assert total(view.select("x").batch(2)) == 30
        assert all((own["x"][:, 0] == own["y"]).all() for own in view)


COLUMNS = {
    "author": ["b", "a", "b", "a", "b"],
    "tokens": [[1], [2, 3], [], [4, 5, 6], [7]],
    "pair": [[0.5, 1], [2, 3], [4, 5], [6, 7], [8, 9]],
    "code": [2**60 + 1, None, 3, 4, 5],
}


@pytest.mark.parametrize(
    "make",
    [
        lambda: pa.concat_tables([pa.table(COLUMNS)[:2], pa.table(COLUMNS)[2:]]),
        lambda: datasets.Dataset.from_dict(COLUMNS),
        lambda: (
            datasets.Dataset.from_dict({k: x[::-1] for k, x in COLUMNS.items()})
            .select([4, 3, 2, 1, 0])
            .with_format("torch")
        ),
    ],
    ids=["Arrow in chunks", "Hugging Face", "Hugging Face with indices"],
)
def test_a_table_gives_what_its_columns_do(make):
    def view_of(data):
        return (
            data.fill_missing(0)
            .pad("tokens", mask="mask")
            .select("tokens", "mask", "pair", "code")
            .batch(2)
        )

    table = make()
    expected = list(view_of(fd.ClientData.from_columns(COLUMNS, client_column="author")))
    assert expected[1][0][3][0] == 2**60 + 1
    for data in (
        fd.ClientData.from_columns(table, client_column="Author"),
        partitions.by_column(table, "author"),
    ):
        assert data.ids == ["a", "b"]
        np.testing.assert_equal(list(view_of(data)), expected)
    assert total(fd.ClientData([table, table]).select("pair").batch(2)) == 2 * 45.5


def test_an_arrow_table_is_not_copied():
    chunk = pa.table(
        {"id": np.arange(10**4) % 100, "x": pa.FixedSizeListArray.from_arrays(np.ones(10**6), 100)}
    )
    table, pool = pa.concat_tables([chunk] * 20), pa.default_memory_pool()
    before = pool.total_bytes_allocated()
    data = fd.ClientData.from_columns(table, client_column="id")
    assert [x.sum() for x in data.subset([5]).select("x")] == [20 * 100 * 100]
    assert pool.total_bytes_allocated() - before < table.nbytes / 10


def test_a_transform_that_would_be_skipped_is_refused():
    with pytest.raises(DataError, match="has a transform"):
        fd.ClientData([datasets.Dataset.from_dict(COLUMNS).with_transform(dict)])


def test_a_few_clients_of_a_large_table_are_prepared_by_themselves():
    data = fd.ClientData.from_columns(
        {"id": np.arange(2**20) // 4, "x": np.ones((2**20, 2))}, client_column="id"
    )
    few = data.sample(5, seed=0).filter("id", ">=", 0).select("x").batch(3)
    assert total(few) == 40
    assert few._bind(total.type_signature.parameter.member, "").base.size == 40 * 4


def test_nan_in_an_arrow_table_is_a_missing_value():
    table = pa.table({"site": [0, 0, 1, 1], "age": [30, np.nan, 50, 60]})
    ages = fd.ClientData.from_columns(table, client_column="site").select("age")
    with pytest.raises(fd.errors.DataError, match="missing values"):
        list(ages)
    assert [own.tolist() for own in ages.drop_missing().filter("age", "!=", 50)] == [[30], [60]]


def test_a_cohort_of_empty_clients_has_the_type_of_the_first():
    data = fd.ClientData.from_function(range(3), lambda id_: [] if id_ else np.ones((2, 2), "f4"))
    assert not np.any(total(data.subset([1, 2]).batch(2)))
