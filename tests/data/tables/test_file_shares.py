import numpy as np
import pytest

from fedra.data.tables import file_shares
from fedra.data.tables.column_types import as_array
from fedra.data.tables.sources import paths_of
from fedra.errors import DataError
from fedra.values.clients import readable_id


def rows_by_client(table, column):
    bounds = zip(table.ids, table.offsets, table.offsets[1:], strict=False)
    values = as_array(column, table.columns[column])
    return [(readable_id(id_), values[a:b].tolist()) for id_, a, b in bounds]


def read(paths, client_column="id", reader=0, readers=1):
    return file_shares.read_shares(file_shares.share_of(paths, client_column, reader, readers))


def write(folder, *texts):
    for index, text in enumerate(texts):
        (folder / f"part-{index}.csv").write_text(text)
    return paths_of(folder / "part-*.csv")


@pytest.mark.parametrize("readers", [1, 2, 3, 5, 12])
def test_readers_get_each_client_once_and_in_order(tmp_path, readers):
    for part, ids in enumerate([[0, 1, 2, 3], [4], [5, 6, 7]]):
        np.savez(tmp_path / f"{part}.npz", id=ids * 2, n=[*ids, *(-id_ for id_ in ids)])
    paths = paths_of(tmp_path / "*.npz")
    tables = [read(paths, "id", reader, readers) for reader in range(readers)]
    assert [row for t in tables for row in rows_by_client(t, "n")] == [
        (n, [n, -n]) for n in range(8)
    ]
    tables = [read(paths, None, reader, readers) for reader in range(readers)]
    assert [readable_id(id_) for table in tables for id_ in table.ids] == ["0", "1", "2"]


def test_columns_join_whatever_their_order_case_width_and_gaps(tmp_path):
    paths = write(tmp_path, "id,n\na,\n", "N,id\n1,b\n,b\n", "id,n\nc,2.5\n")
    assert rows_by_client(read(paths), "n") == [("a", [None]), ("b", [1, None]), ("c", [2.5])]


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ("id,m\nb,1\n", "differ in their columns"),
        ("id,n\n7,1\n", "their kind of id"),
    ],
)
def test_files_that_disagree_are_named(tmp_path, second, message):
    with pytest.raises(DataError, match=message):
        read(write(tmp_path, "id,n\na,1\n", second))


def test_a_column_is_text_if_one_file_has_text(tmp_path):
    paths = write(tmp_path, "id,n\na,1\n", "id,n\nb,one\n")
    assert rows_by_client(read(paths), "n") == [("a", [b"1"]), ("b", [b"one"])]


def test_a_share_keeps_the_order_of_day_and_month_that_its_file_shows(tmp_path):
    paths = write(tmp_path, "id,day\na,01/02/1970\nb,31/01/1970\n")
    assert read(paths, "id", 0, 2).columns["day"].read("day", "date").tolist() == [31]


def test_ids_must_be_distinct_and_alike_across_readers():
    file_shares.require_distinct([np.array([1, 2]), np.array([3])], "rows")
    with pytest.raises(DataError, match="The client 2 is in several files"):
        file_shares.require_distinct([np.array([1, 2]), np.array([2])], "rows")
    with pytest.raises(DataError, match="others have text"):
        file_shares.require_distinct([np.array([1]), np.array([b"a"], object)], "rows")


def test_paths_are_absolute_and_a_name_that_exists_is_no_pattern(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a[1].csv").touch()
    assert paths_of(["a[1].csv", "b.csv"]) == [
        tmp_path / "a[1].csv",
        tmp_path / "b.csv",
    ]
    with pytest.raises(DataError, match="at least one file"):
        paths_of([])
