"""Workbooks, databases, several files as one, and a site's own query."""

import contextlib
import datetime
import sqlite3

import duckdb
import numpy as np
import openpyxl
import psycopg
import pytest

import fedra as fd
from fedra.errors import DataError
from tests.support import postgresql
from tests.support.workers import Worker, run_command

# Each source below has these rows: an id, a code, a dose, and a day.
EXPECTED = {"007": [b"01", 1.234, 18261], "7": [b"02", 30, 18276]}
TABLES = [
    'CREATE TABLE "odd ""name" (id TEXT, code TEXT, dose NUMERIC, day DATE)',
    """INSERT INTO "odd ""name" VALUES ('007', '01', 1.234, '2019-12-31'),
    ('7', '02', 30, '2020-01-15')""",
    "CREATE TABLE labels (code TEXT, label TEXT)",
    "INSERT INTO labels VALUES ('01', '50% off'), ('02', 'b')",
]
JOIN = """
    SELECT id, label AS code, dose * 2 AS dose, day FROM "odd ""name" JOIN labels USING (code)
    WHERE label LIKE '%off'
"""
JOINED = {"007": [b"50% off", 2.468, 18261]}


def contents(source, **options):
    data = fd.ClientData.from_file(source, client_column="id", **options)
    view = data.select("code", "dose", "day").declare(code="str", dose="float64", day="date")
    return {id_: [x.item() for x in own] for id_, own in zip(view.ids, view, strict=True)}


def workbook(path, **sheets):
    book = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


VISITS = [
    ["ID", "Code", "Dose", "Day"],
    ["007", "01", 1.234, datetime.date(2019, 12, 31)],
    [],
    [7, "02", 30.0, "15.01.2020"],
]


def test_a_workbook(tmp_path):
    assert contents(workbook(tmp_path / "a.xlsx", visits=VISITS), decimal=",") == EXPECTED
    shifted = [[], [None, "Visits"], [], *([None, *row] for row in VISITS)]
    path = workbook(tmp_path / "b.xlsx", notes=[["Made by hand"]], visits=shifted)
    with pytest.raises(DataError, match=r"several sheets.*--table"):
        contents(path)
    with pytest.warns(UserWarning, match="line 4 is taken for the header"):
        assert contents(path, table="Visits") == EXPECTED
    assert contents(path, table="visits", skip_rows=3) == EXPECTED


def test_an_error_in_a_workbook_is_not_a_missing_value_unless_the_site_says_so(tmp_path):
    path = workbook(
        tmp_path / "a.xlsx", one=[["x", "at"], [1, datetime.time(6)], ["#DIV/0!", None]]
    )
    with pytest.raises(TypeError, match="holds text"):
        list(fd.ClientData.from_file(path).drop_missing().select("x").declare("int64"))
    data = fd.ClientData.from_file(path, missing="#DIV/0!").drop_missing().declare(at="time")
    assert next(iter(data.select(["x", "at"]))).tolist() == [[1, 0.25]]


def test_several_files_of_any_format_are_one_dataset(tmp_path):
    (tmp_path / "part-1.csv").write_text("id;code;dose;day\n007;01;1,2340;31/12/2019\n")
    (tmp_path / "part-2.csv").write_text("DAY,ID,CODE,DOSE\n01/15/2020,7,02,30\n")
    np.savez(tmp_path / "other.npz", id=[7], code=["02"], dose=[30.0], day=["2020-01-15"])
    assert contents(tmp_path / "part-*.csv") == EXPECTED
    assert contents([tmp_path / "part-1.csv", tmp_path / "other.npz"]) == EXPECTED
    assert fd.ClientData.from_file(tmp_path / "part-*.csv").ids == ["data"]
    with pytest.raises(DataError, match="named twice"):
        contents([tmp_path / "part-*.csv", tmp_path / "part-1.csv"])
    (tmp_path / "part-3.csv").write_text("id,dose\n8,1\n")
    with pytest.raises(DataError, match=r"part-3\.csv and .* differ in their columns"):
        contents(tmp_path / "part-*.csv")


def test_a_query_renames_recodes_and_joins_files_and_sheets(tmp_path):
    (tmp_path / "Besuche.csv").write_text(
        "Nr;Art;Dosis (mg);Tag;Geburt\n007;1;1234;30.12.2019;01.02.1950\n7;2;30000;14.01.2020;\n"
    )
    book = workbook(
        tmp_path / "codes.xlsx", junk=[[1], [1, 2]], arten=[["Art", "code"], [1, "01"], [2, "02"]]
    )
    query = """
        SELECT Nr AS id, code, "Dosis (mg)" / 1000 AS dose, Tag + 1 AS day {}
        FROM besuche JOIN arten USING (Art)
    """
    files = [tmp_path / "Besuche.csv", book]
    assert contents(files, query=query.format("")) == EXPECTED
    with pytest.raises(DataError, match=r"(?s)'Geburt' could have the day.*--date-order"):
        contents(files, query=query.format(", Geburt"))


def numbers(source, query):
    return next(iter(fd.ClientData.from_file(source, query=query).select("n"))).tolist()


def test_data_is_all_the_files_even_if_one_has_that_name(tmp_path):
    data, more, labels = (tmp_path / f"{name}.csv" for name in ("data", "more", "labels"))
    data.write_text("n\n1\n")
    more.write_text("n\n2\n")
    labels.write_text("n,label\n1,a\n2,b\n")
    book = workbook(tmp_path / "book.xlsx", notes=[["Made by hand"]], Data=[["n"], [3]])
    assert numbers([data, more, book], "FROM data") == [1, 2, 3]
    assert numbers([more, book], "FROM data") == [2, 3]
    assert numbers([data, more], "FROM data UNION ALL FROM more") == [1, 2]
    assert numbers([data, labels], "FROM data JOIN labels USING (n)") == [1]
    with pytest.raises(DataError, match=r"all the files together, or only data\.csv.*more\.csv"):
        numbers([data, more, labels], "FROM data JOIN labels USING (n)")
    assert numbers([data, more, labels], 'FROM "data.csv" JOIN labels USING (n)') == [1]


def test_a_query_may_call_a_workbook_by_its_files_name(tmp_path):
    assert numbers(workbook(tmp_path / "visits.xlsx", one=[["n"], [3]]), "FROM visits") == [3]
    book = workbook(tmp_path / "visits.xlsx", visits=[["n"], [3]], other=[["n"], [4]])
    assert numbers(book, "FROM visits") == [3]


def test_a_query_does_not_merge_codes_that_are_equal_as_numbers(column):
    with pytest.raises(DataError, match=r"(?s)'x' has values that differ as text.*--type"):
        column(["250.1", "250.10"], query="FROM data")
    for cells, types in ((["250.1", "250.10"], {"x": "float64"}), (["250.10", "250.10"], {})):
        (values,) = column(cells, query="FROM data", types=types).select("x")
        assert values.tolist() == [250.1, 250.1]


def test_a_moment_has_its_day_in_utc_however_it_is_read(tmp_path):
    text, parquet = tmp_path / "a.csv", tmp_path / "a.parquet"
    text.write_text("t,n\n2020-01-01T00:30+01:00,0\n2019-12-31T23:30-01:00,1\n")
    rows = duckdb.read_csv(text, dtype={"t": "VARCHAR"})
    rows.project("strptime(t, '%Y-%m-%dT%H:%M%z') AS t, n").write_parquet(str(parquet))
    ways = [{}, {"types": {"t": "datetime"}}, {"types": {"t": "date"}}, {"query": "FROM data"}]
    for path in (text, parquet):
        for options in ways:
            data = fd.ClientData.from_file(path, **options)
            assert next(iter(data.filter("t", ">=", "2020-01-01").select("n"))).tolist() == [1]
            assert next(iter(data.select("t").declare("date"))).tolist() == [18261, 18262]
    local = fd.ClientData.from_file(text, types={"t": "date(%Y-%m-%dT%H:%M%z)"})
    assert next(iter(local.filter("t", ">=", "2020-01-01").select("n"))).tolist() == [0]


def test_a_query_keeps_codes_and_takes_the_sites_types(read):
    text = "id,icd,at\n1E3,250.10,31.12.19\n10E2,250.1,01.01.20\n"
    query = 'SELECT id, icd, year("at") AS year FROM data'
    types = {"icd": "str", "at": "date(%d.%m.%y)", "year": "int16"}
    data = read(text, query=query, types=types, client_column="id")
    assert data.schema()["here"] == {"id": "str", "icd": "str", "year": "int16"}
    assert [[x.item() for x in own.values()] for own in data] == [
        [b"10E2", b"250.1", 2020],
        [b"1E3", b"250.10", 2019],
    ]


@pytest.mark.parametrize(
    ("query", "complaint"),
    [
        ("SELECT y FROM data", "(?s)The query fails.*y"),
        ("SELECT x FROM elsewhere", "(?s)The query fails.*elsewhere"),
        ("SELECT x, x FROM data", "same name"),
        ("SELECT x FROM data WHERE x > 5", "no rows"),
        ("COPY data TO 'copy.csv'", "not a valid SELECT"),
        (f"FROM read_text('{__file__}')", "(?s)The query fails.*disabled"),
    ],
    ids=range(6),
)
def test_a_query_that_is_wrong_is_named(read, query, complaint):
    with pytest.raises(DataError, match=complaint):
        read("x\n1\n", query=query)


@pytest.fixture(scope="module")
def sqlite_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("sqlite") / "registry #1?.db"
    with contextlib.closing(sqlite3.connect(path)) as connection:
        connection.executescript(";".join(TABLES))
    return path


@pytest.fixture(scope="module")
def postgresql_url():
    if postgresql.PROGRAMS is None:
        pytest.skip("needs Debian's postgresql")
    with postgresql.postgresql() as url:
        with psycopg.connect(url) as connection:
            for statement in TABLES:
                connection.execute(statement)
        yield url


@pytest.fixture(params=["sqlite_file", "postgresql_url"])
def database(request):
    return request.getfixturevalue(request.param)


def test_a_table_or_a_query_of_a_database(database):
    assert contents(database, table='odd "name') == EXPECTED
    assert contents(database, query=JOIN) == JOINED


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({}, "several tables.*--table"),
        ({"table": "labels; DROP TABLE labels"}, "no such table"),
        ({"query": "SELECT nothing FROM labels"}, "cannot run the query"),
        ({"query": "DELETE FROM labels RETURNING code"}, "cannot run the query"),
        ({"query": "SELECT code FROM labels WHERE code = 'x'"}, "no rows"),
    ],
)
def test_a_database_is_only_read_and_mistakes_are_named(database, options, complaint):
    with pytest.raises(DataError, match=complaint) as caught:
        fd.ClientData.from_file(database, **options)
    assert postgresql.PASSWORD not in str(caught.value)
    assert contents(database, query=JOIN) == JOINED


def test_the_types_of_postgresql(postgresql_url):
    query = """
        SELECT 12345678901234567890123::numeric AS id, true AS ok, 0.1::real AS dose,
            timestamptz '1970-01-02 14:00+02' AS at, interval '36 hours' AS stay, NULL::int AS none
        FROM generate_series(1, 25000);
    """
    data = fd.ClientData.from_file(postgresql_url, query=query, client_column="id")
    assert data.ids == ["12345678901234567890123"]
    assert list(data.schema()["here"].values()) == [
        "str",
        "bool",
        "float64",
        "datetime",
        "float64",
        "empty",
    ]
    (rows,) = data.select(["ok", "dose", "at", "stay"]).declare(ok="bool", at="datetime")
    assert rows.tolist() == [[1, 0.1, 1.5, 1.5]] * 25000


def test_a_wrong_password_is_never_shown(postgresql_url):
    for wrong in ("secret-1", "secret%zz"):
        result = run_command("data", postgresql_url.replace(postgresql.PASSWORD, wrong))
        assert result.exit_code
        assert "Cannot read postgresql://127.0.0.1:" in result.output
        assert "secret" not in result.output


def test_a_worker_serves_a_database_and_no_text_of_a_driver_reaches_it(database, tmp_path):
    for part in "12":
        (tmp_path / f"{part}.csv").write_text(f"n\n{part}\n")
    flags = [f"--data=visits={database}", f"--query=visits={JOIN}", "--type=visits=dose:float32"]
    flags += [f"--data=parts={tmp_path / part}.csv" for part in "12"]
    visits, count = fd.held("visits").select("dose"), fd.learning.analytics.count
    with Worker("--name=east", *flags) as worker, fd.connect(worker.address):
        assert str(visits.type_signature) == "{float32[?]}@CLIENTS"
        assert count(fd.held("parts")) == {"rows": 2, "clients": 1}
        assert count(visits.filter("code", "==", "50% off"))["rows"] == 1
        assert count(visits.filter("code", "==", "x' OR '1' = '1"))["rows"] == 0
        with pytest.raises(DataError, match="no column"):
            count(visits.filter("1 = 1 OR code", "==", "x"))
