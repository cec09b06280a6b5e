"""No two clients become one, and each keeps the id that the first release gave it."""

import json

import duckdb
import pytest

import fedra as fd
from fedra.errors import DataError

GUID = "A0EEBC99-9C0B-4EF8-BB6D-6BB9BD380A11"


@pytest.mark.parametrize(
    ("cells", "ids"),
    [
        (["1E3", "10E2", "1000"], ["1000", "10E2", "1E3"]),
        (["12345678901234567890", "12345678901234567891"], None),
        (["007", "7"], None),
        (["1.10", "1.1"], ["1.1", "1.10"]),
        # The first release read these as integers too, and clients' state is stored under those.
        (["2", "10", "-3"], [-3, 2, 10]),
        (["2.0", "10.0"], [2, 10]),
        (["99999", "1e+05"], [99999, 100000]),
        (["9223372036854775807", "9223372036854775806"], [2**63 - 2, 2**63 - 1]),
    ],
)
def test_ids_are_exact(column, cells, ids):
    assert column(cells, client_column="x").ids == (ids or cells)


def test_ids_that_a_spreadsheet_has_rounded_are_refused(column):
    with pytest.raises(DataError, match="a spreadsheet has rounded"):
        column(["1.23457E+17", "1.23457E+17"], client_column="x")


def test_ids_that_are_declared_as_text_stay_as_written(column):
    data = column(["1", "1.0", "a", "A"], client_column="x", types={"x": "str"})
    assert data.ids == ["1", "1.0", "A", "a"]


@pytest.mark.parametrize(
    ("cells", "options", "ids"),
    [
        (["7,0", "8", "1,5e+07"], {"decimal": ","}, [7, 8, 15_000_000]),
        (["7.0", "8"], {"decimal": ","}, ["7.0", "8"]),
        (["7,0", "1,5e+07"], {}, ["1,5e+07", "7,0"]),
        (["7.", "8."], {}, [7, 8]),
        (["7.000", "7"], {"thousands": "."}, ["7", "7.000"]),
    ],
)
def test_only_the_files_own_decimal_mark_makes_an_integer(column, cells, options, ids):
    assert column(cells, client_column="x", **options).ids == ids


@pytest.mark.parametrize("cells", [["b", "a", "b"], ["a", "b"], ["b", "a"]])
def test_the_client_column_has_each_rows_id(column, cells):
    data = column(cells, client_column="x")
    assert [x.decode() for own in data.select("x") for x in own] == sorted(cells)
    assert [cells[n] for own in data.select("n") for n in own] == sorted(cells)


def lines(ids):
    return "".join(f"{json.dumps({'id': id_, 'n': 1})}\n" for id_ in ids)


@pytest.mark.parametrize(
    ("written", "ids"),
    [
        ([GUID, GUID.lower()], [GUID.lower()]),
        (["2020-01-02T03:04:05"], ["2020-01-02 03:04:05"]),
        (["10-11-12"], ["2010-11-12"]),
        (["2020-01-02", "2020-1-2"], ["2020-01-02", "2020-1-2"]),
    ],
)
def test_ids_in_json_lines_are_those_of_the_first_release(read, written, ids):
    assert read(lines(written), ".jsonl", client_column="ID").ids == ids
    assert read(lines(written), ".jsonl", client_column="id", types={"id": "str"}).ids == written


def test_a_guid_is_the_same_client_in_files_of_two_formats(tmp_path):
    (tmp_path / "a.jsonl").write_text(lines([GUID]))
    (tmp_path / "b.csv").write_text(f"id,n\n{GUID},2\n")
    assert fd.ClientData.from_file(tmp_path / "*", client_column="id").ids == [GUID]


@pytest.mark.parametrize("id_", ["1.23457E+17", "1,23457E+11", "1E+17", "9007199254740992.0"])
@pytest.mark.parametrize("selected", [None, "x", "x::BIGINT", "x::VARCHAR"])
def test_a_query_does_not_hide_that_ids_were_rounded(column, id_, selected):
    options = {"query": f"SELECT {selected} AS who FROM data"} if selected else {}
    with pytest.raises(DataError, match=r"has rounded.*--type"):
        column([id_, "7"], client_column="who" if selected else "x", **options)


def test_a_query_takes_ids_that_are_exact_or_declared(column):
    options = {"query": "SELECT x AS who FROM data", "client_column": "who"}
    assert column(["1.5e+07", "7.0"], **options).ids == [7, 15_000_000]
    assert column(["1.2E+17"], types={"x": "str"}, **options).ids == ["1.2E+17"]
    assert column(["1.0E+00", "2.5"], query="FROM data", client_column="n").ids == [0, 1]


@pytest.mark.parametrize(("type_", "id_"), [("DOUBLE", 2**53), ("FLOAT", 2**24)])
def test_ids_that_are_too_long_for_their_floats_are_refused(tmp_path, type_, id_):
    path = tmp_path / "site.parquet"
    duckdb.sql(f"SELECT {id_}::{type_} AS id").write_parquet(str(path))
    for query in (None, "SELECT id::VARCHAR AS id FROM data"):
        with pytest.raises(DataError, match="too long for their floats"):
            fd.ClientData.from_file(path, client_column="id", query=query)
    assert fd.ClientData.from_file(path, client_column="id", types={"id": "int64"}).ids == [id_]
